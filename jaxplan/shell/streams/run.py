"""A stream that the shell drives: from a host input, or with an effect among its stages."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain
from typing import Any

import jax
import numpy as np

from jaxplan.core.errors import ReplayError
from jaxplan.core.host import to_host
from jaxplan.core.narrowing import is_wide, narrow
from jaxplan.core.threads.cancelling import Cancelled
from jaxplan.core.threads.waiting import prefetched
from jaxplan.core.values import flatten, is_array, split
from jaxplan.graph.nodes import Stream
from jaxplan.graph.results import StreamResult
from jaxplan.graph.semantics import rules
from jaxplan.graph.semantics.sources import cut, read_source
from jaxplan.shell.context import RunContext
from jaxplan.shell.streams.check import RowHashes, needs_check
from jaxplan.shell.streams.stages import Stages
from jaxplan.store.checkpoints import Records


def run_stream(node: Stream, context: RunContext) -> StreamResult:
    stages = Stages(node, context)
    with closing(flow(node, context, stages)) as chunks:
        outs = [to_host(out) for out in chunks if node.has_output]
    output = _joined(node, outs) if node.has_output else None
    return StreamResult(
        on_device(output, node.id, context.session.keeps_wide), node.evolving(stages.states)
    )


def flow(node: Stream, context: RunContext, stages: Stages) -> Generator[Any, None, None]:
    """The last stage's outs, as they are ready."""
    stretches = node.stretches()
    # The source goes through the stages before the first barrier, if there are any.
    first = stretches.pop(0) if stretches and not node.is_barrier(stretches[0]) else range(0)
    source_pass = _SourcePass(node, context, stages, keeps_rows=node.has_output or bool(stretches))
    is_checked = needs_check(node, context)
    skip = 0 if is_checked else source_pass.done
    source = read_source(
        node, context.compiled.definition.inputs, context.values, skip, context.session.keeps_wide
    )
    with closing(prefetched(source, context.scope)) as read:
        chunks = (
            source_pass.rows.after(source_pass.done, source_pass.hash, read) if is_checked else read
        )
        head = [] if source_pass.done else [next(chunks, None)]
        outs: Iterable[Any]
        if not head or _has_any_row(node, head[0]):
            outs = source_pass.run(first, chain(head, chunks))
        elif head[0] is not None and stages.is_pure:
            yield stages.finish(0, head[0])
            return
        else:
            outs = [_untyped()]
        for stretch in stretches:
            rows = _joined(node, list(map(to_host, outs)))
            if node.is_barrier(stretch) or not rules.has_rows(rows):
                outs = [stages.run(stretch, 0, rows)]
            elif _has_any_row(node, rows):
                outs = _in_chunks(node, context, stages, stretch, rows)
            elif stages.is_pure:
                yield stages.finish(stretch.start, rows)
                return
            else:
                outs = [_untyped()]
        yield from outs


def _untyped() -> np.ndarray:
    """No rows, of a type that only an effect or a first chunk could tell."""
    return np.zeros(0, jax.dtypes.canonicalize_dtype(float))


def _in_chunks(
    node: Stream, context: RunContext, stages: Stages, stretch: range, rows: Any
) -> Iterator[Any]:
    for number, chunk in enumerate(cut(node, rows, stretch.start)):
        context.check()
        yield _as_rows(stages.run(stretch, number, chunk))


def _has_any_row(node: Stream, chunk: Any) -> bool:
    return chunk is not None and rules.row_count(node.id, chunk, "source") > 0


def _joined(node: Stream, outs: list[Any]) -> Any:
    return outs[0] if len(outs) == 1 else rules.join(node, outs)


def _as_rows(out: Any) -> Any:
    """A scalar for each chunk is one row."""
    return jax.tree.map(lambda x: to_host(x)[None] if is_array(x) and not x.ndim else x, out)


def on_device(tree: Any, node: str, leaves_wide: bool = False) -> Any:
    def put(leaf: Any) -> Any:
        if is_wide(leaf) and not leaves_wide:
            leaf = narrow(leaf, what=f"the output of stream {node!r}", node=node, is_part=True)
        return jax.device_put(leaf) if is_array(leaf) and not is_wide(leaf) else leaf

    return jax.tree.map(put, tree)


class _SourcePass:
    """The pass over the source, with its checkpoints.

    If rows are kept, a checkpoint is of the moment before its latest chunk. That chunk then runs
    again, and shows the structure of the rows, so that nothing but arrays has to be stored.
    """

    def __init__(self, node: Stream, context: RunContext, stages: Stages, keeps_rows: bool) -> None:
        self._node, self._context, self._stages, self._keeps_rows = (
            node,
            context,
            stages,
            keeps_rows,
        )
        self._saved = context.checkpoints(node)
        self._restored: list[Records] = []
        self._unsaved: list[Any] = []
        self._states = list(stages.states)
        self.rows = RowHashes(node, context)
        self.done, self.hash = 0, ""
        if self._saved is not None:
            latest = self._saved.load()
            context.warn_if_damaged(node, self._saved)
            if latest is not None:
                self._resume(latest.done, *latest.state)
                self._restored = latest.records

    def _resume(self, done: int, settings: Any, data: list[Any], hash: str) -> None:
        leaves, treedef = flatten(self._stages.states)
        if settings != (self._node.chunk_size, self._keeps_rows) or len(data) != len(leaves):
            raise ReplayError(
                f"the checkpoint of stream {self._node.id!r}, at chunk {done}, does not fit its "
                "stages or its chunk size as they are now.",
                "Undo the change to the stream, or use a new run_id.",
                self._node.id,
            )
        leaves = [old if new is None else new for old, new in zip(leaves, data, strict=True)]
        self._stages.states = treedef.unflatten(leaves)
        self._states, self.done, self.hash = list(self._stages.states), done, hash

    def run(self, stretch: range, chunks: Iterator[Any]) -> Iterator[Any]:
        node, stages, count = self._node, self._stages, self.done
        try:
            for chunk in chunks:
                before = list(stages.states)
                out = stages.run(stretch, count, chunk)
                count += 1
                hash = self.rows.hash_before if self._keeps_rows else self.rows.hash
                self.done, self.hash = count - self._keeps_rows, hash
                self._states = before if self._keeps_rows else list(stages.states)
                if self._keeps_rows:
                    out = _as_rows(out)
                    self._unsaved += [out] * (self._saved is not None)
                if node.save_every and count % node.save_every == 0:
                    self._save(count)
                if self._keeps_rows:
                    while self._restored:
                        yield split(out)[1].fill(list(self._restored.pop(0).values()))
                    yield out
        except Cancelled:
            self._save(None)
            raise
        if node.save_every and count % node.save_every:
            self._save(count)

    def _save(self, count: int | None) -> None:
        node = self._node
        if self._saved is not None:
            outs, self._unsaved = self._unsaved[:-1], self._unsaved[-1:]
            added = split(_joined(node, list(map(to_host, outs))))[0] if outs else []
            leaves = [x if is_array(x) else None for x in jax.tree.leaves(self._states)]
            state = (node.chunk_size, self._keeps_rows), leaves, self.hash
            self._saved.save(self.done, state, {str(i): rows for i, rows in enumerate(added)})
        if count is not None:
            message = f"stream {node.id!r} has taken {count} chunks"
            self._context.emit("progress", node.id, message, passes=count, total=None)
