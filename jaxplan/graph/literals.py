"""A graph's own copies of NumPy literals, so that refilling a buffer changes no node."""

import weakref
from typing import Any

import numpy as np

from jaxplan.core.errors import GraphError
from jaxplan.core.narrowing import FILL_MASK, is_masked
from jaxplan.core.values import is_array, native


class Literals:
    """An array that is used again unchanged has one copy, and so is one argument on the device."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[weakref.ref[Any], np.ndarray]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Literals, ()

    def own(self, leaf: Any, owner: str | None) -> Any:
        """`leaf` as it is now. A file that is mapped read-only may be larger than memory."""
        if not (isinstance(leaf, np.ndarray) and is_array(leaf)):
            return leaf
        if is_masked(leaf):
            problem = (
                f"node {owner!r} got a masked array, and would use the numbers under its mask."
            )
            raise GraphError(problem, FILL_MASK, owner)
        if isinstance(leaf, np.memmap) and leaf.mode == "r":
            return native(leaf)
        now, known = np.asarray(native(leaf)), self._copies.get(id(leaf))
        if known is None or known[0]() is not leaf or not _same_bits(known[1], now):
            known = self._copies[id(leaf)] = weakref.ref(leaf), now.copy()
        return known[1]


def _same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    bits = f"u{a.itemsize}" if a.itemsize <= 8 else f"V{a.itemsize}"
    return a.dtype == b.dtype and np.array_equal(a.view(bits), b.view(bits))
