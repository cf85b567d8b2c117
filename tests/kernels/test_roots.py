import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxplan as jp
from jaxplan_kernels import fixed_point, newton

pytestmark = pytest.mark.usefixtures("x64")


def graph(solver, function, **options):
    g = jp.Graph()
    x0, p = g.input("x0"), g.input("p")
    solution = solver(g, lambda x: g.call(function, x, p), x0, **options)
    g.output(x=solution.x, status=solution.status, iterations=solution.iterations)
    return g


def kepler(anomaly, p):
    return anomaly - p[0] * jnp.sin(anomaly) - p[1]


def attraction(x, p):
    return {"a": jnp.cos(p * x["b"]) / 2, "b": x["a"] / 2 + p}


solve_kepler = jp.compile(graph(newton, kepler))


@given(st.floats(0, 0.99), st.floats(-3, 3), st.floats(-20, 20))
def test_newton_solves_keplers_equation_from_afar(eccentricity, anomaly, start):
    p = np.array([eccentricity, anomaly - eccentricity * np.sin(anomaly)])
    found = solve_kepler(x0=start, p=p)
    assert found["status"] == jp.Status.DONE
    assert_allclose(found["x"], anomaly, atol=1e-12)


def test_newton_backs_away_from_nan_and_reports_each_way_to_fail():
    def function(x, p):
        return jnp.select([p == 0, p == 1], [jnp.log(jnp.where(p == 0, x, 1)), x**2 + 1], x**2)

    program = jp.compile(graph(newton, function, on_cap="ignore"))
    found = jax.vmap(program)(x0=np.array([50.0, -1, 0.7, 0]), p=np.array([0, 0, 1, 2]))
    assert [jp.Status(s).name for s in found["status"].tolist()] == [
        "DONE",
        "NAN",
        "CAPPED",
        "DONE",
    ]
    assert_allclose(np.array(found["x"])[[0, 3]], [1, 0], rtol=1e-14)
    assert found["iterations"][1] == 1


@pytest.mark.parametrize(
    ("solver", "function", "inputs"),
    [
        (newton, kepler, {"x0": 2.0, "p": np.array([0.6, 1.0])}),
        (fixed_point, attraction, {"x0": {"a": 0.0, "b": 0.0}, "p": 0.8}),
    ],
)
def test_values_match_the_reference_and_gradients_match_differences(solver, function, inputs):
    g = graph(solver, function)
    program = jp.compile(g)
    found, reference = program(**inputs), jp.Executor().execute(g, inputs)
    assert_allclose(jax.tree.leaves(found), jax.tree.leaves(reference), rtol=1e-12)
    jp.testing.assert_gradients(program, inputs)


def test_a_solver_started_at_its_answer_has_the_answers_derivatives():
    halving = jp.compile(graph(fixed_point, lambda x, p: x / 2 + p))
    assert jax.grad(lambda p: halving(x0=2.0, p=p)["x"])(1.0) == 2
    root = jp.compile(graph(newton, lambda x, p: x**2 - p))
    assert_allclose(jax.hessian(lambda p: root(x0=2.0, p=p)["x"])(4.0), -1 / 32, rtol=1e-12)


def test_newton_needs_as_many_residuals_as_unknowns():
    with pytest.raises(jp.KernelExecutionFailed, match="2 residuals for 1 unknowns"):
        jp.compile(graph(newton, lambda x, p: (x, x)))(x0=1.0, p=None)
