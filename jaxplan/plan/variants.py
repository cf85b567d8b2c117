"""The variants of a plan. Each checks its fields when it is made, and holds lists as tuples."""

import json
from collections import abc
from dataclasses import astuple, dataclass, field, replace
from typing import Any, Self

from jaxplan.plan.base import ExecutionPlan
from jaxplan.plan.codec import variant
from jaxplan.plan.diagram import labels
from jaxplan.plan.fields import (
    BodyTerminal,
    Exhaust,
    Tag,
    WhenSignaled,
    WorkerId,
    is_count,
    is_list_of,
    require,
    require_type,
)

Children = abc.Iterator[tuple[str | None, ExecutionPlan]]
Labelled = abc.Sequence[tuple[str, ExecutionPlan]]


def _is_labelled(pair: Any) -> bool:
    is_pair = isinstance(pair, list | tuple) and len(pair) == 2
    return is_pair and isinstance(pair[0], str) and isinstance(pair[1], ExecutionPlan)


def _freeze_labelled(owner: object, name: str) -> None:
    pairs = getattr(owner, name)
    pairs = list(pairs.items()) if isinstance(pairs, abc.Mapping) else pairs
    require(owner, name, is_list_of(pairs, _is_labelled), "a list of (label, plan) pairs")
    object.__setattr__(owner, name, tuple(map(tuple, pairs)))


def _simplify_labelled(pairs: Labelled) -> Labelled:
    return [(label, plan.simplify()) for label, plan in pairs]


@variant
@dataclass(frozen=True)
class Empty(ExecutionPlan):
    """A plan that runs nothing."""

    def _heading(self) -> str:
        return "Empty"


@dataclass(frozen=True)
class _Group(ExecutionPlan):
    plans: abc.Sequence[ExecutionPlan]

    def __post_init__(self) -> None:
        are_plans = is_list_of(self.plans, lambda item: isinstance(item, ExecutionPlan))
        require(self, "plans", are_plans, "a list of plans")
        object.__setattr__(self, "plans", tuple(self.plans))
        super().__post_init__()

    def children(self) -> Children:
        return ((None, plan) for plan in self.plans)

    def simplify(self) -> ExecutionPlan:
        items: list[ExecutionPlan] = []
        for _, child in self.children():
            item = child.simplify()
            if isinstance(item, type(self)):
                items += item.plans
            elif not isinstance(item, Empty):
                items.append(item)
        if len(items) > 1:
            return type(self)(items)
        return items[0] if items else Empty()


@variant
@dataclass(frozen=True)
class Sequence(_Group):
    """Runs `plans` one after another."""

    def parallel_branch_count(self) -> int:
        return sum(child.parallel_branch_count() for _, child in self.children())


@variant
@dataclass(frozen=True)
class Parallel(_Group):
    """Runs `plans`, which must not depend on each other. Those with effects overlap in time."""

    def parallel_branch_count(self) -> int:
        return len(self.plans)


@dataclass(frozen=True)
class _OfNode(ExecutionPlan):
    node_id: str

    def __post_init__(self) -> None:
        require_type(self, "node_id", str, "a string")
        super().__post_init__()

    def _ids(self) -> abc.Iterable[str]:
        return (self.node_id,)


@variant
@dataclass(frozen=True)
class Execute(_OfNode):
    """Runs the node `node_id`, which has no body."""

    def _heading(self) -> str:
        return f"Execute({self.node_id})"

    def _details(self) -> list[str]:
        return []


@variant
@dataclass(frozen=True)
class Step(_OfNode):
    """Drives a step's generator, and then perhaps runs one of its `(label, plan)` handoffs."""

    handoffs: Labelled = ()
    _label = "~>{}"

    def __post_init__(self) -> None:
        _freeze_labelled(self, "handoffs")
        super().__post_init__()

    def children(self) -> Children:
        return iter(self.handoffs)

    def simplify(self) -> Self:
        return replace(self, handoffs=_simplify_labelled(self.handoffs))

    def _heading(self) -> str:
        return f"Step({self.node_id})"


@variant
@dataclass(frozen=True)
class Branch(_OfNode):
    """Runs the one of `arms`, which are `(label, plan)` pairs, that the selector chooses."""

    arms: Labelled

    def __post_init__(self) -> None:
        _freeze_labelled(self, "arms")
        super().__post_init__()

    def children(self) -> Children:
        return iter(self.arms)

    def simplify(self) -> Self:
        return replace(self, arms=_simplify_labelled(self.arms))


@dataclass(frozen=True)
class _WithBody(_OfNode):
    body: ExecutionPlan

    def __post_init__(self) -> None:
        require_type(self, "body", ExecutionPlan, "a plan")
        super().__post_init__()

    def children(self) -> Children:
        yield None, self.body

    def simplify(self) -> Self:
        return replace(self, body=self.body.simplify())


@variant
@dataclass(frozen=True)
class Loop(_WithBody):
    """Repeats `body`.

    Attributes:
        max_iterations: the cap on its passes, or None.
        until: the stop signal.
        carry_from: the node of the body that gives the carry, if exactly one does. It describes
            the graph's data flow, so it cannot be changed to another node.
    """

    max_iterations: int | None = None
    until: WhenSignaled | Exhaust | BodyTerminal = field(default_factory=Exhaust)
    carry_from: str | None = None

    def __post_init__(self) -> None:
        cap = self.max_iterations
        require(self, "max_iterations", cap is None or is_count(cap, 0), "a count or None")
        conditions = WhenSignaled | Exhaust | BodyTerminal
        require_type(self, "until", conditions, "WhenSignaled(node) or Exhaust()")
        require_type(self, "carry_from", str | None, "a string or None")
        super().__post_init__()

    def _heading(self) -> str:
        cap = self.max_iterations
        return f"Loop({self.node_id}, max={'None' if cap is None else f'Some({cap})'}):"

    def _details(self) -> list[str]:
        if (cap := self.max_iterations) is None:
            return ["loop"]
        bound = "" if isinstance(self.until, Exhaust) else "≤ "
        return ["loop", f"{bound}{cap:,} {'pass' if cap == 1 else 'passes'}"]

    def _ending(self) -> str:
        is_signaled = isinstance(self.until, WhenSignaled)
        return f"until {labels.name(*astuple(self.until))}" if is_signaled else "next pass"


@variant
@dataclass(frozen=True)
class Map(_WithBody):
    """Runs `body` on each row."""

    def _ending(self) -> str:
        return "stack rows"


@variant
@dataclass(frozen=True)
class Grad(_WithBody):
    """Differentiates `body`."""

    def _ending(self) -> str:
        return "derivative"


@variant
@dataclass(frozen=True)
class Remote(_OfNode):
    """Runs `plan` on the machine of a Ray cluster that `target` names."""

    target: WorkerId | Tag
    plan: ExecutionPlan

    def __post_init__(self) -> None:
        require_type(self, "target", WorkerId | Tag, "WorkerId(id) or Tag(tag)")
        require_type(self, "plan", ExecutionPlan, "a plan")
        super().__post_init__()

    def children(self) -> Children:
        yield None, self.plan

    def node_ids(self) -> list[str]:
        return self.plan.node_ids()

    def simplify(self) -> Self:
        return replace(self, plan=self.plan.simplify())

    def _heading(self) -> str:
        where = json.dumps(*astuple(self.target), ensure_ascii=False)
        return f"Remote({self.node_id}, target={type(self.target).__name__}({where})):"

    def _details(self) -> list[str]:
        kind = "tag" if isinstance(self.target, Tag) else "worker"
        return ["remote", f"{kind} {labels.name(*astuple(self.target))}"]


class _NodeIds(tuple[str, ...]):
    """`node_ids` is a field of two variants and a method of all of them, so it is both."""

    def __call__(self) -> list[str]:
        return list(self)


@dataclass(frozen=True)
class _OfNodes(ExecutionPlan):
    node_ids: Any = field()  # Without `field()`, the inherited method would be its default.

    def __post_init__(self) -> None:
        are_ids = is_list_of(self.node_ids, lambda item: isinstance(item, str))
        require(self, "node_ids", are_ids, "a list of strings")
        object.__setattr__(self, "node_ids", _NodeIds(self.node_ids))
        super().__post_init__()

    def _ids(self) -> abc.Iterable[str]:
        return self.node_ids

    def _heading(self) -> str:
        return f"{type(self).__name__}[{' → '.join(self.node_ids)}]"


@variant
@dataclass(frozen=True)
class Composite(_OfNodes):
    """Runs pure calls in the order of `node_ids`, lowered as a unit under one named scope."""

    def _details(self) -> list[str]:
        return ["fused"]


@variant
@dataclass(frozen=True)
class Stream(_OfNodes):
    """Runs a stream, `chunk_size` rows at a time. `node_ids` has its id, and then its stages'."""

    chunk_size: int

    def __post_init__(self) -> None:
        require(self, "chunk_size", is_count(self.chunk_size, 1), "a positive integer")
        super().__post_init__()

    def _heading(self) -> str:
        return f"{super()._heading()}(chunk_size={self.chunk_size})"

    def _details(self) -> list[str]:
        return ["stream", f"chunks of {self.chunk_size:,}"]


@dataclass(frozen=True, eq=False)
class Region(ExecutionPlan):
    """A pure `plan` that is compiled as one computation. Only the partition pass makes these."""

    plan: ExecutionPlan
    gives: tuple[str, ...] | None = None
    """The nodes whose values are used outside it. None if it is a whole body, with its results."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "_depth", self.plan._depth)  # Any plan can be partitioned.

    def children(self) -> Children:
        yield None, self.plan

    def simplify(self) -> ExecutionPlan:
        return self.plan.simplify()


def own_ids(plan: ExecutionPlan) -> abc.Iterator[str]:
    """The ids of the nodes that `plan` runs itself, in order, without those in their bodies."""
    if isinstance(plan, _Group | Region):
        for _, child in plan.children():
            yield from own_ids(child)
    else:
        yield from plan.node_ids[:1] if isinstance(plan, Stream) else plan._ids()
