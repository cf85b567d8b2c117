"""What every plan can do, written over `children()`."""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from typing import Any

from jaxplan.plan import codec
from jaxplan.plan.diagram.flow import Flow, Outline
from jaxplan.plan.diagram.picture import DisplayGraph, draw
from jaxplan.plan.fields import MAX_DEPTH, too_deep


@dataclass(frozen=True)
class PlanSummary:
    """The size of a plan.

    Attributes:
        total_nodes: its `node_count()`.
        cached_nodes: always 0, since cached results are looked up while running, not planning.
        parallel_branches: its `parallel_branch_count()`.
    """

    total_nodes: int
    cached_nodes: int
    parallel_branches: int


class ExecutionPlan:
    """In what order a graph's nodes run, with loops' caps, stop signals and placements.

    A plan is a tree of frozen dataclasses that hold node ids; this is their base. `program.plan`
    is one, and `jp.compile(graph, plan=plan)` runs one. `str(plan)` gives it as indented text.

    Example:
        >>> plan = jp.plan.Sequence([jp.plan.Execute("a"), jp.plan.Execute("b")])
        >>> plan.node_ids()
        ['a', 'b']
        >>> jp.plan.ExecutionPlan.from_json(plan.to_json()) == plan
        True
    """

    _depth: int
    _find_flow: Callable[[], Flow] | None = None

    def __post_init__(self) -> None:
        depth = 1 + max((child._depth for _, child in self.children()), default=0)
        if depth > MAX_DEPTH:
            raise too_deep(f"this {type(self).__name__}")
        object.__setattr__(self, "_depth", depth)

    def __getstate__(self) -> dict[str, Any]:
        """Copies and pickles hold data only, and so none of the graph's kernels."""
        return {name: value for name, value in vars(self).items() if name != "_find_flow"}

    def children(self) -> Iterator[tuple[str | None, "ExecutionPlan"]]:
        """Each plan directly inside this one, after its label if it is an arm or a handoff."""
        return iter(())

    def node_ids(self) -> list[str]:
        """Every node's id, each before those nested in it. A `Remote` adds none of its own."""
        return [*self._ids(), *(id for _, child in self.children() for id in child.node_ids())]

    def node_count(self) -> int:
        """The number of `node_ids()`."""
        return len(self.node_ids())

    def parallel_branch_count(self) -> int:
        """A `Parallel`'s width, summed through `Sequence`s only."""
        return 0

    def summary(self) -> PlanSummary:
        """The plan's counts of nodes and of parallel branches."""
        return PlanSummary(self.node_count(), 0, self.parallel_branch_count())

    def simplify(self) -> "ExecutionPlan":
        """The plan with `Empty` dropped, single items unwrapped and like spliced into like."""
        return self

    def to_json(self) -> str:
        """The plan as JSON text, which `from_json` reads."""
        return codec.to_json(self)

    @staticmethod
    def from_json(text: str | bytes) -> "ExecutionPlan":
        """The plan that `text` holds. Raises `PlanError`, naming the place, if it is malformed."""
        return codec.from_json(text)

    def to_graph(self) -> DisplayGraph:
        """The picture: of regions and data flow for a program's plan, and of order for others."""
        flow = self._find_flow() if self._find_flow else None
        return draw(flow.outline if flow else outline(self), flow)

    def to_mermaid(self) -> str:
        """The picture as the text of a Mermaid flowchart."""
        return self.to_graph().to_mermaid()

    def _repr_svg_(self) -> str:
        return self.to_graph().to_svg()

    def __str__(self) -> str:
        return "".join(f"{line}\n" for line in self._lines(""))

    def _lines(self, indent: str) -> Iterator[str]:
        yield indent + self._heading()
        for label, child in self.children():
            if label is not None:
                yield f"{indent}  {self._label.format(label)}:"
            yield from child._lines(indent + ("  " if label is None else "    "))

    # What a variant says of itself in text and pictures.

    _label = "[{}]"

    def _ids(self) -> Iterable[str]:
        return ()

    def _heading(self) -> str:
        return type(self).__name__ + "".join(f"({id})" for id in self._ids()) + ":"

    def _details(self) -> list[str]:
        return [type(self).__name__.lower()]

    def _ending(self) -> str:
        return "result"


def outline(plan: ExecutionPlan) -> Outline:
    """What a picture shows of `plan`."""
    children = [(label, outline(child)) for label, child in plan.children()]
    kind = type(plan).__name__.lower()
    return Outline(kind, list(plan._ids()), plan._details(), plan._ending(), children)


def with_flow(plan: ExecutionPlan, find: Callable[[], Flow]) -> ExecutionPlan:
    """An equal plan whose pictures show what `find` gives. Only drawing it calls `find`."""
    drawn = copy(plan)
    object.__setattr__(drawn, "_find_flow", find)
    return drawn
