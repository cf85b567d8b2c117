"""Arrays that change: what a loop carries, and what the arms of a branch give."""

from collections.abc import Sequence

from jaxplan.control.native import arrays
from jaxplan.control.native.arrays import Array, Stored, Unrolled
from jaxplan.control.native.ir.memory import Memory, Variable
from jaxplan.control.native.ir.pairs import joined, parts
from jaxplan.control.native.ir.values import Value, where


class Cell:
    """A small array is held in variables, and a large one in memory of its own.

    If `first` is `spare`, nothing else reads it, and the cell takes its memory over.
    """

    def __init__(self, first: Array, spare: bool = False) -> None:
        self.shape, self.dtype = first.shape, first.dtype
        self.stored: Stored | None = None
        self._variables: list[list[Variable]] = []
        if arrays.is_small(first.shape):
            self._variables = [list(map(Variable, parts(x))) for x in first.elements()]
        else:
            self.stored = first if spare and isinstance(first, Stored) else arrays.copied(first)

    def get(self) -> Array:
        if self.stored is not None:
            return self.stored
        items = [joined([v.get() for v in variables]) for variables in self._variables]
        return Unrolled(self.shape, self.dtype, items)

    def _set(self, x: Array, flag: Value, live: Value) -> None:
        if self.stored is not None:
            arrays.write(self.stored, x, mask=flag & live)
            return
        for variables, item in zip(self._variables, x.elements(), strict=True):
            for variable, part in zip(variables, parts(item), strict=True):
                variable.set(where(flag, part, variable.get()))

    def add(self, x: Array, flag: Value) -> None:
        if self.stored is not None:
            arrays.add_to(self.stored, arrays.addressable(x).at, flag)
            return
        sums = [a + b for a, b in zip(self.get().elements(), x.elements(), strict=True)]
        self._set(Unrolled(self.shape, self.dtype, sums), flag, flag)


def memories(cells: Sequence[Cell]) -> frozenset[Memory]:
    return frozenset(cell.stored.memory for cell in cells if cell.stored is not None)


def assign(cells: Sequence[Cell], new: Sequence[Array], flag: Value, live: Value) -> None:
    """Give the cells new values at once, in the slots where `flag` is set.

    Memory may have been taken over from an outer loop, so it is written only in `live` slots.
    Variables are not masked by `live`, so that a counter stays one number for all the slots.
    """
    pairs = [(cell, x) for cell, x in zip(cells, new, strict=True) if x is not cell.stored]
    changing = memories([cell for cell, _ in pairs])
    pairs = [(cell, arrays.copied(x) if x.reads & changing else x) for cell, x in pairs]
    for cell, x in pairs:
        cell._set(x, flag, live)
