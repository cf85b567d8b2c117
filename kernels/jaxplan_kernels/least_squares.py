"""Nonlinear least squares, by Levenberg-Marquardt."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve

import jaxplan as jp
from jaxplan_kernels import _marquardt
from jaxplan_kernels._common import (
    OnCap,
    PyTree,
    check_tolerances,
    frozen,
    linearise,
    positive,
    product,
    ravel,
    unravel,
    with_derivative,
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class LeastSquaresFit:
    """The refs that `levenberg_marquardt` returns."""

    x: jp.Ref
    """The best point found, with the structure of the start."""
    loss: jp.Ref
    """The sum of squared residuals at `x`, not halved. A start that is not finite gives inf."""
    status: jp.Ref
    """`DONE`, `CAPPED`, or `NAN` if the start, or the way down from `x`, is not finite."""
    iterations: jp.Ref
    """How many points were evaluated, the start and rejected ones included."""


def levenberg_marquardt(
    g: jp.Graph,
    residuals: Callable[[PyTree], PyTree],
    x0: PyTree,
    *,
    rtol: float | jp.Ref | None = None,
    max_iterations: int = 10_000,
    on_cap: OnCap = None,
    save_every: int | None = None,
    id: str | None = None,
) -> LeastSquaresFit:
    """Minimise the sum of squares of `residuals(x)`, by the Levenberg-Marquardt method.

    Damping is scaled by the Jacobian's columns, as in Moré (1978), so the parameters' units do not
    matter. Steps come from a dense QR factorisation, which suits up to a few hundred parameters.
    A point where the residuals or their Jacobian are not finite, or where a loop in `residuals`
    ends unfinished, is a rejected step. Near a minimum, rounding hides the fall of the loss long
    before it hides the slope, so steps are then judged by their slopes.

    Damped steps go on until the undamped step is within `rtol`, or is less than the residuals'
    rounding can show, or until they stop helping. Each parameter that still has a slope is then
    tried alone. `DONE` means that none of those steps helps, which may be at a local minimum or on
    a plateau.

    The derivatives of `x` and `loss` are those of the optimum, by the implicit function theorem
    with the full Hessian. A parameter that has no effect on the residuals has a derivative of zero.

    Args:
        g: the graph to add the solver to.
        residuals: a function over refs, from a value like `x0` to a pytree of arrays. It may hold
            loops and solvers. It is built once, and differentiated in forward mode.
        x0: the start, as a pytree of real arrays.
        rtol: the change in a parameter, as a fraction of itself, that is too small to go on for.
            The default is the precision's epsilon to the power 2/3, which is 4e-11 in float64.
        max_iterations, on_cap, save_every, id: as in `Graph.loop`.

    Returns:
        A `LeastSquaresFit`.

    Raises:
        LoopError: when the graph runs, if the solve is not `DONE`, nothing uses its `status`, and
            `on_cap` is None.

    Example:
        >>> from jaxplan_kernels import levenberg_marquardt
        >>> g = jp.Graph("line")
        >>> t, y = np.arange(3.0), g.input("y", shape=(3,))
        >>> g.output(slope=levenberg_marquardt(g, lambda slope: slope * t - y, 1.0).x)
        >>> print(f"{jp.compile(g)(y=[0.0, 2.1, 3.9])['slope']:.2f}")
        1.98
    """
    check_tolerances(id or "levenberg_marquardt", rtol=rtol)

    def levenberg_marquardt(carry: Any) -> jp.Next:
        state, _ = carry
        jacobian, vector = linearise(g, residuals, state.trial, x0)
        state, loss, stop, status = g.call(_advance_fit, state, jacobian, vector, rtol).unpack(4)
        return jp.Next((state, loss), until=stop, status=status)

    loop = g.loop(
        levenberg_marquardt,
        g.call(_start_fit, x0).unpack(2),
        max_iterations,
        gradient="implicit",
        on_cap=on_cap,
        save_every=save_every,
        id=id,
    )
    x = g.call(unravel, loop.carry[0].best.x, x0)
    return LeastSquaresFit(x, loop.carry[1], loop.status, loop.iterations)


def _start_fit(x0: PyTree) -> tuple[_marquardt.State, jax.Array]:
    state = _marquardt.start(ravel(x0))
    return state, state.best.norm**2


def _advance_fit(
    state: _marquardt.State, jacobian: jax.Array, vector: jax.Array, rtol: Any
) -> tuple[_marquardt.State, jax.Array, jax.Array, jax.Array]:
    """One pass. The last leaves `trial` at the optimum, where its derivative is taken."""
    x = state.trial
    jacobian, vector = jacobian.astype(x.dtype), vector.astype(x.dtype)
    state, stop, status = _marquardt.advance(*frozen((state, jacobian, vector, rtol)))
    best, eps = state.best, jnp.finfo(x.dtype).eps
    scale = positive(best.scale)
    # A ridge holds still the parameters that have no effect. It would bias any other.
    ridge = jnp.where(best.columns > 0, 0, eps) * (x - frozen(x)) * scale
    slope = product(vector, jacobian / scale) + ridge
    triangle, _ = _marquardt.reduce(best.triangle, best.projected, jnp.sqrt(eps))
    newton = x - cho_solve((triangle, False), slope) / scale
    trial, x, loss = with_derivative(
        (state.trial, best.x, best.norm**2), (newton, newton, jnp.sum(vector**2))
    )
    return state._replace(best=best._replace(x=x), trial=trial), loss, stop, status
