"""The display graph as Mermaid and as Graphviz. Ids are never identifiers there, only labels."""

import re
from collections.abc import Iterator

from jaxplan.plan.diagram.display import COLOURS, INK, LINE, Box, Diagram, DisplayNode

_MERMAID_SHAPES = {
    "input": "([{}])",
    "output": "([{}])",
    "stream": "([{}])",
    "composite": "[[{}]]",
    "branch": "{{{{{}}}}}",
    "step": "[/{}/]",
    "arm": ">{}]",
    "fork": "(({}))",
}
_MERMAID_ARROWS = {"data": "-->", "order": "-->", "control": "-.->", "back": "-.->|repeat|"}
# Labels are read as HTML and as Markdown, and `direction TB` is a statement even inside quotes.
_MERMAID_SYNTAX = re.compile(r"[^\w ,.·…→≤]|(?<![^\W_])_|_(?![^\W_])|\.(?= |$)|(?<=direction) |^ ")

_DOT_SHAPES = {
    "composite": "peripheries=2",
    "branch": "shape=hexagon, style=filled",
    "step": "style=filled",
    "arm": "shape=cds, style=filled, margin=0.15",
    "fork": "shape=point, width=0.12",
    "stream": "shape=oval",
    "input": "shape=oval",
    "output": "shape=oval",
}
_DOT_ARROWS = {
    "control": " [style=dashed]",
    "back": ' [style=dashed, constraint=false, label="repeat"]',
}


def to_mermaid(graph: Diagram) -> str:
    lines = [*_mermaid_items(graph.root)]
    lines += (f"{a} {_MERMAID_ARROWS[kind]} {b}" for a, b, kind in graph.edges)
    for tone, (fill, line) in COLOURS.items():
        if keys := ",".join(node.key for node in graph.nodes if node.tone == tone):
            lines.append(f"classDef {tone or 'plain'} fill:{fill},stroke:{line},color:{INK}")
            lines.append(f"class {keys} {tone or 'plain'}")
    return "flowchart TD\n" + "".join(f"  {line}\n" for line in lines)


def _mermaid_items(box: Box) -> Iterator[str]:
    for item in box.items:
        if isinstance(item, DisplayNode):
            label = _mermaid_label(*(item.text or ["fork"]))
            yield item.key + _MERMAID_SHAPES.get(item.kind, "({})").format(label)
        else:
            yield f"subgraph {item.key} [{_mermaid_label(item.title)}]"
            yield from (f"  {line}" for line in _mermaid_items(item))
            yield "end"
            line = COLOURS[item.place].line
            yield f"style {item.key} fill:{line}14,stroke:{line}"


def _mermaid_label(*lines: str) -> str:
    escaped = (_MERMAID_SYNTAX.sub(lambda found: f"#{ord(found[0])};", line) for line in lines)
    return f'"{"<br/>".join(escaped) or " "}"'


def to_graphviz(graph: Diagram) -> str:
    lines = [
        f'graph [bgcolor=transparent, fontname=Helvetica, fontsize=10, fontcolor="{LINE}"];',
        'node [shape=box, style="rounded,filled", height=0.3, fontname=Helvetica, fontsize=11, '
        f'fontcolor="{INK}"];',
        f'edge [color="{LINE}", arrowsize=0.7, fontname=Helvetica, fontsize=9, '
        f'fontcolor="{LINE}"];',
        *_dot_items(graph.root),
        *(f"{a} -> {b}{_DOT_ARROWS.get(kind, '')};" for a, b, kind in graph.edges),
    ]
    return "digraph plan {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _dot_items(box: Box) -> Iterator[str]:
    for item in box.items:
        if isinstance(item, DisplayNode):
            fill, line = COLOURS[item.tone]
            label = _dot_label(*(item.text or ["fork"]))
            shape = f", {_DOT_SHAPES[item.kind]}" if item.kind in _DOT_SHAPES else ""
            yield f'{item.key} [label={label}, fillcolor="{fill}", color="{line}"{shape}];'
        else:
            line = COLOURS[item.place].line
            yield f"subgraph cluster_{item.key} {{"
            yield (
                f'  graph [label={_dot_label(item.title)}, labeljust=l, style="rounded,filled", '
                f'fillcolor="{line}14", color="{line}"];'
            )
            yield from (f"  {line}" for line in _dot_items(item))
            yield "}"


def _dot_label(*lines: str) -> str:
    """Graphviz reads HTML's entities even in a plain label."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "<": "&lt;", ">": "&gt;"})
    return '"' + "\\n".join(line.translate(escapes) for line in lines) + '"'
