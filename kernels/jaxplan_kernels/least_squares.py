"""Nonlinear least squares, by Levenberg-Marquardt."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve, solve_triangular

import jaxplan as jp
from jaxplan_kernels._common import (
    OnCap,
    check_tolerances,
    frozen,
    linearise,
    ravel,
    select,
    unravel,
    with_derivative,
)

# A bold first step can throw a parameter onto a plateau that it never leaves.
_FIRST_DAMPING = 100.0
# Moré (1978) scales by the greatest column norms so far. Letting old ones fade frees a parameter
# that was sensitive only near the start.
_MEMORY = 0.5


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class LeastSquaresFit:
    """What a least-squares solver gives, as refs."""

    x: jp.Ref
    """The best point found, with the structure of the start."""
    loss: jp.Ref
    """The sum of squared residuals at `x`. It is infinite if the start could not be evaluated."""
    status: jp.Ref
    """`DONE`, `CAPPED`, or `NAN` if the start, or every step from `x`, was not finite."""
    iterations: jp.Ref
    """How many points were evaluated, the start and rejected ones included."""


class _Model(NamedTuple):
    """The residuals r near `x`. With their Jacobian as QR, a step p leaves |Rp + Qᵀr| to remove."""

    x: jax.Array
    loss: jax.Array
    triangle: jax.Array  # R
    projected: jax.Array  # Qᵀr
    scale: jax.Array  # The greatest recent norm of each column of the Jacobian.


class _State(NamedTuple):
    best: _Model
    trial: jax.Array
    predicted: jax.Array  # The fall in loss that `best` predicts at `trial`.
    damping: jax.Array
    growth: jax.Array  # What the next rejection multiplies the damping by (Nielsen, 1999).
    overshot: jax.Array  # Whether any step has been rejected.
    broke: jax.Array  # Whether the last one to be rejected was not finite.


def levenberg_marquardt(
    g: jp.Graph,
    residuals: Callable[[Any], Any],
    x0: Any,
    *,
    rtol: float | jp.Ref | None = None,
    max_iterations: int = 10_000,
    on_cap: OnCap = "warn",
    save_every: int | None = None,
    id: str | None = None,
) -> LeastSquaresFit:
    """Minimise the sum of squares of `residuals(x)`, starting at `x0`.

    A point where the residuals or their Jacobian are not finite is a rejected step. Derivatives
    are those of the optimum, by the implicit function theorem.

    Args:
        residuals: builds a subgraph, loops included, from a ref like `x0` to a pytree of arrays.
            It is built once, and differentiated in forward mode.
        x0: a pytree of real arrays.
        rtol: stop once a step would change every parameter by less than this fraction of
            itself, or the residuals by less than this fraction of their norm. The default is the
            precision's epsilon to the power 2/3.
        max_iterations, on_cap, save_every, id: as in `g.loop`.
    """
    check_tolerances(id or "levenberg_marquardt", rtol=rtol)

    def levenberg_marquardt(state: jp.Ref) -> jp.Next:
        jacobian, vector = linearise(g, residuals, state.trial, x0)
        state, stop = g.call(_advance_fit, state, jacobian, vector, rtol).unpack(2)
        return jp.Next(state, until=stop)

    start = g.call(_start_fit, x0)
    loop = g.loop(
        levenberg_marquardt,
        start,
        max_iterations,
        gradient="implicit",
        on_cap=on_cap,
        save_every=save_every,
        id=id,
    )
    best, status = loop.carry.best, g.call(_fit_status, loop.status, loop.carry)
    return LeastSquaresFit(g.call(unravel, best.x, x0), best.loss, status, loop.iterations)


def _start_fit(x0: Any) -> _State:
    """A state whose first trial is `x0`, so that the residuals are built in one place only."""
    x = ravel(x0)
    zeros, one = jnp.zeros_like(x), jnp.ones((), x.dtype)
    best = _Model(x, jnp.inf * one, jnp.diag(zeros), zeros, zeros)
    damping = 3 * _FIRST_DAMPING * one  # Taking the first trial divides it by 3.
    return _State(best, x, one, damping, 2 * one, jnp.bool_(False), jnp.bool_(False))


def _advance_fit(
    state: _State, jacobian: jax.Array, vector: jax.Array, rtol: Any
) -> tuple[_State, jax.Array]:
    """One pass. The last leaves `trial` at the optimum, where its derivative is taken."""
    x = state.trial
    jacobian, vector = jacobian.astype(x.dtype), vector.astype(x.dtype)
    state, stop = _propose(_judge(*frozen((state, jacobian, vector))), frozen(rtol))
    best = state.best
    # A ridge at the level of rounding holds still the parameters that have no effect.
    ridge = jnp.sqrt(jnp.finfo(x.dtype).eps) * _positive(best.scale)
    slope = jnp.matmul(vector, jacobian, precision="highest") + ridge**2 * (x - frozen(x))
    newton = x - cho_solve((_reduce(best.triangle, best.projected, ridge)[0], False), slope)
    trial, x, loss = with_derivative(
        (jnp.where(stop, best.x, state.trial), best.x, best.loss),
        (newton, newton, jnp.sum(vector**2)),
    )
    return state._replace(best=best._replace(x=x, loss=loss), trial=trial), stop


def _judge(state: _State, jacobian: jax.Array, vector: jax.Array) -> _State:
    """Take or reject the trial point, and adjust the damping."""
    best, eps = state.best, jnp.finfo(vector.dtype).eps
    loss = jnp.sum(vector**2)
    scale = jnp.maximum(_MEMORY * best.scale, jnp.linalg.norm(jacobian, axis=0))
    # Rows at the level of rounding make R square and of full rank, whatever the Jacobian.
    model = _Model(state.trial, loss, *_reduce(jacobian, vector, eps * _positive(scale)), scale)

    finite = jnp.isfinite(loss) & jnp.isfinite(scale).all()
    fall = best.loss - loss
    taken = finite & (fall > 0)
    # A step that the first damping keeps below rounding has not failed: it was not really tried.
    rounding = 16 * eps * jnp.sqrt(best.loss) * _reach(best).max()
    untried = finite & _is_timid(state) & (state.predicted < rounding)
    rejected = ~taken & ~untried
    gain = jnp.where(untried, 1, jnp.minimum(fall / state.predicted, 1))
    factor = jnp.where(rejected, state.growth, jnp.maximum(1 / 3, 1 - (2 * gain - 1) ** 3))
    return state._replace(
        best=select(taken, model, best),
        damping=jnp.clip(state.damping * factor, eps**2, eps**-2),
        growth=jnp.where(rejected, 2 * state.growth, 2),
        overshot=state.overshot | rejected,
        broke=jnp.where(rejected, ~finite, state.broke),
    )


def _propose(state: _State, rtol: Any) -> tuple[_State, jax.Array]:
    """The next trial point, and whether to stop instead."""
    best = state.best
    rtol = jnp.finfo(best.x.dtype).eps ** (2 / 3) if rtol is None else rtol
    weights = jnp.sqrt(state.damping) * _positive(best.scale)
    step = -solve_triangular(*_reduce(best.triangle, best.projected, weights))
    predicted = jnp.sum((best.triangle @ step) ** 2 + 2 * (weights * step) ** 2)
    state = state._replace(trial=best.x + step, predicted=predicted)
    small = jnp.all(best.scale * abs(step) <= rtol * _reach(best))
    return state, (small & ~_is_timid(state)) | jnp.isinf(best.loss)


def _is_timid(state: _State) -> jax.Array:
    """Whether damping that no rejection has called for holds the step far short of the model's."""
    return ~state.overshot & (state.predicted < jnp.sum(state.best.projected**2) / 2)


def _reach(model: _Model) -> jax.Array:
    """The size that each parameter's step is compared with, in the units of the residuals."""
    return model.scale * abs(model.x) + jnp.sqrt(model.loss)


def _reduce(
    matrix: jax.Array, vector: jax.Array, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """R and Qᵀ`vector` for `matrix` over diag(`weights`). Normal equations would lose digits."""
    q, r = jnp.linalg.qr(jnp.concatenate([matrix, jnp.diag(weights)]))
    return r, jnp.matmul(vector, q[: len(vector)], precision="highest")


def _positive(scale: jax.Array) -> jax.Array:
    """A parameter that has had no effect yet is damped on a scale of 1."""
    return jnp.where(scale > 0, scale, 1)


def _fit_status(status: jax.Array, state: _State) -> jax.Array:
    """Steps that shrank to nothing against values that are not finite did not converge."""
    blocked = (status == jp.Status.DONE) & state.broke & (state.damping > _FIRST_DAMPING)
    return jnp.where(blocked, jnp.int32(jp.Status.NAN), status)
