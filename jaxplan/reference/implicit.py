"""The derivative of a fixed point, by the implicit function theorem and a dense solve."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxplan.core.status import is_near_a_fixed_point
from jaxplan.core.values import PyTree, Skeleton, is_float, is_inexact, split

ORDERS = 3
"""Derivatives are exact up to this order."""


def with_nan_gradient(tree: PyTree) -> PyTree:
    """`tree`, with its values as they are and NaN for their derivatives."""

    def spoil(x: Any) -> Any:
        return _add_derivatives(lax.stop_gradient(x), x * jnp.nan) if is_float(x) else x

    return jax.tree.map(spoil, tree)


def with_implicit_gradient(
    step: Callable[[Any], Any], carry: PyTree, start: PyTree = None
) -> PyTree:
    """`carry`, with the derivatives of the fixed point of `step` and not those of its passes.

    If the loop's `start` is given, they are NaN unless the fixed point is near.
    """
    data, skeleton = split(carry)
    # A leaf that is only passed on is a parameter, and keeps the derivative that it came with.
    moving = [i for i, leaf in enumerate(split(step(carry))[0]) if leaf is not data[i]]
    perturbed = [i for i in _perturbed(step, carry) if i in moving]
    data = [lax.stop_gradient(leaf) if i in perturbed else leaf for i, leaf in enumerate(data)]

    def feeds_back(i: int) -> bool:
        def moved(leaf: jax.Array) -> list[Any]:
            after = split(step(skeleton.fill([*data[:i], leaf, *data[i + 1 :]])))[0]
            return [after[j] for j in perturbed]

        _, tangents = jax.jvp(moved, (data[i],), (jnp.full_like(data[i], jnp.nan),))
        return any(bool(jnp.isnan(t).any()) for t in tangents)

    unknown = list(filter(feeds_back, perturbed))
    solved = _solve(step, data, skeleton, unknown, start) if unknown else skeleton.fill(data)
    pairs = enumerate(zip(split(solved)[0], split(step(solved))[0], strict=True))
    derived = set(perturbed) - set(unknown)
    return skeleton.fill([_add_derivatives(x, new) if i in derived else x for i, (x, new) in pairs])


def _solve(
    step: Callable[[Any], Any],
    data: list[Any],
    skeleton: Skeleton,
    active: list[int],
    start: PyTree,
) -> PyTree:
    """The carry, with the fixed point's derivatives in its `active` leaves.

    With A = I - d step / dx held constant, x + A⁻¹ (step(x) - x) has the fixed point's derivatives
    to one order more than x has. Only its derivatives are kept, so the value does not move.
    """

    def to_reals(tree: Any) -> list[Any]:
        leaves = (split(tree)[0][i] for i in active)
        return [(x.real, x.imag) if jnp.iscomplexobj(x) else x for x in leaves]

    point, unravel = ravel_pytree(to_reals(skeleton.fill(data)))

    def to_carry(x: jax.Array) -> Any:
        parts = (lax.complex(*part) if isinstance(part, tuple) else part for part in unravel(x))
        return skeleton.fill([next(parts) if i in active else leaf for i, leaf in enumerate(data)])

    def residual(x: jax.Array) -> jax.Array:
        return ravel_pytree(to_reals(step(to_carry(x))))[0] - x

    inverse = jnp.linalg.inv(-lax.stop_gradient(jax.jacfwd(residual)(point)))
    inverse = jnp.where(jnp.isfinite(inverse).all(), inverse, jnp.nan)
    if start is not None:
        first = ravel_pytree(to_reals(start))[0]
        is_near = is_near_a_fixed_point(inverse @ residual(point), point, first)
        inverse = jnp.where(is_near, inverse, jnp.nan)
    for _ in range(ORDERS):
        point = _add_derivatives(point, jnp.matmul(inverse, residual(point), precision="highest"))
    return to_carry(point)


def _perturbed(step: Callable[[Any], Any], carry: PyTree) -> list[int]:
    """The data leaves that depend on what is being differentiated, now or after more passes."""
    perturbed: set[int] = set()
    while True:
        leaves = enumerate(split(carry)[0])
        traced = {i for i, x in leaves if isinstance(x, jax.core.Tracer) and is_inexact(x)}
        if traced <= perturbed:
            return sorted(perturbed)
        perturbed |= traced
        carry = step(carry)


@jax.custom_jvp
def _add_derivatives(x: jax.Array, change: jax.Array) -> jax.Array:
    return x


@_add_derivatives.defjvp
def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _add_derivatives(*primals), tangents[0] + tangents[1]
