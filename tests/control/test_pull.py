"""Derivatives of the loop primitive, in any order and to any depth, against closed forms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support import assert_close, by_lane, difference
from tests.support.loops import forward, iterate, iterate_in_python, squaring

pytestmark = pytest.mark.usefixtures("x64", "unoptimised", "both_backends")


@pytest.mark.parametrize("cap", [8, 100_000, None])
def test_squaring_until_100_has_the_derivative_of_the_eighth_power(cap):
    f = squaring(cap)
    assert jax.value_and_grad(f)(2.0) == (256, 1024)
    assert forward(f)(2.0) == 1024


def test_a_tape_of_several_levels_gives_a_second_derivative():
    assert jax.jit(jax.hessian(squaring(100_000)))(2.0) == 3584


@pytest.mark.parametrize("inner", [forward, jax.grad])
def test_modes_compose_in_any_order_alone_and_on_lanes(inner):
    slope, xs, expected = jax.jit(inner(squaring(8))), np.array([2.0, 4, 11]), [3584, 12 * 4**2, 2]
    for outer in forward, jax.grad:
        assert jax.jit(outer(slope))(2.0) == 3584
        assert jax.jit(jax.vmap(outer(slope)))(xs).tolist() == expected
    assert jax.jit(jax.grad(lambda xs: jax.vmap(slope)(xs).sum()))(xs).tolist() == expected


def test_reverse_mode_nests_three_deep():
    assert jax.jit(jax.grad(jax.grad(jax.grad(squaring(8)))))(2.0) == 8 * 7 * 6 * 2**5


def test_a_gradient_passes_through_jit_scan_cond_and_checkpoint():
    f = squaring(8)

    def scanned(x):
        return lax.scan(lambda total, _: (total + f(x), None), 0.0, length=2)[0] / 2

    forms = jax.jit(f), jax.checkpoint(f), scanned, lambda x: lax.cond(x > 0, f, f, x)
    assert jax.jit(lambda x: [jax.grad(form)(x) for form in forms])(2.0) == [1024] * 4


def test_a_pullback_can_be_transposed_and_taken_from_a_batch():
    _, pullback = jax.vjp(squaring(8), 2.0)
    assert jax.linear_transpose(pullback, 1.0)((1.0,)) == (1024,)
    _, pullbacks = jax.vmap(lambda x: jax.vjp(squaring(100_000), x))(np.array([4.0, 2.0]))
    assert jax.tree.map(lambda x: x[1], pullbacks)(1.0) == (1024,)


def test_a_finished_lane_puts_no_nan_in_any_gradient():
    def step(rate, v, _):
        v = v - rate * jnp.sqrt(v)
        return v, v <= 0

    def f(v, rate):
        return iterate(step, [rate], [v], limit=100).carry[0]

    def slopes_by_hand(v, rate=2.0):
        by_v, by_rate = 1.0, 0.0
        while v > 0:
            factor = 1 - rate / (2 * v**0.5)
            v, by_v, by_rate = v - rate * v**0.5, by_v * factor, by_rate * factor - v**0.5
        return by_v, by_rate

    vs = np.array([2.25, 400.0, 90.0])
    expected = by_lane(slopes_by_hand, vs)
    assert expected[0][0] == pytest.approx(1 / 3)
    assert_close(jax.jit(jax.vmap(jax.grad(f, (0, 1)), (0, None)))(vs, 2.0), expected)
    total = jax.grad(lambda vs, rate: jax.vmap(f, (0, None))(vs, rate).sum(), (0, 1))
    assert_close(jax.jit(total)(vs, 2.0), (expected[0], expected[1].sum()))


def test_a_carried_norm_that_reaches_zero_does_not_spoil_the_gradient():
    def step(p, x, _, index):
        change = jnp.linalg.norm(p - x)
        return p * 1, change, change == 0

    def f(p):
        return iterate(step, [p], [p * 0, 1.0], limit=9).carry[0].sum()

    assert jax.jit(jax.grad(f))(np.ones(2)).tolist() == [1, 1]
    assert jax.jit(jax.grad(lambda ps: jax.vmap(f)(ps).sum()))(np.eye(2)).tolist() == [[1, 1]] * 2


def test_a_body_with_only_a_custom_vjp_has_a_gradient_and_a_hessian():
    square = jax.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, x), lambda x, ct: (2 * x * ct,))
    f = squaring(8, square)
    assert jax.jit(jax.vmap(jax.grad(f)))(np.array([2.0, 11.0])).tolist() == [1024, 22]
    assert jax.jit(jax.hessian(f))(2.0) == 3584


@pytest.mark.parametrize("stop", [None, 2.0])
def test_rows_records_and_complex_numbers_have_jacobians_that_match_differences(stop):
    def step(z, row, _):
        z = z * (row + 0.5j) + z.conj()
        return z, z.imag, stop is not None and abs(z) > stop

    def history(run, rows):
        return run(step, [], [np.complex128(0.5)], [rows], limit=6, every=2).history[0]

    f, oracle = functools.partial(history, iterate), functools.partial(history, iterate_in_python)
    batch, direction = np.random.default_rng(0).uniform(0, 1.5, size=(2, 3, 6))
    expected = difference(lambda batch: by_lane(oracle, batch), batch, direction)
    for jacobian in (jax.jacfwd, jax.jacrev):
        slopes = np.einsum("bij,bj->bi", jax.jit(jax.vmap(jacobian(f)))(batch), direction)
        assert_close(slopes, expected, rtol=1e-6, atol=1e-8)
    slopes = np.tensordot(jax.jit(jax.jacrev(jax.vmap(f)))(batch), direction, 2)
    assert_close(slopes, expected, rtol=1e-6, atol=1e-8)
