"""What every plan can do, written over `children()`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jaxplan.core.errors import PlanError

if TYPE_CHECKING:
    from jaxplan.plan.diagram.display import DisplayGraph
    from jaxplan.plan.diagram.flow import Flow

MAX_DEPTH = 128
"""How deeply plans may nest. No deeper plan can be made, so code that walks one may recurse."""


@dataclass(frozen=True)
class PlanSummary:
    """`cached_nodes` is always 0: cached results are looked up while running, not planning."""

    total_nodes: int
    cached_nodes: int
    parallel_branches: int


def too_deep(place: str) -> PlanError:
    return PlanError(
        f"{place} nests more than {MAX_DEPTH} plans deep.",
        "Put consecutive items in one Sequence, and independent ones in one Parallel.",
    )


class ExecutionPlan:
    """The base of all variants."""

    _depth: int
    _find_flow: "Callable[[], Flow] | None" = None

    def __post_init__(self) -> None:
        depth = 1 + max((child._depth for _, child in self.children()), default=0)
        if depth > MAX_DEPTH:
            raise too_deep(f"this {type(self).__name__}")
        object.__setattr__(self, "_depth", depth)

    def __getstate__(self) -> dict[str, Any]:
        """Copies and pickles hold data only, and so none of the graph's kernels."""
        return {name: value for name, value in vars(self).items() if name != "_find_flow"}

    def children(self) -> Iterator[tuple[str | None, "ExecutionPlan"]]:
        """Each plan directly inside this one, with its label if it is an arm or a handoff."""
        return iter(())

    def _own_ids(self) -> Iterable[str]:
        return ()

    def node_ids(self) -> list[str]:
        """Every node's id, each before those nested in it."""
        ids = list(self._own_ids())
        for _, child in self.children():
            ids += child.node_ids()
        return ids

    def node_count(self) -> int:
        return len(self.node_ids())

    def parallel_branch_count(self) -> int:
        """A `Parallel`'s width, summed through `Sequence`s only."""
        return 0

    def summary(self) -> PlanSummary:
        return PlanSummary(self.node_count(), 0, self.parallel_branch_count())

    def simplify(self) -> "ExecutionPlan":
        """Drop `Empty`, unwrap single items and splice like into like, at every depth."""
        return self

    def to_json(self) -> str:
        from jaxplan.plan.codec import to_json

        return to_json(self)

    @staticmethod
    def from_json(text: str | bytes) -> "ExecutionPlan":
        """The plan that `text` holds. Raises `PlanError`, naming the place, if it is malformed."""
        from jaxplan.plan.codec import from_json

        return from_json(text)

    def to_graph(self) -> "DisplayGraph":
        """The picture: of data flow for a program's own plan, and of order for any other."""
        from jaxplan.plan.diagram.picture import draw

        return draw(self, self._find_flow() if self._find_flow else None)

    def to_mermaid(self) -> str:
        return self.to_graph().to_mermaid()

    def _repr_svg_(self) -> str:
        return self.to_graph().to_svg()

    def __str__(self) -> str:
        from jaxplan.plan.text import to_text

        return to_text(self)
