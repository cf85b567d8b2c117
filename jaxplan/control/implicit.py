"""Differentiating a loop's fixed point instead of its passes.

Where `x = f(x, p)`, the tangent solves `(I - df/dx) dx = (df/dp) dp`, by the implicit function
theorem. Reverse mode solves the transposed system, so it keeps nothing of the passes.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.scipy.sparse.linalg import gmres

from jaxplan.control.iteration import Iteration
from jaxplan.control.loop import loop
from jaxplan.control.tracing.forward_mode import with_rule
from jaxplan.control.tracing.linear import LinearMap
from jaxplan.control.tracing.staging import (
    Arrays,
    Mask,
    or_zeros,
    present,
    push_forward,
    scatter,
    select,
    type_of,
    zeros,
)
from jaxplan.core.status import is_near_a_fixed_point

DENSE_LIMIT = 128
"""Up to this many unknowns, the Jacobian is built and factorised. Beyond, GMRES is used."""
RESTART, MAX_RESTARTS = 20, 1000
"""The vectors that GMRES builds before it starts again, and how often it may do so."""
_LARGEST_ERROR = 0.02
"""A system counts as singular if rounding could change its solution by this share."""

Operator = Callable[[jax.Array], jax.Array]


def fixed_point(
    iteration: Iteration, operands: Arrays, has_failed: Callable[[Arrays], Any] | None = None
) -> list[Any]:
    """`loop`, with the derivative of the fixed point that it finds.

    That is NaN if the loop `has_failed`, given its results; and with no such test, if the fixed
    point is not near. The history has no derivative, and gets NaN too.
    """

    def push(operands: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        outs = solve(*operands)
        start, end = iteration.split(operands), iteration.outputs(outs)
        point = (*start.consts, *end.carry, end.passes - 1)
        carry_tangents, unknown = _tangents(iteration, point, tangents)
        if has_failed is not None:
            failed = has_failed(outs)
        else:
            failed = any(unknown) and _is_far(iteration, unknown, point, start.carry)
        carry_tangents = [
            t if t is None else t * jnp.where(failed, jnp.nan, 1.0) for t in carry_tangents
        ]
        return outs, [*carry_tangents, *_unknowable(iteration, tangents), None, None]

    solve = with_rule(lambda *operands: loop(iteration, operands), push)
    return list(solve(*operands))


def _unknowable(iteration: Iteration, tangents: Arrays) -> Arrays:
    """The history's tangents. A cotangent of zero for it spoils nothing, as `jacrev` needs."""
    moved = iteration.groups(iteration.perturbed(present(tangents)).results)[1]
    types = scatter(select(iteration.history_types, moved), tuple(moved))
    tangent_types = [t if t is None else type_of(t) for t in tangents]

    def spoil(likes: Arrays) -> Any:
        def run(_: Arrays, vector: Arrays) -> Arrays:
            is_moved = jnp.array([(x != 0).any() for x in vector if x is not None], bool).any()
            fill = jnp.where(is_moved, jnp.nan, 0.0)
            return [None if t is None else zeros(t) + fill for t in likes]

        return run

    return LinearMap(spoil(types), spoil(tangent_types), ())((), tangents, types)


def _is_far(iteration: Iteration, unknown: Mask, point: Arrays, start: Arrays) -> Any:
    point, start = lax.stop_gradient((point, start))
    before, after, first = (
        _ravel(select(carry, unknown))[0]
        for carry in (
            iteration.split(point).carry,
            iteration.step(*point)[: iteration.n_carry],
            start,
        )
    )
    (step,) = _inverse(iteration, unknown).forward(point, [after - before])
    return ~is_near_a_fixed_point(step, before, first)


def _tangents(iteration: Iteration, point: Arrays, tangents: Arrays) -> tuple[Arrays, Mask]:
    """The carry's tangents, and which of its leaves are unknowns.

    `point` has the arguments of a pass that starts at the fixed point.
    """
    n, d_consts = iteration.n_carry, tangents[: iteration.n_consts]
    if not any(present(d_consts)):
        return [None] * n, ()
    perturbed = iteration.perturbed(present(tangents)).results[:n]
    others = (False,) * (iteration.n_results + 1 - n)
    wrt = (*[False] * iteration.n_consts, *perturbed, False)
    # Only leaves that feed back are unknowns. A residual norm, say, has no derivative here.
    unknown = tuple(iteration.split(iteration.step.reached(wrt, (*perturbed, *others))).carry)

    def push(d_carry: Arrays) -> Arrays:
        return push_forward(iteration.step, point, (*d_consts, *d_carry, None))[1][:n]

    direct = push([None] * n)
    if not any(unknown):
        return direct, unknown
    b, unravel = _ravel(or_zeros(select(direct, unknown), select(iteration.carry_types, unknown)))
    (solution,) = _inverse(iteration, unknown)(point, [b], [b])
    solved = unravel(solution)
    return scatter(solved, unknown, push(scatter(solved, unknown))), unknown


def _ravel(leaves: Arrays) -> tuple[jax.Array, Callable[[jax.Array], Arrays]]:
    """One real vector, since a map of complex numbers need not be holomorphic."""
    flat, unravel = ravel_pytree([(x.real, x.imag) if jnp.iscomplexobj(x) else x for x in leaves])
    wide = flat.astype(jnp.promote_types(flat.dtype, jnp.float32))

    def restore(vector: jax.Array) -> Arrays:
        parts = unravel(vector.astype(flat.dtype))
        return [lax.complex(*x) if isinstance(x, tuple) else x for x in parts]

    return wide, restore


def _inverse(iteration: Iteration, unknown: Mask) -> LinearMap:
    """`(I - df/dx)^-1`, whose residuals are the arguments of a pass."""
    free = (*[False] * iteration.n_consts, *unknown, False)

    def update(point: Arrays) -> tuple[Operator, jax.Array]:
        x, unravel = _ravel(select(point, free))

        def f(x: jax.Array) -> jax.Array:
            outs = iteration.step(*scatter(unravel(x), free, point))
            return _ravel(select(outs[: iteration.n_carry], unknown))[0]

        return f, x

    def forward(point: Arrays, vector: Arrays) -> Arrays:
        f, x = update(point)
        return [_solve(lambda v: v - jax.jvp(f, (x,), (v,))[1], vector[0])]

    def backward(point: Arrays, vector: Arrays) -> Arrays:
        _, vjp = jax.vjp(*update(point))
        return [_solve(lambda v: v - vjp(v)[0], vector[0])]

    return LinearMap(forward, backward, iteration.functions)


def _solve(operator: Operator, b: jax.Array) -> jax.Array:
    """The solution of `operator(x) = b`, or NaN."""
    eps = float(jnp.finfo(b.dtype).eps)
    if b.size <= DENSE_LIMIT:
        identity = jnp.eye(b.size, dtype=b.dtype)
        matrix = jax.vmap(operator, out_axes=1)(identity)
        # Rounding seldom leaves a singular matrix exactly so. This measure of its condition does
        # not depend on the units of the unknowns.
        fixed = lax.stop_gradient(matrix)
        condition = jnp.sum(abs(jnp.linalg.inv(fixed)).T * (abs(identity - fixed) + identity))
        return jnp.linalg.solve(matrix, b) * jnp.where(condition * eps < _LARGEST_ERROR, 1, jnp.nan)

    def checked(operator: Operator, b: jax.Array) -> jax.Array:
        # GMRES takes a very small vector for zero, so it gets one of a plain size.
        scale = jnp.abs(b).max()
        unit = b / jnp.where(scale > 0, scale, 1)
        x, _ = gmres(operator, unit, tol=eps**0.75, restart=RESTART, maxiter=MAX_RESTARTS)
        # JAX's `gmres` does not report whether it converged, so the residual is checked.
        is_solved = jnp.linalg.norm(operator(x) - unit) <= eps**0.5 * jnp.linalg.norm(unit)
        return jnp.where(is_solved, x * scale, jnp.nan)

    return lax.custom_linear_solve(operator, b, checked, checked)
