"""Roots and fixed points, with implicit derivatives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxplan as jp
from jaxplan_kernels import _settling
from jaxplan_kernels._common import (
    OnCap,
    PyTree,
    check_tolerances,
    frozen,
    inexact,
    linearise,
    positive,
    product,
    ravel,
    unravel,
    verdict,
    with_derivative,
)

# One step can be shorter than the last by chance, with no root near. Newton's method believes it if
# the residuals have fallen to this share, or else once so many in a row have been shorter.
_COLLAPSE, _STREAK = 1e-3, 4


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Solution:
    """The refs that `newton`, `fixed_point` and `conjugate_gradients` return."""

    x: jp.Ref
    """The last point, with the structure of the unknown."""
    status: jp.Ref
    """`DONE` if it met the tolerance, `CAPPED` if the passes ran out, or `NAN`."""
    iterations: jp.Ref
    """The number of passes taken."""


class _Newton(NamedTuple):
    trial: jax.Array
    base: jax.Array  # The best point so far.
    norm: jax.Array  # Of the residuals at `base`.
    is_whole: jax.Array  # Whether `trial` is a whole Newton step from `base`.
    change: jax.Array  # In the residuals along that step, by the Jacobian at `base`.
    streak: jax.Array  # How many whole steps in a row were no longer than the one before.


def fixed_point(
    g: jp.Graph,
    update: Callable[[PyTree], PyTree],
    x0: PyTree,
    *,
    rtol: float | jp.Ref | None = None,
    atol: float | jp.Ref | None = None,
    max_iterations: int = 10_000,
    on_cap: OnCap = None,
    save_every: int | None = None,
    id: str | None = None,
) -> Solution:
    """Solve `x = update(x)` by repeating `update` from `x0`.

    It stops once each element is within `atol + rtol * |x|` of its limit. A short step does not
    show that, so it judges by how the steps shrink, and an iteration that only moves slowly ends
    `CAPPED`. Derivatives are those of the exact fixed point.

    Args:
        g: the graph to add the solver to.
        update: a function over refs, from a value like `x0` to another.
        x0: the start, as a pytree of real or complex arrays.
        rtol: the relative tolerance. The default is the precision's epsilon to the power 3/4.
        atol: the absolute tolerance. With None, two kinds of element also count as solved: one
            whose distance from its limit is under epsilon squared of its greatest past size, and
            one that goes back and forth by under epsilon to the power 3/4 of the largest element.
            With 0 neither does, and a limit of exactly 0 may never be met.
        max_iterations, on_cap, save_every, id: as in `Graph.loop`.

    Returns:
        A `Solution`.

    Raises:
        LoopError: when the graph runs, if the solve is not `DONE`, nothing uses its `status`, and
            `on_cap` is None.
    """
    check_tolerances(id or "fixed_point", rtol=rtol, atol=atol)

    def fixed_point(carry: Any) -> jp.Next:
        x, window = carry
        new, window, stop = g.call(_watch, window, x, update(x), rtol, atol).unpack(3)
        return jp.Next((new, window), until=stop)

    loop = g.loop(
        fixed_point,
        g.call(_start_iteration, x0).unpack(2),
        max_iterations,
        gradient="implicit",
        on_cap=on_cap,
        save_every=save_every,
        id=id,
    )
    return Solution(loop.carry[0], loop.status, loop.iterations)


def newton(
    g: jp.Graph,
    residuals: Callable[[PyTree], PyTree],
    x0: PyTree,
    *,
    rtol: float | jp.Ref | None = None,
    atol: float | jp.Ref | None = None,
    max_iterations: int = 1000,
    on_cap: OnCap = None,
    save_every: int | None = None,
    id: str | None = None,
) -> Solution:
    """Solve `residuals(x) = 0` by Newton's method, halving each step until the residuals fall.

    Each step is a dense solve. A point where the residuals are not finite, or where a loop in
    `residuals` ends unfinished, is a rejected step. It stops once each element is within
    `atol + rtol * |x|` of the root, judging by how the steps shrink, and then takes one more step,
    which about squares the error. Derivatives are those of the exact root.

    Args:
        g: the graph to add the solver to.
        residuals: a function over refs, from a value like `x0` to as many numbers as `x0` has. It
            is differentiated in forward mode.
        x0: the start, as a pytree of real arrays.
        rtol: the relative tolerance. The default is the square root of the precision's epsilon.
        atol: the absolute tolerance. With None, it also stops after two steps in a row along which
            the equations are linear, if they are under `rtol` of the largest unknown or under
            epsilon to the power 3/4. With 0 it does not, and a root of exactly 0 may never be met.
        max_iterations, on_cap, save_every, id: as in `Graph.loop`.

    Returns:
        A `Solution`. Its status is `NAN` if the start gives no finite step, and `CAPPED` if it gets
        stuck where the residuals are least but not zero.

    Raises:
        LoopError: when the graph runs, if the solve is not `DONE`, nothing uses its `status`, and
            `on_cap` is None.

    Example:
        >>> from jaxplan_kernels import newton
        >>> g = jp.Graph("cube_root")
        >>> a = g.input("a", shape=())
        >>> g.output(root=newton(g, lambda x: x**3 - a, 1.0).x)
        >>> print(f"{jp.compile(g)(a=8.0)['root']:.4f}")
        2.0000
    """
    check_tolerances(id or "newton", rtol=rtol, atol=atol)

    def newton(state: jp.Ref) -> jp.Next:
        jacobian, vector = linearise(g, residuals, state.trial, x0)
        state, stop, status = g.call(_newton_step, state, jacobian, vector, rtol, atol).unpack(3)
        return jp.Next(state, until=stop, status=status)

    start = g.call(_start_newton, x0)
    loop = g.loop(
        newton,
        start,
        max_iterations,
        gradient="implicit",
        on_cap=on_cap,
        save_every=save_every,
        id=id,
    )
    return Solution(g.call(unravel, loop.carry.trial, x0), loop.status, loop.iterations)


def _start_iteration(x0: PyTree) -> tuple[Any, _settling.Window]:
    x = inexact(x0)
    return x, _settling.start(x)


def _watch(window: _settling.Window, old: PyTree, new: PyTree, rtol: Any, atol: Any) -> Any:
    return new, *_settling.watch(window, old, new, rtol, atol)


def _start_newton(x0: PyTree) -> _Newton:
    x = ravel(x0)
    infinity = jnp.full((), jnp.inf, x.dtype)
    return _Newton(x, x, infinity, jnp.bool_(False), jnp.zeros_like(x), jnp.int32(0))


def _newton_step(
    state: _Newton, jacobian: jax.Array, vector: jax.Array, rtol: Any, atol: Any
) -> tuple[_Newton, jax.Array, jax.Array]:
    x = state.trial
    if vector.size != x.size:
        raise ValueError(
            f"there are {vector.size} residuals for {x.size} unknowns, but Newton's method needs "
            "one for each; levenberg_marquardt takes any number"
        )
    jacobian, vector = frozen(jacobian.astype(x.dtype)), vector.astype(x.dtype)
    step = -jnp.linalg.solve(jacobian, vector)
    state, stop, status = _choose_trial(*frozen((state, jacobian, vector, step, rtol, atol)))
    return state._replace(trial=with_derivative(state.trial, x + step)), stop, status


def _choose_trial(
    state: _Newton, jacobian: jax.Array, vector: jax.Array, step: jax.Array, rtol: Any, atol: Any
) -> tuple[_Newton, jax.Array, jax.Array]:
    """Take the Newton step or halve the last. Also gives whether to stop, and the status."""
    x, info = state.trial, jnp.finfo(vector.dtype)
    usable = jnp.isfinite(x + step).all() & jnp.isfinite(jacobian).all()
    # A root is a root, even where the Jacobian is singular; but exp(-x) only underflows to 0.
    faded = ~usable & (state.norm < info.tiny / info.eps)
    exact = (vector == 0).all() & ~faded
    is_near, streak = _is_near(state, jacobian, vector, step, rtol, atol)
    solved = exact | (usable & is_near)
    # Rounding in the equations that are solved must not hide the progress of the others.
    norm = jnp.maximum(abs(vector) - product(abs(jacobian), info.eps**0.75 * abs(x)), 0).max()
    taken = solved | (usable & ((norm < state.norm) | (norm == 0)))
    stranded = ~taken & jnp.isinf(state.norm)  # The start gives no step, and there is no way back.
    trial = jnp.select([exact, taken, stranded], [x, x + step, x * jnp.nan], (x + state.base) / 2)
    onward = taken & ~solved
    state = _Newton(
        trial,
        jnp.where(onward, x, state.base),
        jnp.where(onward, norm, state.norm),
        onward,
        jnp.where(onward, product(jacobian, trial - x), 0),
        jnp.where(onward, streak, 0),
    )
    return state, jnp.where(solved, True, stranded), verdict(nan=stranded)


def _is_near(
    state: _Newton, jacobian: jax.Array, vector: jax.Array, step: jax.Array, rtol: Any, atol: Any
) -> tuple[jax.Array, jax.Array]:
    """Whether the root is within the tolerance, and how many whole steps in a row have shrunk.

    A short step alone does not show that there is a root. Either the steps shrink, so that their
    sum is bounded. Or the equations were linear along the last step, which then solved them, so
    that this step is only rounding.
    """
    x, eps = state.trial, jnp.finfo(step.dtype).eps
    rtol = jnp.sqrt(eps) if rtol is None else rtol
    tolerance, rounding = rtol * abs(x) + (0 if atol is None else atol), eps * abs(x)
    last = x - state.base
    shrinkage = jnp.where(last == 0, 0, 1 - abs(step) / positive(abs(last)))
    has_shrunk = state.is_whole & (abs(step) <= jnp.maximum(abs(last), rounding)).all()
    streak = jnp.where(has_shrunk, state.streak + 1, 0)
    is_gone = abs(vector) <= _COLLAPSE * abs(state.change) + product(abs(jacobian), rounding)
    shrinks = (abs(step) <= jnp.maximum(tolerance * shrinkage, rounding)).all()
    converges = shrinks & (is_gone.all() | (streak >= _STREAK))

    bend = abs(product(jacobian, last) - state.change)
    is_linear = (bend <= jnp.sqrt(eps) * product(abs(jacobian), abs(last))).all()
    if atol is None:  # An unknown whose root is 0 has the rounding of what it is added to.
        tolerance = jnp.maximum(rtol * abs(x).max(), eps**0.75)
    hovers = is_linear & (jnp.maximum(abs(step), abs(last)) <= tolerance).all()
    return state.is_whole & (converges | hovers), streak
