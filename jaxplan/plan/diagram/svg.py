"""The display graph as SVG. It has no styles, ids or scripts, so it can be put in any page."""

from collections.abc import Iterator
from html import escape
from itertools import pairwise
from unicodedata import east_asian_width

from jaxplan.plan.diagram.display import COLOURS, INK, LINE, Box, Diagram, DisplayNode
from jaxplan.plan.diagram.labels import printable
from jaxplan.plan.diagram.layers import LayerCell
from jaxplan.plan.diagram.layout import PADDING, Extent, Point, RoutedWire, lay_out

# There are no font metrics to hand, and the glyphs of a monospace font are 0.6 em wide.
_FONTS = "ui-monospace, SFMono-Regular, Menlo, Consolas, 'DejaVu Sans Mono', monospace"
_LABEL, _DETAIL, _LINE_HEIGHT, _HEAD = 12, 10, 15, 6
_DETAIL_INK, _TITLE_FILL = "#4b5866", "#2a69b8"
_DASHED = ' stroke-dasharray="4 3"'
_PILLS = ("input", "output", "stream", "arm", "end")
_HEADS = ("loop", "branch", "step", "map", "grad", "remote")


def to_svg(graph: Diagram) -> str:
    frame = lay_out(graph, _measure)
    width, height = round(frame.width), round(frame.height)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img" aria-label="Execution plan" '
        f'font-family="{_FONTS}" text-anchor="middle" fill="none" stroke-width="1.2">',
        *_contents(frame),
        "</svg>\n",
    ]
    return "\n".join(lines)


def _text_width(text: str, size: float) -> float:
    return 0.6 * size * sum(2 if east_asian_width(c) in "WF" else 1 for c in text)


def _measure(item: DisplayNode | Box) -> Point:
    if isinstance(item, Box):
        return (_text_width(item.title, _DETAIL) + 14, 18) if item.title else (0, 0)
    if item.kind == "fork":
        return 9, 9
    size = _DETAIL if item.kind in ("arm", "end") else _LABEL
    widths = [_text_width(item.detail, _DETAIL), *(_text_width(s, size) for s in item.lines)]
    margin = 36 if item.kind in ("branch", "step", "stream") else 22
    return max(40, max(widths) + margin), _LINE_HEIGHT * max(1, len(item.text)) + size - 2


def _n(number: float) -> str:
    return f"{round(number, 1) + 0.0:.1f}".removesuffix(".0")


def _xy(x: float, y: float) -> str:
    return f"{_n(x)},{_n(y)}"


def _rect(x: float, width: float, height: float, radius: float, paint: str) -> str:
    return f'<rect x="{_n(x)}" width="{_n(width)}" height="{_n(height)}" rx="{radius}" {paint}/>'


def _text(x: float, y: float, size: int, paint: str, text: str) -> str:
    return f'<text x="{_n(x)}" y="{_n(y)}" font-size="{size}" {paint}>{escape(text)}</text>'


def _contents(frame: Extent) -> Iterator[str]:
    yield from map(_wire, frame.wires)
    if edge := frame.back_edge:
        yield _back_edge(frame, frame.cells[edge.source], frame.cells[edge.target])
    for item in frame.box.items:
        cell = frame.cells[item.key]
        left = cell.x - cell.width / 2 if isinstance(item, Box) else cell.x
        yield f'<g transform="translate({_xy(left, cell.y)})">'
        if isinstance(item, Box):
            yield from _box(item, cell)
            yield from _contents(frame.frames[item.key])
        else:
            yield from _node(item, cell)
        yield "</g>"


def _box(box: Box, cell: LayerCell) -> Iterator[str]:
    line = COLOURS[box.place].line
    strength = "" if box.title else ' stroke-opacity=".45"'
    paint = f'fill="{line}" fill-opacity=".06" stroke="{line}"{strength}'
    yield _rect(0, cell.width, cell.height, 9, paint)
    if box.title:
        width, height = _measure(box)
        yield _rect(0, width, height, 9, f'fill="{_TITLE_FILL}"')
        yield _text(width / 2, 12.5, _DETAIL, 'fill="#fff"', box.title)


def _node(node: DisplayNode, cell: LayerCell) -> Iterator[str]:
    """A node, with the middle of its top edge as the origin."""
    fill, line = COLOURS[node.tone]
    paint, half, height = f'fill="{fill}" stroke="{line}"', cell.width / 2, cell.height
    if node.kind == "fork":
        yield f'<title>fork</title><circle cy="{_n(half)}" r="{_n(half)}" fill="{LINE}"/>'
        return
    if node.node_ids:
        yield f"<title>{escape(', '.join(map(printable, node.node_ids)))}</title>"
    if node.kind in ("branch", "step"):
        right = [(half - 12, 0), (half, height / 2), (half - 12, height)]
        right = right if node.kind == "branch" else [(half, 0), (half - 12, height)]
        corners = [*right, *((-x, height - y) for x, y in right)]
        yield f'<polygon points="{" ".join(_xy(*corner) for corner in corners)}" {paint}/>'
    else:
        yield _rect(
            -half, cell.width, height, min(height / 2, 20) if node.kind in _PILLS else 5, paint
        )
    size = _DETAIL if node.kind in ("arm", "end") else _LABEL
    ink = f'fill="{INK}"' + (' font-weight="bold"' if node.kind in _HEADS else "")
    for number, text in enumerate(node.text):
        y = size + 4.5 + _LINE_HEIGHT * number
        if number < len(node.lines):
            yield _text(0, y, size, ink, text)
        else:
            yield _text(0, y - 1, _DETAIL, f'fill="{_DETAIL_INK}"', text)


def _wire(wire: RoutedWire) -> str:
    *points, (x, y) = wire.points
    points.append((x, y - _HEAD * wire.has_head))
    path = f"M{_xy(*points[0])}"
    for (x0, y0), (x1, y1) in pairwise(points):
        if _n(x0) != _n(x1):
            path += f"C{_xy(x0, (y0 + y1) / 2)} {_xy(x1, (y0 + y1) / 2)} {_xy(x1, y1)}"
        elif y1 != y0:
            path += f"V{_n(y1)}"
    head = f'<path d="M{_xy(x, y)}l-3.5,-{_HEAD}h7z" fill="{LINE}"/>' * wire.has_head
    return f'<path d="{path}" stroke="{LINE}"{_DASHED * wire.is_control}/>{head}'


def _back_edge(frame: Extent, end: LayerCell, head: LayerCell) -> str:
    """From a loop's end, up one side of its box, to its head."""
    line, side = COLOURS[frame.box.place].line, frame.back_side
    x0, y0 = end.x + side * end.width / 2, end.y + end.height / 2
    x1, y1 = head.x + side * head.width / 2, head.y + head.height / 2
    bend, tip = 8 * side, _HEAD * side
    turn = (frame.width - PADDING if side > 0 else PADDING) - bend
    path = f"M{_xy(x0, y0)}H{_n(turn)}q{bend},0 {bend},-8V{_n(y1 + 8)}q0,-8 {-bend},-8"
    return (
        f'<path d="{path}H{_n(x1 + tip)}" stroke="{line}"{_DASHED}/>'
        f'<path d="M{_xy(x1, y1)}l{tip},-3.5v7z" fill="{line}"/>'
    )
