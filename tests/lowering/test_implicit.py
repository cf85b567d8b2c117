import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan as jp
from tests.support import assert_close, by_lane, compiled, difference, program_and_oracle

pytestmark = pytest.mark.usefixtures("x64")


def settle(update, cap=None):
    """A builder for the fixed point of `update(x, p)`. It carries a norm that may end at 0."""

    def build(g, x, p):
        def body(carry):
            x = g.call(update, carry[0], p)
            change = g.call(jnp.linalg.norm, x - carry[0])
            return jp.Next((x, change), until=change < 1e-13)

        return g.loop(body, (x, 1.0), cap, gradient="implicit").carry[0]

    return build


def test_a_loop_started_at_its_fixed_point_has_the_fixed_points_derivative():
    for f in program_and_oracle(settle(lambda x, p: x / 2 + p), "x", "p"):
        assert jax.grad(f, (0, 1))(6.0, 3.0) == (0, 2)
        assert jax.jacfwd(f, 1)(6.0, 3.0) == 2


def test_second_derivatives_are_those_of_the_fixed_point():
    root = compiled(settle(lambda x, a: (x + a / x) / 2), "x", "a")
    for second in (jax.hessian(root, 1), jax.grad(jax.grad(root, 1), 1)):
        assert second(1.0, 4.0) == pytest.approx(-1 / 32)


@pytest.mark.parametrize("size", [3, 200])
def test_both_modes_match_differences_alone_and_on_lanes(size):
    rng = np.random.default_rng(0)
    rotation, x = np.linalg.qr(rng.normal(size=(size, size)))[0], np.zeros(size)
    f = compiled(settle(lambda x, p: jnp.tanh(p[0] * rotation @ x + p[1])), "x", "p")
    rates, bias = np.array([0.2, 0.9, 0.6]), rng.normal(size=size) / 9

    def losses(point):
        return jax.vmap(lambda rate: jnp.sum(f(x, (rate, point[1])) ** 2))(point[0])

    direction = (np.ones(3), rng.normal(size=size))
    expected = difference(losses, (rates, bias), direction)
    assert_close(jax.jvp(losses, ((rates, bias),), (direction,))[1], expected, rtol=1e-6)
    slopes = jax.grad(lambda point: losses(point).sum())((rates, bias))
    assert_close(slopes[0].sum() + slopes[1] @ direction[1], expected.sum(), rtol=1e-6)
    slope = jax.grad(lambda rate: jnp.sum(f(x, (rate, bias)) ** 2))
    assert_close(jax.vmap(slope)(rates), slopes[0])
    assert_close(by_lane(slope, rates), slopes[0])


def test_a_complex_map_need_not_be_holomorphic():
    f = compiled(settle(lambda z, p: 0.4j * jnp.conj(z) + 0.1 * z * z + p * (1 + 1j)), "z", "p")

    def size(p):
        return abs(f(0j, p))

    assert_close(jax.grad(size)(0.3), difference(size, 0.3, 1.0), rtol=1e-6)


def test_a_parameter_passed_through_the_carry_keeps_its_derivative():
    def build(g, p):
        return g.loop(lambda c: (c[0] / 2 + c[1], c[1]), (0.0, p), 60, gradient="implicit").carry[0]

    for f in program_and_oracle(build, "p"):
        assert jax.grad(f)(3.0) == 2


@pytest.mark.parametrize("size", [1, 200])
def test_a_failed_linear_solve_gives_nan(size):
    f = compiled(settle(lambda x, p: x + p, cap=5), "x", "p")
    assert np.isnan(jax.grad(lambda p: f(np.ones(size), p).sum())(0.0))
    assert np.isnan(jax.jacfwd(f, 1)(np.ones(size), 0.0)).all()


def test_memory_does_not_depend_on_the_cap():
    def memory(cap):
        f = compiled(settle(lambda x, p: jnp.cos(x) * p, cap), "x", "p")
        lowered = jax.jit(jax.grad(lambda p: f(np.ones(50), p).sum())).lower(0.5)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert memory(10**6) == memory(100)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_system_that_is_singular_but_for_rounding_gives_nan(dtype):
    def markov(x, p):
        return jnp.array([[1 - p, 0.3, 0.1], [p, 0.6, 0.2], [0, 0.1, 0.7]], dtype) @ x

    def build(g, p):
        start = np.array([1, 0, 0], dtype)
        return g.loop(lambda x: g.call(markov, x, p), start, 200, gradient="implicit").carry

    for jacobian in (jax.jacfwd, jax.jacrev):
        assert np.isnan(jacobian(compiled(build, "p"))(dtype(0.2))).all()


def test_unknowns_in_very_different_units_are_not_taken_for_singular():
    matrix = np.array([[0.5, 0.2e12], [0.2e-12, 0.5]])
    f = compiled(settle(lambda x, p: matrix @ x + p * np.array([1e6, 1e-6]), 200), "x", "p")
    assert_close(jax.jacfwd(f, 1)(np.zeros(2), 1.0), np.array([1e6, 1e-6]) / 0.3)


def test_using_the_history_of_a_fixed_point_is_diagnosed_as_a_blocked_gradient():
    g = jp.Graph()
    p = g.input("p")
    loop = g.loop(lambda x: jp.Next(x / 2 + p, record=x), 0.0, 9, gradient="implicit", id="fix")
    g.output(history=loop.history)
    assert [(d.kind, d.node) for d in jp.compile(g).diagnostics] == [("blocked_gradient", "fix")]
