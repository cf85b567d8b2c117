"""Arranging the units of one body in `Sequence`s and `Parallel`s."""

from collections.abc import Callable, Iterable
from itertools import groupby, pairwise

from jaxplan.compiler.dag import Dag
from jaxplan.plan import ExecutionPlan, Parallel, Sequence

DECOMPOSED_DEPTH = 24
"""Below this depth in the plan, a body is only layered. That bounds both depth and time."""


def order(dag: Dag, leaf: Callable[[int, int], ExecutionPlan], depth: int) -> ExecutionPlan:
    """The series-parallel decomposition of `dag`, with layers for the parts that have none.

    `leaf(unit, depth)` gives the plan of one unit. The result is not simplified.
    """

    def arrange(among: list[int], depth: int) -> ExecutionPlan:
        if len(among) == 1:
            return leaf(among[0], depth)
        if depth >= DECOMPOSED_DEPTH:
            stages = _stages(dag, among)
            return layered([layer for stage in stages for layer in _layers(dag, stage)], depth)
        if len(parts := dag.components(among)) > 1:
            return Parallel([arrange(part, depth + 1) for part in parts])
        if len(parts := _series(dag, among)) > 1 or len(parts := _stages(dag, among)) > 1:
            return Sequence([arrange(part, depth + 1) for part in parts])
        return layered(_layers(dag, among), depth)

    def layered(layers: list[list[int]], depth: int) -> ExecutionPlan:
        return Sequence([Parallel([leaf(i, depth + 2) for i in layer]) for layer in layers])

    return arrange(list(range(len(dag.units))), depth)


def _series(dag: Dag, among: list[int]) -> list[list[int]]:
    """`among`, cut wherever all that follows depends on all that precedes.

    That is so when each end of the first part has an edge to each start of the second. A unit
    joins and leaves the starts, then the ends, once, so those edges are counted as the cut moves.
    """
    inside = set(among)
    waiting = {i: len(dag.before[i] & inside) for i in among}
    starts = {i for i in among if not waiting[i]}
    ends: set[int] = set()
    edges = 0
    cuts = [0]
    for place, i in enumerate(among, 1):
        starts.remove(i)
        for j in dag.before[i] & ends:
            edges -= 1 + len(dag.after[j] & starts)
            ends.remove(j)
        ends.add(i)
        for j in dag.after[i] & inside:
            waiting[j] -= 1
            if not waiting[j]:
                starts.add(j)
                edges += len(dag.before[j] & ends)
        if edges == len(ends) * len(starts):
            cuts.append(place)
    return [among[start:stop] for start, stop in pairwise(cuts)]


def _stages(dag: Dag, among: list[int]) -> list[list[int]]:
    """All the pure work that can be done, then all the effects that are ready, and so on.

    Plain layers would cut a pure stretch at every effect beside it, and keep apart effects that
    could overlap.
    """
    effects = dag.count_before(lambda unit: unit.is_effectful, among)
    return _grouped(among, lambda i: 2 * effects[i] + dag.units[i].is_effectful)


def _layers(dag: Dag, among: list[int]) -> list[list[int]]:
    return _grouped(among, dag.count_before(lambda unit: True, among).__getitem__)


def _grouped(among: Iterable[int], rank: Callable[[int], int]) -> list[list[int]]:
    return [list(group) for _, group in groupby(sorted(among, key=rank), rank)]
