"""From a plan, and its data flow if that is known, to the display graph."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import count, pairwise

from jaxplan.plan.diagram import labels, markup, svg
from jaxplan.plan.diagram.display import (
    Box,
    Diagram,
    DisplayEdge,
    DisplayNode,
    EdgeKind,
    Placement,
)
from jaxplan.plan.diagram.flow import Flow, Outline, Port


class DisplayGraph(Diagram):
    """The picture of a plan. Each format is text, and needs no other program to make."""

    def __repr__(self) -> str:
        return f"<DisplayGraph of {len(self.nodes)} nodes and {len(self.edges)} edges>"

    def to_mermaid(self) -> str:
        """The picture as a Mermaid flowchart. By default Mermaid refuses over 500 edges."""
        return markup.to_mermaid(self)

    def to_graphviz(self) -> str:
        """The picture in Graphviz's DOT language."""
        return markup.to_graphviz(self)

    def to_svg(self) -> str:
        """The picture as SVG, which suits light and dark pages."""
        return svg.to_svg(self)

    def _repr_svg_(self) -> str:
        return self.to_svg()


def draw(plan: Outline, flow: Flow | None) -> DisplayGraph:
    picture, root = _Picture(flow), Box("root", "plan")
    outside = _Site(root)
    for id, name in flow.inputs.items() if flow else ():
        key = picture.node(outside, "input", labels.name(name), ids=[id])
        picture.ports[Port("gives", id)] = key
    picture.add(plan, _Site(root, "shell" if flow else None), [])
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
    place: Placement | None = None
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

    def add(self, plan: Outline, site: _Site, before: list[str]) -> list[str]:
        """Draw `plan` after the nodes `before`, and give the nodes that it ends with."""
        if plan.kind == "region":
            title = f"region {next(self.regions)} · device"
            site = self.box(replace(site, place="device"), "region", title)
        if plan.kind in ("empty", "region", "sequence"):
            for _, item in plan.children:
                before = self.add(item, site, before)
            return before
        if plan.kind == "parallel":
            if self.flow is None:
                before = self.after(before, self.node(site, "fork"))
            site, ends = replace(site), []  # A new site, which stands for this Parallel.
            for lane, (_, item) in enumerate(plan.children):
                ends += self.add(item, replace(site, lanes=(*site.lanes, (site, lane))), before)
            return list(dict.fromkeys(ends)) or before
        return self.construct(plan, site, before)

    def construct(self, plan: Outline, site: _Site, before: list[str]) -> list[str]:
        ids, children = plan.ids, plan.children
        kind = "call" if plan.kind == "execute" else plan.kind
        inside = self.box(site, kind) if children else site
        own = replace(inside, place="shell") if kind in ("step", "remote") else inside
        notes = [self.flow.details.get(id) for id in ids] if self.flow else []
        detail = [*plan.details, *dict.fromkeys(filter(None, notes))]
        if own.place == "shell":
            detail.append("shell")
        lines = labels.listed(ids, " →" if kind == "stream" else ",")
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
            end = self.node(own, "end", plan.ending)
            self.after(ends, end)
            if kind == "step":  # It may return, and not hand off.
                self.edges[head, end] = "data" if self.flow else "order"
            if kind == "loop":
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
