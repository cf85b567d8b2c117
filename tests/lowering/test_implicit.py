"""Lowering `gradient="implicit"`. The linear solves are tested in `tests/control`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan as jp
from tests.support import assert_close, compiled, program_and_oracle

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


def test_a_parameter_passed_through_the_carry_keeps_its_derivative():
    def build(g, p):
        return g.loop(lambda c: (c[0] / 2 + c[1], c[1]), (0.0, p), 60, gradient="implicit").carry[0]

    for f in program_and_oracle(build, "p"):
        assert jax.grad(f)(3.0) == 2


def test_using_the_history_of_a_fixed_point_is_diagnosed_as_a_blocked_gradient():
    g = jp.Graph()
    p = g.input("p")
    loop = g.loop(lambda x: jp.Next(x / 2 + p, record=x), 0.0, 9, gradient="implicit", id="fix")
    g.output(history=loop.history)
    assert [(d.kind, d.node) for d in jp.compile(g).diagnostics] == [("blocked_gradient", "fix")]


def test_a_fixed_point_has_a_second_derivative_on_lanes():
    root = compiled(settle(lambda x, a: (x + a / x) / 2), "x", "a")
    second = jax.jit(jax.vmap(jax.hessian(root, 1), (None, 0)))
    assert_close(second(1.0, np.array([4.0, 1.0])), np.array([-1 / 32, -1 / 4]))
