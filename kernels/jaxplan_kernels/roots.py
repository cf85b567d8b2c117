"""Roots and fixed points, with implicit derivatives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxplan as jp
from jaxplan_kernels._common import (
    OnCap,
    check_tolerances,
    frozen,
    inexact,
    linearise,
    ravel,
    unravel,
    with_derivative,
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Solution:
    """What a solver of equations gives, as refs."""

    x: jp.Ref
    """The last point, with the structure of the unknown."""
    status: jp.Ref
    """`DONE` if it met the tolerance, `CAPPED` if the passes ran out, or `NAN`."""
    iterations: jp.Ref


class _Newton(NamedTuple):
    trial: jax.Array
    base: jax.Array  # The best point so far.
    norm: jax.Array  # Of the residuals at `base`.


def fixed_point(
    g: jp.Graph,
    update: Callable[[Any], Any],
    x0: Any,
    *,
    rtol: float | jp.Ref | None = None,
    atol: float | jp.Ref | None = None,
    max_iterations: int = 10_000,
    on_cap: OnCap = "warn",
    save_every: int | None = None,
    id: str | None = None,
) -> Solution:
    """Solve `x = update(x)` by repeating `update` from `x0`.

    Args:
        update: builds a subgraph from a ref like `x0` to a value like it.
        x0: a pytree of real or complex arrays.
        rtol, atol: stop once no element moves by more than `atol + rtol * |x|`. Each defaults to
            the precision's epsilon to the power 3/4.
        max_iterations, on_cap, save_every, id: as in `g.loop`.
    """
    check_tolerances(id or "fixed_point", rtol=rtol, atol=atol)

    def fixed_point(x: jp.Ref) -> jp.Next:
        new = update(x)
        return jp.Next(new, until=g.call(_is_settled, x, new, rtol, atol, 3 / 4))

    start = g.call(inexact, x0)
    loop = g.loop(
        fixed_point,
        start,
        max_iterations,
        gradient="implicit",
        on_cap=on_cap,
        save_every=save_every,
        id=id,
    )
    return Solution(loop.carry, loop.status, loop.iterations)


def newton(
    g: jp.Graph,
    residuals: Callable[[Any], Any],
    x0: Any,
    *,
    rtol: float | jp.Ref | None = None,
    atol: float | jp.Ref | None = None,
    max_iterations: int = 200,
    on_cap: OnCap = "warn",
    save_every: int | None = None,
    id: str | None = None,
) -> Solution:
    """Solve `residuals(x) = 0` by Newton's method, halving each step until the residuals fall.

    Args:
        residuals: builds a subgraph from a ref like `x0` to as many numbers as `x0` has. It is
            differentiated in forward mode.
        x0: a pytree of real arrays.
        rtol, atol: stop after a step that moves no element by more than `atol + rtol * |x|`. The
            error left is about that step's square, so each defaults to the root of epsilon.
        max_iterations, on_cap, save_every, id: as in `g.loop`.
    """
    check_tolerances(id or "newton", rtol=rtol, atol=atol)

    def newton(state: jp.Ref) -> jp.Next:
        jacobian, vector = linearise(g, residuals, state.trial, x0)
        state, stop = g.call(_newton_step, state, jacobian, vector, rtol, atol).unpack(2)
        return jp.Next(state, until=stop)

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


def _start_newton(x0: Any) -> _Newton:
    x = ravel(x0)
    return _Newton(x, x, jnp.full((), jnp.inf, x.dtype))


def _newton_step(
    state: _Newton, jacobian: jax.Array, vector: jax.Array, rtol: Any, atol: Any
) -> tuple[_Newton, jax.Array]:
    x = state.trial
    if vector.size != x.size:
        raise ValueError(
            f"there are {vector.size} residuals for {x.size} unknowns, but Newton's method needs "
            "one for each; levenberg_marquardt takes any number"
        )
    jacobian, vector = frozen(jacobian.astype(x.dtype)), vector.astype(x.dtype)
    target, norm = x - jnp.linalg.solve(jacobian, vector), abs(vector).max()
    exact = (vector == 0).all()  # A root is a root, even where the Jacobian is singular.
    usable = jnp.isfinite(target).all() & jnp.isfinite(jacobian).all()
    stop = exact | (usable & _is_settled(x, target, rtol, atol, 1 / 2))
    taken = stop | (usable & (norm < state.norm))
    stranded = ~taken & jnp.isinf(state.norm)  # The start gives no step, and there is no way back.
    trial = jnp.select([exact, taken, stranded], [x, target, x * jnp.nan], (x + state.base) / 2)
    base, norm = frozen((jnp.where(taken, x, state.base), jnp.where(taken, norm, state.norm)))
    return _Newton(with_derivative(frozen(trial), target), base, norm), stop | stranded


def _is_settled(before: Any, after: Any, rtol: Any, atol: Any, power: float) -> jax.Array:
    def is_settled(old: jax.Array, new: jax.Array) -> jax.Array:
        default = jnp.finfo(old.dtype).eps ** power
        relative, absolute = (default if tol is None else tol for tol in (rtol, atol))
        return (abs(new - old) <= absolute + relative * abs(old)).all()

    return jnp.array(jax.tree.leaves(jax.tree.map(is_settled, before, after))).all()
