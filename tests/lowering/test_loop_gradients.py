import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan as jp
from jaxplan.control import tape
from tests.support import assert_close, by_lane, compiled, difference, program_and_oracle

pytestmark = pytest.mark.usefixtures("x64", "each_backend")


def squaring(cap):
    def build(g, x):
        return g.loop(lambda x: jp.Next(x * x, until=x * x >= 100), x, cap, id="square").carry

    return compiled(build, "x")


def forward(fn):
    return lambda x: jax.jvp(fn, (x,), (jnp.ones_like(x),))[1]


@pytest.mark.parametrize("cap", [8, 100_000])
def test_squaring_until_100_has_the_derivatives_of_the_eighth_power(cap):
    f = squaring(cap)
    assert jax.value_and_grad(f)(2.0) == (256, 1024)
    assert jax.hessian(f)(2.0) == 3584


@pytest.mark.parametrize("outer", [forward, jax.grad])
@pytest.mark.parametrize("inner", [forward, jax.grad])
def test_modes_compose_in_any_order_alone_and_on_lanes(outer, inner):
    f, xs = squaring(8), np.array([2.0, 4.0, 11.0])
    expected = [3584, 12 * 4**2, 2]
    assert outer(inner(f))(2.0) == 3584
    assert jax.vmap(outer(inner(f)))(xs).tolist() == expected
    assert jax.grad(lambda xs: jax.vmap(inner(f))(xs).sum())(xs).tolist() == expected


def test_reverse_mode_nests_three_deep():
    assert jax.grad(jax.grad(jax.grad(squaring(8))))(2.0) == 8 * 7 * 6 * 2**5


def test_a_gradient_passes_through_jit_scan_cond_and_checkpoint():
    f = squaring(8)

    def scanned(x):
        return jax.lax.scan(lambda total, _: (total + f(x), None), 0.0, length=2)[0] / 2

    for wrapped in (jax.jit(f), jax.checkpoint(f), scanned, lambda x: jax.lax.cond(x > 0, f, f, x)):
        assert jax.grad(wrapped)(2.0) == 1024


def test_a_pullback_can_be_transposed_and_taken_from_a_batch():
    _, pullback = jax.vjp(squaring(8), 2.0)
    assert jax.linear_transpose(pullback, 1.0)((1.0,)) == (1024,)
    _, pullbacks = jax.vmap(lambda x: jax.vjp(squaring(100_000), x))(np.array([4.0, 2.0]))
    assert jax.tree.map(lambda x: x[1], pullbacks)(1.0) == (1024,)


def test_with_no_cap_both_modes_work():
    f = squaring(None)
    assert forward(f)(2.0) == jax.grad(f)(2.0) == 1024


def test_a_finished_lane_puts_no_nan_in_any_gradient():
    def build(g, v, rate):
        def body(v):
            v = v - rate * g.call(jnp.sqrt, v)
            return jp.Next(v, until=v <= 0)

        return g.loop(body, v, max_iterations=100).carry

    f, oracle = program_and_oracle(build, "v", "rate")
    vs = np.array([2.25, 400.0, 90.0])
    expected = by_lane(lambda v: jax.grad(oracle, (0, 1))(v, 2.0), vs)
    assert expected[0][0] == pytest.approx(1 / 3)
    assert_close(jax.vmap(jax.grad(f, (0, 1)), (0, None))(vs, 2.0), expected)
    total = jax.grad(lambda vs, rate: jax.vmap(f, (0, None))(vs, rate).sum(), (0, 1))(vs, 2.0)
    assert_close(total, (expected[0], expected[1].sum()))


def test_a_carried_norm_that_reaches_zero_does_not_spoil_the_gradient():
    def build(g, p):
        def body(carry):
            change = g.call(jnp.linalg.norm, p - carry[0])
            return jp.Next((p * 1, change), until=change == 0)

        return g.loop(body, (p * 0, 1.0), max_iterations=9).carry[0].sum()

    f = compiled(build, "p")
    assert jax.grad(f)(np.ones(2)).tolist() == [1, 1]
    assert jax.grad(lambda ps: jax.vmap(f)(ps).sum())(np.eye(2)).tolist() == [[1, 1], [1, 1]]


def wide(g, x, rate, n, cap):
    def body(carry):
        x, i = carry
        return jp.Next((x + 0.01 * g.call(jnp.sin, rate * x), i + 1), until=i + 1 >= n)

    return g.loop(body, (x, 0), max_iterations=cap).carry[0].sum()


def test_passes_recomputed_from_checkpoints_give_the_gradient_at_every_segment_boundary():
    f = compiled(lambda g, *args: wide(g, *args, cap=1000), "x", "rate", "n")
    x, counts = np.linspace(0, 1, 40_000), np.array([1, 15, 16, 17, 31, 32, 33, 64, 65, 200])
    expected = by_lane(jax.jit(lambda n: forward(lambda rate: f(x, rate, n))(1.5)), counts)
    slope = jax.jit(jax.grad(f, 1))
    assert_close(by_lane(lambda n: slope(x, 1.5, n), counts), expected)
    assert_close(jax.vmap(slope, (None, None, 0))(x, 1.5, counts), expected)


def test_passes_recomputed_from_anchors_give_the_gradient_at_every_span_boundary(monkeypatch):
    monkeypatch.setattr(tape, "_cheap_bytes", lambda *_: 0)
    monkeypatch.setattr(tape, "_SLOTS", 1)  # Segments of 16 passes, and spans of 256.
    f = compiled(lambda g, *args: wide(g, *args, cap=1001), "x", "rate", "n")
    counts = np.array([3, 255, 256, 257, 272, 512, 513, 800, 1001])
    slopes = jax.jit(lambda n: (forward(lambda r: f(0.1, r, n))(0.1), jax.grad(f, 1)(0.1, 0.1, n)))
    expected, found = by_lane(slopes, counts)
    assert_close(found, expected)
    assert_close(jax.vmap(slopes)(counts)[1], expected)


def test_gradient_memory_grows_no_faster_than_the_square_root_of_the_cap():
    def memory(cap):
        f = compiled(lambda g, *args: wide(g, *args, cap=cap), "x", "rate", "n")
        lowered = jax.jit(jax.grad(f)).lower(np.ones(4096), 1.0, 5)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert memory(1_000_000) < 11 * memory(10_000) < 11 * 10_000 * 4096 * 8 / 10


def test_the_work_of_a_gradient_follows_the_passes_and_not_the_cap():
    calls = []

    def counted(x):
        jax.debug.callback(lambda: calls.append(1))
        return x * x

    def build(g, x):
        return g.loop(lambda x: jp.Next(g.call(counted, x), until=x >= 10), x, 100_000).carry

    assert jax.grad(compiled(build, "x"))(2.0) == 1024
    jax.effects_barrier()
    assert 3 <= len(calls) <= 9


def test_a_kernel_with_only_a_custom_vjp_has_a_gradient_and_a_hessian():
    square = jax.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, x), lambda x, ct: (2 * x * ct,))

    def build(g, x):
        return g.loop(lambda x: jp.Next(g.call(square, x), until=x >= 10), x, 8).carry

    f = compiled(build, "x")
    assert jax.vmap(jax.grad(f))(np.array([2.0, 11.0])).tolist() == [1024, 22]
    assert jax.hessian(f)(2.0) == 3584


@pytest.mark.parametrize("stop", [None, 2.0])
def test_rows_records_and_complex_numbers_have_jacobians_that_match_differences(stop):
    def build(g, rows):
        def body(z, row):
            z = z * (row + 0.5j) + g.call(jnp.conj, z)
            return jp.Next(z, until=stop and abs(z) > stop, record=z.imag)

        return g.loop(body, 0.5 + 0j, over=rows, record_every=2).history

    f = compiled(build, "rows")
    batch, direction = np.random.default_rng(0).uniform(0, 1.5, size=(2, 3, 6))
    expected = difference(lambda batch: by_lane(f, batch), batch, direction)
    for jacobian in (jax.jacfwd, jax.jacrev):
        found = jnp.einsum("bij,bj->bi", jax.vmap(jacobian(f))(batch), direction)
        assert_close(found, expected, rtol=1e-6, atol=1e-8)
    found = jnp.tensordot(jax.jacrev(jax.vmap(f))(batch), direction, 2)
    assert_close(found, expected, rtol=1e-6, atol=1e-8)


def test_an_ordered_callback_in_a_loop_in_an_arm_survives_reverse_mode():
    seen = []

    def noisy(x):
        jax.debug.callback(lambda x: seen.append(float(x)), x, ordered=True)
        return x * x

    def build(g, x):
        def arm(x):
            return g.loop(lambda x: jp.Next(g.call(noisy, x), until=x >= 10), x, 8).carry

        return g.branch(x > 0, {"true": arm, "false": lambda x: x}, x)

    assert jax.grad(compiled(build, "x"))(2.0) == 1024
    jax.effects_barrier()
    assert seen[:3] == [2, 4, 16]


def test_a_loop_that_no_gradient_passes_through_needs_no_cap():
    double = jp.kernel(differentiable=False)(lambda x: 2 * x)

    def build(g, x):
        return g.loop(lambda x: jp.Next(g.call(double, x), until=x > 9), x).carry + x

    assert jax.grad(compiled(build, "x"))(1.0) == 1
