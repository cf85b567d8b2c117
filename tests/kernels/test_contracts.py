"""What every solver promises."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxplan as jp
import jaxplan_kernels as solvers

pytestmark = pytest.mark.usefixtures("x64", "in_xla")


def square(t, y, args):
    return y**2


def cubic(x):
    return x**3 - 8


UNFINISHED = {
    "fixed steps": lambda g, x: solvers.runge_kutta(g, square, x, [0.0, 9.0], steps=20),
    "adaptive steps": lambda g, x: solvers.adaptive_runge_kutta(g, square, x, [0.0, 9.0]),
    "newton": lambda g, x: solvers.newton(g, cubic, x, max_iterations=2),
    "fixed point": lambda g, x: solvers.fixed_point(g, lambda x: x + 1, x),
    "fit": lambda g, x: solvers.levenberg_marquardt(g, cubic, x, max_iterations=2),
    "linear": lambda g, x: solvers.conjugate_gradients(g, lambda x, _: -x, x),
    "descent": lambda g, x: solvers.minimize(g, lambda x: x * x, x, optax.sgd(1.01)),
}


def answer(result):
    return result.ys if isinstance(result, solvers.ODESolution) else result.x


@pytest.mark.parametrize("name", UNFINISHED)
def test_an_unfinished_solve_raises_if_its_status_is_not_used(name):
    g = jp.Graph()
    g.output(x=answer(UNFINISHED[name](g, g.input("x"))))
    with pytest.raises(jp.LoopError):
        jp.compile(g)(x=np.array(1.0))


def test_an_unfinished_solve_at_a_rejected_point_neither_raises_nor_is_reported():
    g = jp.Graph()

    def miss(y0):  # The first step, to about 2.4, is past the 1 from which y blows up.
        return solvers.adaptive_runge_kutta(g, square, y0, [0.0, 1.0]).ys[1] - 3

    g.output(x=solvers.newton(g, miss, 0.1).x)
    run = jp.compile(g).run({})
    assert_allclose(run.outputs["x"], 0.75, rtol=1e-5)
    assert not run.capped


def test_every_product_asks_for_full_precision():
    g = jp.Graph()
    x = g.input("x")
    chain = solvers.hamiltonian_monte_carlo(g, lambda x: -g.call(jnp.sum, x * x), x, dense=True)
    linear = solvers.conjugate_gradients(g, lambda v, a: a @ v, x, np.eye(3))
    fit, root = solvers.levenberg_marquardt(g, cubic, x), solvers.newton(g, cubic, x)
    g.output(x=(chain.draws, linear.x, fit.x, root.x))
    text = jax.jit(jp.compile(g)).lower(x=np.ones(3)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert len(products) > 10
    assert [line for line in products if "HIGHEST" not in line] == []
