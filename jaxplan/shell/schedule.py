"""A body's plan as the shell follows it, with each pure stretch made one item."""

from collections.abc import Collection, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from jaxplan import plan
from jaxplan.graph import nodes
from jaxplan.graph.walk import all_nodes, needs, uses_of
from jaxplan.shell.stretch import Stretch


class Together(NamedTuple):
    """Branches that overlap in time."""

    branches: list["Schedule"]


Schedule = list[Stretch | Together | nodes.Node]


class Scheduler:
    """`walked` has the ids of the body's nodes that the shell runs. `saving`: there is a store."""

    def __init__(self, body: nodes.Body, walked: Collection[str], saving: bool) -> None:
        self._body, self._walked, self._saving = body, walked, saving
        self._places = {node.id: place for place, node in enumerate(body.nodes)}
        self._users: dict[str, set[str | None]] = {}
        for user, uses in [*((n.id, needs(n)) for n in body.nodes), (None, uses_of(body.results))]:
            for use in uses:
                self._users.setdefault(use.node, set()).add(user)
        self.inner_plans: dict[nodes.Body, plan.ExecutionPlan] = {}
        """For the bodies of the walked nodes."""

    def schedule(self, *items: plan.ExecutionPlan) -> Schedule:
        found: Schedule = []
        parts = (part for item in items for part in self._parts(item))
        for is_pure, group in groupby(parts, lambda part: isinstance(part, str)):
            run = list(group)
            found += [self._stretch(run)] if is_pure else run
        return found

    def _parts(self, item: plan.ExecutionPlan) -> Iterator[Any]:
        """In order: the ids of pure nodes, walked nodes, and `Together`s."""
        if self._is_pure(item):
            yield from self._ids(item)
        elif isinstance(item, plan.Sequence):
            for inner in item.plans:
                yield from self._parts(inner)
        elif isinstance(item, plan.Parallel):
            branches = [[inner] for inner in item.plans if not self._is_pure(inner)]
            pure = list(filter(self._is_pure, item.plans))
            ids = [id for inner in pure for id in self._ids(inner)]
            # Pure work is worth a thread only if it iterates. The rest just goes first.
            members = all_nodes(map(self._node, ids))
            if any(isinstance(node, nodes.Loop | nodes.Stream) for node in members):
                branches.append(pure)
            else:
                yield from ids
            if len(branches) == 1:
                yield from self._parts(*branches[0])
            else:
                yield Together([self.schedule(*branch) for branch in branches])
        else:
            node = self._node(next(self._ids(item)))
            self.inner_plans |= zip(node.bodies, (p for _, p in item.children()), strict=False)
            yield node

    def _node(self, id: str) -> nodes.Node:
        return self._body.nodes[self._places[id]]

    def _ids(self, item: plan.ExecutionPlan) -> Iterator[str]:
        """Those of the body's own nodes."""
        if isinstance(item, plan.Sequence | plan.Parallel):
            return (id for inner in item.plans for id in self._ids(inner))
        ids = [item.node_id] if hasattr(item, "node_id") else item.node_ids()
        return (id for id in ids if id in self._places)

    def _is_pure(self, item: plan.ExecutionPlan) -> bool:
        return not any(id in self._walked for id in self._ids(item))

    def _stretch(self, ids: list[str]) -> Stretch:
        ids, inside = sorted(ids, key=self._places.__getitem__), set(ids)
        wanted = [id for id in ids if not self._users.get(id, set()) <= inside]
        return Stretch.giving(list(map(self._node, ids)), wanted, self._saving)
