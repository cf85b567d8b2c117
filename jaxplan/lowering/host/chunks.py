"""A stream's pure stages as regions, for a shell that hands them one chunk at a time."""

from collections import ChainMap
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxplan.core.values import PyTree, flatten, is_array, narrow_wide
from jaxplan.graph.nodes import Stream
from jaxplan.graph.semantics import rules
from jaxplan.graph.template import Access, Template, Use
from jaxplan.lowering.compiled import CompiledGraph
from jaxplan.lowering.function import Arguments, Prepared
from jaxplan.lowering.region import LoweredRegion
from jaxplan.lowering.tracing import unify
from jaxplan.lowering.tracing.stream import OneChunk

_GIVEN = "(chunk and states)"


class PureStages:
    """The stages of one run of a stream, with their states. Only evolving ones have any.

    A `part` is a range of consecutive pure stages. `values` are those around the stream.
    """

    def __init__(
        self, compiled: CompiledGraph, node: Stream, values: ChainMap[str, Any], inits: list[PyTree]
    ) -> None:
        self._compiled, self._node, self._values, self._inits = compiled, node, values, inits
        self.states: list[PyTree] = jax.tree.map(_strong, inits)
        self._settled: dict[range, tuple[bool, ...]] = {}

    def run_part(self, part: range, chunk: PyTree) -> PyTree:
        return self._launch(part, *self._settle(part, chunk))

    def finish(self, first: int, rows: PyTree) -> PyTree:
        """The stream's output, where stage `first` and those after it are one device stream."""
        part = range(first, len(self.states))
        self.states[first:] = self._inits[first:]
        return self._launch(part, *self._prepare(part, None, rows))

    def _settle(self, part: range, chunk: PyTree) -> tuple[Prepared, Arguments]:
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
        self, part: range, weak: tuple[bool, ...] | None, chunk: PyTree
    ) -> tuple[Prepared, Arguments]:
        """With `weak`, the stages take `chunk` as it is. Without, they are a device stream."""
        node, own = self._node, slice(part.start, part.stop)

        def lower() -> LoweredRegion:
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
            return LoweredRegion.for_outputs([inner])

        chunk = narrow_wide(chunk, f"a chunk of stream {node.id!r}", node.id, is_part=True)
        values = ChainMap({_GIVEN: [chunk, *self.states[own]]}, self._values)
        return self._compiled.part((node, part, weak), lower).prepare(values, None)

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
