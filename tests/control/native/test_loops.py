"""Whole loops as kernels, against the same loops in XLA, closed forms and finite differences."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxplan.control.iteration import COUNT, Iteration
from jaxplan.control.native import backward, cpu
from jaxplan.control.native.ir.values import Builder, as_index, building
from jaxplan.control.tracing.staging import Staged
from tests.support import assert_close, difference
from tests.support.backends import kernel_calls, running_as
from tests.support.loops import iterate

pytestmark = pytest.mark.usefixtures("x64", "unoptimised")


def agreed(fn, *args, ways=("native", "threads")):
    """`fn` compiled with XLA's loops, once each kind of kernel has given the same results."""

    def compiled_as(way):
        with running_as(way):
            lowered = jax.jit(lambda *xs: fn(*xs)).lower(*args)
        assert bool(kernel_calls(lowered)) == (way != "xla")
        return lowered.compile()

    in_xla = compiled_as("xla")
    for way in ways:
        assert_close(compiled_as(way)(*args), in_xla(*args))
    return in_xla


def filtered(gain, state, signal, weights, every=3):
    """A loop with a const, own and shared rows, and a record. Its length follows `gain`."""

    def step(gain, x, u, w, index):
        x = jnp.sin(gain * x + u * w) + jnp.roll(x, 1) / 2
        return x, x.sum() * gain, index >= 40 * gain

    return iterate(step, [gain], [state], [signal, weights], limit=30, every=every).flat()


@pytest.mark.parametrize("size", [2, 40])
@pytest.mark.parametrize("gain_axis", [0, None])
def test_rows_records_and_their_derivatives_agree_with_xla(size, gain_axis):
    rng = np.random.default_rng(0)
    gains = rng.uniform(0.01, 0.9, 37) if gain_axis == 0 else 0.5
    args = gains, rng.normal(size=size), rng.normal(size=(37, 30, size)), rng.normal(size=30)
    batched = jax.vmap(filtered, (gain_axis, None, 0, None))

    def total(*args):
        state, history, *_ = batched(*args)
        return (state**2).sum() + jnp.cos(history).sum()

    def everything(*args):
        return batched(*args), *jax.value_and_grad(total, (0, 1, 2, 3))(*args)

    run = agreed(everything, *args)
    slope = difference(lambda w: run(*args[:3], w)[1], args[3], np.ones(30))
    assert_close(run(*args)[2][3].sum(), slope, rtol=1e-6)


def halved(x, rate, limit):
    def step(rate, x, _):
        return x * rate, x * rate < 1

    return iterate(step, [rate], [x], limit=limit).flat()


@pytest.mark.parametrize("way", ["native", "threads"])
def test_reverse_mode_is_right_on_both_sides_of_every_level_of_checkpoints(way):
    # The carry is so wide that a ring holds only a few, and a checkpoint has to be found for each.
    passes = np.array(
        [1, 2, 3, 4, 5, 63, 64, 65, 67, 255, 256, 257, 1023, 1024, 1025, 1100, 17_000]
    )

    def total(start, count):
        def step(count, x, index):
            return x + 1e-4 * x * x, index + 1 >= count

        return iterate(step, [count], [start * jnp.ones(600)], limit=2**31 - 1).carry[0][0]

    expected = []
    for count in passes:
        x, slope = 0.3, 1.0
        for _ in range(count):
            x, slope = x + 1e-4 * x * x, slope * (1 + 2e-4 * x)
        expected.append(slope)
    with running_as(way):
        assert_close(jax.vmap(jax.grad(total), (None, 0))(0.3, passes), np.array(expected))
        assert_close(jax.grad(total)(0.3, passes[-1]), np.array(expected[-1]))


@pytest.mark.parametrize("limit", [5, 64, 65, 68, 69, 1025])
def test_the_tape_has_room_for_a_loop_that_reaches_its_cap(limit):
    with building(Builder()):
        wide = jax.ShapeDtypeStruct((600,), float)
        it = Iteration("test", Staged(lambda x, _: (-x, False), (wide, COUNT)), 0, 1, limit, True)
        tape = backward._Tape(it, ring_bytes=1)
        starts = range(0, limit, 1 << tape.bits)
        slots = [int(as_index(tape.slot(as_index(start))).known) for start in starts]
    assert max(slots) == tape.checkpoints[0].shape[0] - 1


def chaotic(x, rate):
    def step(rate, x, index):
        x = jnp.sin(rate * x + 0.3) * jnp.exp(x / 7) + x[::-1] ** 2 / 9
        return x, index >= 30 * rate

    return iterate(step, [rate], [x], limit=500, watch=True).carry[0]


def test_a_lane_has_the_same_bits_in_any_batch_and_on_any_number_of_threads():
    rng = np.random.default_rng(0)
    xs, rates = rng.normal(size=(5000, 3)), rng.uniform(0.1, 4, 5000)

    def run(lanes, cores):
        own = jax.vmap(jax.value_and_grad(lambda x, rate: chaotic(x, rate)[0], 1))
        shared = jax.grad(lambda x: jax.vmap(chaotic, (None, 0))(x, rates[lanes]).sum())
        with running_as("native"), mock.patch.object(cpu, "cores", return_value=cores):
            return jax.jit(lambda: (*own(xs[lanes], rates[lanes]), shared(xs[0])))()

    everyone = np.arange(5000)
    values, slopes, total = run(everyone, 1)
    assert_close(run(everyone, 7), (values, slopes, total), rtol=0, atol=0)
    for lanes in (everyone[:1], rng.permutation(5000)[:77]):
        assert_close(run(lanes, 2)[:2], (values[lanes], slopes[lanes]), rtol=0, atol=0)


@pytest.mark.parametrize("shares_done", [False, True])
def test_a_nan_and_the_cap_stop_each_lane_where_xla_does(shares_done):
    def one(fuse, passes):
        def step(passes, x, wide, index):
            x = jnp.where(x > 0, x - 1, jnp.nan)
            return x * 1, wide.at[index % 40].add(1), index >= (70 if shares_done else passes)

        return iterate(step, [passes], [fuse, jnp.zeros(40)], limit=60, watch=True).flat()[:3]

    rng = np.random.default_rng(0)
    args = rng.uniform(0, 90, 300), rng.integers(0, 80, 300)
    *_, passes = agreed(jax.vmap(one), *args)(*args)
    assert {16, 32, 48, 60} <= set(passes.tolist())


def test_loops_and_lanes_inside_a_kernel_agree_with_xla_to_second_order():
    def outer(x, rate):
        def step(rate, x, total, index):
            ragged = jax.vmap(lambda x: halved(x, rate, 50)[0])(x * jnp.arange(1.0, 4))
            together = jax.vmap(lambda y: filtered(0.1, y, jnp.ones((30, 2)), jnp.ones(30))[1])
            return x - 9, total + jnp.sin(ragged).sum() + together(x * jnp.eye(2)).sum(), x < 12

        return iterate(step, [rate], [x, 0.0], limit=20).carry[1]

    def total(rate, xs):
        return jax.vmap(outer, (0, None))(xs, rate).sum()

    def derivatives(rate, xs):
        return jax.value_and_grad(total, (0, 1))(rate, xs), jax.hessian(total)(rate, xs)

    agreed(derivatives, 0.7, np.random.default_rng(0).uniform(4, 60, 21))


def test_a_jacobian_in_reverse_mode_and_keys_in_the_carry_agree_with_xla():
    def walk(scale, key):
        def step(scale, x, key, _):
            key, draw = jax.random.split(key)
            x = x + scale * jax.random.normal(draw, (2,))
            return x, key, abs(x).max() > 3

        x, key = iterate(step, [scale], [jnp.zeros(2), key], limit=200).carry
        return x, jax.random.key_data(key)

    keys = jax.random.split(jax.random.key(0), 19)
    jacobians = jax.vmap(jax.jacrev(walk, has_aux=True), (None, 0))
    agreed(jacobians, np.array([0.5, 0.7]), keys)


def test_a_large_table_is_read_in_place_and_no_index_leaves_it():
    table = np.arange(100_000.0)

    def one(place, own):
        def step(place, own, total, index):
            return total + jnp.asarray(table)[place + index] + own[place], index >= place % 3

        return iterate(step, [place, own], [0.0], limit=5).carry[0]

    places = np.array([0, 5, -1, 99_999, 10**12, -(10**12), np.iinfo(np.int64).min])
    own = np.random.default_rng(0).normal(size=(len(places), 5000))
    agreed(jax.vmap(one), places, own, ways=["native"])


def test_a_kernel_can_be_called_from_an_xla_loop_with_no_callback():
    def many(xs):
        return lax.fori_loop(
            0, 50, lambda _, xs: jax.vmap(halved, (0, None, None))(xs + 9, 0.5, 9)[0], xs
        )

    with running_as("native"):
        lowered = jax.jit(many).lower(np.ones(500))
    assert kernel_calls(lowered) == 1
    assert "callback" not in lowered.as_text()
    with running_as("xla"):
        assert_close(lowered.compile()(np.ones(500)), many(np.ones(500)))


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["values", "gradients"])
def test_working_memory_does_not_grow_with_the_lanes(transform):
    def beyond_a_few_numbers_a_lane(lanes):
        fn = jax.vmap(transform(lambda x: halved(x, 0.99, 100_000)[0]))
        with running_as("native"), mock.patch.object(cpu, "cores", return_value=2):
            compiled = jax.jit(fn).lower(jax.ShapeDtypeStruct((lanes,), float)).compile()
        return compiled.memory_analysis().temp_size_in_bytes - 16 * lanes

    assert beyond_a_few_numbers_a_lane(1_000_000) < 4 << 20
