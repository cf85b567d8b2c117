"""Telling that an iterator gives a resumed run the rows that it gave before."""

from collections.abc import Iterator
from typing import Any

import jax

from jaxplan.core.errors import ReplayError
from jaxplan.core.identity.data import digest
from jaxplan.core.values import is_array
from jaxplan.graph.nodes import Stream
from jaxplan.shell.context import RunContext


def needs_check(node: Stream, context: RunContext) -> bool:
    """Arrays need none: they are hashed with the run's other inputs."""
    hosts = {declared.id for declared in context.compiled.definition.inputs if declared.host}
    values = [context.values[use.node] for use in node.args[0].uses() if use.node in hosts]
    return context.session.journal is not None and not all(map(is_array, jax.tree.leaves(values)))


class RowHashes:
    """A running hash of a source's chunks, which a checkpoint and the journal keep."""

    def __init__(self, node: Stream, context: RunContext) -> None:
        self._node, self._context = node, context
        self.hash = self.hash_before = ""
        """Of the chunks so far, with and without the latest."""

    def after(self, done: int, expected: str, chunks: Iterator[Any]) -> Iterator[Any]:
        """`chunks` without the first `done`, which have to hash to `expected`."""
        node, count = self._node, 0
        end = self._context.entry(node.id, "its rows", None, f"#{node.chunk_size}")
        total, whole = end.load() if end.is_filled else (None, None)
        known = {total: whole, done: expected}
        for count, chunk in enumerate(chunks, 1):
            self.hash_before, self.hash = self.hash, digest((self.hash, chunk))
            if known.get(count, self.hash) != self.hash or (total is not None and count > total):
                raise self._other_rows()
            if count > done:
                yield chunk
        if count < max(done, total or 0):
            raise self._other_rows()
        if not end.is_filled:
            end.save((count, self.hash))

    def _other_rows(self) -> ReplayError:
        return ReplayError(
            f"this run was started with other inputs: stream {self._node.id!r} had other rows.",
            "To resume, pass the same source, from its first row. For another, use a new run_id.",
            self._node.id,
        )
