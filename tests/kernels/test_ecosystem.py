"""Other libraries' solvers are JAX functions, and so kernels. The orbits have Diffrax's."""

import blackjax
import jax.numpy as jnp
import numpy as np
import optimistix
import pytest
from numpy.testing import assert_allclose

import jaxplan as jp

pytestmark = pytest.mark.usefixtures("x64")


def test_an_optimistix_solve_keeps_its_derivative_inside_a_loop():
    def cube_root(a):
        solver = optimistix.Newton(rtol=1e-12, atol=1e-12)
        return optimistix.root_find(lambda x, a: x**3 - a, solver, jnp.ones(()), a).value

    g = jp.Graph()
    twice = g.value_and_grad(lambda a: g.loop(lambda x: g.call(cube_root, x), a, 2).carry, 512.0)
    g.output(twice=twice)
    assert_allclose(jp.compile(g)()["twice"], [2, 2 / 512 / 9], rtol=1e-10)


def test_a_blackjax_step_is_a_loops_body_with_chains_as_lanes():
    sampler = blackjax.mala(lambda x: -jnp.sum((x - 3) ** 2) / 8, 3.0)
    g = jp.Graph()

    def step(state):
        state = g.call(sampler.step, g.key(), state)[0]
        return jp.Next(state, record=state.position)

    def chain(x0):
        return g.loop(step, g.call(sampler.init, x0), 4000).history

    g.output(draws=g.map(chain, np.full(4, 3.0)))
    draws = np.array(jp.compile(g)()["draws"])
    assert_allclose([draws.mean(), draws.std()], [3, 2], rtol=0.04)
    assert len(set(draws[:, -1])) == 4
