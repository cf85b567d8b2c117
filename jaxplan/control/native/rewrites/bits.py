"""Primitives that work on the bits of numbers."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxplan.control.native.rewrites.rows import where


def _unsigned(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{dtype.itemsize}")


def bitcast(x: Array, *, new_dtype: np.dtype) -> Array:
    """Between unequal sizes. The narrow type has one more axis, with the lowest bits first."""
    old, new = _unsigned(x.dtype), _unsigned(new_dtype)
    narrow, wide = sorted((old, new), key=lambda dtype: dtype.itemsize)
    words = lax.bitcast_convert_type(x, old)
    shape = x.shape if old == narrow else (*x.shape, wide.itemsize // narrow.itemsize)
    axis = len(shape) - 1
    shifts = lax.mul(lax.broadcasted_iota(wide, shape, axis), wide.type(8 * narrow.itemsize))
    if old == narrow:
        words = lax.reduce_or(lax.shift_left(lax.convert_element_type(words, new), shifts), (axis,))
    else:
        pieces = lax.shift_right_logical(lax.expand_dims(words, (axis,)), shifts)
        words = lax.convert_element_type(pieces, new)
    return lax.bitcast_convert_type(words, new_dtype)


def reduce_precision(x: Array, *, exponent_bits: int, mantissa_bits: int) -> Array:
    """Rounds to the nearest, and of two to the even one. The narrow type has no subnormals."""
    info, unsigned = jnp.finfo(x.dtype), _unsigned(x.dtype)
    word, bits = unsigned.type, lax.bitcast_convert_type(x, unsigned)
    if (dropped := info.nmant - mantissa_bits) > 0:
        is_odd = lax.bitwise_and(lax.shift_right_logical(bits, word(dropped)), word(1))
        bits = lax.add(lax.add(bits, word((1 << dropped - 1) - 1)), is_odd)
        bits = lax.bitwise_and(bits, ~word((1 << dropped) - 1))
    if exponent_bits < info.nexp:
        bias, narrow_bias = info.maxexp - 1, (1 << exponent_bits - 1) - 1
        infinity = word((2 * bias + 1) << info.nmant)
        sign = lax.bitwise_and(bits, word(1 << info.bits - 1))
        exponent = lax.bitwise_and(bits, infinity)
        overflows = lax.gt(exponent, word((bias + narrow_bias) << info.nmant))
        underflows = lax.le(exponent, word((bias - narrow_bias) << info.nmant))
        bits = where(overflows, lax.bitwise_or(sign, infinity), where(underflows, sign, bits))
    return where(lax.ne(x, x), x, lax.bitcast_convert_type(bits, x.dtype))


def mulhi(a: Array, b: Array) -> Array:
    """The upper half of a product, by long multiplication of half words."""
    unsigned, half = _unsigned(a.dtype), 4 * a.dtype.itemsize

    def upper(x: Array) -> Array:
        return lax.shift_right_logical(x, unsigned.type(half))

    def lower(x: Array) -> Array:
        return lax.bitwise_and(x, unsigned.type((1 << half) - 1))

    x, y = (lax.bitcast_convert_type(v, unsigned) for v in (a, b))
    first = lax.add(lax.mul(upper(x), lower(y)), upper(lax.mul(lower(x), lower(y))))
    second = lax.add(lax.mul(lower(x), upper(y)), lower(first))
    high = lax.add(lax.mul(upper(x), upper(y)), lax.add(upper(first), upper(second)))
    high = lax.bitcast_convert_type(high, a.dtype)
    if a.dtype.kind == "i":  # Read as unsigned, a negative factor is one whole word too large.
        for factor, other in ((a, b), (b, a)):
            high = lax.sub(high, where(lax.lt(factor, a.dtype.type(0)), other, 0))
    return high
