"""The rejection samplers that JAX keeps as primitives.

Each spends its keys in the order that JAX does, so it draws the same numbers, up to rounding.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxplan.control.native.rewrites.rows import each, where

_LARGE_RATE = 10
"""From here up, JAX draws a Poisson count by rejection."""


def _cubed_normal(key: Array, d: Array) -> Array:
    """Marsaglia and Tsang (2000): d times this has the gamma distribution of shape d + 1/3."""
    spread = (1 / 3) / lax.sqrt(d)

    def draw_normal(carry: tuple[Array, Any]) -> tuple[Array, Array]:
        key, used = jax.random.split(carry[0])
        return key, jax.random.normal(used, (), d.dtype)

    def propose(carry: tuple[Array, Any, Any]) -> tuple[Array, Array, Array]:
        key, for_normal, for_uniform = jax.random.split(carry[0], 3)
        start = for_normal, d.dtype.type(-np.inf)
        _, x = lax.while_loop(lambda drawn: 1 + drawn[1] * spread <= 0, draw_normal, start)
        u, square, root = jax.random.uniform(for_uniform, (), d.dtype), x * x, 1 + x * spread
        cube = root * root * root
        misses_squeeze = u >= 1 - 0.0331 * (square * square)
        is_above = lax.log(u) >= square / 2 + d * ((1 - cube) + lax.log(cube))
        return key, cube, misses_squeeze & is_above

    start = key, d.dtype.type(1), ~jnp.isnan(d) & (d < np.inf)
    return lax.while_loop(lambda carry: carry[2], propose, start)[1]


def gamma(keys: Array, shapes: Array, *, log_space: bool, **_: Any) -> Array:
    def draw(key: Array, shape: Array) -> Array:
        # A shape a below 1 is drawn as a + 1, and then scaled by a uniform number to the 1 / a.
        key, for_scale = jax.random.split(key)
        is_large = shape >= 1
        d = where(is_large, shape, shape + 1) - 1 / 3
        cube = _cubed_normal(key, d)
        if log_space:
            log_uniform = -jax.random.exponential(for_scale, (), d.dtype)
            log_scale = where(is_large | (log_uniform == 0), 0, log_uniform * (1 / shape))
            return lax.log(d) + lax.log(cube) + log_scale
        uniform = 1 - jax.random.uniform(for_scale, (), d.dtype)
        return d * cube * where(is_large, 1, lax.pow(uniform, 1 / shape))

    def draw_all(key: Array, shapes: Array) -> Array:
        keys = lax.reshape(jax.random.split(key, math.prod(shapes.shape)), shapes.shape)
        return each(draw, shapes.ndim, keys, shapes)

    return each(draw_all, keys.ndim, keys, shapes) if shapes.size else shapes


def _count_arrivals(key: Array, rates: Array, dtype: np.dtype) -> Array:
    """Knuth's method: how many uniform factors leave a product above exp(-rate)."""

    def multiply(carry: Any) -> Any:
        tries, key, counts, log_product = carry
        key, used = jax.random.split(key)
        factors = jax.random.uniform(used, rates.shape, rates.dtype)
        counts = where(log_product > -rates, counts + 1, counts)
        return tries + 1, key, counts, log_product + lax.log(factors)

    def continues(carry: Any) -> Array:
        return jnp.any(carry[3] > -rates) & (carry[0] < np.iinfo(dtype).max)

    start = dtype.type(0), key, lax.full(rates.shape, 0, dtype), lax.full_like(rates, 0)
    return lax.while_loop(continues, multiply, start)[2] - 1


def _transformed_rejection(key: Array, rates: Array, is_wanted: Array, dtype: np.dtype) -> Array:
    """Hörmann's PTRS (1993), with the names and the constants of that paper."""
    b = 0.931 + 2.53 * lax.sqrt(rates)
    a, inverse_alpha = -0.059 + 0.02483 * b, 1.1239 + 1.1328 / (b - 3.4)
    v_r, log_rates = 0.9277 - 3.6224 / (b - 2), lax.log(rates)

    def propose(carry: Any) -> Any:
        tries, key, counts, is_open = carry
        key, *used = jax.random.split(key, 3)
        u, v = (jax.random.uniform(x, rates.shape, rates.dtype) for x in used)
        u = u - 0.5
        u_s = 0.5 - lax.abs(u)
        k = lax.floor((2 * a / u_s + b) * u + rates + 0.43)
        height = lax.log(v * inverse_alpha / (a / (u_s * u_s) + b))
        is_below = height <= -rates + k * log_rates - lax.lgamma(k + 1)
        is_outside = (k < 0) | ((u_s < 0.013) & (v > u_s))
        is_accepted = ((u_s >= 0.07) & (v <= v_r)) | (is_below & ~is_outside)
        return tries + 1, key, where(is_open & is_accepted, k, counts), is_open & ~is_accepted

    def continues(carry: Any) -> Array:
        return jnp.any(carry[3]) & (carry[0] < np.iinfo(dtype).max)

    start = dtype.type(0), key, lax.full_like(rates, -1), is_wanted
    return lax.convert_element_type(lax.while_loop(continues, propose, start)[2], dtype)


def poisson(keys: Array, rates: Array, *, dtype: np.dtype, **_: Any) -> Array:
    def draw(key: Array, rates: Array) -> Array:
        is_large = (rates >= _LARGE_RATE) & (rates < np.inf)
        small = _count_arrivals(key, where(rates < _LARGE_RATE, rates, 0), dtype)
        large = _transformed_rejection(key, rates, is_large, dtype)
        return where(rates == 0, 0, where(is_large, large, small))

    return each(draw, keys.ndim, keys, rates)
