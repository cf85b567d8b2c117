import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose

import jaxplan as jp
from jaxplan_kernels import minimize

pytestmark = pytest.mark.usefixtures("x64")


def rosenbrock(a, x):
    return (a - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2


def test_descent_follows_its_closed_form_and_is_differentiable_in_its_rate():
    g = jp.Graph()
    settings = {"learning_rate": g.input("rate")}
    found = minimize(g, lambda x: x**2 / 2, g.input("x0"), optax.sgd, settings, max_iterations=4)
    g.output(found=found)
    program, inputs = jp.compile(g), {"rate": 0.25, "x0": 2.0}
    for found in (program(**inputs)["found"], jp.Executor().execute(g, inputs)["found"]):
        assert (found.status, found.iterations) == (jp.Status.DONE, 4)
        assert_allclose([*found.losses, found.loss], 2 * 0.75 ** (2 * np.arange(5)))
    jp.testing.assert_gradients(program, inputs)


def test_a_budget_is_done_unless_the_loss_diverges():
    g = jp.Graph()
    found = minimize(g, lambda x: (x - 3) ** 2, 0.0, optax.sgd, {"learning_rate": g.input("rate")})
    g.output(status=found.status)
    expected = {1e-6: "DONE", 0.1: "DONE", 1.001: "CAPPED", 1.01: "CAPPED", 3.0: "NAN"}
    statuses = jax.vmap(jp.compile(g))(rate=np.array(list(expected)))["status"]
    assert [jp.Status(status).name for status in statuses.tolist()] == list(expected.values())


def test_lbfgs_finds_a_minimum_that_has_the_minimums_derivative():
    g = jp.Graph()
    loss, start = Partial(rosenbrock, g.input("a")), np.array([-1.2, 1.0])
    found = minimize(g, loss, start, optax.lbfgs(), gtol=1e-10, gradient="implicit")
    g.output(x=found.x)
    program = jp.compile(g)
    x, pull = jax.vjp(lambda a: program(a=a)["x"], 1.5)
    assert_allclose(x, [1.5, 2.25], rtol=1e-9)
    assert_allclose(pull(np.array([1.0, 1.0])), 1 + 3, rtol=1e-8)


def test_a_faint_loss_in_float32_keeps_its_implicit_derivative():
    g = jp.Graph()
    a = g.input("a")
    found = minimize(
        g,
        lambda x: 1e-9 * (x - a**2) ** 2,
        0.0,
        optax.sgd(4e8),
        max_iterations=25,
        gradient="implicit",
    )
    g.output(x=found.x)
    with jax.enable_x64(False):
        assert_allclose(jax.grad(lambda a: jp.compile(g)(a=a)["x"])(3.0), 6, rtol=1e-5)
    jp.testing.assert_gradients(jp.compile(g), {"a": 3.0})


def test_a_module_with_static_and_complex_leaves_trains_on_lanes():
    class Model(eqx.Module):
        weight: jax.Array
        function: object = jnp.abs

    g = jp.Graph()

    def loss(model):
        return g.call(lambda model: model.function(model.weight - 1j) ** 2, model)

    settings = {"learning_rate": g.input("rate")}
    found = minimize(g, loss, Model(jnp.array(2 + 0j)), optax.sgd, settings, gtol=1e-9)
    g.output(weight=found.x.weight, status=found.status)
    lanes = jax.vmap(jp.compile(g))(rate=np.array([0.25, 1e-6, 1e3]))
    assert lanes["status"].tolist() == [jp.Status.DONE, jp.Status.CAPPED, jp.Status.NAN]
    assert_allclose(lanes["weight"][0], 1j, atol=1e-9)


def test_a_line_search_on_a_body_says_what_to_pass():
    g = jp.Graph()
    g.output(x=minimize(g, lambda x: x**2, 1.0, optax.lbfgs()).x)
    with pytest.raises(jp.KernelExecutionFailed, match="Partial"):
        jp.compile(g)()


def test_settings_for_an_optimiser_that_is_already_made_are_refused():
    with pytest.raises(jp.GraphError, match="a function and its settings"):
        minimize(jp.Graph(), abs, 1.0, optax.sgd(0.1), {"learning_rate": 0.2})
