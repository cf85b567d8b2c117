"""JAX's default generator, as calls of the Threefry hash. The bits are exactly JAX's.

They depend on the option `jax_threefry_partitionable`, which is read when a rewrite is traced.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry2x32_p, threefry_prng_impl

from jaxplan.control.native.ir.values import Unfusable
from jaxplan.control.native.rewrites.rows import each

Shape = tuple[int, ...]


def _is_partitionable() -> bool:
    return bool(jax.config.jax_threefry_partitionable)


def _other_generator(name: Any) -> Unfusable:
    return Unfusable(f"kernels have only JAX's default random generator, and not {name}")


def _data(keys: Array) -> Array:
    if str(keys.dtype) != "key<fry>":
        raise _other_generator(keys.dtype)
    return jax.random.key_data(keys)


def _wrapped(data: Array) -> Array:
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def _keys(words: Sequence[Array]) -> Array:
    rank = words[0].ndim
    return _wrapped(lax.concatenate([lax.expand_dims(x, (rank,)) for x in words], rank))


def _hash(keys: Array, counts: Array) -> list[Array]:
    """Two words for each count. The axes of `keys` are the first of those of `counts`."""
    data, axes = _data(keys), range(keys.ndim)
    words = (lax.index_in_dim(data, i, keys.ndim, keepdims=False) for i in range(2))
    first, second = (lax.broadcast_in_dim(x, counts.shape, axes) for x in words)
    return threefry2x32_p.bind(first, second, lax.full(counts.shape, 0, np.uint32), counts)


def _hash_positions(keys: Array, shape: Shape) -> list[Array]:
    if (size := math.prod(shape)) >= 2**32:
        raise Unfusable(f"it draws {size:,} random numbers at once")
    counts = lax.broadcasted_iota(np.uint32, (*keys.shape, size), keys.ndim)
    return _hash(keys, lax.reshape(counts, (*keys.shape, *shape)))


def seed(seeds: Array, *, impl: Any) -> Array:
    if impl is not threefry_prng_impl:
        raise _other_generator(impl.name)
    low = lax.convert_element_type(seeds, np.uint32)
    if seeds.dtype.itemsize < 8:
        return _keys([lax.full_like(low, 0), low])
    high = lax.shift_right_logical(seeds, seeds.dtype.type(32))
    return _keys([lax.convert_element_type(high, np.uint32), low])


def fold_in(keys: Array, data: Array) -> Array:
    shape = np.broadcast_shapes(keys.shape, data.shape)
    counts = lax.broadcast_in_dim(data, shape, range(data.ndim))
    return _keys(_hash(keys, lax.convert_element_type(counts, np.uint32)))


def split(keys: Array, *, shape: Shape, **_: Any) -> Array:
    if _is_partitionable():
        return _keys(_hash_positions(keys, shape))
    return _wrapped(each(lambda key: threefry_prng_impl.split(key, shape), keys.ndim, _data(keys)))


def _unpartitioned_bits(keys: Array, width: int, shape: Shape) -> Array:
    draw = threefry_prng_impl.random_bits
    return each(lambda key: draw(key, width, shape), keys.ndim, _data(keys))


def _words(keys: Array, shape: Shape, count: int) -> list[Array]:
    """`count` arrays of random words. A key gives two, so more take a split."""
    axis = keys.ndim
    if count > 2:
        subkeys = split(keys, shape=(count // 2,))
        parts = (lax.index_in_dim(subkeys, i, axis, keepdims=False) for i in range(count // 2))
        return [word for part in parts for word in _words(part, shape, 2)]
    if _is_partitionable():
        words = _hash_positions(keys, shape)
        return words if count == 2 else [lax.bitwise_xor(*words)]
    both = _unpartitioned_bits(keys, 32, (2, *shape))
    return [lax.index_in_dim(both, i, axis, keepdims=False) for i in range(2)]


def bits(
    keys: Array,
    *,
    bit_width: int,
    shape: Shape,
    num_streams: int | None = None,
    order: Any = None,
    **_: Any,
) -> Array | list[Array]:
    """Where the primitive has `num_streams`, it gives that many results, even if that is one."""
    if order not in (None, "unordered"):
        raise Unfusable(f"kernels do not draw random bits in the order {order}")
    count, dtype = num_streams or 1, np.dtype(f"uint{bit_width}")
    if count == 1 and not _is_partitionable():
        streams = [_unpartitioned_bits(keys, bit_width, shape)]
    else:
        words = _words(keys, shape, 2 * count if bit_width == 64 else count)
        streams = [lax.convert_element_type(x, dtype) for x in words]
        if bit_width == 64:
            pairs = zip(streams[::2], streams[1::2], strict=True)
            streams = [lax.bitwise_or(lax.shift_left(a, dtype.type(32)), b) for a, b in pairs]
    return streams if num_streams else streams[0]
