"""A stream on the device: a scan over its full chunks, and then the short one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxplan.control.tracing.capture import capture
from jaxplan.control.tracing.staging import Arrays, type_of
from jaxplan.core.values import Skeleton, flatten, normalise, split, weaken
from jaxplan.graph.nodes import Stream
from jaxplan.graph.results import StreamResult
from jaxplan.graph.semantics import rules
from jaxplan.lowering.tracing import unify
from jaxplan.lowering.tracing.frame import Frame
from jaxplan.plan import Execute


@dataclass(frozen=True, eq=False, kw_only=True)
class OneChunk(Stream):
    """Stages on the one chunk that the shell gives them. The states come out strongly typed.

    `weak` marks the leaves of the states that began as Python numbers. The stages see them so in
    every chunk, or else the second chunk would need an executable of its own.
    """

    weak: tuple[bool, ...]


class TracedStages(NamedTuple):
    """Stages traced for one size of chunk."""

    run: Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]
    """`(state, chunk) -> (state, out)`, on data leaves."""
    in_types: Arrays
    """The types of the states' leaves that it was traced with."""
    types: Arrays
    """The types that the stages give them."""
    out: Skeleton
    out_types: Arrays


def evaluate_stream(node: Stream, frame: Frame) -> StreamResult:
    rows, *states = normalise([frame.read(arg) for arg in node.args])
    if isinstance(node, OneChunk):
        return _one_chunk(node, frame, states, rows)
    rules.row_count(node.id, rows, "source")
    for stages in node.stretches():
        own = slice(stages.start, stages.stop)
        if node.is_barrier(stages) or not rules.has_rows(rows):
            states[own], rows = _through(node, frame, stages, states[own], rows)
        else:
            states[own], rows = _in_chunks(node, frame, stages, states[own], rows)
    return StreamResult(rows if node.has_output else None, node.evolving(states))


def _through(
    node: Stream, frame: Frame, stages: range, states: list[Any], chunk: Any
) -> tuple[list[Any], Any]:
    after = []
    for i, state in zip(stages, states, strict=True):
        # A stage is one call, which has nothing to report.
        (result,), _ = frame.run(node.bodies[i], Execute(node.stage(i).id), state, chunk)
        state, chunk = rules.stage_result(node, i, result)
        after.append(state)
    return after, chunk


def _one_chunk(node: OneChunk, frame: Frame, states: list[Any], chunk: Any) -> StreamResult:
    leaves, treedef = flatten(states)
    pairs = zip(leaves, node.weak, strict=True)
    before = treedef.unflatten([weaken(x) if is_weak else x for x, is_weak in pairs])
    stages = range(len(node.kinds))
    after, out = _through(node, frame, stages, before, chunk)
    types = [t for i in stages for t in unify.carry_types(node.stage(i), before[i], after[i])]
    strong = [type_of(t) if unify.is_type(t) else t for t in types]
    after = unify.fill(treedef, strong, unify.cast_all(jax.tree.leaves(after), strong))
    return StreamResult(out if node.has_output else None, node.evolving(after))


def _in_chunks(
    node: Stream, frame: Frame, stages: range, states: list[Any], rows: Any
) -> tuple[list[Any], Any]:
    data, skeleton = split(rows)
    leaves, treedef = flatten(states)
    size = min(node.chunk_size, len(data[0])) or node.chunk_size
    full, rest = divmod(len(data[0]), size)

    def trace(in_types: Arrays, size: int) -> TracedStages:
        chunk = [unify.leaf_type(x, (size, *x.shape[1:])) for x in data]
        return _trace(node, frame, stages, treedef, in_types, skeleton, chunk)

    step = trace([unify.leaf_type(leaf) for leaf in leaves], size)
    while _dtypes(step.types) != _dtypes(step.in_types):
        step = trace(step.types, size)
    state: Arrays = unify.cast_all(leaves, step.types)
    if full == 0:
        outs: Arrays = [jnp.zeros((0, *t.shape[1:]), t.dtype) for t in step.out_types]
    elif full == 1:
        state, outs = step.run(state, [x[:size] for x in data])
    else:
        # Reverse mode then keeps a state for each chunk, and not every stage's intermediates.
        body = jax.checkpoint(step.run, prevent_cse=False)
        chunks = [x[: full * size].reshape(full, size, *x.shape[1:]) for x in data]
        state, stacked = lax.scan(body, state, chunks)
        outs = [lax.collapse(x, 0, 2) if x.ndim > 1 else x for x in stacked]
    parts = [step.out.fill(outs)]
    if rest:
        last = trace(step.in_types, rest)
        state, outs = last.run(state, [x[full * size :] for x in data])
        parts.append(last.out.fill(outs))
    return unify.fill(treedef, step.types, state), rules.join(node, parts)


def _trace(
    node: Stream,
    frame: Frame,
    stages: range,
    treedef: Any,
    in_types: Arrays,
    skeleton: Skeleton,
    chunk: Arrays,
) -> TracedStages:
    learnt: list[Any] = []
    is_kept = node.has_output or stages.stop < len(node.kinds)

    def body(*args: Any) -> Arrays:
        before = unify.fill(treedef, in_types, args[: -len(chunk)])
        after, out = _through(node, frame, stages, before, skeleton.fill(args[-len(chunk) :]))
        triples = zip(map(node.stage, stages), before, after, strict=True)
        types = [t for triple in triples for t in unify.carry_types(*triple)]
        outs, out_skeleton = split(out if is_kept else None)
        learnt[:] = types, out_skeleton, [type_of(x) for x in outs]
        return (*unify.cast_all(jax.tree.leaves(after), types), *outs)

    traced = capture(body, (*filter(unify.is_type, in_types), *chunk))

    def run(state: Arrays, chunk: Arrays) -> tuple[Arrays, Arrays]:
        results = [jnp.asarray(x) for x in traced.fn(*traced.consts, *state, *chunk)]
        return results[: len(state)], results[len(state) :]

    return TracedStages(run, in_types, *learnt)


def _dtypes(types: Arrays) -> list[str | None]:
    return [str(t.dtype) if unify.is_type(t) else None for t in types]
