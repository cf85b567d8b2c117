"""The variants of a plan. Each checks its fields when it is made, and holds lists as tuples."""

import reprlib
from collections import abc
from dataclasses import dataclass, field, replace
from typing import Any, Self

from jaxplan.core.errors import PlanError
from jaxplan.plan.base import ExecutionPlan

Children = abc.Iterator[tuple[str | None, ExecutionPlan]]
Labelled = abc.Sequence[tuple[str, ExecutionPlan]]


def _require(owner: object, name: str, holds: bool, expected: str) -> None:
    if not holds:
        got = reprlib.repr(getattr(owner, name))
        raise PlanError(f"{type(owner).__name__}.{name} must be {expected}, but is {got}.")


def _require_type(owner: object, name: str, kind: Any, expected: str) -> None:
    _require(owner, name, isinstance(getattr(owner, name), kind), expected)


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


def _is_list_of(value: object, check: abc.Callable[[Any], bool]) -> bool:
    return isinstance(value, list | tuple) and all(map(check, value))


def _is_labelled(pair: Any) -> bool:
    is_pair = isinstance(pair, list | tuple) and len(pair) == 2
    return is_pair and isinstance(pair[0], str) and isinstance(pair[1], ExecutionPlan)


def _freeze_labelled(owner: object, name: str) -> None:
    pairs = getattr(owner, name)
    pairs = list(pairs.items()) if isinstance(pairs, abc.Mapping) else pairs
    _require(owner, name, _is_list_of(pairs, _is_labelled), "a list of (label, plan) pairs")
    object.__setattr__(owner, name, tuple(map(tuple, pairs)))


def _simplify_labelled(pairs: Labelled) -> Labelled:
    return [(label, plan.simplify()) for label, plan in pairs]


@dataclass(frozen=True)
class WhenSignaled:
    """The loop ends when `node` says so."""

    node: str

    def __post_init__(self) -> None:
        _require_type(self, "node", str, "a string")


@dataclass(frozen=True)
class Exhaust:
    """The loop takes all its passes."""


@dataclass(frozen=True)
class BodyTerminal:
    """The body's last node ends the loop. Stored plans may say so; the compiler never does."""


@dataclass(frozen=True)
class WorkerId:
    id: str

    def __post_init__(self) -> None:
        _require_type(self, "id", str, "a string")


@dataclass(frozen=True)
class Tag:
    tag: str

    def __post_init__(self) -> None:
        _require_type(self, "tag", str, "a string")


@dataclass(frozen=True)
class Empty(ExecutionPlan):
    """Nothing to do."""


@dataclass(frozen=True)
class _Group(ExecutionPlan):
    plans: abc.Sequence[ExecutionPlan]

    def __post_init__(self) -> None:
        are_plans = _is_list_of(self.plans, lambda item: isinstance(item, ExecutionPlan))
        _require(self, "plans", are_plans, "a list of plans")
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


@dataclass(frozen=True)
class Sequence(_Group):
    """`plans`, one after another."""

    def parallel_branch_count(self) -> int:
        return sum(child.parallel_branch_count() for _, child in self.children())


@dataclass(frozen=True)
class Parallel(_Group):
    """`plans`, which do not depend on each other."""

    def parallel_branch_count(self) -> int:
        return len(self.plans)


@dataclass(frozen=True)
class _OfNode(ExecutionPlan):
    node_id: str

    def __post_init__(self) -> None:
        _require_type(self, "node_id", str, "a string")
        super().__post_init__()

    def _own_ids(self) -> abc.Iterable[str]:
        return (self.node_id,)


@dataclass(frozen=True)
class Execute(_OfNode):
    """One node."""


@dataclass(frozen=True)
class Step(_OfNode):
    """A generator that the shell drives, and the plans that it may hand off to."""

    handoffs: Labelled = ()

    def __post_init__(self) -> None:
        _freeze_labelled(self, "handoffs")
        super().__post_init__()

    def children(self) -> Children:
        return iter(self.handoffs)

    def simplify(self) -> Self:
        return replace(self, handoffs=_simplify_labelled(self.handoffs))


@dataclass(frozen=True)
class Branch(_OfNode):
    """One of `arms`."""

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
        _require_type(self, "body", ExecutionPlan, "a plan")
        super().__post_init__()

    def children(self) -> Children:
        yield None, self.body

    def simplify(self) -> Self:
        return replace(self, body=self.body.simplify())


@dataclass(frozen=True)
class Loop(_WithBody):
    """`body`, repeated. `carry_from` is None unless exactly one of its nodes gives the carry."""

    max_iterations: int | None = None
    until: WhenSignaled | Exhaust | BodyTerminal = field(default_factory=Exhaust)
    carry_from: str | None = None

    def __post_init__(self) -> None:
        cap = self.max_iterations
        _require(self, "max_iterations", cap is None or _is_count(cap, 0), "a count or None")
        conditions = WhenSignaled | Exhaust | BodyTerminal
        _require_type(self, "until", conditions, "WhenSignaled(node) or Exhaust()")
        _require_type(self, "carry_from", str | None, "a string or None")
        super().__post_init__()


@dataclass(frozen=True)
class Map(_WithBody):
    """`body`, on each row."""


@dataclass(frozen=True)
class Grad(_WithBody):
    """`body`, differentiated."""


@dataclass(frozen=True)
class Remote(_OfNode):
    """`plan`, on another machine."""

    target: WorkerId | Tag
    plan: ExecutionPlan

    def __post_init__(self) -> None:
        _require_type(self, "target", WorkerId | Tag, "WorkerId(id) or Tag(tag)")
        _require_type(self, "plan", ExecutionPlan, "a plan")
        super().__post_init__()

    def children(self) -> Children:
        yield None, self.plan

    def _own_ids(self) -> abc.Iterable[str]:
        return ()

    def simplify(self) -> Self:
        return replace(self, plan=self.plan.simplify())


class _NodeIds(tuple[str, ...]):
    """`node_ids` is a field of two variants and a method of all of them, so it is both."""

    def __call__(self) -> list[str]:
        return list(self)


@dataclass(frozen=True)
class _OfNodes(ExecutionPlan):
    node_ids: Any = field()  # Without `field()`, the inherited method would be its default.

    def __post_init__(self) -> None:
        are_ids = _is_list_of(self.node_ids, lambda item: isinstance(item, str))
        _require(self, "node_ids", are_ids, "a list of strings")
        object.__setattr__(self, "node_ids", _NodeIds(self.node_ids))
        super().__post_init__()


@dataclass(frozen=True)
class Composite(_OfNodes):
    """Connected differentiable calls, in an order that they can run in."""


@dataclass(frozen=True)
class Stream(_OfNodes):
    """Stages that take their rows a chunk at a time."""

    chunk_size: int

    def __post_init__(self) -> None:
        _require(self, "chunk_size", _is_count(self.chunk_size, 1), "a positive integer")
        super().__post_init__()
