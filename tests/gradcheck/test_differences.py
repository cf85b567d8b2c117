import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from jaxplan.gradcheck.differences import DifferenceState, judge

SMOOTH = {
    "sin": (np.sin, np.cos),
    "log": (np.log, np.reciprocal),
    "offset": (lambda x: 1e4 + np.log1p(x), lambda x: 1 / (1 + x)),
    "cube": (lambda x: x**3, lambda x: 3 * x**2),
}


def state(fn, x, claim):
    """Of the claim that `fn` has that slope at `x`."""
    unit = 0.7 * (abs(x) or 1)
    with np.errstate(all="ignore"):
        return judge(
            lambda h: np.array([fn(np.float64(x + h * unit)) - fn(x)]),
            np.array([claim * unit]),
            np.array([abs(fn(x))]),
            max(1, 1 / unit),
        ).states[0]


@given(st.sampled_from(sorted(SMOOTH)), st.floats(-12, 6), st.floats(-20, 20))
@example("sin", 6, 0)
@example("offset", -12, 0)
def test_at_any_scale_a_right_slope_agrees_and_one_off_by_a_thousandth_is_wrong(name, at, size):
    (fn, slope), x, k = SMOOTH[name], 10.0**at, 10.0**size
    assert state(lambda x: k * fn(x), x, k * slope(x)) in (
        DifferenceState.EXACT,
        DifferenceState.CLOSE,
    )
    assert state(lambda x: k * fn(x), x, 1.001 * k * slope(x)) == DifferenceState.WRONG


@given(st.floats(-3, 3), st.floats(0.01, 3), st.sampled_from([0, 0.5, 1]))
def test_no_slope_at_a_kink_is_right_or_wrong(left, turn, share):
    def fn(x):
        return left * x + turn * max(x - 1, 0)

    assert state(fn, 1.0, left + share * turn) == DifferenceState.UNCLEAR


@given(st.integers(2, 6))
def test_a_stationary_point_agrees_with_zero(power):
    assert state(lambda x: x**power, 0.0, 0.0) == DifferenceState.EXACT


@given(st.floats(0.1, 3))
def test_a_constant_computed_by_cancellation_agrees_with_zero(x):
    assert state(lambda x: np.sin(x) ** 2 + np.cos(x) ** 2 - 1, x, 1e-17) < DifferenceState.UNCLEAR
