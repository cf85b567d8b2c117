"""What a loop's body returns, and what loops and streams give."""

from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True, eq=False)
class Next:
    """A loop body's result: the new carry, whether to stop, and a value for the history.

    `status` is the body's own verdict, as a `Status`. If that of the last pass is not `DONE`, it
    becomes the loop's status, and the loop counts as unfinished.
    """

    carry: Any
    until: Any = None
    record: Any = None
    status: Any = None


class LoopResult(NamedTuple):
    """The value of a loop. `history` and `history_mask` are None if it records nothing."""

    carry: Any
    iterations: Any
    status: Any
    history: Any
    history_mask: Any


class StreamResult(NamedTuple):
    """The value of a stream: its last stage's rows, joined, and each evolving stage's state."""

    output: Any
    states: list[Any]
