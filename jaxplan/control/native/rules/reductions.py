"""Sums, products of matrices, and the like. In a lane, terms are taken in order."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxplan.control.native import arrays
from jaxplan.control.native.arrays import Array, Index, Shape, Stored
from jaxplan.control.native.evaluate import Rule, Site
from jaxplan.control.native.ir import flow
from jaxplan.control.native.ir import values as ir
from jaxplan.control.native.ir.memory import Variable
from jaxplan.control.native.ir.pairs import Element, element, joined, multiply_add, parts
from jaxplan.control.native.ir.values import BOOL, Value, where
from jaxplan.control.native.rules.elementwise import add, convert, maximum, minimum, multiply

Total = Sequence[Value]

_TERMS = 8
"""Times the size of a small array: the terms, over all results, that are written out in full."""
_SHORT = 4
"""Terms of one result that need no loop of their own."""
_TOGETHER = 4
"""Results that one loop works on. They share loads, and hide each other's latency."""


@dataclass
class _Fold:
    """A result for each index, from the terms at each position in `extent`."""

    extent: Shape
    first: Total
    step: Callable[..., Total]
    """`(total, index, position, *operands) -> total`."""
    finish: Callable[[Total], Element] = joined
    merge: Callable[[Value, Value], Value] | None = None
    """If given, neighbouring terms lie side by side, and vectors may take them in any order."""

    def over(self, site: Site, *operands: Array) -> Array:
        count, shape = math.prod(self.extent), site.shape
        is_few = math.prod(shape) * count <= _TERMS * ir.current().unrolled
        if is_few and arrays.is_small(shape) and not any(map(_is_better_in_a_loop, operands)):
            items = [self._written_out(index, *operands) for index in arrays.indices(shape)]
            return arrays.Unrolled(shape, site.dtype, items)
        operands = tuple(map(arrays.addressable, operands))
        if count <= _SHORT:
            return arrays.computed(shape, site.dtype, self._written_out, *operands)
        totals = arrays.scratch(shape, site.dtype)
        width = arrays.spread_width()
        spreads_terms = self.merge is not None and 1 < width <= self.extent[-1]
        run = self._in_vectors if spreads_terms else self._in_loops
        for group in _groups(shape, 1 if spreads_terms else width):
            for index, total in zip(group, run(group, operands), strict=True):
                totals.put(index, self.finish(total))
        return totals

    def _written_out(self, index: Index, *operands: Array) -> Element:
        total = self.first
        for position in arrays.indices(self.extent):
            total = self.step(total, index, position, *operands)
        return self.finish(total)

    def _in_loops(self, group: Sequence[Index], operands: Sequence[Array]) -> list[Total]:
        totals = [list(map(Variable, self.first)) for _ in group]
        for position in arrays.each_index(self.extent, spreads=False, unrolls=False):
            for index, total in zip(group, totals, strict=True):
                after = self.step([v.get() for v in total], index, position, *operands)
                for variable, part in zip(total, after, strict=True):
                    variable.set(part)
        return [[v.get() for v in total] for total in totals]

    def _in_vectors(self, group: Sequence[Index], operands: Sequence[Array]) -> list[Total]:
        assert self.merge is not None
        (*outer, length), width = self.extent, arrays.spread_width()
        totals = [Variable(self.first[0]) for _ in group]
        for position in arrays.each_index(tuple(outer), spreads=False, unrolls=False):
            with flow.counting(0, length, width) as start:
                last = ir.ramp(ir.minimum(start, length - width) if length % width else start)
                for index, total in zip(group, totals, strict=True):
                    (after,) = self.step([total.get()], index, (*position, last), *operands)
                    total.set(where(last >= start, after, total.get()) if length % width else after)
        return [[ir.over_slots(self.merge, total.get())] for total in totals]


def _is_better_in_a_loop(x: Array) -> bool:
    """A formula is then written once, and a large array may be read in vectors."""
    return not arrays.is_small(x.shape) and (
        isinstance(x, arrays.Lazy) or arrays.spread_width() > 1
    )


def _groups(shape: Shape, width: int) -> Any:
    """For a `for` statement: indices that are worked on together. Some may come twice."""
    long = [axis for axis, n in enumerate(shape) if n > 1]
    if not long:
        yield [[0] * len(shape)]
        return
    axis, length = long[-1], shape[long[-1]]
    width = width if length >= width else 1
    turns = -(-length // (width * _TOGETHER))
    count = -(-length // (width * turns))
    for outer in arrays.each_index(shape[:axis], spreads=False, unrolls=False):
        for turn in flow.steps(0, turns, turns == 1):
            starts = [ir.as_index((turn * count + k) * width) for k in range(count)]
            if turns * count * width > length:
                starts = [ir.minimum(start, length - width) for start in starts]
            rest = [0] * (len(shape) - axis - 1)
            yield [(*outer, ir.ramp(i) if width > 1 else i, *rest) for i in starts]


def _merged(kept: Index, position: Index, axes: Sequence[int]) -> Index:
    """An index with `position` at `axes`, and `kept` at the others."""
    on_axes, others = dict(zip(axes, position, strict=True)), iter(kept)
    return [on_axes[k] if k in on_axes else next(others) for k in range(len(kept) + len(axes))]


def _is_side_by_side(x: Array, axes: Sequence[int]) -> bool:
    if not axes or x.dtype.kind == "c":
        return False
    return x.strides[axes[-1]] in (0, 1) if isinstance(x, Stored) else axes[-1] == len(x.shape) - 1


def _limit(dtype: np.dtype, is_upper: bool) -> Any:
    if dtype.kind in "fc":
        return np.inf if is_upper else -np.inf
    return is_upper if dtype == BOOL else np.iinfo(dtype).max if is_upper else np.iinfo(dtype).min


_OPERATIONS: dict[str, tuple[Callable[..., Element], Callable[[np.dtype], Any]]] = {
    "sum": (add, lambda _: 0),
    "prod": (multiply, lambda _: 1),
    "max": (maximum, lambda dtype: _limit(dtype, False)),
    "min": (minimum, lambda dtype: _limit(dtype, True)),
    "and": (operator.and_, lambda dtype: ~dtype.type(0)),
    "or": (operator.or_, lambda _: 0),
    "xor": (operator.xor, lambda _: 0),
}
"""How each reduction combines two elements, and what it gives for none."""


def _reduction(name: str) -> Rule:
    combine, identity = _OPERATIONS[name]

    def rule(site: Site, x: Array, *, axes: Sequence[int], **_: Any) -> Array:
        axes, first = sorted(axes), parts(element(identity(site.dtype), site.dtype))

        def step(total: Total, index: Index, position: Index, x: Array) -> Total:
            return parts(combine(joined(total), x.at(_merged(index, position, axes))))

        merge = combine if _is_side_by_side(x, axes) else None
        return _Fold(tuple(x.shape[k] for k in axes), first, step, merge=merge).over(site, x)

    return rule


def _place_of_extreme(beats: Callable[[Value, Value], Value], is_upper: bool) -> Rule:
    def rule(site: Site, x: Array, *, axes: Sequence[int], **_: Any) -> Array:
        def step(total: Total, index: Index, position: Index, x: Array) -> Total:
            (best, place), new = total, x.at(_merged(index, position, axes))
            wins = beats(new, best)
            if x.dtype.kind == "f":  # The first NaN beats everything.
                wins |= ir.is_nan(new) & ~ir.is_nan(best)
            here = ir.as_index(position[0]).astype(site.dtype)
            return where(wins, new, best), where(wins, here, place)

        first = element(_limit(x.dtype, not is_upper), x.dtype), element(0, site.dtype)
        return _Fold((x.shape[axes[0]],), first, step, operator.itemgetter(1)).over(site, x)

    return rule


def _dot(site: Site, left: Array, right: Array, *, dimension_numbers: Any, **params: Any) -> Array:
    if "Algorithm" in type(params.get("precision")).__name__:
        raise ir.Unfusable("its body asks for a product by a particular algorithm")
    summed, batch = dimension_numbers
    n_batch, n_left = len(batch[0]), len(left.shape) - len(summed[0])

    def step(total: Total, index: Index, position: Index, *sides: Array) -> Total:
        frees, both = (index[n_batch:n_left], index[n_left:]), (*index[:n_batch], *position)
        a, b = (
            convert(x.at(_merged(frees[k], both, (*batch[k], *summed[k]))), site.dtype)
            for k, x in enumerate(sides)
        )
        if site.dtype == BOOL:
            return [total[0] | (a & b)]
        return parts(a * b if total is first and is_short else multiply_add(a, b, joined(total)))

    extent, first = tuple(left.shape[axis] for axis in summed[0]), parts(element(0, site.dtype))
    is_short = math.prod(extent) == 1  # XLA makes a plain product of this, so -0 stays.
    left, right = arrays.settled(left), arrays.settled(right)
    is_along = site.dtype.kind != "c" and all(map(_is_side_by_side, (left, right), summed))
    return _Fold(extent, first, step, merge=add if is_along else None).over(site, left, right)


def _running(name: str) -> Rule:
    combine = _OPERATIONS[name][0]

    def rule(site: Site, x: Array, *, axis: int, reverse: bool) -> Array:
        is_small, length = arrays.is_small(x.shape), x.shape[axis]
        totals = arrays.unrolled(x) if is_small else arrays.copied(x)
        others = (*x.shape[:axis], *x.shape[axis + 1 :])
        for k in flow.steps(1, length, is_small):
            here, before = (length - 1 - k, length - k) if reverse else (k, k - 1)
            for rest in (
                arrays.indices(others) if is_small else arrays.each_index(others, False, False)
            ):
                earlier, place = (_merged(rest, [i], [axis]) for i in (before, here))
                totals.put(place, combine(totals.at(earlier), totals.at(place)))
        return totals

    return rule


RULES: dict[str, Rule] = {
    **{f"reduce_{name}": _reduction(name) for name in _OPERATIONS},
    **{f"cum{name}": _running(name) for name in ("sum", "prod", "max", "min")},
    "argmax": _place_of_extreme(operator.gt, True),
    "argmin": _place_of_extreme(operator.lt, False),
    "dot_general": _dot,
}
