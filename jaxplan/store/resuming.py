"""What a sweep needs to go on from earlier work: its layouts, and states that lie elsewhere."""

import re
import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np

from jaxplan.core.errors import StoreError
from jaxplan.core.identity.hashes import short_name
from jaxplan.store import checkpoints
from jaxplan.store.database import Store
from jaxplan.store.files.disk import make_folder, sync_file, sync_folder
from jaxplan.store.files.failures import reporting
from jaxplan.store.journal import open_journal
from jaxplan.store.origins import load_reads, replace_reads
from jaxplan.store.sweeps import SweepFolder

_LAYOUTS = "layouts (id TEXT PRIMARY KEY, stage INTEGER NOT NULL, value BLOB NOT NULL)"
_STATE = {
    "runs": "run",
    "journal": "run",
    "questions": "run",
    "checkpoints": "run",
    "records": "run",
    "reads": "owner",
}
"""Each table that holds part of an unfinished run, and its column for the run's id."""
_CHECKSUM = re.compile(rb"[0-9a-f]{32,64}")
_NODE = re.compile(r"[^[#@>]*")
"""The start of a key, which is the id of a node outside any child."""


class LaidOut(NamedTuple):
    """A job: which members of a group run side by side, and in a batch of how many lanes."""

    name: str
    width: int
    members: np.ndarray


class Layouts:
    """The jobs of unfinished runs. On XLA a lane's rounding depends on its batch, so a resumed
    sweep takes them as they were. `stage` tells the rungs of pruning apart."""

    def __init__(self, folder: SweepFolder) -> None:
        self._folder, self._own = folder, set[str]()
        self._stored: dict[int, list[tuple[Store, str, str, int, list[str]]]] = {}
        self.elsewhere: Collection[str] = ()
        """Unfinished trials that are another shard's. A job that has one is not resumed."""

    def _jobs(self, stage: int) -> list[tuple[Store, str, str, int, list[str]]]:
        """The part, layout, name, width and trials of each job that was stored before this run."""
        if stage not in self._stored:
            jobs = self._stored[stage] = []
            for part in (self._folder.store, *self._folder.others):
                with suppress(StoreError):  # A damaged layout is only made anew.
                    select = "SELECT id, value FROM layouts WHERE stage = ?"
                    for id, blob in (
                        part.query(select, (stage,)) if part.has_table("layouts") else ()
                    ):
                        for name, width, trials in part.codec.decode(blob):
                            jobs.append((part, id, name, width, trials.split()))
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
        jobs = (job for (stage,) in stages for job in self._jobs(stage) if job[0] is store)
        self._drop({layout for _, layout, _, _, own in jobs if not trials.isdisjoint(own)})

    def _drop(self, layouts: set[str]) -> None:
        if not layouts:
            return
        store = self._folder.store
        names = {job[2] for jobs in self._stored.values() for job in jobs if job[1] in layouts}
        with store.transaction() as connection:
            connection.executemany("DELETE FROM layouts WHERE id = ?", zip(layouts))
        self._stored = {
            s: [j for j in jobs if j[1] not in layouts] for s, jobs in self._stored.items()
        }
        if names and (left := [run for run in _runs(store) if run.partition(" ")[0] in names]):
            checkpoints.delete(store, left)


def _runs(store: Store) -> Iterator[str]:
    """Those that have a journal, a checkpoint or records."""
    tables = filter(store.has_table, ("runs", "checkpoints", "records"))
    rows = (row for table in tables for row in store.query(f"SELECT DISTINCT run FROM {table}"))
    return iter({run for (run,) in rows})


def gather_state(folder: SweepFolder, is_wanted: Callable[[str], bool]) -> None:
    """Copy to the writer's own store each wanted run that has come further in another part."""
    holders: dict[str, list[Store]] = defaultdict(list)
    for part in folder.others:
        with suppress(StoreError):  # Its writer may be in the middle of a commit.
            for run in filter(is_wanted, _runs(part)):
                holders[run] += [] if folder.is_erased(part, run) else [part]
    for run, parts in holders.items():
        furthest = max([folder.store, *parts], key=lambda part: _progress(part, run))
        if furthest is not folder.store:
            _copy(furthest, folder.store, run)


def _progress(store: Store, run: str) -> tuple[int, ...]:
    """Its recorded effects, its answers, its passes and its records."""

    def total(table: str, what: str) -> int:
        select = f"SELECT coalesce({what}, 0) FROM {table} WHERE run = ?"
        return store.query(select, (run,))[0][0] if store.has_table(table) else 0

    logged = 0
    with suppress(OSError):
        lines = (store.folder / "logs" / f"{short_name(run)}.log").read_bytes().splitlines()
        logged = sum((line.count(b"\t") + 1) // 3 for line in lines)
    return (
        total("journal", "count(*)") + logged,
        total("questions", "count(answer)"),
        total("checkpoints", "sum(count + 1)"),
        total("records", "count(*)"),
        total("runs", "count(*)"),
    )


def _copy(source: Store, target: Store, run: str) -> None:
    """The files go first, so that no row cites one that is not there."""
    name = short_name(run)
    logs = [f"counts/{name}", f"logs/{name}.log"]
    with reporting(target.folder):
        shutil.rmtree(target.folder / "checkpoints" / name, ignore_errors=True)
        cited = b""
        for file in logs:  # Before the rows: a live writer moves entries from its log to them.
            (target.folder / file).unlink(missing_ok=True)
            with suppress(FileNotFoundError):
                _copy_file(source.folder / file, target.folder / file)
                cited += (target.folder / file).read_bytes()
        with source.transaction(write=False):
            schemas = dict(source.query("SELECT name, sql FROM sqlite_master WHERE type = 'table'"))
            rows = {
                table: source.query(f"SELECT * FROM {table} WHERE {column} = ?", (run,))
                for table, column in _STATE.items()
                if table in schemas
            }
        cited += b" ".join(
            x for own in rows.values() for row in own for x in row if type(x) is bytes
        )
        files = [f"arrays/{checksum.decode()}.npy" for checksum in set(_CHECKSUM.findall(cited))]
        states = (source.folder / "checkpoints" / name).rglob("*.npy")
        for file in [*files, *(str(state.relative_to(source.folder)) for state in states)]:
            with suppress(FileNotFoundError):
                _copy_file(source.folder / file, target.folder / file)
    target.create(*(schemas[table].removeprefix("CREATE TABLE ") for table in rows))
    with target.transaction() as connection:
        for table in filter(target.has_table, _STATE):
            connection.execute(f"DELETE FROM {table} WHERE {_STATE[table]} = ?", (run,))
            for row in rows.get(table, ()):
                connection.execute(f"REPLACE INTO {table} VALUES ({','.join('?' * len(row))})", row)


def _copy_file(source: Path, target: Path) -> None:
    with source.open("rb") as reading:
        make_folder(target.parent)
        with (partial := target.with_suffix(".partial")).open("wb") as writing:
            shutil.copyfileobj(reading, writing)
            writing.flush()
            sync_file(writing.fileno())
    partial.replace(target)
    sync_folder(target.parent)


def carry_on(store: Store, old: str, new: str, nodes: Collection[str]) -> None:
    """Start the run `new` from what `old` has stored for `nodes`: effects, states and records."""

    def is_kept(key: str) -> bool:
        return unquote(_NODE.match(key)[0], errors="surrogatepass") in nodes  # type: ignore[index]

    if store.has_table("runs") and store.query("SELECT 1 FROM runs WHERE run = ?", (old,)):
        with open_journal(store, old) as before, open_journal(store, new) as journal:
            # With a name of its own, its later effects have ids of their own.
            journal.identify(
                journal.identity or (before.identity or {}) | {"name": uuid.uuid4().hex}
            )
            journal.record(
                [x for x in before.entries() if is_kept(x.key) and not journal.get(x.key)]
            )
    if reads := load_reads(store, old):
        replace_reads(store, [new], reads)
    keeper, states = checkpoints.StoreKeeper(store), []
    for (key,) in store.query("SELECT DISTINCT key FROM checkpoints WHERE run = ?", (old,)):
        if is_kept(key) and (saved := keeper.load([old], key).get(old)):
            records = checkpoints.joined(saved.records)
            states.append(checkpoints.State(new, key, saved.done, saved.state, records))
    if states:
        keeper.save(states)


_LINEAGES = "lineages (lineage TEXT, trial TEXT, caps BLOB NOT NULL, PRIMARY KEY (lineage, trial))"


def add_lineages(store: Store, trials: Iterable[tuple[str, str]], caps: dict[str, int]) -> None:
    """Note each `(lineage, trial)`. Trials of one lineage differ only in their loops' caps."""
    blob = store.codec.encode(caps)
    store.create(_LINEAGES)
    with store.transaction() as connection:
        rows = ((lineage, trial, blob) for lineage, trial in trials)
        connection.executemany("REPLACE INTO lineages VALUES (?, ?, ?)", rows)


def relatives(folder: SweepFolder, lineages: Sequence[str]) -> dict[str, dict[str, dict[str, int]]]:
    """For each of these lineages that any part knows, its trials and their caps."""
    wanted, found = set(lineages), defaultdict[str, dict[str, dict[str, int]]](dict)
    for part in (folder.store, *folder.others):
        with suppress(StoreError):
            rows = part.query("SELECT * FROM lineages") if part.has_table("lineages") else []
            for lineage, trial, caps in rows:
                if lineage in wanted:
                    found[lineage][trial] = part.codec.decode(caps)
    return found


def has_state(store: Store, run: str) -> bool:
    """Whether a loop of the run has a checkpoint."""
    select = "SELECT 1 FROM checkpoints WHERE run = ? LIMIT 1"
    return store.has_table("checkpoints") and bool(store.query(select, (run,)))
