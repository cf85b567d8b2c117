"""Arranging rows of cells so that the links between them are short and seldom cross.

These are the two middle steps of Sugiyama's layered drawing: order each row by its neighbours'
positions, then move each cell as near to its neighbours as that order allows.
"""

from bisect import bisect_right, insort
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

GAP, WIRE_GAP = 22.0, 12.0
MAX_SWEEPS = 12
EFFORT = 60_000
"""Large drawings get fewer sweeps: about this many cells are visited."""


@dataclass(eq=False)
class LayerCell:
    """A node, a box, or with no width a wire passing through. `x` is its middle, `y` its top."""

    width: float = 0
    height: float = 0
    row: int = 0
    x: float = 0
    y: float = 0
    above: list["Link"] = field(default_factory=list)
    below: list["Link"] = field(default_factory=list)


class Link(NamedTuple):
    """Joins `own`, an offset from a cell's middle, to the offset `theirs` on `other`."""

    other: LayerCell
    own: float
    theirs: float


Rows = list[list[LayerCell]]


def link(upper: LayerCell, upper_offset: float, lower: LayerCell, lower_offset: float) -> None:
    upper.below.append(Link(lower, upper_offset, lower_offset))
    lower.above.append(Link(upper, lower_offset, upper_offset))


def arrange(rows: Rows) -> None:
    """Sort each of `rows`, and set each cell's `x`."""
    sweeps = max(2, min(MAX_SWEEPS, EFFORT // max(1, sum(map(len, rows)))))
    for row in rows:
        _spread(row, [0.0] * len(row))
    best, fewest = [], float("inf")
    for sweep in range(sweeps):
        down = sweep % 2 == 0
        for row in rows if down else reversed(rows):
            wanted = {cell: _wanted(cell, cell.above if down else cell.below) for cell in row}
            row.sort(key=wanted.__getitem__)
            _spread(row, [wanted[cell] for cell in row])
        if (crossings := sum(map(_crossings, rows))) < fewest:
            best, fewest = [[(cell, cell.x) for cell in row] for row in rows], crossings
    for row, kept in zip(rows, best, strict=True):
        row[:] = [cell for cell, _ in kept]
        for cell, x in kept:
            cell.x = x
    for sweep in range(2 * sweeps):
        for row in rows if sweep % 2 == 0 else reversed(rows):
            _spread(row, [_wanted(cell, cell.above + cell.below) for cell in row])


def _wanted(cell: LayerCell, links: list[Link]) -> float:
    if not links:
        return cell.x
    return sum(other.x + theirs - own for other, own, theirs in links) / len(links)


def _spread(row: list[LayerCell], wanted: list[float]) -> None:
    """The positions nearest to `wanted` with no overlap, by pooling adjacent violators."""
    gaps = (
        (a.width + b.width) / 2 + (GAP if a.width and b.width else WIRE_GAP)
        for a, b in pairwise(row)
    )
    offsets = list(accumulate(gaps, initial=0.0))
    pools: list[tuple[float, int]] = []
    for x, offset in zip(wanted, offsets, strict=False):
        mean, size = x - offset, 1
        while pools and pools[-1][0] > mean:
            other, count = pools.pop()
            mean, size = (mean * size + other * count) / (size + count), size + count
        pools.append((mean, size))
    starts = (mean for mean, size in pools for _ in range(size))
    for cell, start, offset in zip(row, starts, offsets, strict=False):
        cell.x = start + offset


def _crossings(row: list[LayerCell]) -> int:
    """How many pairs of the links below `row` cross."""
    links = ((cell.x + own, other.x + theirs) for cell in row for other, own, theirs in cell.below)
    ends: list[float] = []
    found = 0
    for _, end in sorted(links):
        found += len(ends) - bisect_right(ends, end)
        insort(ends, end)
    return found
