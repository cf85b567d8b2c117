"""Finding a plan's regions: the pure parts that are each compiled as one computation.

What is left outside the regions is what the shell runs.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from itertools import groupby

from jaxplan import plan
from jaxplan.compiler.emit import body_plans, plan_of_node
from jaxplan.graph.nodes import Body, Loop, Stream
from jaxplan.graph.walk import all_nodes, needs, uses_of
from jaxplan.plan import ExecutionPlan
from jaxplan.plan.variants import Region, own_ids


def partition(body: Body, order: ExecutionPlan, in_shell: Set[str]) -> ExecutionPlan:
    """`order`, the plan of `body`, with all but the nodes `in_shell` wrapped in `Region`s."""
    if not body.nodes:
        return plan.Empty()
    if not any(node.id in in_shell for node in body.nodes):
        return Region(order)
    return _Partitioner(body, in_shell).in_sequence([order.simplify()])


class _Partitioner:
    def __init__(self, body: Body, in_shell: Set[str]) -> None:
        self._in_shell = in_shell
        self._nodes = {node.id: node for node in body.nodes}
        self._numbers = {node.id: number for number, node in enumerate(body.nodes)}
        self._users: defaultdict[str, set[str | None]] = defaultdict(set)
        """For each value, the nodes that take it. None stands for the body's results."""
        for user, uses in [*((n.id, needs(n)) for n in body.nodes), (None, uses_of(body.results))]:
            for use in uses:
                self._users[use.node].add(user)

    def in_sequence(self, items: Iterable[ExecutionPlan]) -> ExecutionPlan:
        """`items`, one after another. Pure neighbours share a region."""
        steps: list[ExecutionPlan] = []
        parts = (part for item in items for part in self._parts(item))
        for is_pure, run in groupby(parts, self._is_pure):
            alike = list(run)
            steps += [self._region(alike)] if is_pure else alike
        return steps[0] if len(steps) == 1 else plan.Sequence(steps)

    def _parts(self, item: ExecutionPlan) -> Iterator[ExecutionPlan]:
        """`item` as a series of pure plans, and of items that the shell runs."""
        if self._is_pure(item):
            yield item
        elif isinstance(item, plan.Sequence):
            for inner in item.plans:
                yield from self._parts(inner)
        elif isinstance(item, plan.Parallel):
            branches = [inner for inner in item.plans if not self._is_pure(inner)]
            if pure := list(filter(self._is_pure, item.plans)):
                together = pure[0] if len(pure) == 1 else plan.Parallel(pure)
                if self._iterates(together):
                    branches.append(together)
                else:  # Work that does not iterate is not worth a thread, so it just goes first.
                    yield together
            if len(branches) == 1:
                yield from self._parts(branches[0])
            else:
                yield plan.Parallel([self.in_sequence([branch]) for branch in branches])
        else:
            node = self._nodes[next(own_ids(item))]
            pairs = zip(node.bodies, body_plans(item, node), strict=True)
            yield plan_of_node(node, [partition(*pair, self._in_shell) for pair in pairs])

    def _is_pure(self, item: ExecutionPlan) -> bool:
        return self._in_shell.isdisjoint(own_ids(item))

    def _iterates(self, item: ExecutionPlan) -> bool:
        members = all_nodes(self._nodes[id] for id in own_ids(item))
        return any(isinstance(node, Loop | Stream) for node in members)

    def _region(self, items: Sequence[ExecutionPlan]) -> Region:
        order = items[0] if len(items) == 1 else plan.Sequence(items)
        inside = set(own_ids(order))
        used_outside = (id for id in inside if not self._users[id] <= inside)
        return Region(order, tuple(sorted(used_outside, key=self._numbers.__getitem__)))
