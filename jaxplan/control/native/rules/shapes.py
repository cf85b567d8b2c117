"""Primitives that move elements to places that are known."""

import itertools
from collections.abc import Sequence
from typing import Any

from jaxplan.control.native import arrays
from jaxplan.control.native.arrays import Array, Index, Stored, Unrolled
from jaxplan.control.native.evaluate import Rule, Site
from jaxplan.control.native.ir.pairs import Element
from jaxplan.control.native.ir.values import as_index
from jaxplan.control.native.rules.elementwise import convert


def _origin(x: Array) -> list[int]:
    return [0] * len(x.shape)


def _iota(site: Site, *, dimension: int, **_: Any) -> Array:
    def at(index: Index) -> Element:
        return convert(as_index(index[dimension]), site.dtype)

    result = arrays.computed(site.shape, site.dtype, at)
    if isinstance(result, arrays.Lazy):
        result.is_cheap = True
    return result


def _broadcast(site: Site, x: Array, *, broadcast_dimensions: Sequence[int], **_: Any) -> Array:
    sources = {new: (old, 1) for old, new in enumerate(broadcast_dimensions) if x.shape[old] != 1}
    if any(n > 1 and axis not in sources for axis, n in enumerate(site.shape)):
        x = arrays.settled(x)
    return arrays.view(x, site.shape, _origin(x), [sources.get(i) for i in range(len(site.shape))])


def _permuted(x: Array, order: Sequence[int]) -> Array:
    return arrays.view(x, tuple(x.shape[i] for i in order), _origin(x), [(i, 1) for i in order])


def _reshape(site: Site, x: Array, *, dimensions: Sequence[int] | None = None, **_: Any) -> Array:
    x = x if dimensions is None else _permuted(x, dimensions)
    if isinstance(x, Unrolled):
        return Unrolled(site.shape, x.dtype, x.items)
    long = [axis for axis, n in enumerate(x.shape) if n != 1]
    if [x.shape[axis] for axis in long] == [n for n in site.shape if n != 1]:
        sources = iter(long)
        axes = [None if n == 1 else (next(sources), 1) for n in site.shape]
        return arrays.view(x, site.shape, _origin(x), axes)
    if not (isinstance(x, Stored) and x.is_contiguous):
        x = arrays.copied(x)
    return Stored.of(x.memory, site.shape, x.dtype, x.offset)


def _reverse(site: Site, x: Array, *, dimensions: Sequence[int]) -> Array:
    starts = [max(n - 1, 0) if axis in dimensions else 0 for axis, n in enumerate(x.shape)]
    axes = [(axis, -1 if axis in dimensions else 1) for axis in range(len(x.shape))]
    return arrays.view(x, x.shape, starts, axes)


def window(x: Array, shape: arrays.Shape, starts: Index, steps: Any = None) -> Array:
    return arrays.view(x, shape, starts, list(enumerate(steps or [1] * len(shape))))


def _slice(site: Site, x: Array, *, start_indices: Any, strides: Any, **_: Any) -> Array:
    return window(x, site.shape, list(map(int, start_indices)), strides and list(map(int, strides)))


def _split(site: Site, x: Array, *, axis: int, **_: Any) -> list[Array]:
    starts = itertools.accumulate((t.shape[axis] for t in site.types), initial=0)
    return [
        window(x, t.shape, [start if k == axis else 0 for k in range(len(x.shape))])
        for t, start in zip(site.types, starts, strict=False)
    ]


def _concatenate(site: Site, *operands: Array, dimension: int) -> Array:
    result, start = arrays.blank(site), 0
    for x in operands:

        def place(index: Index, start: int = start) -> Index:
            return [i + start if axis == dimension else i for axis, i in enumerate(index)]

        arrays.write(result, x, place)
        start += x.shape[dimension]
    return result


def _stack(site: Site, *operands: Array, axis: int) -> Array:
    result = arrays.blank(site)
    for k, x in enumerate(operands):
        arrays.write(result, x, lambda index: (*index[:axis], k, *index[axis:]))  # noqa: B023
    return result


def _pad(site: Site, x: Array, filler: Array, *, padding_config: Sequence[Any]) -> Array:
    lows = [int(low) for low, _, _ in padding_config]
    steps = [int(gap) + 1 for _, _, gap in padding_config]
    # Negative padding cuts elements off.
    firsts = [max(-(low // step), 0) for low, step in zip(lows, steps, strict=True)]
    counts = [
        max(min(n, (size - 1 - low) // step + 1) - first, 0)
        for n, size, low, step, first in zip(x.shape, site.shape, lows, steps, firsts, strict=True)
    ]

    def place(index: Index) -> Index:
        terms = zip(index, firsts, steps, lows, strict=True)
        return [i * step + (first * step + low) for i, first, step, low in terms]

    result = arrays.blank(site)
    arrays.write(result, arrays.filled(site.shape, site.dtype, filler.at(())))
    if all(counts):
        arrays.write(result, window(x, tuple(counts), firsts), place)
    return result


RULES: dict[str, Rule] = {
    "iota": _iota,
    "empty": lambda site, **_: arrays.zeros(site),
    "empty2": lambda site, **_: arrays.zeros(site),
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": lambda site, x, **_: _reshape(site, x),
    "transpose": lambda site, x, permutation: _permuted(x, permutation),
    "rev": _reverse,
    "slice": _slice,
    "split": _split,
    "unstack": lambda site, x, axis: [arrays.row(x, i, axis) for i in range(x.shape[axis])],
    "concatenate": _concatenate,
    "stack": _stack,
    "pad": _pad,
}
