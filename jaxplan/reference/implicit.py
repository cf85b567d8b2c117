"""The derivative of a fixed point, by a dense solve."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxplan.core.values import is_inexact, split
from jaxplan.graph.operations import stop_gradient

ORDERS = 3
"""Derivatives are exact up to this order."""


def with_implicit_gradient(step: Callable[[Any], Any], carry: Any) -> Any:
    """`carry`, with the derivatives of the fixed point of `step` and not those of its passes.

    With A = I - d step / dx held constant, x + A⁻¹ (step(x) - x) has the fixed point's derivatives
    to one order more than x has. Only its derivatives are kept, so the value does not move.
    """
    active = _active(step, carry)
    if not active:
        return carry
    data, skeleton = split(stop_gradient(carry))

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
    for _ in range(ORDERS):
        point = _add_derivatives(point, jnp.matmul(inverse, residual(point), precision="highest"))
    return to_carry(point)


def _active(step: Callable[[Any], Any], carry: Any) -> list[int]:
    """The data leaves that depend on what is being differentiated, now or after more passes."""
    found: set[int] = set()
    while True:
        leaves = enumerate(split(carry)[0])
        traced = {i for i, x in leaves if isinstance(x, jax.core.Tracer) and is_inexact(x)}
        if traced <= found:
            return sorted(found)
        found |= traced
        carry = step(carry)


@jax.custom_jvp
def _add_derivatives(x: jax.Array, change: jax.Array) -> jax.Array:
    return x


@_add_derivatives.defjvp
def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _add_derivatives(*primals), tangents[0] + tangents[1]
