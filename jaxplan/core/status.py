"""How a loop ended."""

from enum import IntEnum
from typing import Any, Self

import numpy as np

NAN_CHECK_EVERY = 16
"""A loop with an `until` looks for the signs of a NaN after every this many passes."""
_FIXED_POINT_RTOL = 1e-3
"""At a fixed point, a step of Newton's method moves the carry by at most this share of it."""


class Status(IntEnum):
    """How a loop ended. A loop's `status` is an int32 array that compares equal to one of these.

    Attributes:
        DONE: 0. `until` fired, or a loop without one took all its passes.
        CAPPED: 1. `until` never fired.
        NAN: 2. A number in the carry became NaN, or `until` compared a NaN.
    """

    DONE = 0
    CAPPED = 1
    NAN = 2


class Unfinished(str):
    """The id of a loop that ended unfinished.

    Attributes:
        rows: for a loop in a map, in how many rows it was unfinished, and of how many.
        warns: whether it has `on_cap="warn"`.
    """

    rows: tuple[int, int] | None
    warns: bool

    def __new__(cls, id: str, rows: tuple[int, int] | None = None, warns: bool = False) -> Self:
        self = super().__new__(cls, id)
        self.rows, self.warns = rows, warns
        return self


def is_near_a_fixed_point(step: Any, last: Any, first: Any) -> Any:
    """Whether a loop with no `until` has converged, so that it has an implicit gradient.

    `step` is that of Newton's method from its `last` carry. Its `first` gives a scale to a fixed
    point at zero.
    """
    floor = float(np.finfo(last.dtype).eps) ** (2 / 3) * abs(first).max()
    return abs(step).max() <= _FIXED_POINT_RTOL * abs(last).max() + floor
