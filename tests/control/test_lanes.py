"""Loops under `vmap`: each lane gets what it would get alone, however lanes are laid out."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax import lax

import jaxplan as jp
from jaxplan.control import lanes
from tests.support import assert_close, by_lane, difference
from tests.support.loops import iterate, iterate_in_python

pytestmark = pytest.mark.usefixtures("x64", "unoptimised")


def decay(x, rate, run=iterate):
    def step(rate, x, _):
        return x * rate, x, x * rate < 1

    outs = run(step, [rate], [x], limit=40)
    return outs.carry[0] + outs.history[0].sum()


def with_slopes(fn):
    """`fn(xs, *rest)`, and the gradient of its sum with respect to `xs`, compiled together."""

    def run(xs, *rest):
        values, pullback = jax.vjp(lambda xs: fn(xs, *rest), xs)
        return values, *pullback(jnp.ones_like(values))

    return jax.jit(run)


@pytest.mark.parametrize("size", [0, 1, 2, 1001])
def test_any_number_of_lanes_gives_the_closed_form_and_its_gradient(both_backends, size):
    powers = np.arange(size) % 30
    xs, slopes = 1.5 * 2.0**powers, 2 - 0.5 ** (powers + 1)
    assert_close(with_slopes(jax.vmap(decay, (0, None)))(xs, 0.5), (xs * slopes, slopes))


@pytest.mark.parametrize("merges", [True, False], ids=["as one queue", "one level at a time"])
def test_lanes_of_lanes_match_single_runs_in_values_and_gradients(
    both_backends, monkeypatch, merges
):
    if not merges:  # As if the operands were too large to copy.
        monkeypatch.setattr(lanes, "_COPY_BYTES", 0)
    xs, rates = np.array([3.0, 50.0, 7.0, 900.0]), np.array([0.3, 0.6, 0.7])
    expected = np.array([[decay(x, rate, iterate_in_python) for x in xs] for rate in rates])
    nested = jax.vmap(jax.vmap(decay, (0, None)), (None, 0))
    assert_close(with_slopes(nested)(xs, rates), (expected, expected.sum(0) / xs))
    assert_close(jax.jit(jax.vmap(jax.vmap(decay, (None, 0)), (0, None)))(xs, rates), expected.T)


@pytest.mark.parametrize(("outer", "inner"), [(0, 4), (3, 0)])
def test_either_level_of_lanes_may_be_empty(each_backend, outer, inner):
    nested = jax.vmap(jax.vmap(decay, (0, None)), (None, 0))
    values, slopes = with_slopes(nested)(np.full(inner, 9.0), np.full(outer, 0.5))
    assert_close((values, slopes), (np.zeros((outer, inner)), np.zeros(inner)))


def test_a_finished_lane_never_takes_a_pass_that_would_hang(both_backends):
    def step(n, _):
        return lax.while_loop(lambda n: n <= 0, lambda n: n * 1, n) - 1, n <= 1

    counts = np.int32([1, 40, 3] * 20)
    assert_close(jax.vmap(lambda n: iterate(step, [], [n]).passes)(counts), counts)


def test_ragged_loops_within_ragged_loops_match_single_runs_and_differences(both_backends):
    def nested(rate, x, run=iterate):
        def step(rate, x, total, _):
            return x - 9, total + decay(x, rate, run), x < 12

        return run(step, [rate], [x, 0.0], limit=50).carry[1]

    xs = np.random.default_rng(0).uniform(4, 100, size=40)

    def oracle(rate):
        return by_lane(lambda x: nested(rate, x, iterate_in_python), xs)

    values, slope = with_slopes(jax.vmap(nested, (None, 0)))(0.7, xs)
    assert_close(values, oracle(0.7))
    assert_close(slope, difference(oracle, 0.7, 1.0, step=1e-8).sum(), rtol=1e-6)


@pytest.mark.parametrize("shares_done", [False, True])
def test_refilled_lanes_stop_for_done_a_nan_or_the_cap_as_they_do_alone(both_backends, shares_done):
    def burning(run, fuse, stop):
        def step(stop, fuse, index):
            # The fuse turns NaN once it has burnt below zero.
            return (
                fuse - 1 + 0 * fuse**0.5,
                index + fuse * 0,
                index + 1 >= (70 if shares_done else stop),
            )

        outs = run(step, [stop], [fuse], limit=80, watch=True)
        return outs.results, outs.passes  # On some backends a NaN sets `done` too.

    ours = jax.jit(jax.vmap(functools.partial(burning, iterate)))

    @settings(max_examples=4)
    @given(st.integers(0, 2**32 - 1), st.floats(0, 1))
    @example(0, 0.01)
    @example(0, 1.0)
    def check(seed, slow_share):
        rng = np.random.default_rng(seed)
        fuses = rng.uniform(0, 100, size=700)
        stops = rng.integers(1, np.where(rng.uniform(size=700) < slow_share, 90, 6))
        with np.errstate(invalid="ignore"):
            expected = by_lane(functools.partial(burning, iterate_in_python), fuses, stops)
        assert_close(ours(fuses, stops), expected)

    check()


@pytest.mark.parametrize(
    "collective", [lambda x: lax.pmean(x, "b"), lambda x: x + lax.axis_index("b")]
)
def test_a_body_may_use_the_axis_of_its_own_vmap_only(each_backend, collective):
    def looped(fn):
        return lambda x: iterate(lambda x, _: (fn(x), False), [], [x], limit=1).carry[0]

    own, xs = jax.vmap(collective, axis_name="b"), jnp.arange(4.0)
    assert jax.vmap(looped(own), axis_name="b")(xs[None]).tolist() == [own(xs).tolist()]
    with pytest.raises(jp.GraphError, match="vmap axis 'b'"):
        jax.vmap(looped(collective), axis_name="b")(xs)


WEIGHTS = np.random.default_rng(0).normal(size=(32, 32)) / 6
LARGE_BODIES = {
    "a transform": lambda xp, x: xp.fft.irfft(0.9 * xp.fft.rfft(x)),
    "a product with shared weights": lambda xp, x: xp.tanh(x @ WEIGHTS),
    "a reduction": lambda xp, x: xp.sin(x - x.mean(0)),
}


@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize(
    ("body", "backend"),
    # A kernel has no transforms.
    [
        (body, b)
        for body in LARGE_BODIES
        for b in ("xla", "auto")
        if (body, b) != ("a transform", "auto")
    ],
)
def test_large_lanes_agree_with_numpy_however_they_are_laid_out(body, backend, is_ragged):
    def evolved(run, xp, x):
        def step(stride, x, time, _):
            time = time + (stride if is_ragged else 0.3)
            return LARGE_BODIES[body](xp, x), time, time > 1

        return run(step, [x[0, 0]], [x, 0.0], limit=20, watch=True).carry

    xs = np.random.default_rng(1).uniform(0.1, 0.6, (18, 16, 32))
    with jp.backend(backend):
        carry = jax.jit(jax.vmap(functools.partial(evolved, iterate, jnp)))(xs)
    assert_close(carry, by_lane(functools.partial(evolved, iterate_in_python, np), xs))
