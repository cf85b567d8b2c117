"""Convolutions, and reductions over windows, as a loop over the positions within a window."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxplan.control.native.ir.values import Unfusable
from jaxplan.control.native.rewrites.rows import block


class _Windows(NamedTuple):
    """Each field has an entry for each axis of the operand."""

    sizes: Sequence[int]
    strides: Sequence[int]
    padding: Sequence[tuple[int, int]]
    base_dilation: Sequence[int]
    dilation: Sequence[int]


def _fold(
    x: Array, fill: Any, windows: _Windows, add: Callable[..., Array], start: Callable[..., Array]
) -> Array:
    """From `start(shape)`, repeats `add(total, elements, position)`.

    `elements` holds what each window has at that position, and `shape` is its shape.
    """
    edges = zip(windows.padding, windows.base_dilation, strict=True)
    padded = lax.pad(x, fill, [(low, high, gap - 1) for (low, high), gap in edges])
    reach = (np.array(windows.sizes, int) - 1) * np.array(windows.dilation, int)
    spans = np.maximum(np.array(padded.shape, int) - reach, 0).tolist()
    shape = [-(-span // stride) for span, stride in zip(spans, windows.strides, strict=True)]
    positions = np.array(list(np.ndindex(*windows.sizes)), np.int32)
    if 0 in shape or len(positions) == 0:
        return start(shape)

    def step(total: Array, position: Sequence[Array]) -> tuple[Array, None]:
        corner = [lax.mul(i, np.int32(d)) for i, d in zip(position, windows.dilation, strict=True)]
        elements = lax.slice(block(padded, corner, spans), [0] * x.ndim, spans, windows.strides)
        return add(total, elements, position), None

    return lax.scan(step, start(shape), list(positions.T), len(positions))[0]


def _identity(combine: Callable[..., Array], dtype: np.dtype) -> Any:
    if combine is lax.add:
        return dtype.type(0)
    if dtype.kind == "b":
        return dtype.type(combine is lax.min)
    if jnp.issubdtype(dtype, np.inexact):
        return dtype.type(np.inf if combine is lax.min else -np.inf)
    return dtype.type(np.iinfo(dtype).max if combine is lax.min else np.iinfo(dtype).min)


def _reduce_window(
    combine: Callable[..., Array],
    x: Array,
    *,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
) -> Array:
    fill = _identity(combine, x.dtype)
    return _fold(
        x,
        fill,
        _Windows(window_dimensions, window_strides, padding, base_dilation, window_dilation),
        lambda total, elements, _: combine(total, elements),
        lambda shape: lax.full(shape, fill),
    )


window_sum = functools.partial(_reduce_window, lax.add)
window_max = functools.partial(_reduce_window, lax.max)
window_min = functools.partial(_reduce_window, lax.min)


def convolve(
    x: Array,
    weights: Array,
    *,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    preferred_element_type: Any,
    **_: Any,
) -> Array:
    if batch_group_count != 1:
        raise Unfusable("kernels have no convolution with groups of batches")
    dtype, groups = np.dtype(preferred_element_type or x.dtype), feature_group_count
    x = lax.convert_element_type(lax.transpose(x, dimension_numbers.lhs_spec), dtype)
    weights = lax.convert_element_type(lax.transpose(weights, dimension_numbers.rhs_spec), dtype)
    batch, (outputs, inputs, *sizes) = len(x), weights.shape

    def add(total: Array, elements: Array, position: Sequence[Array]) -> Array:
        taps = block(weights, position, (outputs, inputs, *[1] * len(sizes)))
        taps = lax.reshape(taps, (groups, outputs // groups, inputs))
        elements = lax.reshape(elements, (batch, groups, inputs, *elements.shape[2:]))
        axes = ((2,), (2,)), ((0,), (1,))
        products = lax.dot_general(taps, elements, axes, lax.Precision.HIGHEST)
        return lax.add(total, lax.reshape(products, total.shape))

    windows = _Windows(
        (1, 1, *sizes),
        (1, 1, *window_strides),
        ((0, 0), (0, 0), *padding),
        (1, 1, *lhs_dilation),
        (1, 1, *rhs_dilation),
    )
    total = _fold(
        x, dtype.type(0), windows, add, lambda s: lax.full((outputs, batch, *s[2:]), 0, dtype)
    )
    batch_axis, feature_axis, *spatial = dimension_numbers.out_spec
    return lax.transpose(total, np.argsort([feature_axis, batch_axis, *spatial]).tolist())
