"""Derivatives of a graph's loop, with the checks that lowering puts around the primitive.

The primitive's own rules are tested in `tests/control`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan as jp
from tests.support import assert_close, by_lane, compiled, difference
from tests.support.loops import forward

pytestmark = pytest.mark.usefixtures("x64")


def squaring(cap):
    def build(g, x):
        return g.loop(lambda x: jp.Next(x * x, until=x * x >= 100), x, cap, id="square").carry

    return compiled(build, "x")


@pytest.mark.parametrize("cap", [8, None])
def test_squaring_until_100_has_the_derivative_of_the_eighth_power(each_backend, cap):
    f = squaring(cap)
    assert jax.value_and_grad(f)(2.0) == (256, 1024)
    assert forward(f)(2.0) == 1024


@pytest.mark.parametrize("inner", [forward, jax.grad])
def test_second_derivatives_pass_through_a_loops_checks_on_lanes(inner):
    slope, xs, expected = inner(squaring(8)), np.array([2.0, 4.0, 11.0]), [3584, 12 * 4**2, 2]
    assert jax.jit(jax.vmap(forward(slope)))(xs).tolist() == expected
    assert jax.jit(jax.grad(lambda xs: jax.vmap(slope)(xs).sum()))(xs).tolist() == expected


def test_the_rows_and_the_history_of_a_loop_have_a_jacobian_that_matches_differences():
    def build(g, rows):
        def body(z, row):
            z = z * (row + 0.5j) + g.call(jnp.conj, z)
            return jp.Next(z, until=abs(z) > 2, record=z.imag)

        return g.loop(body, 0.5 + 0j, over=rows, record_every=2).history

    f = compiled(build, "rows")
    batch, direction = np.random.default_rng(0).uniform(0, 1.5, size=(2, 3, 6))
    expected = difference(lambda batch: by_lane(f, batch), batch, direction)
    slopes = np.tensordot(jax.jit(jax.jacrev(jax.vmap(f)))(batch), direction, 2)
    assert_close(slopes, expected, rtol=1e-6, atol=1e-8)


def test_a_gradient_passes_through_jit_scan_cond_and_checkpoint():
    f = squaring(8)

    def scanned(x):
        return jax.lax.scan(lambda total, _: (total + f(x), None), 0.0, length=2)[0] / 2

    forms = jax.jit(f), jax.checkpoint(f), scanned, lambda x: jax.lax.cond(x > 0, f, f, x)
    assert jax.jit(lambda x: [jax.grad(form)(x) for form in forms])(2.0) == [1024] * 4


def test_a_pullback_can_be_transposed_and_taken_from_a_batch():
    _, pullback = jax.vjp(squaring(8), 2.0)
    assert jax.linear_transpose(pullback, 1.0)((1.0,)) == (1024,)
    _, pullbacks = jax.vmap(lambda x: jax.vjp(squaring(100_000), x))(np.array([4.0, 2.0]))
    assert jax.tree.map(lambda x: x[1], pullbacks)(1.0) == (1024,)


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
