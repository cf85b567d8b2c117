"""A body in normal form: one flat list of operations, each of which a kernel has a rule for."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

_SUMS = {"add": 1, "add_any": 1, "sub": -1}
_SQUARE = "integer_pow", 2


@dataclass(eq=False)
class Name:
    """An array in a body."""

    shape: tuple[int, ...]
    dtype: Any
    constant: np.ndarray | None = None
    """Its contents, if they are known. A key's are its two words."""
    step: "Operation | None" = field(default=None, repr=False)
    """The step that computes it."""


class Operation(NamedTuple):
    """One application of a primitive, like an equation of a jaxpr."""

    primitive: str
    operands: Sequence[Name]
    results: Sequence[Name]
    params: dict[str, Any]


class NormalForm(NamedTuple):
    """A function as operations in the order that they run."""

    inputs: Sequence[Name]
    steps: Sequence[Operation]
    outputs: Sequence[Name]
    uses: Counter[Name]
    """How often each array is read, by the operations and as an output."""

    @classmethod
    def of(
        cls, inputs: Sequence[Name], steps: Sequence[Operation], outputs: Sequence[Name]
    ) -> "NormalForm":
        steps = needed(_contracted(steps, _uses(steps, outputs)), outputs)
        return cls(inputs, steps, outputs, _uses(steps, outputs))


def _uses(steps: Sequence[Operation], outputs: Sequence[Name]) -> Counter[Name]:
    return Counter([*outputs, *(x for step in steps for x in step.operands)])


def needed(steps: Sequence[Operation], outputs: Sequence[Name]) -> list[Operation]:
    """The operations that `outputs` depend on."""
    wanted, kept = set(outputs), []
    for step in reversed(steps):
        if not wanted.isdisjoint(step.results):
            wanted.update(step.operands)
            kept.append(step)
    return kept[::-1]


def _contracted(steps: Sequence[Operation], uses: Counter[Name]) -> list[Operation]:
    """With `a * b + c` as one step, which rounds once, as it does in XLA.

    LLVM is not left to decide, because every kernel that repeats a pass must get the same bits.
    """
    products = {
        step.results[0]: (step.operands[0], step.operands[-1])
        for step in steps
        if (
            step.primitive in ("mul", "square") or (step.primitive, step.params.get("y")) == _SQUARE
        )
        and uses[step.results[0]] == 1
        and all(x.dtype == step.results[0].dtype and x.dtype.kind == "f" for x in step.operands)
    }

    def contract(step: Operation) -> Operation:
        if (sign := _SUMS.get(step.primitive)) is None:
            return step
        a, b = step.operands
        if b in products:
            return Operation("multiply_add", (*products[b], a), step.results, {"signs": (sign, 1)})
        if a in products:
            return Operation("multiply_add", (*products[a], b), step.results, {"signs": (1, sign)})
        return step

    return list(map(contract, steps))
