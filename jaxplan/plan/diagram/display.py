"""The display graph: what every picture of a plan shows, whatever its format."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Placement = Literal["device", "shell"]
EdgeKind = Literal["data", "control", "order", "back"]


class Colours(NamedTuple):
    fill: str
    line: str


# Nodes are opaque, and lines are mid-tones, so that a picture suits a light or a dark page.
INK, LINE = "#1f2933", "#7d8896"
COLOURS: dict[str | None, Colours] = {
    "device": Colours("#dcebfd", "#3f83d8"),
    "shell": Colours("#fdebd0", "#d9822b"),
    "boundary": Colours("#ddf3e4", "#3a9d62"),
    None: Colours("#eef1f5", LINE),
}


@dataclass(frozen=True)
class DisplayNode:
    key: str
    """Unique in the picture, and safe as an identifier in every format."""
    kind: str
    """input, output, call, composite, stream, fork, loop, branch, step, map, grad, remote, arm
    or end."""
    lines: tuple[str, ...] = ()
    """Its label, abbreviated, with every character printable."""
    detail: str = ""
    node_ids: tuple[str, ...] = ()
    place: Placement | None = None
    """None for inputs and outputs, and where a plan alone cannot tell."""

    @property
    def tone(self) -> str | None:
        """Its entry in `COLOURS`."""
        return "boundary" if self.kind in ("input", "output") else self.place

    @property
    def text(self) -> tuple[str, ...]:
        return (*self.lines, self.detail) if self.detail else self.lines


class DisplayEdge(NamedTuple):
    source: str
    target: str
    kind: EdgeKind


@dataclass(frozen=True, eq=False)
class Box:
    """A region, or all that belongs to one construct or arm."""

    key: str
    kind: str
    title: str = ""
    place: Placement | None = None
    items: list["DisplayNode | Box"] = field(default_factory=list)


@dataclass(frozen=True, eq=False, repr=False)
class Diagram:
    """Nodes in nested boxes. Apart from loops' back edges, the edges form no cycle."""

    root: Box
    nodes: tuple[DisplayNode, ...]
    edges: tuple[DisplayEdge, ...]
