"""Symmetric positive definite linear systems, by conjugate gradients."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import cg

import jaxplan as jp
from jaxplan_kernels._common import OnCap, check_tolerances, frozen, ravel, unravel
from jaxplan_kernels.roots import Solution

Operator = Callable[[Any, Any], Any]


class _System(NamedTuple):
    operator: Any
    preconditioner: Any
    args: Any
    b: Any
    rtol: Any


class _State(NamedTuple):
    """For `b` scaled to a largest element of 1, so that no square overflows or vanishes."""

    x: jax.Array
    residual: jax.Array
    direction: jax.Array
    product: jax.Array  # Of the last pass's residual with its preconditioned form.


def conjugate_gradients(
    g: jp.Graph,
    operator: Operator | jp.Ref,
    b: Any,
    args: Any = None,
    *,
    preconditioner: Operator | jp.Ref | None = None,
    rtol: float | jp.Ref | None = None,
    max_iterations: int = 10_000,
    on_cap: OnCap = "warn",
    save_every: int | None = None,
    id: str | None = None,
) -> Solution:
    """Solve `operator(x, args) = b`, for a symmetric positive definite linear operator.

    Derivatives are those of the exact solution. Each costs a solve, and is NaN if that fails.

    Args:
        operator: a JAX function or an Equinox module, from a value like `b` to another.
        b: a pytree of real arrays.
        preconditioner: a function like `operator` that approximates its inverse.
        rtol: stop once the residual's norm is at most this fraction of that of `b`. The default is
            the precision's epsilon to the power 3/4.
        max_iterations, on_cap, save_every, id: as in `g.loop`.
    """
    check_tolerances(id or "conjugate_gradients", rtol=rtol)
    system = _System(operator, preconditioner, args, b, rtol)

    def conjugate_gradients(state: jp.Ref) -> jp.Next:
        state, stop = g.call(_descend, system, state).unpack(2)
        return jp.Next(state, until=stop)

    start = g.call(_start_solve, b)
    loop = g.loop(
        conjugate_gradients, start, max_iterations, on_cap=on_cap, save_every=save_every, id=id
    )
    x = g.call(_solution, system, loop.carry.x, max_iterations)
    return Solution(x, loop.status, loop.iterations)


def _start_solve(b: Any) -> _State:
    b = frozen(ravel(b))
    return _State(jnp.zeros_like(b), b / _scale(b), jnp.zeros_like(b), jnp.ones((), b.dtype))


def _descend(system: _System, state: _State) -> tuple[_State, jax.Array]:
    system = frozen(system)
    preconditioned = _apply(system.preconditioner, system, state.residual)
    product = jnp.sum(state.residual * preconditioned)
    direction = preconditioned + product / state.product * state.direction
    image = _apply(system.operator, system, direction)
    curvature = jnp.sum(direction * image)
    size = jnp.where(curvature > 0, product / curvature, jnp.nan)  # Else it is not definite.
    size = jnp.where((state.residual == 0).all(), 0, size)
    residual, b = state.residual - size * image, ravel(system.b)
    unfinished = jnp.linalg.norm(residual) > _rtol(system) * jnp.linalg.norm(b / _scale(b))
    return _State(state.x + size * direction, residual, direction, product), ~unfinished


def _solution(system: _System, scaled: jax.Array, max_iterations: int) -> Any:
    """The point found, with the derivative of the solution. That of the passes can be far off."""
    b, fixed = ravel(system.b), frozen(system)
    rtol = _rtol(fixed)

    def precondition(vector: jax.Array) -> jax.Array:
        return _apply(fixed.preconditioner, fixed, vector)

    def solve(matvec: Callable[[jax.Array], jax.Array], vector: jax.Array) -> jax.Array:
        unit = vector / _scale(vector)
        x, _ = cg(matvec, unit, tol=rtol, maxiter=max_iterations, M=precondition)
        # Rounding keeps the true residual above the one that the iteration tracks.
        slack = jnp.maximum(2 * rtol, jnp.finfo(b.dtype).eps ** (1 / 3))
        is_solved = jnp.linalg.norm(matvec(x) - unit) <= slack * jnp.linalg.norm(unit)
        return jnp.where(is_solved, x * _scale(vector), jnp.nan)

    x = lax.custom_root(
        lambda x: _apply(system.operator, system, x) - b,
        frozen(scaled * _scale(b)),
        lambda _, found: found,
        lambda matvec, vector: lax.custom_linear_solve(matvec, vector, solve, symmetric=True),
    )
    return unravel(x, system.b)


def _apply(function: Operator | None, system: _System, vector: jax.Array) -> jax.Array:
    if function is None:
        return vector
    image = ravel(function(unravel(vector, system.b), system.args))
    if image.size != vector.size:
        raise ValueError(f"an operator turned {vector.size} numbers into {image.size}")
    return image.astype(vector.dtype)


def _scale(vector: jax.Array) -> jax.Array:
    largest = abs(vector).max()
    return jnp.where(largest > 0, largest, 1)


def _rtol(system: _System) -> Any:
    return jnp.finfo(ravel(system.b).dtype).eps ** (3 / 4) if system.rtol is None else system.rtol
