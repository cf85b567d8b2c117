"""How a loop ended."""

from enum import IntEnum
from typing import Self

NAN_CHECK_EVERY = 16
"""A loop with an `until` looks for the signs of a NaN after every this many passes."""
NEAR_A_FIXED_POINT = 1e-3
"""A loop with no `until` has converged if a step of Newton's method would move its carry by less
than this share of its first or last size. Only then does it have an implicit gradient."""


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
