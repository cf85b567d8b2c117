"""The trials of one run or of all, with their outcomes, in columns."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from jaxplan.core.errors import StoreError
from jaxplan.store.files.failures import damaged
from jaxplan.store.sweeps.asked import Asked, load_asked
from jaxplan.store.sweeps.curves import CurveReader
from jaxplan.store.sweeps.erasures import after_erasures, load_erasures
from jaxplan.store.sweeps.folder import SweepFolder
from jaxplan.store.sweeps.ids import as_array, find, first_equal, joined
from jaxplan.store.sweeps.outcomes import NO_OUTCOME, Outcomes, notes_of
from jaxplan.store.sweeps.rows import STATUSES
from jaxplan.store.sweeps.running import load_running
from jaxplan.store.sweeps.runs import MergedRun, Record, Sweep, load_runs

STATUS_NAMES = (*STATUSES, "running")
"""A trial that is listed without an outcome is running."""


@dataclass(frozen=True, eq=False)
class Listing:
    """Each array has an item for each trial, in the order in which they were first asked."""

    sweeps: list[Sweep]
    """The runs that were read, the latest last."""
    asked: list[Asked]
    """What their writers recorded. Its trials are numbered in turn from `starts`."""
    starts: np.ndarray
    first_asked: np.ndarray
    last_asked: np.ndarray
    ids: np.ndarray
    runs: np.ndarray
    """The place in `sweeps` of the latest run that asked for the trial."""
    outcomes: Outcomes
    statuses: np.ndarray
    """Places in `STATUS_NAMES`."""
    lanes: dict[str, list[tuple[str, int]]]
    """For the id of each running trial, the batches that it is in, and its lane in each."""
    curves: CurveReader

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, trials: np.ndarray) -> "Listing":
        """Only those trials for which `trials` is true."""
        if trials.all():
            return self
        names = "first_asked", "last_asked", "ids", "runs", "statuses"
        arrays: dict[str, Any] = {name: getattr(self, name)[trials] for name in names}
        return replace(self, outcomes=self.outcomes.take(trials), **arrays)

    def source(self, number: int) -> tuple[Asked, int]:
        """The record that an item of `first_asked` or `last_asked` is in, and its row there."""
        place = int(self.starts.searchsorted(number, "right")) - 1
        return self.asked[place], int(number - self.starts[place])

    def has_status(self, status: str) -> np.ndarray:
        return self.statuses == STATUS_NAMES.index(status)

    def seeds(self) -> np.ndarray:
        return joined([asked.seeds for asked in self.asked])[self.first_asked]

    def positions(self) -> np.ndarray:
        positions = joined([asked.positions for asked in self.asked])
        return positions[self.last_asked].astype(np.int64)


def list_trials(folder: SweepFolder, all_runs: bool, running: bool) -> Listing:
    """The trials that have an outcome, and perhaps those that are running.

    For a writer, the latest run is its own.

    Raises:
        StoreError: if there is no run, or if something that the listing needs is damaged.
    """
    runs = _runs_to_read(folder, all_runs)
    sweeps = [run.sweep() for run in runs]
    asked: list[Asked] = []
    generations, orders, count = [], [], 0
    for run in runs:
        pairs = [(record, each) for record, own in _asked_by(run) for each in own]
        asked += (each for _, each in pairs)
        generations += [record.writer.generation for record, _ in pairs]
        positions = joined([each.positions for _, each in pairs])
        # Of the writers that have recorded one position, the newest comes first and counts.
        orders.append(count + np.unique(positions, return_index=True)[1])
        count += len(positions)
    sizes, numbers = [len(each.ids) for each in asked], joined(orders)
    ids = joined([each.ids for each in asked], "S1")[numbers]
    places = np.repeat(np.arange(len(runs), dtype=np.int32), list(map(len, orders)))
    first, last = numbers, numbers
    if len(runs) > 1:
        ids = _with_set_aside(folder, ids, np.repeat(generations, sizes)[numbers], len(orders[-1]))
        firsts, lasts = first_equal(ids), np.arange(len(ids))
        np.maximum.at(lasts, firsts, np.arange(len(ids)))
        kept = places == places[firsts]
        lasts = lasts[firsts][kept]
        ids, first, last, places = ids[kept], numbers[kept], numbers[lasts], places[lasts]

    outcomes, damage = folder.outcomes(ids)
    statuses = outcomes.statuses()
    is_listed = statuses != NO_OUTCOME
    for error, lost, _ in damage if not is_listed.all() else ():
        if lost is None or (find(ids[~is_listed], lost) >= 0).any():
            raise error
    starts, curves = np.cumsum([0, *sizes]), CurveReader(folder.folder)
    listing = Listing(
        sweeps, asked, starts, first, last, ids, places, outcomes, statuses, {}, curves
    )
    if running:
        is_listed |= _mark_running(folder, listing)
    return listing.take(is_listed)


def _runs_to_read(folder: SweepFolder, all_runs: bool) -> list[MergedRun]:
    if not (runs := load_runs(folder.parts)):
        raise StoreError(f"the store {folder.folder} holds no run.", "Run a config into it.")
    runs.sort(key=lambda run: (run.number, run.signature) == folder.own_run)
    for run in runs:
        # A record that cannot be read may be of any sweep that has its number.
        for record in run.records if all_runs or run.number == runs[-1].number else ():
            if record.damage:
                raise record.damage
    return runs if all_runs else runs[-1:]


def _asked_by(run: MergedRun) -> list[tuple[Record, list[Asked]]]:
    """For each of the run's shards, the newest record of its trials that is sound."""
    sound: dict[object, tuple[Record, list[Asked]]] = {}
    errors: dict[object, StoreError] = {}
    for record in run.records:
        if (shard := record.writer.shard) in sound:
            continue
        try:
            if asked := record.part.read(partial(load_asked, run=run.number)):
                sound[shard] = record, asked
            elif not record.writer.turn:  # It may be from before runs had checksums.
                raise damaged(record.part.folder, f"the trials of run {run.number} are lost")
        except StoreError as error:
            errors[shard] = error
    for lost in errors.keys() - sound.keys():
        raise errors[lost]
    return list(sound.values())


def _with_set_aside(
    folder: SweepFolder, ids: np.ndarray, generations: np.ndarray, latest: int
) -> np.ndarray:
    """Earlier runs keep the outcomes that were set aside. The last `latest` ids do not change."""
    erasures = [x for x in load_erasures(folder.parts) if x.set_aside is not None]
    earlier = len(ids) - latest
    renamed = after_erasures(erasures, ids[:earlier], generations[:earlier])
    return np.concatenate([renamed, ids[earlier:]])


def _mark_running(folder: SweepFolder, listing: Listing) -> np.ndarray:
    """Fill in the listing's `lanes`, and give the trials that are running.

    A trial that an earlier run left failed, suspended or pruned loses that outcome.
    """
    lanes: dict[str, list[tuple[str, int]]] = defaultdict(list)
    runs: dict[str, int] = {}
    for batch, run, ids in load_running(folder.parts):
        for lane, id in enumerate(ids):
            lanes[id].append((batch, lane))
            runs[id] = max(run, runs.get(id, 0))
    is_running = (find(listing.ids, as_array(list(lanes))) >= 0) & ~listing.has_status("completed")
    for trial, row in listing.outcomes.in_rows():
        if is_running[trial]:
            is_running[trial] = notes_of(row.codec, row.notes).get("run", 0) < runs[row.trial]
    listing.outcomes.places[is_running], listing.statuses[is_running] = -1, NO_OUTCOME
    listing.lanes.update(lanes)
    return is_running
