"""What a picture is drawn from: the outline of a plan, and where its values go."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple


class Outline(NamedTuple):
    """A plan as a picture sees it."""

    kind: str
    """The variant's name, in lower case."""
    ids: list[str]
    details: list[str]
    """What goes under the ids."""
    ending: str
    """The label of the node that gives a construct's value."""
    children: list[tuple[str | None, "Outline"]]


class Port(NamedTuple):
    """A place where a value enters or leaves.

    A node `takes` its arguments and `gives` its value, which is also where its bodies' results
    go. Its body number `body` gets its `params`. An input only `gives`.
    """

    role: Literal["takes", "gives", "params", "output"]
    id: str
    body: int = 0


class Wire(NamedTuple):
    source: Port
    target: Port
    is_control: bool = False


@dataclass(frozen=True)
class Flow:
    outline: Outline
    """That of the partitioned plan, so that the regions drawn are those that are compiled."""
    inputs: Mapping[str, str]
    """Names, by id."""
    outputs: Sequence[str]
    wires: Sequence[Wire]
    details: Mapping[str, str]
    """For some ids, a few words on what the node is."""
