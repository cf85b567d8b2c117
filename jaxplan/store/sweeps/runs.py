"""The runs of a folder, and which of them a new writer joins."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jaxplan.core.errors import StoreError
from jaxplan.store.database import Store
from jaxplan.store.files.failures import damaged


class Sweep(NamedTuple):
    """One run of a config on this folder."""

    number: int
    started: str
    settings: dict[str, Any]


class RunWriter(NamedTuple):
    """Who recorded a run. It is stored among the run's settings, and older stores lack it."""

    signature: str = ""
    """A hash of the ids of all the run's trials."""
    shard: tuple[int, int] | None = None
    turn: int = 0
    """One more than that of any writer which it could see. This stands in for a clock."""
    generation: int = 0
    """That of the latest erasure which it knew of."""


class Record(NamedTuple):
    """What one writer has recorded of a run."""

    part: Store
    sweep: Sweep
    writer: RunWriter
    damage: StoreError | None = None
    """Why its settings cannot be read, if they cannot."""


class MergedRun(NamedTuple):
    """The records that have one number and one signature, the newest first."""

    number: int
    signature: str
    records: list[Record]

    def sweep(self) -> Sweep:
        """The settings of its newest writer, with the time at which its first one started."""
        if damage := self.records[0].damage:
            raise damage
        return self.records[0].sweep._replace(started=self.records[-1].sweep.started)


def load_runs(parts: Iterable[Store]) -> list[MergedRun]:
    """The runs of all parts, the latest last."""
    runs: dict[tuple[int, str], list[Record]] = defaultdict(list)
    records = [record for part in parts for record in part.read(_records)]
    for record in sorted(records, key=lambda record: -record.writer.turn):
        runs[record.sweep.number, record.writer.signature].append(record)
    return [MergedRun(*key, runs[key]) for key in sorted(runs)]


def _records(part: Store) -> list[Record]:
    records = []
    for number, started, blob in part.rows("sweeps"):
        try:
            settings, damage = part.codec.decode(blob), None
        except StoreError as error:
            settings, damage = {}, error
        writer = RunWriter(*settings.pop("writer", ()))
        records.append(Record(part, Sweep(number, started, settings), writer, damage))
    last = max((number for number, _ in part.rows("sweep_checksums")), default=0)
    if last > max((record.sweep.number for record in records), default=0):
        damage = damaged(part.folder, "its latest run is lost")
        records.append(Record(part, Sweep(last, "", {}), RunWriter(), damage))
    return records


def run_to_join(
    runs: Sequence[MergedRun], signature: str, shard: tuple[int, int] | None
) -> MergedRun | None:
    """The latest run if it is of this sweep, or else an earlier one that waits for this shard."""
    if shard is None:
        return None
    for run in reversed(runs):
        shards = {record.writer.shard for record in run.records}
        is_waiting = shard not in shards and any(other and other[1] == shard[1] for other in shards)
        if run.signature == signature and (run is runs[-1] or is_waiting):
            return run
    return None
