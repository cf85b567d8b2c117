"""Judging claimed slopes by finite differences, each on its own scale.

Steps are powers of ten. Each two neighbours give a slope, by Richardson extrapolation of their
central differences, and a measure of doubt: how those differ, how the slopes on the two sides
differ, and rounding. A claim is right if it matches at any step, which does not happen by chance.
It is wrong only if it is far from an estimate that all smaller steps bear out.
"""

from collections.abc import Callable
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import numpy as np

TOLERANCE = 1e-4
"""A larger relative error is wrong."""
TIGHT = 1e-8
"""A larger relative error may be a wrong part, diluted by right ones."""
FIRST, SMALLEST = -3, -10
"""Exponents of the larger step of a pair."""
ROUNDING = 4 * np.finfo(np.float64).eps
NEGLIGIBLE = 1e-13
"""What cancellation leaves of terms of size 1."""
SAFETY = 4
"""A gap counts only if it is this many times the doubt in a slope."""


class DifferenceState(IntEnum):
    """How a claimed slope fares against differences, from best to worst."""

    EXACT = 0
    ZERO = 1
    """Both the claim and the differences vanish in rounding."""
    FAINT = 2
    """They agree as far as rounding allows, which is not to the tolerance."""
    CLOSE = 3
    UNCLEAR = 4
    WRONG = 5


class Judgement(NamedTuple):
    """What differences say of some claims. Each field has an entry for each claim."""

    states: np.ndarray
    slopes: np.ndarray
    doubts: np.ndarray
    errors: np.ndarray
    """The relative error of each claim."""
    secants: np.ndarray
    """The size of the slope over a step, which at a stationary point is not 0."""


class _Estimate(NamedTuple):
    step: float
    slope: np.ndarray
    spread: np.ndarray
    kink: np.ndarray
    noise: np.ndarray
    secant: np.ndarray
    """The larger of the two one-sided slopes."""


def judge(
    change: Callable[[float], np.ndarray], claims: np.ndarray, sizes: np.ndarray, reach: float
) -> Judgement:
    """Whether `claims` are the slopes of `change` at 0, where it is 0.

    Args:
        sizes: of the values whose change it is, which set its rounding error.
        reach: steps go up to a tenth of this.
    """
    change = cache(change)
    found: dict[int, _Estimate] = {}
    largest = int(np.log10(reach)) - 1
    claimed = np.nan_to_num(np.abs(claims), nan=0, posinf=0)

    def estimate(exponent: int) -> _Estimate:
        steps = 10.0**exponent, 10.0 ** (exponent - 1)
        (a, b), (c, d) = ((change(h) / h, change(-h) / -h) for h in steps)
        coarse, fine = (a + b) / 2, (c + d) / 2
        kink = abs(10 * (c - d) - (a - b)) / 9
        secant = np.fmax(abs(a), abs(b))
        from_inputs = np.fmin(claimed, secant) / 10 ** max(exponent, 0)
        noise = ROUNDING * ((sizes + from_inputs) / steps[1] + secant)
        slope = fine + (fine - coarse) / 99
        return _Estimate(steps[1], slope, abs(fine - coarse) / 9, kink, noise, secant)

    first = found[FIRST] = estimate(FIRST)
    # At a stationary point the claim gives no scale, so the curvature does.
    is_stationary = (claimed < 1e-6 * first.secant) & np.isfinite(first.secant)
    scale = np.where(is_stationary, first.secant, claimed)
    states = np.full(len(claims), DifferenceState.UNCLEAR)
    slopes, misses = np.full(len(claims), np.nan), np.full(len(claims), np.inf)
    within_noise = np.zeros(len(claims), bool)

    for exponent in (*range(FIRST, SMALLEST - 1, -1), *range(FIRST + 1, largest + 1)):
        if not (open_ := states != DifferenceState.EXACT).any():
            break
        if exponent < FIRST and within_noise[open_].all():
            continue  # Smaller steps only round worse.
        e = found[exponent] = estimate(exponent)
        miss = np.maximum(abs(e.slope - claims), e.kink)
        within_noise |= miss <= e.noise
        is_flat = (e.secant == 0) & (claims == 0) & (exponent >= largest - 5)
        is_exact = (miss <= TIGHT * scale + e.noise) & (e.noise <= 10 * TIGHT * scale) | is_flat
        doubt = np.where(is_flat, 0, miss + e.noise)
        better = open_ & ((doubt < misses) | is_exact)
        slopes[better], misses[better] = e.slope[better], doubt[better]
        states[is_exact] = DifferenceState.EXACT

    if (open_ := states != DifferenceState.EXACT).any():
        estimates = [found[exponent] for exponent in sorted(found)]
        # Values that do not move may only be rounded, unless the claim would have moved them.
        floor = NEGLIGIBLE * np.fmax(sizes, 1)
        is_flat = (first.secant == 0) & (claimed * first.step > floor)
        is_flat |= np.all([e.secant == 0 for e in estimates], axis=0)
        slope, doubt = _most_certain(estimates, is_flat)
        gap, least_noise = abs(slope - claims), np.fmin.reduce([e.noise for e in estimates])
        is_close = misses <= TOLERANCE * scale
        is_wrong = ~is_close & (gap > TOLERANCE * np.fmax(scale, abs(slope)) + SAFETY * doubt)
        is_faint = within_noise & ~is_wrong & ~(gap > SAFETY * doubt)
        # A constant that is computed by cancellation has differences of noise, on no known scale.
        is_noise = (abs(claims) * reach <= floor) & (first.secant * first.step <= floor)
        is_noise &= ~(abs(slope) > SAFETY * doubt)
        is_sharp = is_close & (gap <= TIGHT * scale + SAFETY * doubt) & (doubt <= 1e-6 * scale)
        states[open_] = np.select(
            [is_sharp, is_close, is_noise, is_wrong, is_faint & (claimed <= least_noise), is_faint],
            [
                DifferenceState.EXACT,
                DifferenceState.CLOSE,
                DifferenceState.ZERO,
                DifferenceState.WRONG,
                DifferenceState.ZERO,
                DifferenceState.FAINT,
            ],
            DifferenceState.UNCLEAR,
        )[open_]
        open_ &= np.isfinite(slope)
        slopes, misses = np.where(open_, slope, slopes), np.where(open_, doubt, misses)
    errors = abs(slopes - claims) / np.fmax(scale, abs(slopes))
    is_measured = (
        (slopes != claims) & (states != DifferenceState.ZERO) & (states != DifferenceState.FAINT)
    )
    return Judgement(states, slopes, misses, np.where(is_measured, errors, 0), first.secant)


def _most_certain(estimates: list[_Estimate], is_flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The best slope and its doubt, from `estimates` in order of growing step.

    Large steps can agree with each other and be wrong, as when they jump a narrow peak.
    """
    slope, doubt = np.full(len(is_flat), np.nan), np.full(len(is_flat), np.inf)
    scatter = np.zeros(len(is_flat))
    for e in estimates:
        # Noise in the values does not shrink as the step grows, though one pair may hide it.
        scatter = np.fmax(scatter, np.nan_to_num((e.spread + e.kink) * e.step, posinf=0))
        own = scatter / e.step + e.noise / SAFETY  # The noise is a bound already.
        is_seen = np.isfinite(e.slope) & ((e.secant > 0) | is_flat)
        is_seen &= scatter / e.step <= e.secant / 4 + e.noise  # Or else the step is too long.
        better = is_seen & (own < doubt) & ~(abs(e.slope - slope) > SAFETY * (own + doubt))
        slope, doubt = np.where(better, e.slope, slope), np.where(better, own, doubt)
    return slope, doubt
