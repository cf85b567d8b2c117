"""Serving a `Spawn`: admitting its children, running those that are unfinished, and reducing."""

from collections import ChainMap
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property
from typing import Any

from jaxplan.core.errors import ChildFailure, JaxplanError, ReplayError
from jaxplan.core.host import child_seeds, to_host
from jaxplan.core.identity.hashes import short_name
from jaxplan.core.keys import root_key
from jaxplan.core.reducers import check_reductions, reduce
from jaxplan.core.requests import Child, Spawn, check_depth
from jaxplan.core.values import describe, split
from jaxplan.graph.builder import Graph
from jaxplan.lowering.batch import Batch, Lanes
from jaxplan.lowering.compiled import CompiledGraph
from jaxplan.lowering.host.values import input_kind
from jaxplan.shell.children.batch import ChildBatch, check_size
from jaxplan.shell.context import Failure, RunContext
from jaxplan.store.journal import Entry
from jaxplan.store.values.codec import Unstorable
from jaxplan.store.values.exact import ExactCodec


def run_spawn(
    context: RunContext, node: str, spawn: Spawn, within: str, at: tuple[int, int]
) -> Any:
    """`at` is the turn and the index in it, and `within` their part of a key."""
    try:
        spawned = Spawned(context, node, spawn, within, at)
    except JaxplanError as error:
        raise Failure(error) from None
    outputs = spawned.recall()
    waiting = [ordinal for ordinal in range(len(spawn.children)) if ordinal not in outputs]
    message = f"starts {len(waiting)} of {len(spawn.children)} children"
    context.emit("spawn", node, message, total=len(spawn.children), unfinished=len(waiting))
    batch = ChildBatch(context, node, spawn.mode, waiting, spawned.run_child, spawned)
    outputs.update(zip(waiting, batch._execute(), strict=True))
    try:
        return reduce(node, spawn, [outputs[ordinal] for ordinal in range(len(outputs))])
    except ChildFailure as error:
        raise Failure(error) from None


class Spawned:
    """The children of one `Spawn`. Making it admits them all, or raises."""

    def __init__(
        self, context: RunContext, node: str, spawn: Spawn, within: str, at: tuple[int, int]
    ) -> None:
        check_depth(node, len(context.ancestry))
        check_size(node, len(spawn.children))
        self._context, self._node, self._children = context, node, spawn.children
        self._within, self._position = within, (*context.position, *at)
        self._key = context.key(node) + self._within
        self._graphs: list[CompiledGraph] = []
        self._alike: dict[Hashable, list[int]] = {}
        # Children whose inputs are of the same kinds pass or fail the same checks.
        admitted: dict[Hashable, tuple[CompiledGraph, list[int]]] = {}
        kinds: dict[int, Any] = {}
        for ordinal, child in enumerate(spawn.children):
            for value in child.inputs.values():
                if id(value) not in kinds:
                    kinds[id(value)] = input_kind(value)
            kind = id(child.graph), *child.inputs, *(kinds[id(x)] for x in child.inputs.values())
            if kind not in admitted:
                admitted[kind] = self._admit(ordinal, child)
            compiled, alike = admitted[kind]
            self._graphs.append(compiled)
            alike.append(ordinal)
        check_reductions(node, spawn, [compiled.definition.outputs for compiled in self._graphs])

    def _admit(self, ordinal: int, child: Child) -> tuple[CompiledGraph, list[int]]:
        """The child's graph, and the list of those that could be lanes beside it."""
        graph, parent = child.graph, self._context.compiled
        try:
            is_graph = isinstance(graph, Graph)
            compiled = parent.child(graph) if is_graph else getattr(graph, "compiled", None)
            if not isinstance(compiled, CompiledGraph):
                raise ChildFailure(
                    f"it is {describe(graph)}.", "Give jp.Child a Graph or a Program."
                )
            values = compiled.bind(child.inputs).values
            compiled.check_kernels()
        except JaxplanError as error:
            start = f"step {self._node!r} started no child, because of child {ordinal}: "
            node = error.node or self._node
            raise type(error)(start + error.problem, error.remedy, node) from error
        # One with checkpoints runs alone, to keep them whatever executor resumes it.
        if not compiled.is_pure or (compiled.saves and self._context.session.journal):
            return compiled, []
        data, skeleton = split(values)
        likeness = compiled, frozenset(child.inputs), skeleton, *map(describe, data)
        return compiled, self._alike.setdefault(likeness, [])

    def recall(self) -> dict[int, Any]:
        """The outputs that the journal has. It also learns of this batch, or checks it."""
        context, journal = self._context, self._context.session.journal
        if journal is None:
            return {}
        inputs = [child.inputs for child in self._children]
        entry = context.entry(self._node, "Spawn", inputs, self._within)
        code = short_name(*(compiled.code.digest for compiled in self._graphs))
        if not entry.is_filled:
            entry.save(code)
        elif entry.load() != code:
            self._accept(code, journal.run)
        return {
            ordinal: ExactCodec(journal.store.folder, given).decode(stored.value)
            for ordinal, given in enumerate(inputs)
            if (stored := journal.get(f"{self._key}:{ordinal}"))
        }

    def _accept(self, code: str, run: str) -> None:
        """As for the run's own code, a change has to be allowed only once."""
        entry = self._context.entry(self._node, "other code", None, f"{self._within}@{code}")
        if not entry.is_filled:
            if not self._context.session.allow_code_change:
                raise ReplayError(
                    f"step {self._node!r} spawns children with other code than run {run!r} did.",
                    "Use a new run_id, or pass allow_code_change=True to keep what has finished.",
                    self._node,
                )
            entry.save(None)

    @cached_property
    def _seed_of(self) -> Callable[[int], int]:
        return child_seeds(self._context.seed, self._node, self._position)

    def run_child(self, context: RunContext, ordinal: int) -> dict[str, Any]:
        compiled, inputs = self._graphs[ordinal], self._children[ordinal].inputs
        values, seed = compiled.bind(inputs)
        if compiled.uses_seed and "seed" not in inputs:
            seed = root_key(self._seed_of(ordinal))
        ancestry = (*context.ancestry, f"{context.local_key(self._node)}{self._within}:{ordinal}")
        given = ChainMap(compiled.on_device(values))
        inner = RunContext(context.session, compiled, context.scope, given, seed, ancestry=ancestry)
        outputs = inner.run_graph()
        results = to_host(list(outputs.values()))  # As a pytree, a dict would be sorted.
        return self.keep({ordinal: dict(zip(outputs, results, strict=True))})[0]

    def groups(self, among: list[int]) -> list[list[int]]:
        """The children that could share a call."""
        waiting = set(among)
        groups = ([n for n in alike if n in waiting] for alike in self._alike.values())
        return [group for group in groups if len(group) > 1]

    def compute(self, ordinals: list[int]) -> dict[int, Any]:
        """The outputs of those that succeed as lanes. The rest will say why not when run alone."""
        self._context.check()
        compiled, inputs = self._graphs[ordinals[0]], [self._children[n].inputs for n in ordinals]
        is_derived = compiled.uses_seed and "seed" not in inputs[0]
        seeds = list(map(self._seed_of, ordinals)) if is_derived else None
        try:
            result = Batch(Lanes.gathered(compiled, inputs, seeds), named=False)()
        except Exception:
            return {}
        for loop in (loop for loops in result.capped.values() for loop in loops):
            self._context.report_cap(loop)
        result = result._replace(leaves=[x.copy() for x in result.leaves])  # They can be written.
        return {n: result.outputs(i) for i, n in enumerate(ordinals) if i not in result.errors}

    def keep(self, outputs: dict[int, Any]) -> list[Any]:
        """Record these children as finished."""
        if (journal := self._context.session.journal) is not None:
            entries = []
            for ordinal, value in outputs.items():
                codec = ExactCodec(journal.store.folder, self._children[ordinal].inputs)
                # A child whose outputs cannot be stored is replayed from its own effects.
                with suppress(Unstorable):
                    entries.append(Entry(f"{self._key}:{ordinal}", "Child", codec.encode(value)))
            journal.record(entries)
        message = f"{len(outputs)} more of its children finished"
        self._context.emit("children", self._node, message, ordinals=list(outputs))
        return list(outputs.values())
