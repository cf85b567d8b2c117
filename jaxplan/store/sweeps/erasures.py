"""Hiding what is stored of trials that start afresh, where it cannot be deleted.

No writer changes another's store, or a block. It records an erasure instead, whose generation is
one more than any that it has seen. What was stored in an earlier generation is then hidden.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxplan.store.database import Store
from jaxplan.store.sweeps.ids import first_equal, joined

_TABLE = "erasures (generation INTEGER PRIMARY KEY, value BLOB NOT NULL)"


class Erasure(NamedTuple):
    generation: int
    ids: np.ndarray
    set_aside: int | None
    """If earlier runs keep the outcomes, the number that follows `~` in their ids."""


def save_erasure(store: Store, erasure: Erasure) -> None:
    """One without ids says that the store has deleted what earlier erasures would hide."""
    row = erasure.generation, store.codec.encode(tuple(erasure))
    store.create(_TABLE)
    with store.transaction() as connection:
        store.raise_format()
        connection.execute("INSERT INTO erasures VALUES (?, ?)", row)


def load_erasures(parts: Iterable[Store]) -> list[Erasure]:
    """Those of all the parts, the earliest first."""

    def read(part: Store) -> list[Erasure]:
        return [Erasure(*part.codec.decode(blob)) for _, blob in part.rows("erasures")]

    erasures = (erasure for part in parts for erasure in part.read(read))
    return sorted(erasures, key=lambda erasure: erasure.generation)


def generation_of(part: Store) -> int:
    """That of everything in the part but its blocks, which have their own."""
    if not part.has_table("erasures"):
        return 0
    return max(
        (last or 0 for (last,) in part.query("SELECT max(generation) FROM erasures")), default=0
    )


def after_erasures(
    erasures: Sequence[Erasure], ids: np.ndarray, generations: np.ndarray
) -> np.ndarray:
    """The ids that things of these generations now have: as they were, set aside, or empty."""
    erasures = [erasure for erasure in erasures if len(erasure.ids)]
    if not erasures or not len(ids) or generations.min() >= erasures[-1].generation:
        return ids
    erased = joined([erasure.ids for erasure in erasures])
    sources = np.repeat(np.arange(len(erasures)), [len(erasure.ids) for erasure in erasures])
    labels = first_equal(np.concatenate([erased, ids]))
    # Keys sort by id and then by generation, so the next key is the id's first later erasure.
    span = max(erasures[-1].generation, int(generations.max())) + 1
    keys = labels[: len(erased)] * span + np.array([x.generation for x in erasures])[sources]
    order, own = np.argsort(keys, kind="stable"), labels[len(erased) :]
    keys = np.append(keys[order], -1)
    later = np.searchsorted(keys[:-1], own * span + generations, side="right")
    hit = np.flatnonzero(keys[later] // span == own)
    marks = np.array([b"" if x.set_aside is None else b"~%d" % x.set_aside for x in erasures])
    suffixes = marks[sources[order[later[hit]]]]
    is_kept = suffixes != b""
    renamed = ids.astype(f"S{ids.itemsize + marks.itemsize * bool(is_kept.any())}")
    renamed[hit] = b""
    renamed[hit[is_kept]] = np.char.add(ids[hit[is_kept]], suffixes[is_kept])
    return renamed
