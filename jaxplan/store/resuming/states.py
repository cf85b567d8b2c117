"""Copying an unfinished trial's journal and checkpoints from another part of a sweep's folder."""

import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from jaxplan.core.errors import StoreError
from jaxplan.core.identity.hashes import short_name
from jaxplan.store.database import Store
from jaxplan.store.files.disk import make_folder, sync_file, sync_folder
from jaxplan.store.files.failures import reporting
from jaxplan.store.origins import STATE_OF_A_RUN
from jaxplan.store.sweeps import SweepFolder

_CHECKSUM = re.compile(rb"[0-9a-f]{32,64}")


def runs_with_state(store: Store) -> Iterator[str]:
    """Those that have a journal, a checkpoint or records."""
    tables = filter(store.has_table, ("runs", "checkpoints", "records"))
    rows = (row for table in tables for row in store.query(f"SELECT DISTINCT run FROM {table}"))
    return iter({run for (run,) in rows})


def gather_state(folder: SweepFolder, is_wanted: Callable[[str], bool]) -> None:
    """Copy to the writer's own store each wanted run that has come further in another part."""
    holders: dict[str, list[Store]] = defaultdict(list)
    for part in folder.others:
        with suppress(StoreError):  # Its writer may be in the middle of a commit.
            for run in filter(is_wanted, runs_with_state(part)):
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
                for table, column in STATE_OF_A_RUN.items()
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
        for table in filter(target.has_table, STATE_OF_A_RUN):
            connection.execute(f"DELETE FROM {table} WHERE {STATE_OF_A_RUN[table]} = ?", (run,))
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
