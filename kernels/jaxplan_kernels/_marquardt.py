"""Levenberg-Marquardt's choice of the next point, from the residuals at the last one.

Damped steps go on until the undamped step is within the tolerance, or they lead nowhere. That
alone proves little, since one parameter on a plateau can spoil every step. So each parameter that
still has a slope is then tried alone. If one helps, damped steps resume without those that did not.

Falls of the loss are fractions of the best loss, so that no square overflows or vanishes.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jaxplan_kernels._common import length, positive, product, select, verdict

# A bold first step can throw a parameter onto a plateau that it never leaves.
_FIRST_DAMPING = 100.0
# To need this much damping shows that some parameter's column is no guide to its scale.
_MOST_DAMPING = 1e8
# Moré (1978) scales by the greatest column norms so far. Letting old ones fade frees a parameter
# that was sensitive only near the start. They fade only under a damping below 1: where large
# residuals need more, a small column's scale must not fall (Brown and Dennis's function).
_MEMORY = 0.5
_MOST_IDLE = 6  # Steps in a row that neither the loss nor its slope shows to have helped.
_MOST_FAINT = 3  # Searches whose gain is too small for the loss to show.
_SHRINK = 8  # The least that a search divides a rejected step by.


class _Phase(IntEnum):
    """What the trial point is."""

    START = 0
    DAMPED = 1
    UNDAMPED = 2
    SEARCH = 3
    END = 4


class Model(NamedTuple):
    """The residuals r near `x`. With J / `scale` = QR, a scaled step p leaves |Rp + Qᵀr|."""

    x: jax.Array
    norm: jax.Array  # |r|
    triangle: jax.Array  # R
    projected: jax.Array  # Qᵀr / |r|
    slope: jax.Array  # Of |r|.
    columns: jax.Array  # The norm of each column of J.
    scale: jax.Array  # The greatest recent norm of each.
    noise: jax.Array  # The rounding in r, over |r|.
    rounding: jax.Array  # The rounding in the loss, over the loss.
    floor: jax.Array  # For each parameter, the change that is lost in the rounding of r.
    is_exact: jax.Array  # Whether every residual is only rounding.


class _Damping(NamedTuple):
    value: jax.Array
    growth: jax.Array  # What the next rejection multiplies it by (Nielsen, 1999).
    predicted: jax.Array  # The fall at the trial point.
    lowest: jax.Array  # The least |Qᵀr| since the loss last showed a fall.
    norm: jax.Array  # |r| after the last step that helped.
    idle: jax.Array


class _Search(NamedTuple):
    """A pass over the parameters, each moved alone."""

    position: jax.Array
    step: jax.Array
    failed: jax.Array  # For each parameter.
    helped: jax.Array
    blocked: jax.Array  # Whether a parameter's shortest step downhill was not finite.
    norm: jax.Array  # |r| when the search before this one ended.
    faint: jax.Array


class State(NamedTuple):
    best: Model
    trial: jax.Array
    phase: jax.Array
    damping: _Damping
    search: _Search
    held: jax.Array  # The parameters that damped steps leave alone.


class _Outcome(NamedTuple):
    step: jax.Array
    fall: jax.Array
    is_finite: jax.Array
    is_hidden: jax.Array  # Whether the loss is too coarse to show the fall.
    is_drift: jax.Array  # Whether it went a long way for no gain, as on a plateau.
    is_taken: jax.Array


def start(x: jax.Array) -> State:
    """A state whose first trial is `x`, so that the residuals are built in one place only."""
    zeros, zero, no = jnp.zeros_like(x), jnp.zeros((), x.dtype), jnp.bool_(False)
    infinity, none = zero + jnp.inf, jnp.zeros(x.shape, bool)
    best = Model(x, infinity, jnp.diag(zeros), zeros, zeros, zeros, zeros, zero, zero, zeros, no)
    search = _Search(jnp.int32(-1), zero, none, no, no, infinity, jnp.int32(0))
    return State(best, x, jnp.int32(_Phase.START), _fresh_damping(zero), search, none)


def advance(
    state: State, jacobian: jax.Array, vector: jax.Array, rtol: Any
) -> tuple[State, jax.Array, jax.Array]:
    """The next state, whether it is the last, and its status if so. The last tries `best.x`."""
    phase, dtype = state.phase, vector.dtype
    rtol = jnp.asarray(jnp.finfo(dtype).eps ** (2 / 3) if rtol is None else rtol, dtype)
    model = _model(state, jacobian, vector)
    outcome = _judge(state, model)
    state = state._replace(best=select(outcome.is_taken, model, state.best))
    tolerance = rtol * abs(state.best.x) + state.best.floor

    descended, is_over = _descend(state, outcome, tolerance)
    searched = _search(state, outcome, tolerance)
    state = select((phase <= _Phase.DAMPED) & ~is_over, descended, searched)

    is_lost = (phase == _Phase.START) & ~outcome.is_finite
    phase = jnp.where(is_lost, jnp.int32(_Phase.END), state.phase)
    stop = phase == _Phase.END
    state = state._replace(phase=phase, trial=jnp.where(stop, state.best.x, state.trial))
    return state, stop, verdict(nan=is_lost | (stop & state.search.blocked))


def reduce(matrix: jax.Array, vector: jax.Array, weight: Any) -> tuple[jax.Array, jax.Array]:
    """R and Qᵀ`vector` for `matrix` over `weight` times I. Normal equations would lose digits."""
    size = matrix.shape[1]
    ridge = weight * jnp.eye(size, size + 1, dtype=matrix.dtype)
    # With the vector as a last column, Q need not be formed.
    r = jnp.linalg.qr(jnp.concatenate([jnp.column_stack([matrix, vector]), ridge]), mode="r")
    return r[:size, :size], r[:size, size]


def _fresh_damping(zero: jax.Array) -> _Damping:
    infinity = zero + jnp.inf
    return _Damping(zero + _FIRST_DAMPING, zero + 2, zero + 1, infinity, infinity, jnp.int32(0))


def _model(state: State, jacobian: jax.Array, vector: jax.Array) -> Model:
    x, eps = state.trial, jnp.finfo(vector.dtype).eps
    norm, columns = length(vector), length(jacobian)
    unit = vector / positive(norm)
    memory = jnp.where((state.phase == _Phase.DAMPED) & (state.damping.value < 1), _MEMORY, 1)
    scale = jnp.maximum(memory * state.best.scale, columns)
    # Rows at the level of rounding make R square and of full rank, whatever the Jacobian.
    triangle, projected = reduce(
        jacobian * jnp.where(state.held, 0, 1 / positive(scale)), unit, eps
    )
    noise = eps * (product(abs(jacobian), abs(x)) + abs(vector))
    return Model(
        x,
        norm,
        triangle,
        projected,
        product(unit, jacobian),
        columns,
        scale,
        noise=noise.max() / positive(norm),
        rounding=product(abs(unit), noise) / positive(norm),
        floor=product(noise, abs(jacobian) / positive(columns)) / positive(columns),
        is_exact=(abs(vector) <= noise).all(),
    )


def _judge(state: State, model: Model) -> _Outcome:
    best, eps = state.best, jnp.finfo(model.x.dtype).eps
    is_finite = jnp.isfinite(model.norm) & jnp.isfinite(model.columns).all()
    step, ratio = model.x - best.x, model.norm / positive(best.norm)
    measured = (1 - ratio) * (1 + ratio)
    # Near a minimum, rounding hides the fall of the loss long before it hides the slopes. The
    # trapezoid rule on the slopes at the two ends gives the fall, exactly for a quadratic.
    integrated = -jnp.sum((best.slope + ratio * model.slope) * step) / positive(best.norm)
    # Residuals may be noisier than they look, as those of an adaptive solver are.
    is_straight = (abs(model.columns - best.columns) <= best.columns / 100).all()
    doubt = 16 * best.rounding + jnp.where(is_straight, jnp.sqrt(eps), 0)
    is_hidden = is_finite & (abs(measured) <= doubt) & (abs(integrated) <= doubt)
    fall = jnp.where(is_hidden, integrated, jnp.where(is_finite, measured, -1))
    is_taken = is_finite & ((fall > 0) | (state.phase == _Phase.START))
    is_drift = is_hidden & ~is_straight & (fall <= eps)
    return _Outcome(step, fall, is_finite, is_hidden, is_drift, is_taken)


def _descend(state: State, outcome: _Outcome, tolerance: jax.Array) -> tuple[State, jax.Array]:
    """The state with a damped or a last, undamped step to try, and whether there is none."""
    best, eps = state.best, jnp.finfo(tolerance.dtype).eps
    is_start = state.phase == _Phase.START
    gain = jnp.where(is_start, 1, outcome.fall / positive(state.damping.predicted))
    damping, is_rejected = _adjust(state.damping, best, outcome, gain)
    damping = select(is_start, _fresh_damping(jnp.zeros_like(gain)), damping)
    is_stalled = ~is_start & is_rejected & (abs(outcome.step) <= tolerance).all()

    units = best.norm / positive(best.scale)
    scaled = -solve_triangular(*reduce(best.triangle, best.projected, jnp.sqrt(damping.value)))
    predicted = jnp.sum(product(best.triangle, scaled) ** 2 + 2 * damping.value * scaled**2)
    # Rounding in the Jacobian alone would give such a step, along a direction with no effect.
    is_aimless = predicted <= eps * jnp.sum(abs(scaled) * best.columns / positive(best.scale))
    undamped = -solve_triangular(best.triangle, best.projected) * units
    # A gain near 2 shows that steps cover only a small part of the way that is left.
    is_close = (abs(undamped) <= tolerance * jnp.clip(2 - gain, 0.01, 1)).all()

    is_futile = is_stalled | is_aimless | (damping.idle >= _MOST_IDLE)
    is_over = best.is_exact | (~is_close & (is_futile | (damping.value > _MOST_DAMPING)))
    state = state._replace(
        trial=best.x + jnp.where(is_close, undamped, scaled * units),
        phase=jnp.where(is_close, _Phase.UNDAMPED, _Phase.DAMPED).astype(jnp.int32),
        damping=damping._replace(predicted=predicted),
    )
    return state, is_over


def _adjust(
    damping: _Damping, best: Model, outcome: _Outcome, gain: jax.Array
) -> tuple[_Damping, jax.Array]:
    """The damping after a step, and whether that step counts as rejected."""
    least = jnp.finfo(gain.dtype).eps ** 2
    available = jnp.sum(best.projected**2)
    is_timid = (damping.predicted < available / 2) & (damping.value > least)
    # A step that damping keeps below rounding has not failed: it was not really tried.
    is_untried = outcome.is_finite & is_timid & (damping.predicted < (4 * best.noise) ** 2)
    is_rejected = ~outcome.is_taken & ~is_untried
    factor = jnp.maximum(1 / 3, 1 - (2 * jnp.clip(gain, 0, 1) - 1) ** 3)
    factor = jnp.where(gain < 0.5, 2 - 2 * jnp.maximum(gain, 0), factor)  # It overshot.
    is_needless = is_untried | (abs(gain - 1) < 0.1)
    factor = jnp.where(is_rejected, damping.growth, jnp.where(is_needless, 0.1, factor))

    left = best.norm * jnp.sqrt(available)
    has_fallen = best.norm < damping.norm * (1 - best.rounding)  # Hidden falls add up.
    is_nearer = (left < damping.lowest) & ~outcome.is_drift
    has_helped = outcome.is_taken & (~outcome.is_hidden | has_fallen | is_nearer)
    is_idle = outcome.is_drift | (outcome.is_hidden & ~is_untried & (~is_timid | (gain < 0.5)))
    return _Damping(
        jnp.maximum(damping.value * factor, least),
        jnp.where(is_rejected, 2 * damping.growth, 2),
        damping.predicted,
        jnp.where(has_helped, left, damping.lowest),
        jnp.where(has_helped, jnp.minimum(best.norm, damping.norm), damping.norm),
        jnp.where(has_helped, 0, damping.idle + is_idle),
    ), is_rejected


def _search(state: State, outcome: _Outcome, tolerance: jax.Array) -> State:
    """The state with a step of one parameter to try, or else at a new start or the end."""
    best, search, info = state.best, state.search, jnp.finfo(tolerance.dtype)
    positions = jnp.arange(len(best.x), dtype=jnp.int32)
    is_moved = positions == search.position  # None, as a search begins.
    columns = positive(best.columns)
    steps = jnp.clip(-best.slope / columns * (best.norm / columns), -info.max, info.max)

    has_helped = is_moved & outcome.is_taken
    is_spent = abs(search.step) / _SHRINK <= tolerance
    has_failed = is_moved & ~outcome.is_taken & is_spent
    is_retried = (is_moved & ~outcome.is_taken & ~is_spent).any()
    is_short = (abs(search.step) <= abs(best.x)) | (best.x == 0)
    # The share of its step that a parameter could take shows how much damping it needs.
    needed = best.columns * jnp.sqrt(abs(steps)) / jnp.sqrt(positive(abs(search.step)))
    best = best._replace(scale=jnp.where(has_helped, jnp.maximum(best.scale, needed), best.scale))
    failed, helped = search.failed | has_failed, search.helped | has_helped.any()
    blocked = search.blocked | (~outcome.is_finite & (has_failed & is_short).any())

    is_due = (positions > search.position) & (abs(steps) > tolerance) & ~best.is_exact
    following = jnp.where(is_due, positions, len(positions)).min()
    position = jnp.where(is_retried, search.position, following)
    is_next = positions == position
    # A step far beyond its parameter's size comes halfway back to that, in orders of magnitude.
    size = jnp.where(is_moved, jnp.maximum(abs(best.x), tolerance), 0).sum()
    shorter = search.step / jnp.maximum(
        _SHRINK, jnp.sqrt(abs(search.step)) / jnp.sqrt(positive(size))
    )
    step = jnp.where(is_retried, shorter, jnp.where(is_next, steps, 0).sum())
    going = state._replace(
        best=best,
        trial=best.x + jnp.where(is_next, step, 0),
        phase=jnp.int32(_Phase.SEARCH),
        search=_Search(position, step, failed, helped, blocked, search.norm, search.faint),
    )

    is_faint = best.norm > search.norm * (1 - jnp.sqrt(info.eps))
    faint = jnp.where(is_faint, search.faint + 1, 0)
    resumes = helped & (faint < _MOST_FAINT)
    fresh = start(best.x).search._replace(blocked=blocked & ~resumes, norm=best.norm, faint=faint)
    ended = state._replace(
        best=best,
        trial=best.x,
        phase=jnp.where(resumes, _Phase.START, _Phase.END).astype(jnp.int32),
        search=fresh,
        held=failed & resumes,
    )
    return select(is_next.any(), going, ended)
