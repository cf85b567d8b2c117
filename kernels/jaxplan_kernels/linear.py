"""Symmetric positive definite linear systems, by conjugate gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import jaxplan as jp
from jaxplan_kernels._common import (
    OnCap,
    PyTree,
    check_tolerances,
    frozen,
    length,
    positive,
    ravel,
    scattered,
    unravel,
    verdict,
)
from jaxplan_kernels.roots import Solution

Operator = Callable[[PyTree, PyTree], PyTree]
_Map = Callable[[jax.Array], jax.Array]

# A residual of more than this share of `b` is no solution, even if rounding explains it.
_MOST_ROUNDING = 0.05


class _System(NamedTuple):
    operator: Any
    preconditioner: Any
    args: Any
    b: Any
    rtol: Any


class _State(NamedTuple):
    """For `b` scaled to a largest element of 1, so that no square overflows or vanishes."""

    x: jax.Array  # As of the last check.
    correction: jax.Array  # Since then. It is kept apart, so that `x` does not round it away.
    residual: jax.Array  # As the recurrence has it, which drifts from the true one.
    direction: jax.Array
    product: jax.Array  # Of the last pass's residual with its preconditioned form.
    target: jax.Array  # The norm of `residual` at which the true one is checked.
    checked: jax.Array  # The norm of the true one at the last check.
    status: jax.Array  # As it would be if the passes ended here.
    is_over: jax.Array


def conjugate_gradients(
    g: jp.Graph,
    operator: Operator | jp.Ref,
    b: PyTree,
    args: PyTree = None,
    *,
    preconditioner: Operator | jp.Ref | None = None,
    rtol: float | jp.Ref | None = None,
    max_iterations: int = 10_000,
    on_cap: OnCap = None,
    save_every: int | None = None,
    id: str | None = None,
) -> Solution:
    """Solve `operator(x, args) = b` by preconditioned conjugate gradients.

    Derivatives are those of the exact solution. Each costs a solve, and is NaN if that fails.
    Matrix products in the operator use full precision, and not a GPU's TF32.

    Args:
        g: the graph to add the solver to.
        operator: a JAX function or an Equinox module, from a value like `b` to another. It must be
            linear, symmetric and positive definite.
        b: the right-hand side, as a pytree of real arrays.
        args: a pytree that is passed on to `operator` and `preconditioner`.
        preconditioner: a function like `operator` that approximates its inverse.
        rtol: stop once the norm of the true residual, `b - operator(x)`, is at most this fraction
            of that of `b`. The default is the precision's epsilon to the power 3/4, or what the
            rounding of `x` leaves if that is more, up to 5%.
        max_iterations, on_cap, save_every, id: as in `Graph.loop`.

    Returns:
        A `Solution`. Its status is `CAPPED` if rounding puts `rtol` out of reach, and `NAN` if it
        meets a direction in which the operator is not positive.

    Raises:
        LoopError: when the graph runs, if the solve is not `DONE`, nothing uses its `status`, and
            `on_cap` is None.

    Example:
        >>> from jaxplan_kernels import conjugate_gradients
        >>> g = jp.Graph("linear")
        >>> matrix, b = np.array([[2.0, 1.0], [1.0, 3.0]]), np.array([4.0, 7.0])
        >>> g.output(x=conjugate_gradients(g, lambda x, a: a @ x, b, matrix).x)
        >>> print(np.round(jp.compile(g)()["x"], 3))
        [1. 2.]
    """
    check_tolerances(id or "conjugate_gradients", rtol=rtol)
    system = _System(operator, preconditioner, args, b, rtol)

    def conjugate_gradients(state: jp.Ref) -> jp.Next:
        state, is_due = g.call(_descend_system, system, state).unpack(2)
        arms = {"true": lambda state: g.call(_check_system, system, state), "false": lambda s: s}
        state = g.branch(is_due, arms, state)
        return jp.Next(state, until=state.is_over, status=state.status)

    start = g.call(_start_system, system)
    loop = g.loop(
        conjugate_gradients, start, max_iterations, on_cap=on_cap, save_every=save_every, id=id
    )
    x = g.call(_solution, system, loop.carry, max_iterations)
    return Solution(x, loop.status, loop.iterations)


def _start_system(system: _System) -> _State:
    system = frozen(system)
    return _start(_unit(ravel(system.b)), system.rtol)


def _descend_system(system: _System, state: _State) -> tuple[_State, jax.Array]:
    return _descend(*_maps(frozen(system)), state)


def _check_system(system: _System, state: _State) -> _State:
    system = frozen(system)
    b = _unit(ravel(system.b))
    return _check(_maps(system)[0], b, system.rtol, state, allows_rounding=system.rtol is None)


def _start(b: jax.Array, rtol: Any) -> _State:
    zeros, one = jnp.zeros_like(b), jnp.ones((), b.dtype)
    target, status = _tolerance(b, rtol), verdict(capped=True)
    return _State(zeros, zeros, b, zeros, one, target, jnp.inf * one, status, jnp.bool_(False))


def _descend(operator: _Map, preconditioner: _Map, state: _State) -> tuple[_State, jax.Array]:
    """The state after a step, and whether a check is due."""
    preconditioned = preconditioner(state.residual)
    product = jnp.sum(state.residual * preconditioned)
    direction = preconditioned + product / state.product * state.direction
    unit, largest = _unit(direction), positive(abs(direction).max())
    image = operator(unit)
    curvature = jnp.sum(unit * image)
    is_definite = curvature > 0
    size = jnp.where(is_definite, product / largest / curvature, jnp.nan)
    size = jnp.where((state.residual == 0).all(), 0, size)
    residual = state.residual - size * image
    state = state._replace(
        correction=state.correction + size * unit,
        residual=residual,
        direction=direction,
        product=product,
    )
    return state, ~(jnp.linalg.norm(residual) > state.target)


def _check(operator: _Map, b: jax.Array, rtol: Any, state: _State, allows_rounding: bool) -> _State:
    """End the solve, or start it again from the true residual."""
    x = state.x + state.correction
    residual = b - operator(x)
    norm, tolerance = length(residual), _tolerance(b, rtol)
    allowed = tolerance
    if allows_rounding:
        rounding = jnp.finfo(x.dtype).eps * length(operator(x * scattered(x.shape).astype(x.dtype)))
        allowed = jnp.maximum(tolerance, jnp.minimum(4 * rounding, _MOST_ROUNDING * length(b)))
    is_solved = norm <= allowed
    return _start(residual, rtol)._replace(
        x=x,
        target=tolerance / 2,
        checked=norm,
        status=verdict(nan=~jnp.isfinite(norm), capped=~is_solved),
        is_over=is_solved | ~(norm < state.checked),
    )


def _solution(system: _System, state: _State, max_iterations: int) -> PyTree:
    """The point found, with the derivative of the solution. That of the passes can be far off."""
    b, fixed = ravel(system.b), frozen(system)
    preconditioner, is_solved = _maps(fixed)[1], state.status == jp.Status.DONE

    def solve(operator: _Map, vector: jax.Array) -> jax.Array:
        unit = _unit(vector)

        def is_going(carry: tuple[_State, jax.Array, jax.Array]) -> jax.Array:
            state, is_due, passes = carry
            return is_solved & ~state.is_over & ~is_due & (passes < max_iterations)

        def descend(carry: tuple[_State, jax.Array, jax.Array]) -> Any:
            return *_descend(operator, preconditioner, carry[0]), carry[2] + 1

        def descend_and_check(carry: tuple[_State, jax.Array, jax.Array]) -> Any:
            state, _, passes = lax.while_loop(is_going, descend, carry)
            return _check(operator, unit, fixed.rtol, state, allows_rounding=True), False, passes

        start = _start(unit, fixed.rtol), jnp.bool_(False), jnp.int32(0)
        found, _, _ = lax.while_loop(is_going, descend_and_check, start)
        return jnp.where(found.status == jp.Status.DONE, found.x * abs(vector).max(), jnp.nan)

    x = lax.custom_root(
        lambda x: _apply(system.operator, system, x) - b,
        frozen((state.x + state.correction) * abs(b).max()),
        lambda _, found: found,
        lambda matvec, vector: lax.custom_linear_solve(matvec, vector, solve, symmetric=True),
    )
    return unravel(x, system.b)


def _maps(system: _System) -> tuple[_Map, _Map]:
    return partial(_apply, system.operator, system), partial(_apply, system.preconditioner, system)


def _apply(function: Operator | None, system: _System, vector: jax.Array) -> jax.Array:
    if function is None:
        return vector
    with jax.default_matmul_precision("highest"):  # A GPU's default is too coarse to be linear.
        image = ravel(function(unravel(vector, system.b), system.args))
    if image.size != vector.size:
        raise ValueError(f"an operator turned {vector.size} numbers into {image.size}")
    return image.astype(vector.dtype)


def _unit(vector: jax.Array) -> jax.Array:
    return vector / positive(abs(vector).max())


def _tolerance(b: jax.Array, rtol: Any) -> jax.Array:
    rtol = jnp.finfo(b.dtype).eps ** (3 / 4) if rtol is None else rtol
    return (rtol * length(b)).astype(b.dtype)
