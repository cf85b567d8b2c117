"""How a loop ended."""

from enum import IntEnum
from typing import Any, Self

import numpy as np

NAN_CHECK_EVERY = 16
"""A loop with an `until` looks for the signs of a NaN after every this many passes."""


class Status(IntEnum):
    """The values of a loop's `status`."""

    DONE = 0
    """`until` fired, or a loop without one took all its passes."""
    CAPPED = 1
    """`until` never fired."""
    NAN = 2
    """A number in the carry became NaN, or `until` compared a NaN."""


class Unfinished(str):
    """The id of a loop that ended unfinished.

    For a loop in a map, `rows` says in how many of how many rows. It `warns` if its `on_cap` says.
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
    return abs(step).max() <= 1e-3 * abs(last).max() + floor
