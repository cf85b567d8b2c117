import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

import jaxplan as jp
from jaxplan_kernels import adaptive_runge_kutta, runge_kutta

pytestmark = pytest.mark.usefixtures("x64")


def graph(field, solve=adaptive_runge_kutta, **options):
    g = jp.Graph()
    y0, ts, args = g.input("y0"), g.input("ts"), g.input("args", default=None)
    g.output(solution=solve(g, field, y0, ts, args, **options))
    return g


def solver(field, **options):
    program = jp.compile(graph(field, **options))
    return lambda y0, ts, args=None: program(y0=y0, ts=jnp.asarray(ts), args=args)["solution"]


def logistic(t, y, rate):
    return rate * y * (1 - y)


def exact_logistic(y0, ts, rate):
    return 1 / (1 + (1 / y0 - 1) * jnp.exp(-rate * (ts - ts[0])))


def square(t, y, args):
    return y**2


solve_logistic = solver(logistic, rtol=1e-10, atol=1e-12)


@settings(max_examples=25)
@given(st.floats(0.05, 0.95), st.lists(st.floats(-2, 2), min_size=4, max_size=4), st.floats(-2, 2))
def test_times_in_any_order_match_the_closed_form(y0, ts, rate):
    solution = solve_logistic(y0, ts, rate)
    assert solution.status == jp.Status.DONE
    assert_allclose(solution.ys, exact_logistic(y0, np.array(ts), rate), rtol=1e-6)


def test_steps_grow_as_the_fifth_root_of_the_accuracy():
    g = jp.Graph()
    tol = g.input("tol")
    solution = adaptive_runge_kutta(g, lambda t, y, _: y * jnp.cos(t), 1, [0, 30], rtol=tol, atol=0)
    g.output(end=solution.ys[1], steps=solution.steps)
    loose, tight = (jp.compile(g)(tol=tol) for tol in (1e-7, 1e-12))
    assert 7 < tight["steps"] / loose["steps"] < 12
    assert_allclose(tight["end"], np.exp(np.sin(30)), rtol=1e-10)


def test_a_pytree_state_keeps_its_structure_and_dtypes():
    def field(t, y, args):
        return {"spin": 1j * args["rate"] * y["spin"], "clock": (2 * t, -y["clock"][1])}

    y0 = {"spin": 1 + 0j, "clock": (0, np.ones(2, np.float32))}
    ts = np.array([0.0, 1.0, 2.0])
    ys = solver(field)(y0, ts, {"rate": 3.0, "label": "static"}).ys
    assert ys["clock"][1].dtype == np.float32
    assert_allclose(ys["spin"], np.exp(3j * ts), atol=1e-5)
    assert_allclose(ys["clock"][0], ts**2)
    assert_allclose(ys["clock"][1][:, 1], np.exp(-ts), rtol=1e-5)


def test_a_module_is_a_field_with_a_gradient():
    class Decay(eqx.Module):
        rate: jax.Array

        def __call__(self, t, y, args):
            return -self.rate * y

    g = jp.Graph()
    end = g.value_and_grad(
        lambda field: adaptive_runge_kutta(g, field, 1.0, [0.0, 2.0]).ys[1], Decay(jnp.array(0.5))
    )
    g.output(slope=end[1].rate)
    assert_allclose(jp.compile(g)()["slope"], -2 / np.e, rtol=1e-5)


def test_float32_is_solved_to_its_own_precision():
    with jax.enable_x64(False):
        ts = jnp.array([1900.0, 1901.0, 1910.0])
        solution = solver(logistic)(0.1, ts, 0.5)
        assert solution.ys.dtype == np.float32
        assert_allclose(solution.ys, exact_logistic(0.1, ts, 0.5), rtol=1e-5)


def test_the_reference_executor_agrees():
    g = graph(square, rtol=1e-2)
    inputs = {"y0": 0.45, "ts": np.array([0.0, 0.5, 2.0])}
    compiled, reference = jp.compile(g)(**inputs), jp.Executor().execute(g, inputs)
    assert compiled["solution"].status == reference["solution"].status
    assert_allclose(compiled["solution"].ys, reference["solution"].ys, rtol=1e-12)


@pytest.mark.parametrize(
    ("solve", "options"),
    [(adaptive_runge_kutta, {"rtol": 1e-11, "atol": 1e-13}), (runge_kutta, {"steps": 3})],
)
def test_derivatives_in_the_start_times_and_args_match_finite_differences(solve, options):
    ts = np.array([0.0, 0.2, 0.2, 0.5])  # A repeated time is a step of no length.
    program = jp.compile(graph(logistic, solve, **options))
    jp.testing.assert_gradients(program, {"y0": 0.2, "ts": ts, "args": 1.5})


def test_fixed_steps_are_of_the_fourth_order_and_agree_with_the_reference():
    coarse, fine = (graph(lambda t, y, _: y * jnp.cos(t), runge_kutta, steps=n) for n in (8, 16))
    inputs = {"y0": 1, "ts": np.array([0.0, 1.0, -0.5])}
    solutions = [jp.Executor().execute(coarse, inputs), jp.compile(fine)(**inputs)]
    errors = [abs(s["solution"].ys - np.exp(np.sin(inputs["ts"]))).max() for s in solutions]
    assert 14 < errors[0] / errors[1] < 18
    assert (solutions[1]["solution"].status, solutions[1]["solution"].steps) == (jp.Status.DONE, 32)


def test_fixed_steps_report_a_blow_up():
    solution = solver(square, solve=runge_kutta, steps=20)(1.0, [0.0, 0.5, 3.0])
    assert solution.status == jp.Status.NAN
    assert_allclose(solution.ys, [1, 2, np.inf], rtol=1e-6)


@pytest.mark.parametrize("parameters", [1, 300])  # Few and many are guarded in different ways.
def test_a_step_rejected_outside_the_domain_leaves_derivatives_finite(parameters):
    # Long steps overshoot to a negative y, where the root and its derivative are NaN.
    solve = solver(lambda t, y, rates: -rates[0] * jnp.sqrt(y) ** 2, rtol=1e-6, atol=1e-3)

    def end(y0):
        return solve(y0, [0.0, 20.0], np.ones(parameters)).ys[1]

    value, slope = jax.value_and_grad(end)(1.0)
    assert value > 0
    assert_allclose(slope, value, rtol=1e-9)  # With its steps fixed, the solution is linear in y0.


def forced(t, y, args):
    rate, level, swing = args
    return rate * (level + swing * jnp.cos(t) - y)


def exact_forced(y0, t, args):
    rate, level, swing = args
    wave = swing * rate / (1 + rate**2)
    start = (y0 - level - wave * rate) * jnp.exp(-rate * t)
    return level + wave * (rate * jnp.cos(t) + jnp.sin(t)) + start


@pytest.fixture(scope="module")
def forced_gradients():
    """The solver's gradient and the exact one, in the start and the parameters."""
    solve = solver(forced)
    ends = (lambda y0, t, args: solve(y0, [0.0, t], args).ys[1], exact_forced)
    return [jax.jit(jax.grad(end, (0, 2))) for end in ends]


@pytest.mark.parametrize(
    ("y0", "end", "args"),
    [
        (1.0, 20.0, (1.0, 1.0, 0.0)),
        (0.0, 20.0, (1.0, 0.0, 0.0)),
        (1e-9, 2.0, (1.0, 1e-9, 0.0)),
        (1.0, 20.0, (500.0, 1.0, 0.0)),
        (0.0, 200.0, (5.0, 1.0, 0.0)),
        (0.0, 10.0, (200.0, 0.0, 1.0)),
    ],
    ids=["at rest", "at rest at 0", "briefly at rest", "stiff at rest", "come to rest", "stiff"],
)
def test_derivatives_are_right_where_the_solution_shows_no_error(forced_gradients, y0, end, args):
    found, exact = (np.hstack(fn(y0, end, np.array(args))) for fn in forced_gradients)
    assert_allclose(found, exact, rtol=0, atol=2e-6)


def test_derivatives_stay_right_after_everything_has_rounded_to_rest():
    solve, ts = solver(lambda t, y, p: p[0] - p[1] * y), [*range(100), 1000]
    slope = jax.jit(jax.jacfwd(lambda p, y0: solve(y0, ts, p).ys[-1]))
    for y0 in np.arange(1.0, 20):
        for rate in (0.75, 1.5, 3):
            assert_allclose(slope(np.array([rate * y0, rate]), y0), [1 / rate, -y0 / rate], 1e-6)


def test_a_relaxation_oscillator_has_the_derivative_of_its_sensitivity_equations():
    def van_der_pol(t, y, mu):
        return jnp.array([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]])

    def with_sensitivity(t, z, mu=20):
        x, v, dx, dv = z
        pull = (1 - x**2) * (v + mu * dv) - (2 * mu * x * v + 1) * dx
        return v, mu * (1 - x**2) * v - x, dv, pull

    exact = solve_ivp(with_sensitivity, [0, 30], [2, 0, 0, 0], "DOP853", rtol=1e-10, atol=1e-12).y
    solve = solver(van_der_pol)
    y, slope = jax.jvp(lambda mu: solve(np.array([2.0, 0]), [0, 30], mu).ys[1], [20.0], [1.0])
    assert_allclose(y, exact[:2, -1], rtol=1e-6)
    assert_allclose(slope, exact[2:, -1], rtol=1e-4)


@pytest.mark.parametrize(
    ("solve", "options"), [(adaptive_runge_kutta, {}), (runge_kutta, {"steps": 2})]
)
def test_a_step_sees_only_its_own_side_of_a_jump(solve, options):
    def infusion(t, y, dose):
        return dose * ((t >= 24) & (t < 25)) - 0.1 * y

    with jax.enable_x64(False):
        solve = solver(infusion, solve=solve, **options)
        ys, slopes = jax.jvp(lambda dose: solve(0.0, np.arange(27.0), dose).ys, [100.0], [1.0])
    exact = 10 * (1 - np.exp(-0.1)) * np.array([0] * 25 + [1, np.exp(-0.1)])
    assert_allclose([ys / 100, slopes], [exact, exact], rtol=2e-6)


def test_a_lane_that_blows_up_stops_early_and_spares_the_others():
    solve, ts = solver(square, max_steps=10**6), np.array([0.0, 0.5, 2.0, 3.0])
    solution = jax.vmap(lambda y0: solve(y0, ts))(jnp.array([0.25, 1.0, np.nan]))
    assert solution.status.tolist() == [jp.Status.DONE, jp.Status.NAN, jp.Status.NAN]
    assert solution.steps.max() < 1000
    assert_allclose(solution.ys[:2], [1 / (4 - ts), [1, 2, np.nan, np.nan]], rtol=1e-4)


def test_running_out_of_steps_is_capped_and_leaves_later_times_nan():
    solution = solver(logistic, max_steps=8)(0.1, [0.0, 0.1, 500.0, 501.0], 1.0)
    assert solution.status == jp.Status.CAPPED
    assert np.isnan(solution.ys).tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    ("field", "ts", "message"),
    [
        (square, 1.0, "expected a vector"),
        (lambda t, y, _: jnp.ones(3), [0.0, 1.0], r"float64\[3\] for a state of float64\[\]"),
        (lambda t, y, _: 1j * y, [0.0, 1.0], "complex128"),
        (lambda t, y, _: (y, y), [0.0, 1.0], "must match"),
    ],
)
def test_a_malformed_problem_names_its_fault(field, ts, message):
    with pytest.raises(jp.KernelExecutionFailed, match=message):
        solver(field)(1.0, ts)


def test_a_negative_tolerance_or_no_steps_is_refused():
    with pytest.raises(jp.GraphError, match="steps=0"):
        graph(square, runge_kutta, steps=0)
    with pytest.raises(jp.GraphError, match="rtol=-1"):
        graph(square, rtol=-1)
