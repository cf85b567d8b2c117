"""How a loop ended."""

from enum import IntEnum

NAN_CHECK_EVERY = 16
"""A loop with an `until` looks for NaN in its carry after every this many passes."""


class Status(IntEnum):
    """The values of a loop's `status`."""

    DONE = 0
    """`until` fired, or a loop without one took all its passes."""
    CAPPED = 1
    """`until` never fired."""
    NAN = 2
    """The final carry holds a NaN."""
