"""Pure nodes between effects, run as one region."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np

from jaxplan.core.blindness import is_blind
from jaxplan.core.values import narrow_wide
from jaxplan.graph import nodes
from jaxplan.graph.template import Leaf, Template, Use
from jaxplan.graph.walk import free_uses, rewrite
from jaxplan.lowering.cache import Executable
from jaxplan.lowering.region import Arguments, Prepared, Region
from jaxplan.lowering.report import Fault, Report
from jaxplan.lowering.saved.pieces import Pieces
from jaxplan.shell.context import RunContext
from jaxplan.shell.segments import Segments, saved_loops_in

_pieces: WeakKeyDictionary[Executable, Pieces] = WeakKeyDictionary()
_blindness: WeakKeyDictionary[Executable, Callable[..., Any]] = WeakKeyDictionary()


class Stretch:
    """`members` as a function of the values around them. `saving`: the run has a store."""

    gives: Sequence[str] = ()
    """The nodes whose values its results are, if they are."""

    def __init__(
        self, members: Sequence[nodes.Node], results: Sequence[Template], saving: bool
    ) -> None:
        self._body = nodes.Body((), tuple(members), tuple(results))
        self._uses = list(dict.fromkeys(free_uses(self._body)))
        self._saved, self._unsaved = saved_loops_in(members) if saving else ([], {})
        self._regions: dict[tuple[int, ...], tuple[Region, list[int]]] = {}

    @classmethod
    def giving(cls, members: Sequence[nodes.Node], ids: Sequence[str], saving: bool) -> "Stretch":
        stretch = cls(members, [Template.of(Use(id)) for id in ids], saving)
        stretch.gives = ids
        return stretch

    def prepare(
        self, values: Mapping[str, Any], seed: Any, position: Sequence[int] = ()
    ) -> tuple[Prepared, Arguments]:
        """The region takes only the parts that it uses: a changing label beside them is free."""
        parts = [_descend(values[use.node], use) for use in self._uses]
        depths = tuple(depth for _, depth in parts)
        if depths not in self._regions:
            self._regions.setdefault(depths, self._region(depths))
        region, places = self._regions[depths]
        taken = ((parts[i][0], self._uses[i].node) for i in places)
        given = [narrow_wide(part, f"the value of node {id!r}", id) for part, id in taken]
        return region.prepare(given, seed, list(map(np.int32, position)))

    def _region(self, depths: tuple[int, ...]) -> tuple[Region, list[int]]:
        inputs: dict[str, int] = {}
        renamed: dict[Leaf, Leaf] = {}
        for place, (use, depth) in enumerate(zip(self._uses, depths, strict=True)):
            id = f"({Use(use.node, use.path[:depth])})" if depth else use.node
            inputs.setdefault(id, place)
            renamed[use] = Use(id, use.path[depth:])
        body = rewrite(self._body, on_leaf=lambda leaf: renamed.get(leaf, leaf))
        return Region(body, list(inputs), True, self._saved), list(inputs.values())

    def run(self, place: RunContext) -> list[Any]:
        prepared, arguments = self.prepare(place.values, place.seed, place.position)
        for node, message in self._unsaved.items():
            place.warn(node, message)
        if self._saved:
            outs, report = self._run_in_segments(place, prepared, arguments)
        else:
            outs, report = prepared.run(arguments)
        if report.fault is not None and (fault := Fault(*np.asarray(report.fault).tolist())).site:
            raise prepared.explain(
                fault._replace(turn=fault.turn or place.turn, row=fault.row or place.row)
            )
        for site, count in report.capped.items():
            if count:
                place.report_cap(prepared.unfinished(site, count))
        return prepared.executable.results.fill(outs)

    def is_blind(self, place: RunContext) -> bool:
        """Whether its one result is a flag that was made by comparing a NaN."""
        prepared, arguments = self.prepare(place.values, place.seed, place.position)
        function, args = prepared.executable.function, (prepared.data, *arguments)
        if prepared.executable not in _blindness:
            check = jax.jit(partial(is_blind, lambda *args: function(*args)[0][0]))
            can_be = check.eval_shape(*args) is not None
            _blindness[prepared.executable] = check if can_be else lambda *_: False
        return bool(_blindness[prepared.executable](*args))

    def _run_in_segments(
        self, place: RunContext, prepared: Prepared, arguments: Arguments
    ) -> tuple[Any, Report]:
        executable, args = prepared.executable, (prepared.data, *arguments)
        if executable not in _pieces:
            _pieces[executable] = Pieces(executable.function, *args)

        def drive(loop: Any, operands: Any, carry: Any) -> Any:
            node = prepared.region.node_at(loop.site)
            # While the code is the same, the loop has to be reached with the same values.
            slot = place.slot(node.id, "a saved loop", arguments.leaves, f"@{place.script.code}")
            if not slot.is_filled:
                slot.save(None)
            saved = place.checkpoints(node)
            assert saved is not None
            segments = Segments(node.id, loop, operands, carry, [saved])
            if saved.damage:
                place.warn(node.id, f"loop {node.id!r} goes back: {saved.damage}")
            while not segments.is_finished:
                place.check()
                with place.session.interrupts.sheltered():
                    passes, added = segments.advance()
                total = loop.it.limit
                message = f"loop {node.id!r} has taken {passes} passes"
                place.emit(
                    "progress", node.id, message, passes=passes, total=total, records=added[0]
                )
            return segments.results()

        return _pieces[executable](drive, *args)


def _descend(value: Any, use: Use) -> tuple[Any, int]:
    """Follow `use` for as long as that only picks from containers. Also: how many steps that is."""
    for depth, (kind, key) in enumerate(use.path):
        if isinstance(value, dict) and kind != "unpack" and key in value:
            value = value[key]
        elif isinstance(value, list | tuple) and kind == "unpack" and len(value) == key:
            continue
        elif isinstance(value, list | tuple) and kind == "item" and key in range(len(value)):
            value = value[key]  # type: ignore[call-overload]
        elif isinstance(value, tuple) and kind == "field" and key in getattr(value, "_fields", ()):
            value = getattr(value, str(key))
        else:
            return value, depth
    return value, len(use.path)
