"""What a loop's body returns, and what loops and streams give."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxplan.core.values import PyTree


@dataclass(frozen=True, eq=False)
class Next:
    """What a loop's body returns, if it has more to say than the new carry.

    Attributes:
        carry: the value that the next pass starts from.
        until: one bool. The loop stops after a pass in which it is true.
        record: this pass's row of the loop's `history`, which needs a cap or `over`.
        status: the body's own verdict, as a `Status`. If that of the last pass is not `DONE`, it
            becomes the loop's status, and the loop counts as unfinished.

    Example:
        >>> g = jp.Graph()
        >>> loop = g.loop(lambda n: jp.Next(2 * n, until=n >= 2, record=n), 1, max_iterations=4)
        >>> g.output(seen=loop.history)
        >>> jp.compile(g)()["seen"].tolist()
        [1, 2, 0, 0]
    """

    carry: PyTree
    until: Any = None
    record: PyTree = None
    status: Any = None


class LoopResult(NamedTuple):
    """The value of a loop. `history` and `history_mask` are None if it records nothing."""

    carry: PyTree
    iterations: Any
    status: Any
    history: PyTree
    history_mask: Any


class StreamResult(NamedTuple):
    """The value of a stream: its last stage's rows, joined, and each evolving stage's state."""

    output: PyTree
    states: list[Any]
