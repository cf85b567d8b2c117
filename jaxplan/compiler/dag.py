"""The dependencies among the nodes of one body. Nothing here recurses."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple


class Unit(NamedTuple):
    """One node, or several fused ones."""

    places: tuple[int, ...]
    """Where its nodes are in the body, in ascending order."""
    can_fuse: bool
    is_effectful: bool


class Dag:
    """Units, numbered so that each comes after those it depends on."""

    def __init__(self, units: Sequence[Unit], before: Sequence[set[int]]) -> None:
        self.units = units
        self.before = before
        self.after = _reverse(before)

    def count_before(
        self, counts: Callable[[Unit], bool], among: Iterable[int] | None = None
    ) -> dict[int, int]:
        """For each unit, the most units that `counts` on any one path to it."""
        return self._count(counts, range(len(self.units)) if among is None else among, self.before)

    def count_after(self, counts: Callable[[Unit], bool]) -> dict[int, int]:
        """For each unit, the most units that `counts` on any one path from it."""
        return self._count(counts, reversed(range(len(self.units))), self.after)

    def _count(
        self, counts: Callable[[Unit], bool], order: Iterable[int], edges: Sequence[set[int]]
    ) -> dict[int, int]:
        found: dict[int, int] = {}
        for i in order:
            paths = (found[j] + counts(self.units[j]) for j in edges[i] if j in found)
            found[i] = max(paths, default=0)
        return found

    def components(
        self, among: Sequence[int], joins: Callable[[int, int], bool] = lambda i, j: True
    ) -> list[list[int]]:
        """The connected parts of `among`, over the edges that `joins` accepts."""
        unseen = set(among)
        parts = []
        for first in among:
            if first not in unseen:
                continue
            unseen.remove(first)
            part = [first]
            for i in part:
                found = [
                    j for j in (*self.before[i], *self.after[i]) if j in unseen and joins(i, j)
                ]
                unseen.difference_update(found)
                part += found
            parts.append(sorted(part))
        return parts

    def contract(self, groups: Sequence[Sequence[int]]) -> "Dag":
        """Make each group one unit. Groups keep their order, as far as dependencies allow."""
        home = {i: g for g, group in enumerate(groups) for i in group}
        before = [
            {home[j] for i in group for j in self.before[i]} - {g} for g, group in enumerate(groups)
        ]
        number = {g: n for n, g in enumerate(_topological(before))}

        def fused(group: Sequence[int]) -> Unit:
            places = sorted(place for i in group for place in self.units[i].places)
            return self.units[group[0]]._replace(places=tuple(places))

        return Dag(
            [fused(groups[g]) for g in number], [{number[j] for j in before[g]} for g in number]
        )


def _reverse(edges: Sequence[set[int]]) -> list[set[int]]:
    reverse: list[set[int]] = [set() for _ in edges]
    for i, ends in enumerate(edges):
        for j in ends:
            reverse[j].add(i)
    return reverse


def _topological(before: Sequence[set[int]]) -> Iterable[int]:
    after = _reverse(before)
    waiting = list(map(len, before))
    ready = [i for i, count in enumerate(waiting) if not count]
    while ready:
        yield (i := heapq.heappop(ready))
        for j in after[i]:
            waiting[j] -= 1
            if not waiting[j]:
                heapq.heappush(ready, j)
