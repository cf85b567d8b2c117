"""Serving a `Spawn`: admitting its children, running those that are unfinished, and reducing."""

from collections import ChainMap
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxplan.core.errors import ChildFailure, JaxplanError, ReplayError
from jaxplan.core.host import child_seeds, to_host
from jaxplan.core.identity.hashes import short_name
from jaxplan.core.keys import root_key
from jaxplan.core.narrowing import is_masked
from jaxplan.core.reducers import check_reductions, reduce
from jaxplan.core.requests import Child, Spawn, check_depth
from jaxplan.core.values import describe, split
from jaxplan.graph.builder import Graph
from jaxplan.shell.children.batch import ChildBatch, check_size
from jaxplan.shell.context import RunContext
from jaxplan.shell.script import CompiledGraph
from jaxplan.shell.siblings import run_as_lanes
from jaxplan.shell.steps.effects import Failure
from jaxplan.store.journal import Entry
from jaxplan.store.values.codec import Unstorable
from jaxplan.store.values.exact import ExactCodec


def run_spawn(place: RunContext, node: str, spawn: Spawn, within: str, at: tuple[int, int]) -> Any:
    """`at` is the turn and the index in it, and `within` their part of a key."""
    try:
        family = Family(place, node, spawn, within, at)
    except JaxplanError as error:
        raise Failure(error) from None
    outputs = family.recall()
    waiting = [ordinal for ordinal in range(len(spawn.children)) if ordinal not in outputs]
    message = f"starts {len(waiting)} of {len(spawn.children)} children"
    place.emit("spawn", node, message, total=len(spawn.children), unfinished=len(waiting))
    batch = ChildBatch(place, node, spawn.mode, waiting, family.run_child, family)
    outputs.update(zip(waiting, batch._execute(), strict=True))
    try:
        return reduce(node, spawn, [outputs[ordinal] for ordinal in range(len(outputs))])
    except ChildFailure as error:
        raise Failure(error) from None


class Family:
    """The children of one `Spawn`. Making it admits them all, or raises."""

    def __init__(
        self, place: RunContext, node: str, spawn: Spawn, within: str, at: tuple[int, int]
    ) -> None:
        check_depth(node, len(place.ancestry))
        check_size(node, len(spawn.children))
        self._place, self._node, self._children = place, node, spawn.children
        self._within, self._position = within, (*place.position, *at)
        self._key = place.key(node) + self._within
        self._scripts: list[CompiledGraph] = []
        self._alike: dict[Hashable, list[int]] = {}
        # Children whose inputs are of the same kinds pass or fail the same checks.
        admitted: dict[Hashable, tuple[CompiledGraph, list[int]]] = {}
        kinds: dict[int, Any] = {}
        for ordinal, child in enumerate(spawn.children):
            for value in child.inputs.values():
                if id(value) not in kinds:
                    kinds[id(value)] = _kind(value)
            kind = id(child.graph), *child.inputs, *(kinds[id(x)] for x in child.inputs.values())
            if kind not in admitted:
                admitted[kind] = self._admit(ordinal, child)
            script, alike = admitted[kind]
            self._scripts.append(script)
            alike.append(ordinal)
        check_reductions(node, spawn, [script.definition.outputs for script in self._scripts])

    def _admit(self, ordinal: int, child: Child) -> tuple[CompiledGraph, list[int]]:
        """The child's script, and the list of those that could be lanes beside it."""
        graph, parent = child.graph, self._place.script
        try:
            script = (
                parent.child(graph) if isinstance(graph, Graph) else getattr(graph, "_script", 0)
            )
            if not isinstance(script, CompiledGraph):
                raise ChildFailure(
                    f"it is {describe(graph)}.", "Give jp.Child a Graph or a Program."
                )
            values = script.bind(child.inputs).values
            script.check_kernels()
        except JaxplanError as error:
            message = f"step {self._node!r} started no child, because of child {ordinal}: {error}"
            raise type(error)(message, node=error.node or self._node) from error
        # One with checkpoints runs alone, to keep them whatever executor resumes it.
        if not script.compiled.is_pure or (script.saves and self._place.session.journal):
            return script, []
        data, skeleton = split(values)
        likeness = script, frozenset(child.inputs), skeleton, *map(describe, data)
        return script, self._alike.setdefault(likeness, [])

    def recall(self) -> dict[int, Any]:
        """The outputs that the journal has. It also learns of this batch, or checks it."""
        place, journal = self._place, self._place.session.journal
        if journal is None:
            return {}
        inputs = [child.inputs for child in self._children]
        slot = place.slot(self._node, "Spawn", inputs, self._within)
        code = short_name(*(script.code for script in self._scripts))
        if not slot.is_filled:
            slot.save(code)
        elif slot.load() != code:
            self._accept(code, journal.run)
        return {
            ordinal: ExactCodec(journal.store.folder, given).decode(entry.value)
            for ordinal, given in enumerate(inputs)
            if (entry := journal.get(f"{self._key}:{ordinal}"))
        }

    def _accept(self, code: str, run: str) -> None:
        """As for the run's own code, a change has to be allowed only once."""
        slot = self._place.slot(self._node, "other code", None, f"{self._within}@{code}")
        if not slot.is_filled:
            if not self._place.session.allow_code_change:
                raise ReplayError(
                    f"step {self._node!r} spawns children with other code than run {run!r} did.",
                    "Use a new run_id, or pass allow_code_change=True to keep what has finished.",
                    self._node,
                )
            slot.save(None)

    @cached_property
    def _seed_of(self) -> Callable[[int], int]:
        return child_seeds(self._place.seed, self._node, self._position)

    def run_child(self, place: RunContext, ordinal: int) -> dict[str, Any]:
        script, inputs = self._scripts[ordinal], self._children[ordinal].inputs
        values, seed = script.bind(inputs)
        if script.uses_seed and "seed" not in inputs:
            seed = root_key(self._seed_of(ordinal))
        ancestry = (*place.ancestry, f"{place.local_key(self._node)}{self._within}:{ordinal}")
        given = ChainMap(script.on_device(values))
        inner = RunContext(place.session, script, place.scope, given, seed, ancestry=ancestry)
        results = to_host(inner.run(script.definition.body))
        return self.keep({ordinal: dict(zip(script.definition.outputs, results, strict=True))})[0]

    def groups(self, among: list[int]) -> list[list[int]]:
        """The children that could share a call."""
        waiting = set(among)
        groups = ([n for n in alike if n in waiting] for alike in self._alike.values())
        return [group for group in groups if len(group) > 1]

    def compute(self, ordinals: list[int]) -> dict[int, Any]:
        """The outputs of those that succeed as lanes. The rest will say why not when run alone."""
        self._place.check()
        script, inputs = self._scripts[ordinals[0]], [self._children[n].inputs for n in ordinals]
        is_derived = script.uses_seed and "seed" not in inputs[0]
        seeds = list(map(self._seed_of, ordinals)) if is_derived else None
        try:
            rows = run_as_lanes(self._place, script, inputs, seeds)
        except Exception:
            return {}
        return {n: row for n, row in zip(ordinals, rows, strict=True) if row is not None}

    def keep(self, outputs: dict[int, Any]) -> list[Any]:
        """Record these children as finished."""
        if (journal := self._place.session.journal) is not None:
            entries = []
            for ordinal, value in outputs.items():
                codec = ExactCodec(journal.store.folder, self._children[ordinal].inputs)
                # A child whose outputs cannot be stored is replayed from its own effects.
                with suppress(Unstorable):
                    entries.append(Entry(f"{self._key}:{ordinal}", "Child", codec.encode(value)))
            journal.record(entries)
        message = f"{len(outputs)} more of its children finished"
        self._place.emit("children", self._node, message, ordinals=list(outputs))
        return list(outputs.values())


def _magnitude(size: float) -> float | None:
    """None for the sizes that even float16 holds, and otherwise what the size is checked by."""
    return None if size == 0 or 1e-7 < size < 6e4 or size != size else size


def _kind(value: Any) -> Any:
    """All that an input's checks depend on. A number's size counts, because it may not fit."""
    kind = type(value)
    if kind is bool:
        return kind
    if kind is float:
        return kind, _magnitude(abs(value))
    if is_masked(value):
        return id(value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fc":
        largest = np.abs(np.asarray(value)[np.isfinite(value)]).max(initial=0)
        return value.dtype, value.shape, _magnitude(largest)
    if kind is int:
        return kind, value < 0, max((value + (value < 0)).bit_length(), 7)
    if isinstance(value, np.ndarray | np.integer) and value.dtype.kind in "iu" and value.size:
        return value.dtype, value.shape, _kind(int(value.min())), _kind(int(value.max()))
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return value.dtype, value.shape
    try:
        data, skeleton = split(value)
    except (TypeError, ValueError):
        return id(value)
    return id(value) if data and data[0] is value else (skeleton, *map(_kind, data))
