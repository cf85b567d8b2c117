"""The graph as inert data.

Every node has the same three parts: an id, the values that it takes (`args`) and the subgraphs
that it controls (`bodies`). Code that only follows data flow needs nothing else. Ids are unique
in the whole graph, and a body may use the nodes of every scope around it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from jaxplan.graph.kernels import Kernel
from jaxplan.graph.template import Template

MAX_DEPTH = 32
"""How deeply bodies may nest."""

MAX_COUNT = 2**31 - 1
"""Passes are counted in int32."""

StageKind = Literal["fixed", "evolving", "barrier"]


class Marker(Enum):
    REQUIRED = "required"
    """The default of an input that has none."""
    OPERAND = "operand"
    """In `Index.index`: the next of the node's index arrays."""


@dataclass(frozen=True, eq=False)
class Input:
    """A declared input. Its id is its name, unless an earlier node took that."""

    id: str
    name: str
    shape: tuple[int | str, ...] | None = None
    dtype: np.dtype | None = None
    default: Any = Marker.REQUIRED
    host: bool = False


@dataclass(frozen=True, eq=False)
class Body:
    """A subgraph. `params[i].match(value)` binds its parameters; `nodes` are in the order made."""

    params: tuple[Template, ...]
    nodes: tuple["Node", ...]
    results: tuple[Template, ...]
    label: str | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Node:
    id: str
    args: tuple[Template, ...] = ()
    bodies: tuple[Body, ...] = ()

    @property
    def body(self) -> Body:
        (body,) = self.bodies
        return body


@dataclass(frozen=True, eq=False, kw_only=True)
class Call(Node):
    """args: (positional, keywords). A `str` kernel is a name that a registry has to resolve."""

    kernel: Kernel | str


@dataclass(frozen=True, eq=False, kw_only=True)
class Index(Node):
    """args: (operand, index arrays). `index` holds ints, slices, None, `...` and `OPERAND`."""

    index: tuple[Any, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Bind(Node):
    """args: (values,). Checks them against an inlined graph's inputs, and gives them as a tuple."""

    inputs: tuple[Input, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Key(Node):
    """args: (seed,), which is None for the program's own seed."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Loop(Node):
    """args: (init, over). Body: (carry, row) -> (carry, until, record), and a status if it has one.

    Absent parts are None. The compiler replaces an `on_cap` of None, by `"report"` if the loop's
    status is used.
    """

    max_iterations: int | None
    gradient: Literal["passes", "implicit"]
    on_cap: Literal["raise", "warn", "ignore", "nan", "report"] | None
    record_every: int
    save_every: int | None

    @property
    def has_over(self) -> bool:
        return not self.args[1].is_none

    @property
    def has_until(self) -> bool:
        return not self.body.results[1].is_none

    @property
    def has_record(self) -> bool:
        return not self.body.results[2].is_none

    @property
    def has_verdict(self) -> bool:
        return len(self.body.results) > 3

    @property
    def may_not_finish(self) -> bool:
        return self.has_until or self.has_verdict


@dataclass(frozen=True, eq=False, kw_only=True)
class Branch(Node):
    """args: (selector, operand). A labelled body for each arm: (operand,) -> (result,)."""

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(str(arm.label) for arm in self.bodies)


@dataclass(frozen=True, eq=False, kw_only=True)
class Map(Node):
    """args: (xs,). Body: (row,) -> (result,)."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Grad(Node):
    """args: (x,). Body: (x,) -> (result,), where the result is a pair if `has_aux`."""

    mode: Literal["value_and_grad", "forward", "reverse"]
    has_aux: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class Stream(Node):
    """args: (source, *inits). A body of one call for each stage: (state, chunk) -> (result,).

    The init and the state of a stage that is not evolving are None.
    """

    kinds: tuple[StageKind, ...]
    chunk_size: int
    save_every: int | None
    host: bool
    """Whether the source holds a host input."""
    has_output: bool = True

    def stage(self, number: int) -> Node:
        return self.bodies[number].nodes[0]

    def stretches(self) -> list[range]:
        """The numbers of the stages, cut so that each barrier stands alone."""
        barriers = [i for i, kind in enumerate(self.kinds) if kind == "barrier"]
        cuts = sorted({0, len(self.kinds), *barriers, *(i + 1 for i in barriers)})
        return [range(*ends) for ends in pairwise(cuts)]

    def is_barrier(self, stretch: range) -> bool:
        return self.kinds[stretch[0]] == "barrier"

    def evolving(self, states: Sequence[Any]) -> list[Any]:
        """Of an item for each stage, those of the evolving ones."""
        return [s for s, kind in zip(states, self.kinds, strict=True) if kind == "evolving"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Step(Node):
    """args: (positional,). A labelled body for each handoff: (value,) -> (result,)."""

    fn: Callable[..., Any]
    max_turns: int | None


@dataclass(frozen=True, eq=False, kw_only=True)
class Remote(Node):
    """args: (positional,). Body: (positional,) -> (result,). It has a worker or a tag."""

    worker: str | None
    tag: str | None


@dataclass(frozen=True, eq=False)
class Definition:
    """A finished graph. `body` has no parameters, and one result for each of `outputs`."""

    name: str
    inputs: tuple[Input, ...]
    body: Body
    outputs: tuple[str, ...]


BodyFunction = Callable[..., Any]
