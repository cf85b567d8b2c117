"""Derivatives of a loop's fixed point, against closed forms and finite differences."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxplan.control.implicit import DENSE_LIMIT, fixed_point
from tests.support import assert_close, by_lane, difference
from tests.support.loops import in_python, iterate

pytestmark = pytest.mark.usefixtures("x64", "unoptimised")


def settle(update, x, p, cap=None):
    """The fixed point of `update(x, p)`. The loop carries a norm, which may end at 0."""
    leaves, structure = jax.tree.flatten(p)

    def step(*args):
        *leaves, x, _, _ = args
        new = update(x, structure.unflatten(leaves))
        change = jnp.linalg.norm(new - x)
        return new, change, change < 1e-13

    solve = functools.partial(fixed_point, has_failed=lambda outs: ~outs[-1])
    return iterate(step, leaves, [x, 1.0], limit=cap, by=solve).carry[0]


def test_first_and_second_derivatives_are_those_of_the_fixed_point(both_backends):
    def root(a):
        return settle(lambda x, a: (x + a / x) / 2, 1.0, a)

    assert jax.jit(jax.grad(root))(4.0) == pytest.approx(1 / 4)
    for second in (jax.hessian(root), jax.grad(jax.grad(root))):
        assert jax.jit(second)(4.0) == pytest.approx(-1 / 32)


@pytest.mark.parametrize("size", [3, DENSE_LIMIT + 1])
def test_both_modes_match_differences_alone_and_on_lanes(size):
    rng = np.random.default_rng(0)
    rotation, start = np.linalg.qr(rng.normal(size=(size, size)))[0], np.zeros(size)
    point = rates, bias = np.array([0.2, 0.9, 0.6]), rng.normal(size=size) / 9
    direction = np.ones(3), rng.normal(size=size)

    def loss(rate, bias):
        x = settle(lambda x, p: jnp.tanh(p[0] * (rotation @ x) + p[1]), start, (rate, bias))
        return (x**2).sum()

    def loss_in_python(rate, bias):
        x = start
        for _ in range(400):
            x = np.tanh(rate * (rotation @ x) + bias)
        return (x**2).sum()

    losses = jax.vmap(loss, (0, None))
    expected = difference(lambda p: in_python(loss_in_python, (0, None))(*p), point, direction)
    assert_close(jax.jit(lambda *p: jax.jvp(losses, p, direction)[1])(*point), expected, rtol=1e-6)
    slopes = jax.jit(jax.grad(lambda *p: losses(*p).sum(), (0, 1)))(*point)
    assert_close(slopes[0].sum() + slopes[1] @ direction[1], expected.sum(), rtol=1e-6)
    slope = jax.jit(jax.grad(loss))
    assert_close(jax.vmap(slope, (0, None))(rates, bias), slopes[0])
    assert_close(by_lane(lambda rate: slope(rate, bias), rates), slopes[0])


def test_a_complex_map_need_not_be_holomorphic():
    @jax.jit
    @jax.value_and_grad
    def size(p):
        return abs(settle(lambda z, p: 0.4j * jnp.conj(z) + 0.1 * z * z + p * (1 + 1j), 0j, p))

    assert_close(size(0.3)[1], difference(size, 0.3, 1.0)[0], rtol=1e-6)


@pytest.mark.parametrize("size", [1, DENSE_LIMIT + 1])
def test_a_failed_linear_solve_gives_nan(size):
    def f(p):
        return settle(lambda x, p: x + p, np.ones(size), p, cap=5)

    assert np.isnan(jax.jit(jax.grad(lambda p: f(p).sum()))(0.0))
    assert np.isnan(jax.jit(jax.jacfwd(f))(0.0)).all()


def test_memory_does_not_depend_on_the_cap():
    def memory(cap):
        slope = jax.grad(lambda p: settle(lambda x, p: jnp.cos(x) * p, np.ones(50), p, cap).sum())
        return jax.jit(slope).lower(0.5).compile().memory_analysis().temp_size_in_bytes

    assert memory(10**6) == memory(100)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_system_that_is_singular_but_for_rounding_gives_nan(dtype):
    def markov(p, x, _):
        return jnp.array([[1 - p, 0.3, 0.1], [p, 0.6, 0.2], [0, 0.1, 0.7]], dtype) @ x, False

    def f(p):
        return iterate(markov, [p], [np.array([1, 0, 0], dtype)], limit=200, by=fixed_point).carry[
            0
        ]

    assert np.isnan(jax.jit(lambda p: (jax.jacfwd(f)(p), jax.jacrev(f)(p)))(dtype(0.2))).all()


def test_unknowns_in_very_different_units_are_not_taken_for_singular():
    matrix, units = np.array([[0.5, 0.2e12], [0.2e-12, 0.5]]), np.array([1e6, 1e-6])
    slope = jax.jacfwd(lambda p: settle(lambda x, p: matrix @ x + p * units, np.zeros(2), p, 200))
    assert_close(jax.jit(slope)(1.0), units / 0.3)


def test_with_no_test_of_failure_only_a_near_fixed_point_has_a_derivative_and_no_history_has():
    def f(rate):
        def step(rate, x, _):
            return rate * x + 1, x, False

        return iterate(step, [rate], [0.0], limit=60, by=fixed_point).results

    by_carry, by_history = jax.jit(jax.vmap(jax.jacfwd(f)))(np.array([0.5, 0.99]))
    np.testing.assert_allclose(by_carry, [4, np.nan])
    assert np.isnan(by_history).all()
