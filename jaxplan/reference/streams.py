"""A stream, as Python loops over lists of chunks."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxplan.core.host import keep_wide
from jaxplan.core.values import PyTree, narrow_wide, normalise, split
from jaxplan.graph.nodes import Body, Stream
from jaxplan.graph.results import StreamResult
from jaxplan.graph.semantics import rules
from jaxplan.graph.semantics.sources import is_host_stage
from jaxplan.reference.values import reconcile, zeros

RunBody = Callable[[Body, Any, Any], list[Any]]


def cut(node: Stream, rows: PyTree) -> list[Any]:
    """`rows` in chunks. No rows give one chunk that has none."""
    count = rules.row_count(node.id, rows, "source")
    data, skeleton = split(rows)
    starts = range(0, max(count, 1), node.chunk_size)
    return [skeleton.fill([x[i : i + node.chunk_size] for x in data]) for i in starts]


def stream(
    node: Stream, chunks: list[Any], states: list[Any], run: RunBody, is_pure: bool
) -> StreamResult:
    """Pass `chunks` through the stages. `run(body, state, chunk)` evaluates one."""

    def through(stages: range, states: list[Any], chunk: Any) -> tuple[list[Any], Any]:
        states = list(states)
        for i in stages:
            call: Any = node.stage(i)
            if not is_host_stage(node, i):
                chunk = narrow_wide(chunk, f"a chunk of stream {node.id!r}", node.id, is_part=True)
            retyped = True
            while retyped:  # A compiled stream has one type from its first chunk on.
                after, out = rules.stage_result(node, i, run(node.bodies[i], states[i], chunk)[0])
                states[i], after, retyped = reconcile(call, states[i], after, may_reshape=False)
                retyped &= is_pure
            states[i], chunk = after, out
        return states, chunk

    def without_rows(stages: range, chunk: Any) -> tuple[list[Any], Any]:
        """Only types: what the stages would give for a full chunk."""
        data, skeleton = split(chunk)
        full = [jax.ShapeDtypeStruct((node.chunk_size, *x.shape[1:]), x.dtype) for x in data]
        typed, out = eqx.filter_eval_shape(
            lambda x: through(stages, states, skeleton.fill(x)), full
        )
        for i in stages:
            call: Any = node.stage(i)
            states[i] = reconcile(call, states[i], zeros(typed[i]), False)[0]
        return states, zeros(out, lambda shape: (0, *shape[1:]))

    rows: Any = None
    is_typed = is_pure and bool(chunks)
    chunks = (normalise if is_pure else keep_wide)(chunks) or [jnp.zeros(0)]
    for number, stages in enumerate(node.stretches()):
        if node.is_barrier(stages) or (number and not rules.has_rows(rows)):
            states, rows = through(stages, states, rows if number else rules.join(node, chunks))
            continue
        chunks = cut(node, rows) if number else chunks
        if rules.row_count(node.id, chunks[0], "source") == 0:
            states, rows = without_rows(stages, chunks[0]) if is_typed else (states, jnp.zeros(0))
        else:
            outs = []
            for chunk in chunks:
                states, out = through(stages, states, chunk)
                outs.append(out)
            rows = rules.join(node, outs)
    return StreamResult(rows if node.kinds else rules.join(node, chunks), node.evolving(states))
