import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxplan as jp
from jaxplan_kernels import conjugate_gradients

pytestmark = pytest.mark.usefixtures("x64")


def product(x, matrix):
    return (matrix + matrix.T) @ x / 2


def graph(**options):
    g = jp.Graph()
    solution = conjugate_gradients(g, product, g.input("b"), g.input("matrix"), **options)
    g.output(x=solution.x, status=solution.status, iterations=solution.iterations)
    return g


solve = jp.compile(graph())
DIAGONAL = np.diag([1.0, 2, 3, 4, 5])


@given(st.integers(0, 2**31), st.sampled_from([0, 1e-200, 1, 1e200]))
def test_a_definite_system_of_any_scale_matches_a_dense_solve(seed, scale):
    rng = np.random.default_rng(seed)
    root, b = rng.normal(size=(9, 5)), scale * rng.normal(size=5)
    found = solve(b=b, matrix=root.T @ root)
    assert found["status"] == jp.Status.DONE
    assert found["iterations"] <= 7
    assert_allclose(found["x"], np.linalg.solve(root.T @ root, b), rtol=0, atol=1e-9 * scale)


def test_a_matrix_that_is_not_definite_gives_nan_at_once():
    found = solve(b=np.ones(5), matrix=-DIAGONAL)
    assert (found["status"], found["iterations"]) == (jp.Status.NAN, 1)


def test_an_exact_preconditioner_needs_one_pass_here_and_in_the_reference():
    g = graph(preconditioner=lambda r, matrix: r / jnp.diag(matrix))
    inputs = {"b": np.ones(5), "matrix": DIAGONAL}
    for found in (jp.compile(g)(**inputs), jp.Executor().execute(g, inputs)):
        assert found["iterations"] == 1
        assert_allclose(found["x"], 1 / np.diag(DIAGONAL))


def test_gradients_match_differences():
    jp.testing.assert_gradients(solve, {"b": np.arange(1.0, 6), "matrix": DIAGONAL + 0.3})


def test_a_solve_that_ends_early_has_the_whole_derivative_or_nan():
    def jacobian(program):  # One pass solves for an eigenvector.
        return jax.jacrev(lambda b: program(b=b, matrix=DIAGONAL)["x"])(np.eye(5)[0])

    assert_allclose(jacobian(solve), np.linalg.inv(DIAGONAL), atol=1e-14)
    short = jp.compile(graph(max_iterations=2))
    assert np.isnan(jax.grad(lambda b: short(b=b, matrix=DIAGONAL)["x"].sum())(np.eye(5)[0])).all()


def test_float32_has_the_dense_solves_gradient_on_a_poisson_matrix():
    matrix = 2 * np.eye(400) - np.eye(400, k=1) - np.eye(400, k=-1)
    b = np.random.default_rng(0).normal(size=400)

    def squares(b):
        found = solve(b=b, matrix=matrix)
        return jnp.sum(found["x"] ** 2) / 2, found["status"]

    with jax.enable_x64(False):
        slope, status = jax.grad(squares, has_aux=True)(b.astype(np.float32))
    exact = np.linalg.solve(matrix, np.linalg.solve(matrix, b))
    assert status == jp.Status.DONE
    assert_allclose(slope, exact, rtol=0, atol=1e-4 * abs(exact).max())
