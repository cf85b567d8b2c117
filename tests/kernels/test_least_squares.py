import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import least_squares

import jaxplan as jp
from jaxplan_kernels import levenberg_marquardt

pytestmark = pytest.mark.usefixtures("x64")


def graph(residuals, **options):
    g = jp.Graph()
    x0, args = g.input("x0"), g.input("args", default=())
    g.output(fit=levenberg_marquardt(g, lambda x: g.call(residuals, x, args), x0, **options))
    return g


def fitter(residuals, **options):
    program = jp.compile(graph(residuals, **options))
    return lambda x0, *args: program(x0=x0, args=args)["fit"]


def linear(x, args):
    return args[0] @ x - args[1]


def rosenbrock(x, args):
    return 10 * (x["b"] - x["a"] ** 2), 1 - x["a"]


fit_linear = fitter(linear)


@settings(max_examples=20)
@given(st.integers(0, 2**31))
def test_a_linear_fit_matches_lstsq_in_any_units(seed):
    rng = np.random.default_rng(seed)
    matrix, target, units = rng.normal(size=(8, 3)), rng.normal(size=8), 10 ** rng.uniform(-9, 9, 3)
    expected, loss, *_ = np.linalg.lstsq(matrix, target)
    fit = fit_linear(np.zeros(3), matrix * units, target)
    assert fit.status == jp.Status.DONE
    assert_allclose(fit.x * units, expected, atol=1e-7)
    assert_allclose(fit.loss, loss[0], rtol=1e-12)


def test_a_start_on_the_floor_of_a_narrow_valley_still_moves():
    matrix = np.zeros((8, 3))
    matrix[:3] = [[1, 1, 0], [0, 1e-9, 0], [0, 0, 1]]
    fit = fit_linear(np.array([2.0, 0.0, 1.0]), matrix, matrix @ np.ones(3))
    assert_allclose(fit.x, 1, rtol=1e-5)


def test_large_residuals_do_not_hide_the_last_digits():
    # As in NIST's Wampler3. A sixth difference is orthogonal to each quintic, so the answer is 1.
    matrix = np.vander(np.arange(21.0), 6)
    noise = np.convolve(np.random.default_rng(0).integers(-99, 99, 15), [1, -6, 15, -20, 15, -6, 1])
    for start in (0.0, 10.0):
        fit = fit_linear(np.full(6, start), matrix, matrix.sum(axis=1) + noise)
        assert fit.status == jp.Status.DONE
        assert_allclose(fit.x, 1, rtol=1e-8)


def test_brown_and_denniss_function_ends_as_low_as_minpack_leaves_it():
    t, start = np.arange(1, 21) / 5, np.array([25.0, 5, -5, -1])

    def residuals(x, _=()):
        return (x[0] + t * x[1] - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2

    fit = fitter(residuals)(start)
    minpack = least_squares(residuals, start, method="lm", xtol=1e-15, ftol=1e-15, max_nfev=10**4)
    assert fit.status == jp.Status.DONE
    assert fit.loss <= 2 * minpack.cost * (1 + 1e-14)


def test_parameters_that_the_residuals_cannot_tell_apart_or_ignore_do_no_harm():
    fit = fitter(lambda x, _: x[0] + x[1] - 4)(np.array([1.0, 1.0, 7.0]))
    assert fit.status == jp.Status.DONE
    assert_allclose(fit.x, [2, 2, 7], rtol=1e-8)


def test_pytrees_on_lanes_agree_with_the_reference_executor():
    starts = {"a": np.array([-1.2, 1.0, 3.0]), "b": np.array([1.0, 1.0, -2.0])}
    fits = jax.vmap(fitter(rosenbrock))(starts)
    reference = jp.Executor().execute(graph(rosenbrock), {"x0": {"a": -1.2, "b": 1}})["fit"]
    assert_allclose([fits.x["a"], fits.x["b"]], 1, rtol=1e-9)
    assert_allclose(reference.x["a"], fits.x["a"][0], rtol=1e-12)
    assert fits.iterations[:2].tolist() == [reference.iterations, 1]


def test_a_loose_tolerance_in_float32_does_not_stop_at_the_first_damped_step():
    with jax.enable_x64(False):
        fit = fitter(lambda x, _: x - 1, rtol=1e-2)(1.2)
    assert fit.x.dtype == np.float32
    assert_allclose(fit.x, 1, rtol=2e-2)


def test_nan_is_a_rejected_step_and_only_a_dead_end_is_reported():
    def root(x, args):
        return jnp.where(x > args[0], jnp.log(x) + 20, jnp.nan)

    starts, walls = np.array([9.0, -1.0, 9.0]), np.array([0.0, 0.0, 2.0])
    fits = jax.vmap(fitter(root))(starts, walls)
    assert fits.status.tolist() == [jp.Status.DONE, jp.Status.NAN, jp.Status.NAN]
    assert_allclose(fits.x, [np.exp(-20), -1, 2], rtol=1e-7)
    assert (fits.loss[1], fits.iterations[1]) == (np.inf, 1)


def test_the_cap_keeps_the_best_point_so_far():
    fit = fitter(rosenbrock, max_iterations=5)({"a": -1.2, "b": 1.0})
    assert (fit.status, fit.iterations) == (jp.Status.CAPPED, 5)
    assert fit.loss < 24.2
    assert_allclose(fit.loss, np.sum(np.square(rosenbrock(fit.x, ()))))


def test_the_derivatives_of_a_fit_in_its_data_match_finite_differences():
    fit = fitter(lambda x, args: x[0] * jnp.exp(-x[1] * np.arange(4.0)) - args[0])

    def found(ys):
        best = fit(np.array([2.0, 0.4]), ys)
        return jnp.append(best.x, best.loss)

    ys, slope = np.array([2.0, 1.6, 0.4, 0.7]), jax.jit(lambda *at: jax.jvp(found, at[:1], at[1:]))
    for step in 1e-4 * np.eye(4):
        ahead, behind = slope(ys + step, step)[0], slope(ys - step, step)[0]
        assert_allclose(slope(ys, step)[1], (ahead - behind) / 2, rtol=1e-6)


def test_the_derivative_is_the_optimums_from_its_answer_past_nan_and_beside_an_idle_parameter():
    fit = fitter(lambda x, args: jnp.log(x[0]) + jnp.array([args[0], 0]))

    def found(start, p):
        best = fit(jnp.array([start, 7.0]), p)
        return jnp.append(best.x, best.loss)

    slopes = jax.vmap(jax.jacrev(found, 1), (0, None))(np.array([np.exp(-20), 9.0]), 40.0)
    assert_allclose(slopes, [[-np.exp(-20) / 2, 0, 40]] * 2, rtol=1e-6)


def test_complex_residuals_are_refused():
    with pytest.raises(jp.KernelExecutionFailed, match="complex128"):
        fitter(lambda x, _: 1j * x)(1.0)


def test_no_short_step_downhill_helps_a_fit_that_is_done_from_a_wild_start():
    t = np.arange(1.0, 11)
    observed = 5 * np.exp(-0.3 * t) + 1 + np.sin(9 * t) / 100

    def residuals(x, _=()):  # In logarithms, where each parameter has a plateau.
        height, rate, level = jnp.exp(x)
        return height * jnp.exp(-rate * t) + level - observed

    def loss(x):
        return jnp.sum(residuals(x) ** 2)

    def lowest_nearby(x):
        slope = jax.grad(loss)(x)
        ways = jnp.vstack([jnp.diag(jnp.sign(slope)), slope / abs(slope).max()])
        steps = jnp.concatenate([size * ways for size in 10.0 ** np.arange(-8, 0)])
        return jnp.nanmin(jax.vmap(loss)(x - steps))

    fits = jax.vmap(fitter(residuals))(np.random.default_rng(0).normal(0, 4, (200, 3)))
    is_done = fits.status == jp.Status.DONE
    assert is_done.mean() > 0.9
    lowest = jax.jit(jax.vmap(lowest_nearby))(fits.x)
    assert (lowest >= fits.loss * (1 - 1e-10))[is_done].all()
