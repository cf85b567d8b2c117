"""Which trials ran side by side in the jobs of an unfinished run."""

import uuid
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from jaxplan.core.errors import StoreError
from jaxplan.store import checkpoints
from jaxplan.store.database import Store
from jaxplan.store.resuming.states import gather_state, runs_with_state
from jaxplan.store.sweeps import SweepFolder

_LAYOUTS = "layouts (id TEXT PRIMARY KEY, stage INTEGER NOT NULL, value BLOB NOT NULL)"


class LaidOut(NamedTuple):
    """A job: which members of a group run side by side, and in a batch of how many lanes."""

    name: str
    width: int
    members: np.ndarray


class _StoredJob(NamedTuple):
    part: Store
    layout: str
    name: str
    width: int
    trials: list[str]


class Layouts:
    """The jobs of unfinished runs. On XLA a lane's rounding depends on its batch, so a resumed
    sweep takes them as they were. `stage` tells the rungs of pruning apart."""

    def __init__(self, folder: SweepFolder) -> None:
        self._folder, self._own = folder, set[str]()
        self._stored: dict[int, list[_StoredJob]] = {}
        self.elsewhere: Collection[str] = ()
        """Unfinished trials that are another shard's. A job that has one is not resumed."""

    def _jobs(self, stage: int) -> list[_StoredJob]:
        """Those that were stored before this run."""
        if stage not in self._stored:
            jobs = self._stored[stage] = []
            for part in (self._folder.store, *self._folder.others):
                with suppress(StoreError):  # A damaged layout is only made anew.
                    select = "SELECT id, value FROM layouts WHERE stage = ?"
                    for id, blob in (
                        part.query(select, (stage,)) if part.has_table("layouts") else ()
                    ):
                        for name, width, trials in part.codec.decode(blob):
                            jobs.append(_StoredJob(part, id, name, width, trials.split()))
        return self._stored[stage]

    def resumed(self, ids: list[str], is_missing: np.ndarray, stage: int) -> list[LaidOut]:
        """The stored jobs that are made of the trials `ids`, and still have one to run."""
        if not (stored := self._jobs(stage)):
            return []
        folder, members = self._folder, {id: member for member, id in enumerate(ids)}
        is_free, jobs = np.ones(len(ids), bool), []
        for part, layout, name, width, trials in stored:
            if trials[0] not in members or not all(map(members.__contains__, trials)):
                continue
            if part is folder.store:
                self._own.add(layout)
            chosen = np.array([members[trial] for trial in trials])
            is_wanted = is_free[chosen].all() and is_missing[chosen].any()
            if is_wanted and not any(
                t in self.elsewhere or folder.is_erased(part, t) for t in trials
            ):
                is_free[chosen] = False
                jobs.append(LaidOut(name, width, chosen))
        names = {job.name for job in jobs}
        gather_state(folder, lambda run: run.partition(" ")[0] in names)
        return jobs

    def record(self, ids: list[str], jobs: list[LaidOut], stage: int) -> None:
        store, id = self._folder.store, uuid.uuid4().hex
        self._jobs(stage)
        value = [
            (name, width, " ".join(map(ids.__getitem__, members.tolist())))
            for name, width, members in jobs
        ]
        store.create(_LAYOUTS)
        with store.transaction() as connection:
            connection.execute(
                "INSERT INTO layouts VALUES (?, ?, ?)", (id, stage, store.codec.encode(value))
            )
        self._own.add(id)

    def finish(self) -> None:
        """Drop the layouts that this run has recorded or resumed, now that their jobs are over."""
        self._drop(self._own)
        self._own = set()

    def drop_those_with(self, trials: set[str]) -> None:
        """For trials that start afresh, whose jobs' checkpoints must not be used."""
        store = self._folder.store
        stages = (
            store.query("SELECT DISTINCT stage FROM layouts") if store.has_table("layouts") else []
        )
        jobs = (job for (stage,) in stages for job in self._jobs(stage) if job.part is store)
        self._drop({job.layout for job in jobs if not trials.isdisjoint(job.trials)})

    def _drop(self, layouts: set[str]) -> None:
        if not layouts:
            return
        store = self._folder.store
        names = {j.name for jobs in self._stored.values() for j in jobs if j.layout in layouts}
        with store.transaction() as connection:
            connection.executemany("DELETE FROM layouts WHERE id = ?", zip(layouts))
        self._stored = {
            s: [j for j in jobs if j.layout not in layouts] for s, jobs in self._stored.items()
        }
        if names and (
            left := [run for run in runs_with_state(store) if run.partition(" ")[0] in names]
        ):
            checkpoints.delete(store, left)
