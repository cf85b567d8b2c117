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


def table(solver, functions):
    """Solves any of `functions(x, a, b)`, by name, in one program."""

    def function(x, p):
        return jax.lax.switch(p[0], list(functions.values()), x, *p[1:])

    program = jp.compile(graph(solver, function))

    def solve(name, x0, a=0.0, b=0.0):
        found = program(x0=x0, p=(np.int32(list(functions).index(name)), float(a), float(b)))
        return jp.Status(int(found["status"])).name, found["x"], found["iterations"]

    return solve


find_root = table(
    newton,
    {
        "square": lambda x, a, b: x**2 - a,
        "exp": lambda x, a, b: jnp.exp(a * (x - b)) + 1,
        "decay": lambda x, a, b: jnp.exp(-x),
        "wave": lambda x, a, b: jnp.sin(a * x) + 2,
        "vee": lambda x, a, b: abs(a * x) + 1,
        "triple": lambda x, a, b: (x - a) ** 3,
        "log": lambda x, a, b: jnp.log(x),
    },
)
iterate = table(fixed_point, {"line": lambda x, a, b: a * x + b, "sin": lambda x, a, b: jnp.sin(x)})


@pytest.mark.parametrize(
    ("problem", "root", "rtol"),
    [
        (("square", 1e-3, 1e-14), 1e-7, 1e-14),
        (("square", 1.0, 1e-60), 1e-30, 1e-14),
        (("square", 1.0, 1e60), 1e30, 1e-14),
        (("square", 0.0, 0.0), 0, 0),
        (("triple", 1.0, 1e-9), 1e-9, 1.5e-8),
        (("log", 50.0), 1, 1e-14),  # Its first step leaves the domain.
    ],
)
def test_newton_meets_its_tolerance_at_any_scale(problem, root, rtol):
    status, x, _ = find_root(*problem)
    assert status == "DONE"
    assert_allclose(x, root, rtol=rtol)


@pytest.mark.parametrize(
    "problem",
    [
        ("square", 0.7, -1),
        ("square", 1.0, -1e-20),
        ("exp", 0.0, 1e4),
        ("exp", 1.0, 1e10, 1),
        ("decay", 0.0),
        ("wave", 1.0, 1e9),
        ("vee", 1.0, 1e20),
    ],
)
def test_newtons_short_steps_do_not_pass_for_a_root(problem):
    assert find_root(*problem)[0] == "CAPPED"


def test_newton_stops_at_once_if_its_start_is_not_finite():
    assert find_root("log", -1.0)[::2] == ("NAN", 1)


@pytest.mark.parametrize("rate", [-0.99, 0.5, 0.99])
@pytest.mark.parametrize("limit", [1e-20, 1, 1e20])
def test_a_fixed_point_is_within_its_tolerance_at_any_scale(rate, limit):
    status, x, _ = iterate("line", 0.9 * limit, rate, (1 - rate) * limit)
    assert status == "DONE"
    assert_allclose(x, limit, rtol=np.finfo(float).eps ** 0.75)


def test_an_iteration_that_only_moves_slowly_is_not_done():
    slow = [("line", 0.9, 0.9999, 1e-4), ("line", 1.0, 1, 1e-13), ("line", 1e-15, -1), ("sin", 1.0)]
    assert [iterate(*problem)[0] for problem in slow] == ["CAPPED"] * 4
    with jax.enable_x64(False):
        assert iterate(*slow[0])[0] == "CAPPED"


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
