"""Primitives that repeat an array along its axes, or run along one."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def tile(x: Array, *, reps: Sequence[int]) -> Array:
    pairs = list(zip(reps, x.shape, strict=True))
    spread = [size for pair in pairs for size in pair]
    copies = lax.broadcast_in_dim(x, spread, range(1, 2 * x.ndim, 2))
    return lax.reshape(copies, [math.prod(pair) for pair in pairs])


def cumlogsumexp(x: Array, *, axis: int, reverse: bool) -> Array:
    def step(total: Array, term: Array) -> tuple[Array, Array]:
        total = jnp.logaddexp(total, term)
        return total, total

    terms = jnp.moveaxis(x, axis, 0)
    _, totals = lax.scan(step, lax.full(terms.shape[1:], -np.inf, x.dtype), terms, reverse=reverse)
    return jnp.moveaxis(totals, 0, axis)
