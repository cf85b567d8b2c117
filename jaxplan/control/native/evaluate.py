"""Writing a body into a kernel, by giving each of its steps to a rule."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jaxplan.control.native import arrays
from jaxplan.control.native.alarms import Alarms
from jaxplan.control.native.arrays import Array, Lazy, Stored, Unrolled
from jaxplan.control.native.flattening.flattener import normal_form
from jaxplan.control.native.flattening.normal_form import Name, NormalForm
from jaxplan.control.native.ir.memory import Memory, table
from jaxplan.control.native.ir.pairs import part_count, part_type
from jaxplan.control.native.ir.values import BOOL, Value, constant, current

Rule = Callable[..., Any]
"""`(site, *operands, **params) ->` an array, or a sequence of them."""

_DEEPEST = 24
"""Nested formulas. Deeper ones would only run into Python's limit on recursion."""
_LARGEST_TABLE = 4096
"""Bytes. A larger constant is an argument, which costs no time to compile."""


@dataclass(frozen=True)
class Evaluator:
    """It writes code for the slots that are `live`. What the others compute is never used."""

    rules: Mapping[str, Rule]
    live: Value
    alarms: Alarms
    bodies: dict[int, tuple[Any, NormalForm]] = field(default_factory=dict)
    constants: dict[Name, Memory] = field(default_factory=dict)
    """The constants that the kernel takes as arguments."""

    def within(self, flag: Value) -> "Evaluator":
        return replace(self, live=self.live & flag)

    def body(self, function: Any) -> NormalForm:
        if id(function) not in self.bodies:
            self.bodies[id(function)] = function, normal_form(function, self.rules)
        return self.bodies[id(function)][1]

    def run(
        self, function: Any, args: Sequence[Array], spare: frozenset[Memory] = frozenset()
    ) -> list[Array]:
        """The results of a jaxpr. Of its arguments' memory, it may overwrite what is `spare`."""
        body = self.body(function)
        left = body.uses.copy()
        borrowed = frozenset().union(*(x.reads for x in args)) - spare
        values = {
            name: _kept(x, left[name])
            for name, x in zip(body.inputs, args, strict=True)
            if left[name]
        }

        def read(name: Name) -> Array:
            x = values[name] if name.constant is None else self._constant(name)
            left[name] -= 1
            if not left[name]:
                values.pop(name, None)
            return x

        for step in body.steps:
            operands = list(map(read, step.operands))
            site = Site(self, step.results, operands, values, borrowed)
            outs = self.rules[step.primitive](site, *operands, **step.params)
            for name, x in zip(
                step.results, [outs] if isinstance(outs, Array) else outs, strict=True
            ):
                assert (x.shape, x.dtype) == (name.shape, name.dtype), step.primitive
                if left[name]:
                    values[name] = _kept(x, left[name])
        return list(map(read, body.outputs))

    def _constant(self, name: Name) -> Array:
        assert name.constant is not None
        flat = np.ascontiguousarray(name.constant).ravel().view(part_type(name.dtype))
        count = part_count(name.dtype)
        if flat.nbytes > flat.itemsize * count and flat.tobytes() == flat[:count].tobytes() * (
            len(flat) // count
        ):
            return arrays.filled(
                name.shape, name.dtype, Stored.of(table(flat[:count]), (), name.dtype).at(())
            )
        if flat.nbytes <= _LARGEST_TABLE:
            memory = table(flat)
        else:
            fresh = Memory("input", flat.dtype, source=f"c{len(self.constants)}")
            memory = self.constants.setdefault(name, fresh)
        x = Stored.of(memory, name.shape, name.dtype)
        return arrays.unrolled(x) if arrays.is_small(x.shape) else x


def _kept(x: Array, uses: int) -> Array:
    """`x` as it waits for its uses. A small array keeps no hold on memory that may change."""
    if arrays.is_small(x.shape):
        return (
            x
            if isinstance(x, Unrolled) or (isinstance(x, Stored) and not x.reads)
            else arrays.unrolled(x)
        )
    return arrays.settled(x) if isinstance(x, Lazy) and (uses > 1 or x.depth > _DEEPEST) else x


class Site(NamedTuple):
    """Where a rule is applied."""

    evaluator: Evaluator
    types: Sequence[Name]
    """The types of the results."""
    operands: Sequence[Array]
    later: Mapping[Name, Array]
    """The arrays that steps after this one read."""
    borrowed: frozenset[Memory]
    """Memory that belongs to what is outside this body."""

    @property
    def shape(self) -> arrays.Shape:
        return self.types[0].shape

    @property
    def dtype(self) -> Any:
        return self.types[0].dtype

    def is_spare(self, x: Array, *others: Array) -> bool:
        """Whether operand `x` may be overwritten while `others` are still to be read."""
        if not (isinstance(x, Stored) and x.reads and x.is_whole) or x.memory in self.borrowed:
            return False
        return not any(x.memory in other.reads for other in (*others, *self.later.values()))

    def is_spare_among_operands(self, place: int) -> bool:
        others = (*self.operands[:place], *self.operands[place + 1 :])
        return self.is_spare(self.operands[place], *others)


def always() -> Value:
    return constant(True, BOOL)


def mask_of(flag: Value) -> Value:
    """The mask for code that is reached only if `flag` is set in some slot."""
    return flag if current().has_lanes else always()
