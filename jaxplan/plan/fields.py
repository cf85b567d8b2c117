"""What a plan's fields may hold: stop signals, placements, and the checks of the other values."""

import reprlib
from collections import abc
from dataclasses import dataclass
from typing import Any

from jaxplan.core.errors import PlanError

MAX_DEPTH = 128
"""How deeply plans may nest. No deeper plan can be made, so code that walks one may recurse."""


def too_deep(place: str) -> PlanError:
    return PlanError(
        f"{place} nests more than {MAX_DEPTH} plans deep.",
        "Put consecutive items in one Sequence, and independent ones in one Parallel.",
    )


def require(owner: object, name: str, holds: bool, expected: str) -> None:
    if not holds:
        got = reprlib.repr(getattr(owner, name))
        raise PlanError(f"{type(owner).__name__}.{name} must be {expected}, but is {got}.")


def require_type(owner: object, name: str, kind: Any, expected: str) -> None:
    require(owner, name, isinstance(getattr(owner, name), kind), expected)


def is_count(value: object, least: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


def is_list_of(value: object, check: abc.Callable[[Any], bool]) -> bool:
    return isinstance(value, list | tuple) and all(map(check, value))


@dataclass(frozen=True)
class WhenSignaled:
    """A loop's stop signal: it ends after the pass in which the node with this id gives True."""

    node: str

    def __post_init__(self) -> None:
        require_type(self, "node", str, "a string")


@dataclass(frozen=True)
class Exhaust:
    """A loop's stop signal: there is none, so it takes all the passes that its cap allows."""


@dataclass(frozen=True)
class BodyTerminal:
    """A loop's stop signal: the last node of its body. The compiler never emits this one."""


@dataclass(frozen=True)
class WorkerId:
    """A placement on the Ray node that has the label `worker=id`."""

    id: str

    def __post_init__(self) -> None:
        require_type(self, "id", str, "a string")


@dataclass(frozen=True)
class Tag:
    """A placement on any Ray node that has the label `tag=true`."""

    tag: str

    def __post_init__(self) -> None:
        require_type(self, "tag", str, "a string")
