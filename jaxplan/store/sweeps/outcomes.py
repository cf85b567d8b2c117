"""One outcome for each trial, from the rows and blocks of all the parts of a folder."""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxplan.core.errors import StoreError
from jaxplan.store.database import Store
from jaxplan.store.files.failures import damaged
from jaxplan.store.sweeps.blocks import OutcomeBlock
from jaxplan.store.sweeps.erasures import Erasure, after_erasures, generation_of
from jaxplan.store.sweeps.ids import as_array, as_text, find, joined
from jaxplan.store.sweeps.rows import STATUSES, Outcome, load_rows
from jaxplan.store.values.codec import Codec

NO_OUTCOME = len(STATUSES)
"""The status of a trial without an outcome. Any other is a place in `STATUSES`."""
KnownBlocks = dict[tuple[Path, int, bytes], OutcomeBlock]


@lru_cache(maxsize=64)
def notes_of(codec: Codec, blob: bytes) -> dict[str, Any]:
    """An outcome's notes. Not to be changed: most trials of a run share theirs."""
    return codec.decode(blob)


class Damage(NamedTuple):
    """Outcomes that cannot be read."""

    error: StoreError
    ids: np.ndarray | None
    """Whose they are, if that is known."""
    block: tuple[Path, int] | None = None
    """The part and the number of their block, if they are in one."""


class Outcomes:
    """The outcomes of some trials. All those of `blocks`, and then `rows`, are numbered in turn."""

    def __init__(self, blocks: list[OutcomeBlock], rows: list[Outcome], places: np.ndarray) -> None:
        self.blocks, self.rows = blocks, rows
        self.places = places
        """For each trial, the number of its outcome, or -1."""
        self._starts = np.cumsum([0, *(len(block.ids) for block in blocks)])

    def take(self, trials: np.ndarray) -> "Outcomes":
        return Outcomes(self.blocks, self.rows, self.places[trials])

    def column(
        self, of_blocks: Sequence[Any], of_rows: Any, missing: Any, dtype: Any
    ) -> np.ndarray:
        """A value for each trial, from one for each row, and one or an array for each block."""
        values = np.empty(self._starts[-1] + len(self.rows) + 1, dtype)
        for start, stop, own in zip(self._starts, self._starts[1:], of_blocks, strict=False):
            values[start:stop] = own
        values[self._starts[-1] : -1], values[-1] = of_rows, missing
        return values[self.places]

    def statuses(self) -> np.ndarray:
        of_rows = [STATUSES.index(row.status) for row in self.rows]
        return self.column([0] * len(self.blocks), of_rows, NO_OUTCOME, np.int8)

    def in_rows(self) -> Iterator[tuple[int, Outcome]]:
        """The trials whose outcomes are rows, each with its row."""
        trials = np.flatnonzero(self.places >= self._starts[-1])
        rows = (self.places[trials] - self._starts[-1]).tolist()
        return zip(trials.tolist(), map(self.rows.__getitem__, rows), strict=True)

    def source(self, trial: int) -> Outcome | tuple[OutcomeBlock, int] | None:
        """The trial's row, or its block and its place there."""
        if (place := int(self.places[trial])) < 0:
            return None
        if place >= self._starts[-1]:
            return self.rows[place - self._starts[-1]]
        block = int(self._starts.searchsorted(place, "right")) - 1
        return self.blocks[block], place - int(self._starts[block])

    def at(self, trial: int, id: str) -> Outcome | None:
        source = self.source(trial)
        if source is None or isinstance(source, Outcome):
            return source
        return source[0].outcome(source[1], id)


def merge_outcomes(
    parts: Sequence[Store], ids: np.ndarray, erasures: Sequence[Erasure], known: KnownBlocks
) -> tuple[Outcomes, list[Damage]]:
    """A trial's outcome is the latest run's, and within a run a completed one if there is any.

    Of equals, a block's counts before a row's, and then the first part's. `known` keeps the
    blocks that have been read, for the next call.
    """
    # An outcome that an erasure has set aside is stored under another id than it is asked by.
    wanted = None if any(erasure.set_aside is not None for erasure in erasures) else ids
    rows: list[Outcome] = []
    generations: list[int] = []
    blocks: list[OutcomeBlock] = []
    damage: list[Damage] = []
    for part in parts:
        stored = _read_steadily(part, wanted, known)
        rows += stored.rows
        generations += [stored.generation] * len(stored.rows)
        blocks += stored.blocks
        damage += stored.lost_blocks.values()
        if lost := sorted(stored.lost_rows):
            why = f"the outcome of trial {lost[0]} does not match its checksum"
            damage.append(Damage(damaged(part.folder, why), as_array(lost)))
    rows = _best_rows(rows, erasures, np.array(generations, np.int64))
    while True:
        outcomes = _matched(blocks, rows, ids, erasures)
        errors = {block: cause for block in outcomes.blocks if (cause := block.damage())}
        if not errors:
            return outcomes, damage
        damage += [Damage(cause, x.ids, (x.codec.folder, x.number)) for x, cause in errors.items()]
        blocks = [block for block in blocks if block not in errors]


def is_intact(outcome: Outcome) -> bool:
    """Whether its outputs, and the files that they cite, match their checksums."""
    return outcome.codec.is_intact(outcome.outputs)


class _Stored(NamedTuple):
    """What one part holds."""

    generation: int
    rows: list[Outcome]
    blocks: list[OutcomeBlock]
    lost_rows: set[str]
    lost_blocks: dict[int, Damage]


def _read_steadily(part: Store, ids: np.ndarray | None, known: KnownBlocks) -> _Stored:
    """A commit on a machine with its own locks can look like damage, but not twice in one place."""
    first = part.read(partial(_read, ids=ids, known=known))
    if not (first.lost_rows or first.lost_blocks):
        return first
    second = part.read(partial(_read, ids=ids, known=known))
    lost_blocks = {n: each for n, each in second.lost_blocks.items() if n in first.lost_blocks}
    return second._replace(lost_rows=first.lost_rows & second.lost_rows, lost_blocks=lost_blocks)


def _read(part: Store, ids: np.ndarray | None, known: KnownBlocks) -> _Stored:
    rows, lost = load_rows(part, ids)
    stored = _Stored(generation_of(part), [], [], set(lost), {})
    for row in rows:
        try:
            notes_of(part.codec, row.notes)
            stored.rows.append(row)
        except StoreError:
            stored.lost_rows.add(row.trial)
    for number, blob in part.rows("blocks"):
        try:
            if (key := (part.folder, number, blob)) not in known:
                known[key] = OutcomeBlock(part.codec, number, blob)
            stored.blocks.append(known[key])
        except StoreError as error:
            stored.lost_blocks[number] = Damage(error, None, (part.folder, number))
    return stored


def _run(outcome: Outcome) -> int:
    return notes_of(outcome.codec, outcome.notes).get("run", 0)


def _rank(run: int, status: str) -> int:
    return 2 * run + (status == "completed")


def _best_rows(
    rows: list[Outcome], erasures: Sequence[Erasure], generations: np.ndarray
) -> list[Outcome]:
    if erasures:
        ids = as_text(after_erasures(erasures, as_array([x.trial for x in rows]), generations))
        rows = [row._replace(trial=id) for row, id in zip(rows, ids, strict=True) if id]
    best: dict[str, Outcome] = {}
    for row in rows:
        if (rival := best.setdefault(row.trial, row)) is not row:
            lead = _rank(_run(row), row.status) - _rank(_run(rival), rival.status)
            # A shard cannot mend another's damaged outcome. It can only store a second one.
            if lead > 0 or not is_intact(rival):
                best[row.trial] = row
    return list(best.values())


def _matched(
    blocks: list[OutcomeBlock], rows: list[Outcome], ids: np.ndarray, erasures: Sequence[Erasure]
) -> Outcomes:
    """The outcomes of `ids`, with only the blocks and rows that hold one."""
    blocks = sorted(blocks, key=lambda block: -block.run)
    sizes = [len(block.ids) for block in blocks]
    stored = joined([block.ids for block in blocks], "S1")
    if erasures:
        generations = np.repeat([block.generation for block in blocks], sizes)
        stored = after_erasures(erasures, stored, generations)
    places = find(ids, stored)
    owners = np.append(np.repeat(np.arange(len(blocks)), sizes), len(blocks))[places]
    in_rows = find(ids, as_array([row.trial for row in rows]))
    if rows:
        of_blocks = np.array([*(_rank(block.run, "completed") for block in blocks), -1])
        of_rows = np.array([*(_rank(_run(row), row.status) for row in rows), -1])
        owners[of_rows[in_rows] > of_blocks[owners]] = len(blocks)
    in_block = owners < len(blocks)
    is_used = np.bincount(owners, minlength=len(blocks) + 1)[:-1] > 0
    skipped = np.append(np.cumsum(np.where(is_used, 0, sizes), dtype=np.int64), 0)
    places = np.where(in_block, places - skipped[owners], -1)
    in_row = (in_rows >= 0) & ~in_block
    used_rows, row_places = np.unique(in_rows[in_row], return_inverse=True)
    places[in_row] = len(stored) - (skipped[-2] if blocks else 0) + row_places
    used_blocks = [block for block, used in zip(blocks, is_used, strict=True) if used]
    return Outcomes(used_blocks, [rows[row] for row in used_rows], places)
