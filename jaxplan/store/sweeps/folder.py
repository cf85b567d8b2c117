"""A sweep's folder, as one of its writers or readers sees it.

An unsharded writer has the store in the folder itself. Each shard makes a store of its own, below
`shards/`. These are the folder's parts, and nobody writes to another's.
"""

import os
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxplan.core.errors import StoreError
from jaxplan.core.identity.reads import changed
from jaxplan.core.values import PyTree
from jaxplan.store.database import FILE, Store, no_store
from jaxplan.store.origins import erase_runs, load_reads, owners_of_reads
from jaxplan.store.sweeps.asked import AskedTrials, load_asked, save_asked, save_run
from jaxplan.store.sweeps.blocks import delete_blocks, fits_a_block, row_of, save_block
from jaxplan.store.sweeps.erasures import Erasure, generation_of, load_erasures, save_erasure
from jaxplan.store.sweeps.ids import as_array, as_text, find, joined
from jaxplan.store.sweeps.outcomes import Damage, KnownBlocks, Outcomes, is_intact, merge_outcomes
from jaxplan.store.sweeps.parts import SHARDS, ReadOnlyStore, remove_part, shard_folders
from jaxplan.store.sweeps.rows import TABLES, Outcome, save_rows, set_rows_aside
from jaxplan.store.sweeps.running import save_running
from jaxplan.store.sweeps.runs import MergedRun, RunWriter, Sweep, load_runs, run_to_join

LARGE_RUN = 4096
"""From so many trials, a run is kept as columns and blocks."""
FEWEST_IN_BULK = 16
"""Fewer trials than this at a time are rows even in a large run."""
_LISTS = {"sweeps", "sweep_trials", "sweep_checksums", "sweep_columns", "sweep_codes"}
_NO_WORK = _LISTS | {"running", "erasures"}
"""The tables that hold no trial's work."""


class SweepFolder:
    """An open folder, which threads may share. `store` is the writer's own part."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        write: bool = False,
        shard: tuple[int, int] | None = None,
    ) -> None:
        self.folder, self._writes = Path(folder).absolute(), write
        self._shard = (shard[0], shard[1]) if shard and write else None
        self._mutex = threading.RLock()
        self._others: dict[Path, Store] = {}
        self._blocks: KnownBlocks = {}
        self._erased: dict[str, int] | None = None
        self._generations: dict[Path, int] = {}
        self._generation, self._size = 0, 0
        self._adds_something = False
        """Whether this writer has recorded a run or an erasure that no other part has."""
        self.own_run: tuple[int, str] | None = None
        """The number and signature of the run that this writer has started or joined."""
        self.store: Store
        if not write:
            if not self.exists(self.folder):
                raise no_store(self.folder)
            self.store = ReadOnlyStore(self.folder)
            return
        name = "{}-of-{}-{}".format(*self._shard, secrets.token_hex(6)) if self._shard else ""
        self.store = Store(self.folder / SHARDS / name if name else self.folder, write=True)
        try:
            self._catch_up()
        except BaseException:
            self.close()
            raise

    @staticmethod
    def exists(folder: str | os.PathLike[str]) -> bool:
        """Whether anything has written there."""
        return Path(folder, FILE).is_file() or bool(shard_folders(Path(folder)))

    @property
    def others(self) -> list[Store]:
        """Every other part that there is now, to read."""
        folders = shard_folders(self.folder)
        if (self.folder / FILE).is_file():
            folders.insert(0, self.folder)
        with self._mutex:
            for folder in folders:
                if folder not in self._others and folder != self.store.folder:
                    self._others[folder] = ReadOnlyStore(folder)
            return [self._others[folder] for folder in folders if folder in self._others]

    @property
    def parts(self) -> list[Store]:
        """All the parts, in an order that is the same for every reader."""
        return sorted([self.store, *self.others], key=lambda part: str(part.folder))

    def _catch_up(self) -> None:
        """Delete what others have erased, since what this writer stores must not be hidden."""
        self._generation = generation_of(self.store)
        if self._shard or self.others:
            self.store.raise_format()
        news = [x for x in load_erasures(self.others) if x.generation > self._generation]
        if not news:
            return
        for erasure in () if self._shard else news:
            self._delete(erasure)
        self._generation = news[-1].generation
        save_erasure(self.store, Erasure(self._generation, as_array([]), None))

    def start_run(self, settings: dict[str, Any], trials: AskedTrials, signature: str) -> int:
        """Record a run, or join that of the sweep's other shards, and give its number.

        `signature` is a hash of the ids of all its trials, and not only of this writer's.
        """
        runs = load_runs(self.parts)
        run = run_to_join(runs, signature, self._shard)
        number = run.number if run else runs[-1].number + 1 if runs else 1
        turn = max((record.writer.turn for x in runs for record in x.records), default=0) + 1
        writer = RunWriter(signature, self._shard, turn, self._generation)
        self._adds_something |= not (run and self._is_recorded(run, settings))
        self._size = settings.get("trials", 0)
        started = datetime.now(UTC).isoformat(timespec="seconds")
        self.store.create(*TABLES)
        with self.store.transaction():
            save_run(self.store, number, started, settings | {"writer": tuple(writer)})
            self.add_trials(number, trials)
        self.own_run = number, signature
        return number

    def _is_recorded(self, run: MergedRun, settings: dict[str, Any]) -> bool:
        """Whether an earlier writer has said all that this one would about the run."""
        machine = {"provenance": None}
        if run.records[0].sweep.settings | machine != settings | machine:
            return False
        for record in run.records:
            with suppress(StoreError):
                if record.writer.shard == self._shard:
                    record.part.read(lambda part: load_asked(part, run.number))
                    return True
        return False

    def add_trials(self, number: int, trials: AskedTrials) -> None:
        """Add trials to a run that this writer has started."""
        save_asked(self.store, number, trials, self._is_bulk(len(trials.ids)))

    def _is_bulk(self, count: int) -> bool:
        return max(count, self._size) >= LARGE_RUN and count >= FEWEST_IN_BULK

    def find_run(self, number: int | None = None) -> Sweep | None:
        """The run of this number, or else the latest."""
        runs = [run for run in load_runs(self.parts) if number in (None, run.number)]
        return runs[-1].sweep() if runs else None

    def latest_runs(self, count: int) -> list[Sweep]:
        """The runs of the `count` latest numbers, newest first."""
        runs = {run.number: run for run in load_runs(self.parts)}
        numbers = range(max(runs, default=0), 0, -1)[:count]
        return [runs[number].sweep() for number in numbers if number in runs]

    def save_outcomes(self, outcomes: Sequence[Outcome]) -> None:
        """Store rows, which are encoded with the codec of `store`."""
        save_rows(self.store, outcomes)

    def save_completed(self, ids: list[str], outputs: dict[str, PyTree], run: int) -> None:
        """Store completed trials. The arrays in `outputs` have a row for each id.

        Raises:
            Unstorable: before any trial is stored, if an output has no stored form.
        """
        if self._is_bulk(len(ids)) and fits_a_block(outputs, len(ids)):
            save_block(self.store, ids, outputs, run, self._generation)
            return
        codec = self.store.codec
        notes = codec.encode({"run": run})
        blobs = [codec.encode(row_of(outputs, row), True) for row in range(len(ids))]
        pairs = zip(ids, blobs, strict=True)
        self.save_outcomes([Outcome(id, "completed", blob, notes) for id, blob in pairs])

    def outcomes(self, ids: np.ndarray) -> tuple[Outcomes, list[Damage]]:
        """The outcomes of `ids` in columns, and the damage that was met in looking for them."""
        parts = self.parts
        return merge_outcomes(parts, ids, load_erasures(parts), self._blocks)

    def completed(self, ids: Sequence[str]) -> np.ndarray:
        """For each id, whether its trial is stored, intact and completed."""
        outcomes, damage = self.outcomes(as_array(ids))
        if self._writes:  # Their trials run again, as those of a damaged row do.
            blocks = (each.block for each in damage if each.block)
            delete_blocks(self.store, [n for part, n in blocks if part == self.store.folder])
        of_rows = [row.status == "completed" and is_intact(row) for row in outcomes.rows]
        return outcomes.column([True] * len(outcomes.blocks), of_rows, False, bool)

    def find_outcomes(self, ids: Sequence[str]) -> Iterator[Outcome]:
        """The outcomes of those of `ids` that have one. A damaged one counts as none."""
        outcomes, _ = self.outcomes(as_array(ids))
        places, firsts = np.unique(outcomes.places, return_index=True)
        for trial in np.sort(firsts[places >= 0]).tolist():
            if outcome := outcomes.at(trial, ids[trial]):
                yield outcome

    def stale(self, ids: Sequence[str]) -> set[str]:
        """The completed trials that read a file or an environment variable which has changed."""
        readers = {part.folder: (part, owners_of_reads(part)) for part in self.parts}
        if not (owners := set().union(*(own for _, own in readers.values()))):
            return set()
        stale = set()
        for outcome in self.find_outcomes([id for id in ids if id in owners]):
            part, own = readers.get(outcome.codec.folder, (self.store, set()))
            if outcome.status == "completed" and outcome.trial in own:
                stale.update([outcome.trial] if _has_changed(part, outcome.trial) else [])
        return stale

    def erase(self, ids: Sequence[str], set_aside: bool) -> None:
        """Make trials start afresh. With `set_aside`, earlier runs keep their outcomes."""
        if not len(ids):
            return
        with self._mutex:
            runs = load_runs(self.parts) if set_aside else []
            number = runs[-1].number if runs else None
            erasure = Erasure(self._generation + 1, as_array(list(ids)), number)
            self._delete(erasure)
            if self.others or any(map(self.store.has_table, ("blocks", "sweep_columns"))):
                save_erasure(self.store, erasure)
                self._generation, self._erased = erasure.generation, None
                self._adds_something = True

    def _delete(self, erasure: Erasure) -> None:
        """Apply an erasure to this writer's own part. A block goes only if all of it does."""
        if erasure.set_aside is not None:
            set_rows_aside(self.store, erasure.ids, erasure.set_aside)
        elif self.store.has_table("blocks"):
            blocks = merge_outcomes([self.store], erasure.ids, [], self._blocks)[0].blocks
            is_erased = find(joined([block.ids for block in blocks], "S1"), erasure.ids) >= 0
            shares = np.split(is_erased, np.cumsum([len(block.ids) for block in blocks]))
            pairs = zip(blocks, shares, strict=False)
            # A block of an earlier generation may hold outcomes that have been set aside.
            whole = [x for x, share in pairs if share.all() and x.generation == self._generation]
            delete_blocks(self.store, [block.number for block in whole])
        erase_runs(self.store, as_text(erasure.ids))

    def is_erased(self, part: Store, id: str) -> bool:
        """Whether what `part` holds of this trial is from before it was erased."""
        with self._mutex:
            if self._erased is None:
                erasures = load_erasures(self.parts)
                self._erased = {each: x.generation for x in erasures for each in as_text(x.ids)}
            if id not in self._erased or (self._writes and part is self.store):
                return False
            if part.folder not in self._generations:
                self._generations[part.folder] = generation_of(part)
            return self._generations[part.folder] < self._erased[id]

    def note_running(self, batches: dict[str, list[str]]) -> None:
        """Replace this writer's list of running batches, each with its trials in lane order."""
        with self._mutex:
            save_running(self.store, self.own_run[0] if self.own_run else 0, batches)

    def close(self) -> None:
        """A shard that has added nothing to the folder leaves no part behind."""
        is_empty = False
        with suppress(StoreError):
            is_empty = bool(self._shard) and not self._adds_something and not _has_work(self.store)
        for part in [self.store, *self._others.values()]:
            part.close()
        if is_empty:
            remove_part(self.store.folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _has_changed(part: Store, trial: str) -> bool:
    try:
        return bool(changed(load_reads(part, trial)))
    except StoreError:
        return True


def _has_work(store: Store) -> bool:
    tables = {name for (name,) in store.query("SELECT name FROM sqlite_master WHERE type='table'")}
    return any(store.query(f"SELECT 1 FROM {table} LIMIT 1") for table in tables - _NO_WORK)
