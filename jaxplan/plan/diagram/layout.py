"""Where everything in a display graph goes.

Each box is laid out alone, innermost first, and is then one cell in the box around it. A value
enters a box once, through a gate in its top edge, and leaves through one in its bottom edge. All
the edges from one node share a wire for as long as they can.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from itertools import pairwise
from typing import NamedTuple

from jaxplan.plan.diagram.display import Box, Diagram, DisplayEdge, DisplayNode
from jaxplan.plan.diagram.layers import LayerCell, Rows, arrange, link

PADDING, ROW_GAP, BACK_EDGE_ROOM = 14.0, 28.0, 18.0
MAX_BENDS = 50_000
"""In a box whose wires would pass more rows than this in all, the longest go behind the nodes."""

Point = tuple[float, float]
Measure = Callable[[DisplayNode | Box], Point]
"""The size of a node, or of a box's title."""


class RoutedWire(NamedTuple):
    points: list[Point]
    is_control: bool
    has_head: bool


@dataclass(eq=False)
class Extent:
    """A box laid out, with its top left corner as the origin."""

    box: Box
    width: float = 0
    height: float = 0
    cells: dict[str, LayerCell] = field(default_factory=dict)
    frames: dict[str, "Extent"] = field(default_factory=dict)
    wires: list[RoutedWire] = field(default_factory=list)
    back_edge: DisplayEdge | None = None
    back_side: int = 1
    """Whether the back edge runs on the right, 1, or on the left, -1."""
    gates: dict[str, LayerCell] = field(default_factory=dict)
    """By the key of the node whose value passes through."""


class _Hop(NamedTuple):
    """The part of an edge in one box: between two of its items, where None is a gate."""

    source: str
    start: str | None
    end: str | None


def lay_out(graph: Diagram, measure: Measure) -> Extent:
    paths: dict[str, tuple[str, ...]] = {}
    pending: list[tuple[Box, tuple[str, ...]]] = [(graph.root, (graph.root.key,))]
    for box, path in pending:
        for item in box.items:
            paths[item.key] = (*path, item.key)
            if isinstance(item, Box):
                pending.append((item, paths[item.key]))

    hops: dict[str, dict[_Hop, bool]] = defaultdict(dict)
    back_edges: dict[str, DisplayEdge] = {}
    for edge in graph.edges:
        out, into = paths[edge.source], paths[edge.target]
        if edge.kind == "back":
            back_edges[out[-2]] = edge
            continue
        part = next(i for i, (a, b) in enumerate(zip(out, into, strict=False)) if a != b)
        legs: list[tuple[str, str | None, str | None]] = [(out[part - 1], out[part], into[part])]
        legs += ((outer, item, None) for outer, item in pairwise(out[part:]))
        legs += ((outer, None, item) for outer, item in pairwise(into[part:]))
        for key, start, end in legs:
            hop = _Hop(edge.source, start, end)
            hops[key][hop] = hops[key].get(hop, True) and edge.kind == "control"

    frames: dict[str, Extent] = {}
    for box, _ in reversed(pending):
        frame = frames[box.key] = Extent(box, back_edge=back_edges.get(box.key))
        for item in box.items:
            if isinstance(item, Box):
                inner = frame.frames[item.key] = frames[item.key]
                frame.cells[item.key] = LayerCell(inner.width, inner.height)
            else:
                frame.cells[item.key] = LayerCell(*measure(item))
        _fill(frame, hops[box.key], measure(box))
    return frames[graph.root.key]


def _rank(frame: Extent, hops: dict[_Hop, bool]) -> Rows:
    """The items in rows, between an empty first and last row for the gates."""
    cells, items = frame.cells, frame.box.items
    before: dict[str, list[str]] = {key: [] for key in cells}
    for _, start, end in hops:
        if start and end:
            before[end].append(start)
    # A construct reads from its own node at the top to its end at the bottom.
    first = items[0].key if frame.box.kind not in ("plan", "region") else None
    for item in items[1:] if first else ():
        before[item.key].append(items[0].key)
        if isinstance(item, DisplayNode) and item.kind == "end":
            before[item.key] += (key for key in cells if key != item.key)

    order = list(TopologicalSorter(before).static_order())
    for key in order:
        cells[key].row = 1 + max((cells[other].row for other in before[key]), default=0)
    # What nothing in the box feeds goes just above its first use.
    needed: dict[str, int] = {}
    for key in reversed(order):
        for other in before[key]:
            needed[other] = min(needed.get(other, cells[key].row), cells[key].row)
    for key, row in needed.items():
        if not before[key]:
            cells[key].row = row - 1

    rows: Rows = [[] for _ in range(2 + max((cell.row for cell in cells.values()), default=0))]
    for cell in cells.values():
        rows[cell.row].append(cell)
    return rows


def _fill(frame: Extent, hops: dict[_Hop, bool], title: Point) -> None:
    rows = _rank(frame, hops)

    def anchor(source: str, item: str | None, gate_row: int) -> tuple[LayerCell, float]:
        if item is None:
            if source not in frame.gates:
                frame.gates[source] = LayerCell(row=gate_row)
                rows[gate_row].append(frame.gates[source])
            return frame.gates[source], 0
        inner = frame.frames.get(item)
        return frame.cells[item], inner.gates[source].x - inner.width / 2 if inner else 0

    ends = {
        hop: (anchor(hop.source, hop.start, 0), anchor(hop.source, hop.end, len(rows) - 1))
        for hop in hops
    }
    trunks: dict[str, list[tuple[LayerCell, float]]] = {}
    routes, spare = {}, MAX_BENDS
    for hop in sorted(hops, key=lambda hop: ends[hop][1][0].row - ends[hop][0][0].row):
        start, end = ends[hop]
        trunk = trunks.setdefault(hop.source, [start])
        shared, missing = len(trunk) - 1, end[0].row - 1 - trunk[-1][0].row
        if missing <= spare:
            spare -= missing
            for row in range(trunk[-1][0].row + 1, end[0].row):
                rows[row].append(LayerCell(row=row))
                link(*trunk[-1], rows[row][-1], 0)
                trunk.append((rows[row][-1], 0))
            link(*trunk[-1], *end)
        routes[hop] = [*trunk[shared:], end]

    arrange(rows)
    bottoms = _place(frame, rows, title)
    _draw_wires(frame, hops, routes, bottoms)


def _place(frame: Extent, rows: Rows, title: Point) -> list[float]:
    """Move the cells inside the frame, and size it. Gives the bottom of each row."""
    cells = [cell for row in rows for cell in row]
    left = min((cell.x - cell.width / 2 for cell in cells), default=0) - PADDING
    right = max((cell.x + cell.width / 2 for cell in cells), default=0) + PADDING
    if frame.back_edge:
        head = frame.cells[frame.back_edge.target]
        if 2 * rows[head.row].index(head) < len(rows[head.row]) - 1:  # Fewer wires to cross.
            frame.back_side, left = -1, left - BACK_EDGE_ROOM
        else:
            right += BACK_EDGE_ROOM
    left = min([left, *(gate.x - title[0] - PADDING / 2 for gate in rows[0])])
    for cell in cells:
        cell.x -= left
    frame.width = max(right - left, title[0] + PADDING)

    y, bottoms = 0.0, []
    for number, row in enumerate(rows):
        if number:
            above = rows[number - 1]
            slants = [abs(c.x + a - o.x - b) for c in above for o, a, b in c.below]
            is_edge = number in (1, len(rows) - 1)
            least = PADDING + (title[1] * 0.7 if number == 1 else 0) if is_edge else ROW_GAP
            y += max(least, min(ROW_GAP * 0.7 + max(slants) / 6, 3 * ROW_GAP) if slants else 0)
        for cell in row:
            cell.y = y
        y += max((cell.height for cell in row), default=0)
        bottoms.append(y)
    frame.height = y
    return bottoms


def _draw_wires(
    frame: Extent,
    hops: dict[_Hop, bool],
    routes: dict[_Hop, list[tuple[LayerCell, float]]],
    bottoms: list[float],
) -> None:
    forks = {item.key for item in frame.box.items if item.kind == "fork"}
    wires: dict[_Hop, RoutedWire] = {}
    arrivals: dict[LayerCell, list[list[Point]]] = defaultdict(list)
    is_control: dict[str, bool] = {}
    for hop, route in reversed(routes.items()):
        (start, offset), *rest = route
        points = [(start.x + offset, start.y + start.height)]
        for (above, _), (cell, offset) in zip(route, rest, strict=False):
            points += [(points[-1][0], bottoms[above.row]), (cell.x + offset, cell.y)]
        has_head = hop.end is not None and hop.end not in frame.frames and hop.end not in forks
        # A stretch of trunk also carries every longer hop of its value.
        is_control[hop.source] = hops[hop] and (len(rest) == 1 or is_control.get(hop.source, True))
        wires[hop] = RoutedWire(points, is_control[hop.source], has_head)
        if has_head:
            arrivals[cell].append(points)
    frame.wires = list(reversed(wires.values()))
    for cell, paths in arrivals.items():
        step = min(14.0, max(cell.width - 24, 8) / len(paths))
        for place, points in enumerate(sorted(paths, key=lambda points: points[-2][0])):
            points[-1] = (cell.x + step * (place - (len(paths) - 1) / 2), cell.y)
