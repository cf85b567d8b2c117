"""What a picture needs and a plan does not hold: where values go, and what the shell runs."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Literal, NamedTuple

from jaxplan.plan.base import ExecutionPlan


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
    inputs: Mapping[str, str]
    """Names, by id."""
    outputs: Sequence[str]
    wires: Sequence[Wire]
    in_shell: frozenset[str]
    details: Mapping[str, str]
    """For some ids, a few words on what the node is."""


def with_flow(plan: ExecutionPlan, find: Callable[[], Flow]) -> ExecutionPlan:
    """An equal plan whose pictures show what `find` gives. Only drawing it calls `find`."""
    drawn = copy(plan)
    object.__setattr__(drawn, "_find_flow", find)
    return drawn
