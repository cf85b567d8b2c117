"""One chunk through a stream's stages: effects in the shell, and the rest in regions."""

from collections import ChainMap
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np

from jaxplan.core.narrowing import is_wide, narrow
from jaxplan.core.values import flatten, is_array, narrow_wide, normalise
from jaxplan.graph.nodes import Stream
from jaxplan.graph.semantics import rules
from jaxplan.graph.semantics.sources import is_host_stage
from jaxplan.graph.template import Access, Template, Use
from jaxplan.lowering.region import Arguments, Prepared
from jaxplan.lowering.tracing import unify
from jaxplan.lowering.tracing.stream import OneChunk, state_types
from jaxplan.shell.context import RunContext
from jaxplan.shell.stretch import Stretch
from jaxplan.shell.wide import hold, read_wide

_GIVEN = "(chunk and states)"
_stretches: WeakKeyDictionary[Stream, dict[Any, Stretch]] = WeakKeyDictionary()


class Stages:
    """The stages of one run of a stream, with their states. Only evolving ones have any."""

    def __init__(self, node: Stream, place: RunContext) -> None:
        self._node, self._place = node, place
        self._inits = [
            hold(place, read_wide(place, init))
            if is_host_stage(node, i)
            else normalise(init.fill(place.values, _put))
            for i, init in enumerate(node.args[1:])
        ]
        self.states: list[Any] = jax.tree.map(_strong, self._inits)
        effectful = place.script.compiled.effectful
        self._is_effect = [node.stage(i).id in effectful for i in range(len(node.kinds))]
        self._settled: dict[range, tuple[bool, ...]] = {}

    @property
    def is_pure(self) -> bool:
        return not any(self._is_effect)

    def run(self, stages: range, number: int, chunk: Any) -> Any:
        """What `stages` give for the chunk of this number."""
        for part in self._parts(stages):
            if self._is_effect[part[0]]:
                chunk = self._effect(part[0], number, chunk)
            else:
                chunk = self._launch(part, *self._settle(part, chunk))
        return chunk

    def finish(self, first: int, rows: Any) -> Any:
        """The stream's output, where stage `first` and those after it are one device stream."""
        part = range(first, len(self.states))
        self.states[first:] = self._inits[first:]
        return self._launch(part, *self._prepare(part, None, rows))

    def _parts(self, stages: range) -> Iterator[range]:
        for is_effect, group in groupby(stages, self._is_effect.__getitem__):
            numbers = list(group)
            if is_effect:
                yield from (range(i, i + 1) for i in numbers)
            else:
                yield range(numbers[0], numbers[-1] + 1)

    def _effect(self, i: int, number: int, chunk: Any) -> Any:
        node, before = self._node, self.states[i]
        (result,) = self._place.at_pass(number).run(node.bodies[i], before, chunk)
        after, out = rules.stage_result(node, i, result)
        leaves, treedef = flatten(after)
        types = state_types(node.stage(i), self._inits[i] if number == 0 else before, after)
        pairs = zip(leaves, types, strict=True)
        self.states[i] = treedef.unflatten([_as_state(leaf, t) for leaf, t in pairs])
        return out

    def _settle(self, part: range, chunk: Any) -> tuple[Prepared, Arguments]:
        """Give Python numbers in the states the stages' types, by tracing and not compiling."""
        own = slice(part.start, part.stop)
        while part not in self._settled:
            leaves, treedef = flatten(self.states[own])
            weak = tuple(map(_is_still_weak, jax.tree.leaves(self._inits[own]), leaves))
            prepared, arguments = self._prepare(part, weak, chunk)
            (result,) = prepared.executable.results.fill(jax.eval_shape(prepared.run, arguments)[0])
            typed = list(map(_retyped, leaves, jax.tree.leaves(result.states)))
            self.states[own] = treedef.unflatten(typed)
            if all(new is old for new, old in zip(typed, leaves, strict=True)):
                self._settled[part] = weak
        return self._prepare(part, self._settled[part], chunk)

    def _prepare(
        self, part: range, weak: tuple[bool, ...] | None, chunk: Any
    ) -> tuple[Prepared, Arguments]:
        """With `weak`, the stages take `chunk` as it is. Without, they are a device stream."""
        node, own = self._node, slice(part.start, part.stop)
        known = _stretches.setdefault(node, {})
        if (part, weak) not in known:
            uses = (Use(_GIVEN, (Access("item", i),)) for i in range(len(part) + 1))
            inner = replace(
                node,
                args=tuple(map(Template.of, uses)),
                bodies=node.bodies[own],
                kinds=node.kinds[own],
                save_every=None,
                host=False,
                has_output=node.has_output or part.stop < len(node.kinds),
            )
            inner = inner if weak is None else OneChunk(**vars(inner), weak=weak)
            known[part, weak] = Stretch.giving([inner], [node.id], False)
        chunk = narrow_wide(chunk, f"a chunk of stream {node.id!r}", node.id, is_part=True)
        values = ChainMap({_GIVEN: [chunk, *self.states[own]]}, self._place.values)
        return known[part, weak].prepare(values, None)

    def _launch(self, part: range, prepared: Prepared, arguments: Arguments) -> Any:
        # Waiting keeps memory flat: chunks would otherwise queue up for the device.
        outs = jax.block_until_ready(prepared.run(arguments)[0])
        ((out, states),) = prepared.executable.results.fill(outs)
        for i, state in zip(
            (i for i in part if self._node.kinds[i] == "evolving"), states, strict=True
        ):
            self.states[i] = state
        rules.check_passed_on(self._node, part.stop - 1, out)
        return out


def _put(literal: Any) -> jax.Array:
    """Unlike `to_jax`, this compiles nothing."""
    if not isinstance(literal, jax.Array):
        narrow(literal, what="a literal")
    return jax.device_put(literal)


def _as_state(leaf: Any, wanted: Any) -> Any:
    if not unify.is_type(wanted):
        return wanted
    is_kept = is_wide(leaf) and jax.typeof(leaf).dtype == wanted.dtype
    return leaf if is_kept else unify.cast(leaf, wanted)


def _is_weak(leaf: Any) -> bool:
    return is_array(leaf) and jax.typeof(leaf).weak_type


def _strong(leaf: Any) -> Any:
    return jax.device_put(np.asarray(leaf)) if _is_weak(leaf) else leaf


def _is_still_weak(init: Any, leaf: Any) -> bool:
    return _is_weak(init) and init.dtype == leaf.dtype


def _retyped(leaf: Any, given: Any) -> Any:
    if not unify.is_type(given) or (is_array(leaf) and leaf.dtype == given.dtype):
        return leaf
    return jax.device_put(np.asarray(leaf).astype(given.dtype))
