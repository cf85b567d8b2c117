"""Slices whose starts are data, so that moving one needs no compile."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxplan.core.values import is_array
from jaxplan.graph.nodes import Index
from jaxplan.graph.semantics.operations import blame, indexed_axes, outside, take
from jaxplan.lowering.tracing.frame import Frame

_FAR = 2**31 - 1


def start_of(bounds: slice) -> int:
    """The slice's start, as an int32 that means the same under Python's rules."""
    if bounds.start is None:
        return -1 if (bounds.step or 1) < 0 else 0
    return max(-_FAR, min(bounds.start, _FAR))


def fit(bounds: slice, size: int | None) -> Any:
    """What an executable fixes of a slice: its length on an axis of `size`, or else its bounds."""
    return (bounds.start, bounds.stop) if size is None else len(range(size)[bounds])


def evaluate_index(node: Index, frame: Frame) -> Any:
    operand, arrays = map(frame.read, node.args)
    region, index = frame.region, list(node.index)
    places = [place for place, item in enumerate(index) if isinstance(item, slice)]
    with blame(node.id, "indexing"):
        axes = indexed_axes(index, operand.ndim) if is_array(operand) else None
        for number, place in enumerate(places, region.first_range[node.id]):
            size = None if axes is None else operand.shape[axes[place]]
            region.findings.slices.add((number, size, fit(index[place], size)))
            if axes is not None:
                operand = _slice(operand, axes[place], index[place], region.starts[number])
                index[place] = slice(None)
    result = take(node, operand, arrays, index)
    for is_outside, entry, size in outside(operand, arrays, index):
        limits = jnp.iinfo(entry.dtype)
        shown = jnp.clip(entry, max(-_FAR, limits.min), min(_FAR, limits.max))
        frame.fail_if(is_outside, node, shown, size)
    return result


def _slice(operand: Any, axis: int, bounds: slice, start: Any) -> Any:
    size, step = operand.shape[axis], bounds.step or 1
    length = fit(bounds, size)
    span = (length - 1) * abs(step) + 1 if length else 0
    if 0 < span < size:
        first = jnp.clip(jnp.where(start < 0, start + size, start), 0, size - 1)
        lowest = first if step > 0 else first - (span - 1)
        operand = lax.dynamic_slice_in_dim(
            operand, lowest, span, axis, allow_negative_indices=False
        )
    return operand[(*[slice(None)] * axis, slice(None, None, step) if length else slice(0))]
