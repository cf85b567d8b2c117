"""What a kernel reads and writes: its arguments, constant tables, scratch memory and variables.

Nothing here checks an index. Whoever computes one from data clamps it.
"""

from typing import Any, Literal

import numpy as np

from jaxplan.control.native.ir.values import (
    BOOL,
    INDEX,
    LexicalScope,
    Value,
    as_index,
    constant,
    current,
    like,
    pure,
    statement,
)

Kind = Literal["input", "output", "table", "private", "common", "variable"]
"""Scratch memory is `private`, with a copy for each slot, or `common` to a vector's slots."""


class Memory:
    """A flat array. `source` is an argument's position, or a table's contents."""

    def __init__(self, kind: Kind, dtype: Any, size: int = 0, source: Any = None) -> None:
        self.kind, self.dtype, self.size, self.source = kind, np.dtype(dtype), size, source
        self.stores: list[Value] = []
        self._scope: LexicalScope | None = None
        self._contents: dict[Value, Value] = {}
        if kind in ("private", "common"):
            statement("allocate", None, (), self)

    def _known_here(self) -> dict[Value, Value]:
        """By index, what has been read or written in this scope since it last changed elsewhere."""
        if self._scope is not (scope := current().scope):
            self._scope, self._contents = scope, {}
        return self._contents

    def load(self, index: Any) -> Value:
        index = as_index(index)
        if self.kind == "table" and index.known is not None:
            return constant(self.source[index.known], self.dtype)
        if self.kind in ("input", "table"):
            return pure("load", self.dtype, (index,), self)
        known = self._known_here()
        if index not in known:
            known[index] = statement("load", self.dtype, (index,), self)
        return known[index]

    def store(self, index: Any, value: Value, mask: Value | None = None) -> None:
        """Write in the slots where `mask` is set."""
        assert value.dtype == self.dtype, f"{value.dtype} in memory of {self.dtype}"
        index, mask = as_index(index), constant(True, BOOL) if mask is None else mask
        self.stores.append(statement("store", None, (index, value, mask), self))
        known = self._known_here()
        if index.known is None or any(other.known is None for other in known):
            known.clear()
        known.pop(index, None)
        if mask.known:
            known[index] = value

    def load_slot(self, index: Any, slot: Value) -> Value:
        """Read one slot's copy of private memory."""
        return statement("load", self.dtype, (as_index(index), slot), self)

    def store_slot(self, index: Any, slot: Value, value: Value) -> None:
        args = as_index(index), value, constant(True, BOOL), slot
        self.stores.append(statement("store", None, args, self))
        self._known_here().clear()


def table(values: Any) -> Memory:
    """Constants that are looked up while the kernel runs."""
    flat = np.ascontiguousarray(values).ravel()
    return Memory("table", flat.dtype, flat.size, flat)


class Variable:
    """A value that changes, as one that a loop carries does. It lives in a register."""

    def __init__(self, first: Value) -> None:
        self._memory = Memory("variable", first.dtype, 1)
        self._first = first
        self.set(first)

    def get(self) -> Value:
        return self._memory.load(0)

    def set(self, value: Any) -> None:
        self._memory.store(0, like(value, self._first))


def take_from_queue(count: Any) -> Value:
    """The first of `count` numbers, from 0 up, that no other thread of this call has taken."""
    return statement("take", INDEX, (as_index(count),))
