"""Completed trials in bulk: their ids and their stacked outputs, as one row of a table."""

from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxplan.core.codec.tags import is_namedtuple
from jaxplan.core.errors import StoreError
from jaxplan.core.values import PyTree
from jaxplan.store.database import Store
from jaxplan.store.sweeps.ids import as_array
from jaxplan.store.sweeps.rows import Outcome
from jaxplan.store.values.codec import Codec

_TABLE = "blocks (number INTEGER PRIMARY KEY, value BLOB NOT NULL)"
_MOST_BYTES = 4096
"""The most that one trial's outputs may take in a block, since a block is read whole."""


class OutcomeBlock:
    """Trials that completed together. Its outputs are read when they are first needed."""

    def __init__(self, codec: Codec, number: int, blob: bytes) -> None:
        self.codec, self.number, self._blob = codec, number, blob
        self.run, self.generation, self.ids = codec.decode_item(blob, "trials")
        self.notes = codec.encode({"run": self.run})

    @cached_property
    def outputs(self) -> dict[str, PyTree]:
        return self.codec.decode_item(self._blob, "outputs")

    @cached_property
    def scalars(self) -> dict[str, np.ndarray | None]:
        """Each output that is one number for each trial, and None for the others.

        Ranking needs no more, so a million trials' curves stay on disk.
        """
        outputs = self.codec.decode_item(self._blob, "outputs")
        count = len(self.ids)
        small = {n: x if getattr(x, "size", 0) == count else None for n, x in outputs.items()}
        if all(x is not None for x in small.values()):
            self.outputs = outputs
        return small

    def damage(self) -> StoreError | None:
        try:
            _ = self.scalars
        except StoreError as error:
            return error
        return None

    def outcome(self, row: int, id: str) -> Outcome:
        """One trial, as it would be in a row of its own."""
        codec = self.codec
        return Outcome(id, "completed", codec.encode(row_of(self.outputs, row)), self.notes, codec)


def row_of(outputs: PyTree, row: int) -> PyTree:
    """One trial's share of stacked outputs. Dicts keep their order, which JAX would sort."""
    if type(outputs) is dict:
        return {key: row_of(item, row) for key, item in outputs.items()}
    if type(outputs) in (list, tuple):
        return type(outputs)(row_of(item, row) for item in outputs)
    if isinstance(outputs, np.ndarray):
        return outputs[row, ...]

    def take(leaf: Any) -> Any:
        return leaf[row, ...] if isinstance(leaf, np.ndarray | jax.Array) else leaf

    return jax.tree.map(take, outputs)


def fits_a_block(outputs: dict[str, PyTree], count: int) -> bool:
    """Whether the outputs are small arrays of numbers, in containers that come back as they are."""
    leaves = jax.tree.leaves(outputs, lambda node: not _is_plain_container(node))
    arrays = [leaf for leaf in leaves if leaf is not None]
    are_plain = all(type(leaf) is np.ndarray and leaf.dtype.kind in "biufc" for leaf in arrays)
    return are_plain and sum(leaf.nbytes for leaf in arrays) <= _MOST_BYTES * count


def _is_plain_container(node: Any) -> bool:
    if type(node) is dict:
        return all(type(key) is str for key in node)
    return type(node) in (list, tuple) or is_namedtuple(type(node))


def save_block(
    store: Store, ids: list[str], outputs: dict[str, PyTree], run: int, generation: int
) -> None:
    blob = store.codec.encode({"trials": (run, generation, as_array(ids)), "outputs": outputs})
    store.create(_TABLE)
    with store.transaction() as connection:
        store.raise_format()
        connection.execute("INSERT INTO blocks (value) VALUES (?)", (blob,))


def delete_blocks(store: Store, numbers: list[int]) -> None:
    if numbers:
        with store.transaction() as connection:
            connection.executemany("DELETE FROM blocks WHERE number = ?", zip(numbers))
