import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxplan as jp
from jaxplan_kernels import hamiltonian_monte_carlo

pytestmark = pytest.mark.usefixtures("x64")


def graph(log_density, **options):
    g = jp.Graph()
    g.output(
        chain=hamiltonian_monte_carlo(g, lambda x: g.call(log_density, x), g.input("x0"), **options)
    )
    return g


def test_a_dense_metric_learns_a_thin_gaussian_in_wild_units():
    root = np.array([[1e-2, 0], [99, 14]])

    def log_density(x):
        return -jnp.sum((np.linalg.inv(root) @ (x - 1)) ** 2) / 2

    chain = jp.compile(graph(log_density, dense=True, draws=8000))(x0=np.zeros(2))["chain"]
    white = np.linalg.solve(root, np.transpose(chain.draws) - 1)
    assert_allclose(white.mean(axis=1), 0, atol=0.06)
    assert_allclose(np.cov(white), np.eye(2), atol=0.08)
    assert chain.step_size > 0.5  # With no metric, or a diagonal one, it would be under 0.3.
    assert 0.75 < chain.acceptance < 0.97
    assert chain.divergences == 0


def test_float32_chains_on_lanes_keep_to_the_support_and_a_bad_start_gives_nan():
    def gamma(x):  # Of shape 3, and so of mean and variance 3. It is NaN below 0.
        return 2 * jnp.log(x["value"]) - x["value"]

    program = jp.compile(graph(gamma, draws=8000, warmup=200))
    with jax.enable_x64(False):
        starts = {"value": np.array([1.0, 1.0, -1.0])}
        chains = jax.vmap(program)(x0=starts, seed=np.arange(3))["chain"]
    first, second, bad = np.array(chains.draws["value"])
    assert first.dtype == np.float32
    assert_allclose([first.mean(), second.mean()], 3, rtol=0.04)
    assert_allclose([first.var(), second.var()], 3, rtol=0.12)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.06
    assert first.min() > 0 < chains.divergences[0]
    assert np.isnan(bad).all()


def test_the_reference_executor_draws_the_same_chain():
    g = graph(lambda x: -(x**2), draws=3, warmup=0, step_size=0.9)
    found, reference = (
        jp.compile(g)(x0=1.0)["chain"],
        jp.Executor().execute(g, {"x0": 1.0})["chain"],
    )
    assert_allclose(found.draws, reference.draws, rtol=1e-12)
    assert found.step_size == 0.9
    assert np.ptp(found.draws) > 0


def test_no_draws_is_refused():
    with pytest.raises(jp.GraphError, match="draws=0"):
        graph(abs, draws=0)
