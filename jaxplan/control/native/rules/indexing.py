"""Primitives that read or write at computed places. Every index is clamped before it is used."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from jaxplan.control.native import arrays
from jaxplan.control.native.arrays import Array, Index, Stored, Unrolled
from jaxplan.control.native.evaluate import Rule, Site, always
from jaxplan.control.native.ir.pairs import Element, choose, element
from jaxplan.control.native.ir.values import Value, as_index, clamp, current
from jaxplan.control.native.rules.shapes import window

_CHOICES = 8
"""Times the size of a small array: the choices between values that beat a trip through memory."""


def _clamped(start: Value, last: int) -> Any:
    return arrays.known_if_so(as_index(clamp(start, 0, min(last, np.iinfo(start.dtype).max))))


def _is_within(start: Value, last: int) -> Value:
    return (start >= 0) & (start <= min(last, np.iinfo(start.dtype).max))


def _is_known(x: Array) -> bool:
    return isinstance(x, Unrolled) and all(i.known is not None for i in x.items)


def _needs_memory(x: Array, accesses: int, *indices: Array) -> bool:
    if not arrays.is_small(x.shape) or accesses > current().unrolled:
        return True
    return x.size * accesses > _CHOICES * current().unrolled and not all(map(_is_known, indices))


def _starts(x: Array, starts: Sequence[Array], shape: arrays.Shape) -> Index:
    return [_clamped(s.at(()), n - m) for s, n, m in zip(starts, x.shape, shape, strict=True)]


def _dynamic_slice(site: Site, x: Array, *starts: Array, **_: Any) -> Array:
    if _needs_memory(x, math.prod(site.shape), *starts):
        x = arrays.addressable(x)
    return window(x, site.shape, _starts(x, starts, site.shape))


def _to_update(site: Site, x: Array, in_memory: bool, *others: Array) -> tuple[Any, Value]:
    """`x` itself if it is spare, and else a copy. Also: the slots in which it may be written."""
    if not in_memory:
        return arrays.unrolled(x), always()
    if site.is_spare(x, *others):
        return x, site.evaluator.live
    return arrays.copied(x), always()


def _apart_from(x: Array, target: Array) -> Array:
    """`x`, read now if it depends on `target`, so that `target` can be updated in place."""
    return arrays.copied(x) if isinstance(target, Stored) and x.reads & target.reads else x


def _dynamic_update(site: Site, x: Array, update: Array, *starts: Array) -> Array:
    first, update = _starts(x, starts, update.shape), _apart_from(update, x)
    updated, mask = _to_update(site, x, _needs_memory(x, update.size, *starts))
    arrays.write(updated, update, lambda index: list(map(operator.add, index, first)), mask)
    return updated


class _Windows:
    """How a gather's result or a scatter's updates map onto the operand."""

    def __init__(self, x: Array, shape: arrays.Shape, numbers: Sequence[Sequence[int]]) -> None:
        self.window_axes, dropped, self.indexed, *batching = numbers
        self.batching = list(zip(*batching, strict=True))
        gone = {*dropped, *batching[0]}
        self.kept = [axis for axis in range(len(x.shape)) if axis not in gone]
        sizes = dict(zip(self.kept, (shape[axis] for axis in self.window_axes), strict=True))
        self.last = [n - sizes.get(axis, 1) for axis, n in enumerate(x.shape)]

    def locate(self, index: Index, starts: Array) -> tuple[Index, Value]:
        """The place in the operand, clamped, and whether the whole window lies within it."""
        which = [i for axis, i in enumerate(index) if axis not in self.window_axes]
        place: list[Any] = [0] * len(self.last)
        is_inside = always()
        for k, axis in enumerate(self.indexed):
            start = starts.at((*which, k))
            place[axis] = _clamped(start, self.last[axis])
            is_inside &= _is_within(start, self.last[axis])
        for axis, source in self.batching:
            place[axis] = which[source]
        for axis, source in zip(self.kept, self.window_axes, strict=True):
            place[axis] = index[source] + place[axis]
        return place, is_inside


def _gather(
    site: Site, x: Array, starts: Array, *, dimension_numbers: Any, mode: Any, **params: Any
) -> Array:
    windows, fills = (
        _Windows(x, site.shape, dimension_numbers),
        mode == GatherScatterMode.FILL_OR_DROP,
    )
    filler = element(params["fill_value"] if fills else 0, site.dtype)
    if not x.size:
        return arrays.filled(site.shape, site.dtype, filler)

    def at(index: Index, x: Array, starts: Array) -> Element:
        place, is_inside = windows.locate(index, starts)
        return choose(is_inside, x.at(place), filler) if fills else x.at(place)

    if _needs_memory(x, math.prod(site.shape), starts):
        x = arrays.addressable(arrays.settled(x))
    return arrays.computed(site.shape, site.dtype, at, x, arrays.settled(starts))


def _scatter(
    site: Site, x: Array, starts: Array, updates: Array, *, mode: Any, **params: Any
) -> Array:
    if not (x.size and updates.size):
        return x
    windows, combine = (
        _Windows(x, updates.shape, params["dimension_numbers"]),
        params["update_jaxpr"],
    )
    starts, updates = arrays.settled(_apart_from(starts, x)), _apart_from(updates, x)
    is_looped = not arrays.is_small(updates.shape)
    updated, mask = _to_update(site, x, is_looped or _needs_memory(x, updates.size, starts))
    if is_looped:
        starts, updates = arrays.addressable(starts), arrays.addressable(updates)
    for index in arrays.each_index(updates.shape, spreads=False):
        place, is_inside = windows.locate(index, starts)
        new = updates.at(index)
        if combine is not None:
            pair = [arrays.scalar(item, x.dtype) for item in (updated.at(place), new)]
            new = site.evaluator.run(combine, pair)[0].at(())
        updated.put(place, new, mask if mode == GatherScatterMode.CLIP else mask & is_inside)
    return updated


RULES: dict[str, Rule] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "gather": _gather,
    "scatter": _scatter,
    **{f"scatter-{op}": _scatter for op in ("add", "sub", "mul", "min", "max")},
}
