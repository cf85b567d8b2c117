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
from jaxplan.shell.streams.check import Rows, needs_check
from jaxplan.shell.streams.stages import Stages
from jaxplan.shell.wide import keeps_wide
from jaxplan.store.checkpoints import Records


def run_stream(node: Stream, place: RunContext) -> StreamResult:
    stages = Stages(node, place)
    with closing(flow(node, place, stages)) as chunks:
        outs = [to_host(out) for out in chunks if node.has_output]
    output = _joined(node, outs) if node.has_output else None
    return StreamResult(on_device(output, node.id, keeps_wide(place)), node.evolving(stages.states))


def flow(node: Stream, place: RunContext, stages: Stages) -> Generator[Any, None, None]:
    """The last stage's outs, as they are ready."""
    stretches = node.stretches()
    # The source goes through the stages before the first barrier, if there are any.
    first = stretches.pop(0) if stretches and not node.is_barrier(stretches[0]) else range(0)
    progress = _Progress(node, place, stages, keeps_rows=node.has_output or bool(stretches))
    is_checked = needs_check(node, place)
    skip = 0 if is_checked else progress.done
    source = read_source(
        node, place.script.definition.inputs, place.values, skip, keeps_wide(place)
    )
    with closing(prefetched(source, place.scope)) as read:
        chunks = progress.rows.after(progress.done, progress.hash, read) if is_checked else read
        head = [] if progress.done else [next(chunks, None)]
        outs: Iterable[Any]
        if not head or _has_any_row(node, head[0]):
            outs = progress.run(first, chain(head, chunks))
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
                outs = _in_chunks(node, place, stages, stretch, rows)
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
    node: Stream, place: RunContext, stages: Stages, stretch: range, rows: Any
) -> Iterator[Any]:
    for number, chunk in enumerate(cut(node, rows, stretch.start)):
        place.check()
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


class _Progress:
    """The pass over the source, with its checkpoints.

    If rows are kept, a checkpoint is of the moment before its latest chunk. That chunk then runs
    again, and shows the structure of the rows, so that nothing but arrays has to be stored.
    """

    def __init__(self, node: Stream, place: RunContext, stages: Stages, keeps_rows: bool) -> None:
        self._node, self._place, self._stages, self._keeps_rows = node, place, stages, keeps_rows
        self._saved = place.checkpoints(node) if node.save_every else None
        self._restored: list[Records] = []
        self._unsaved: list[Any] = []
        self._states = list(stages.states)
        self.rows = Rows(node, place)
        self.done, self.hash = 0, ""
        if self._saved is not None:
            found = self._saved.load()
            if self._saved.damage:
                place.warn(node.id, f"stream {node.id!r} goes back: {self._saved.damage}")
            if found is not None:
                self._resume(found.done, *found.state)
                self._restored = found.records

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
            self._place.emit("progress", node.id, message, passes=count, total=None)
