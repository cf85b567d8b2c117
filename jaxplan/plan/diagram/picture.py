"""From a plan, and its data flow if that is known, to the display graph."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count, groupby, pairwise
from typing import Any

from jaxplan.plan import variants as v
from jaxplan.plan.base import ExecutionPlan
from jaxplan.plan.diagram import labels
from jaxplan.plan.diagram.display import (
    Box,
    DisplayEdge,
    DisplayGraph,
    DisplayNode,
    EdgeKind,
    Place,
)
from jaxplan.plan.diagram.flow import Flow, Port


def draw(plan: ExecutionPlan, flow: Flow | None) -> DisplayGraph:
    picture, root = _Picture(flow), Box("root", "plan")
    outside = _Site(root)
    for id, name in flow.inputs.items() if flow else ():
        key = picture.node(outside, "input", labels.name(name), ids=[id])
        picture.ports[Port("gives", id)] = key
    picture.add(plan, outside, [])
    if flow:
        for name in flow.outputs:
            picture.ports[Port("output", name)] = picture.node(outside, "output", labels.name(name))
        picture.connect(flow)
    edges = (DisplayEdge(*ends, kind) for ends, kind in picture.edges.items())
    return DisplayGraph(root, tuple(picture.nodes), tuple(edges))


@dataclass(frozen=True, eq=False)
class _Site:
    """Where in the picture a node goes."""

    box: Box
    place: Place | None = None
    lanes: tuple[tuple["_Site", int], ...] = ()
    """For each enclosing `Parallel`, outermost first, its own site and which item this is in."""


class _Picture:
    def __init__(self, flow: Flow | None) -> None:
        self.flow = flow
        self.nodes: list[DisplayNode] = []
        self.edges: dict[tuple[str, str], EdgeKind] = {}
        self.ports: dict[Port, str] = {}
        self.sites: dict[str, _Site] = {}
        self.boxes, self.regions = count(), count(1)

    def node(
        self, site: _Site, kind: str, *lines: str, detail: str = "", ids: Iterable[str] = ()
    ) -> str:
        node = DisplayNode(f"n{len(self.nodes)}", kind, lines, detail, tuple(ids), site.place)
        self.nodes.append(node)
        site.box.items.append(node)
        self.sites[node.key] = site
        return node.key

    def box(self, site: _Site, kind: str, title: str = "") -> _Site:
        box = Box(f"box{next(self.boxes)}", kind, title, site.place)
        site.box.items.append(box)
        return replace(site, box=box)

    def after(self, before: list[str], key: str) -> list[str]:
        """Put `key` after `before`, which shows only where there is no data flow to show."""
        if self.flow is None:
            self.edges.update({(source, key): "order" for source in before})
        return [key]

    def is_pure(self, plan: ExecutionPlan) -> bool:
        if isinstance(plan, v.Sequence | v.Parallel):
            return all(map(self.is_pure, plan.plans))
        return self.flow is not None and self.flow.in_shell.isdisjoint(_ids(plan))

    def add(self, plan: ExecutionPlan, site: _Site, before: list[str]) -> list[str]:
        """Draw `plan` after the nodes `before`, and give the nodes that it ends with."""
        if isinstance(plan, v.Empty):
            return before
        if self.flow and site.place != "device":
            site = replace(site, place="device" if self.is_pure(plan) else "shell")
            if site.place == "device":
                site = self.box(site, "region", f"region {next(self.regions)} · device")
        if isinstance(plan, v.Sequence):
            for item in self.items(plan, site):
                before = self.add(item, site, before)
            return before
        if isinstance(plan, v.Parallel):
            if self.flow is None:
                before = self.after(before, self.node(site, "fork"))
            site, ends = replace(site), []  # A new site, which stands for this Parallel.
            for lane, item in enumerate(self.items(plan, site)):
                ends += self.add(item, replace(site, lanes=(*site.lanes, (site, lane))), before)
            return list(dict.fromkeys(ends)) or before
        return self.construct(plan, site, before)

    def items(self, group: v.Sequence | v.Parallel, site: _Site) -> Iterator[ExecutionPlan]:
        """The items of `group`. In the shell, adjacent pure ones count as one."""
        if site.place != "shell":
            yield from group.plans
            return
        is_ordered = isinstance(group, v.Sequence)
        items = group.plans if is_ordered else sorted(group.plans, key=self.is_pure)
        for joined, run in groupby(items, self.is_pure):
            plans = list(run)
            yield from [type(group)(plans)] if joined else plans

    def construct(self, plan: ExecutionPlan, site: _Site, before: list[str]) -> list[str]:
        ids, children = _ids(plan), list(plan.children())
        kind = "call" if isinstance(plan, v.Execute) else type(plan).__name__.lower()
        inside = self.box(site, kind) if children else site
        own = replace(inside, place="shell") if isinstance(plan, v.Step | v.Remote) else inside
        notes = [self.flow.details.get(id) for id in ids] if self.flow else []
        detail = [*labels.details(plan), *dict.fromkeys(filter(None, notes))] + ["shell"] * (
            own.place == "shell"
        )
        lines = labels.listed(ids, " →" if isinstance(plan, v.Stream) else ",")
        head = end = self.node(own, kind, *lines, detail=" · ".join(detail), ids=ids)
        self.after(before, head)
        if children:
            ends = []
            for number, (label, child) in enumerate(children):
                start, within = head, inside
                if label is not None:
                    within = self.box(inside, "arm")
                    start = self.node(within, "arm", labels.name(label))
                    self.edges[head, start] = "control"
                self.ports[Port("params", ids[0], number)] = start
                ends += self.add(child, within, [start])
            end = self.node(own, "end", labels.ending(plan))
            self.after(ends, end)
            if isinstance(plan, v.Step):  # It may return, and not hand off.
                self.edges[head, end] = "data" if self.flow else "order"
            if isinstance(plan, v.Loop):
                self.edges[end, head] = "back"
        for id in ids:
            self.ports[Port("takes", id)], self.ports[Port("gives", id)] = head, end
        return [end]

    def connect(self, flow: Flow) -> None:
        """Draw the data flow. A value that several items of one `Parallel` take gets a fork."""
        wires = [(self.ports[a], self.ports[b], control) for a, b, control in flow.wires]
        wires = [wire for wire in wires if wire[0] != wire[1]]
        takers: dict[tuple[str, _Site], set[int]] = defaultdict(set)
        for source, target, _ in wires:
            for parallel, lane in self.sites[target].lanes:
                takers[source, parallel].add(lane)
        forks = {
            (source, parallel): self.node(parallel, "fork")
            for (source, parallel), lanes in takers.items()
            if len(lanes) > 1
        }
        for source, target, is_control in sorted(wires, key=lambda wire: wire[2]):
            passed = (forks.get((source, parallel)) for parallel, _ in self.sites[target].lanes)
            for ends in pairwise([source, *filter(None, passed), target]):
                self.edges.setdefault(ends, "control" if is_control and target in ends else "data")


def _ids(plan: Any) -> list[str]:
    """The ids that stand on the one display node of `plan`."""
    return [plan.node_id] if hasattr(plan, "node_id") else plan.node_ids()
