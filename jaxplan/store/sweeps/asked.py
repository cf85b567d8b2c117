"""The trials that a run has asked for: a row for each if they are few, and otherwise columns."""

import copy
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxplan.store.database import Store
from jaxplan.store.files.failures import damaged
from jaxplan.store.sweeps.ids import as_array
from jaxplan.store.sweeps.rows import ADD_TO_CHECKSUM, TABLES, checksum
from jaxplan.store.values.codec import Codec

_COLUMNS = "sweep_columns (sweep INTEGER, position INTEGER, value BLOB NOT NULL)"
_CODES = "sweep_codes (sweep INTEGER, position INTEGER, value BLOB NOT NULL)"


class ParamColumn(NamedTuple):
    """One parameter of many trials."""

    values: list[Any]
    """Its distinct values as they are written in the config, in plain Python."""
    index: np.ndarray  # type: ignore[assignment]
    """For each trial, its place in `values`."""
    floats: dict[tuple[str, ...], np.ndarray]
    """The float64 leaves that differ by trial, by their paths of dict keys. () is the whole."""

    def at(self, row: int) -> Any:
        """One trial's value, which the caller may change."""
        if () in self.floats:
            return float(self.floats[()][row])
        value = self.values[self.index[row]]
        if isinstance(value, list | dict):
            value = copy.deepcopy(value)
        for (*parents, last), numbers in self.floats.items():
            value = holder = value if isinstance(value, dict) else {}
            for key in parents:
                holder = holder.setdefault(key, {})
            holder[last] = float(numbers[row])
        return value


class AskedTrials(NamedTuple):
    """The trials of one writer. A shard records only its share."""

    positions: np.ndarray
    """Each trial's place in the whole run."""
    ids: list[str]
    seeds: np.ndarray
    """int64, or objects if some seed is too wide for that."""
    params: dict[str, ParamColumn]
    codes: ParamColumn
    """Text that stands for each trial's graph."""


def save_asked(store: Store, run: int, trials: AskedTrials, as_columns: bool) -> None:
    """Add trials to a run that is in the table `sweeps`."""
    if not trials.ids:
        return
    codec, first = store.codec, int(trials.positions[0])
    with store.transaction() as connection:
        # Not `store.create`, which would remember a table that a failed transaction took back.
        connection.execute(f"CREATE TABLE IF NOT EXISTS {_COLUMNS if as_columns else _CODES}")
        if as_columns:
            blob = codec.encode([run, _columns(codec, trials)])
            store.raise_format()
            connection.execute("INSERT INTO sweep_columns VALUES (?, ?, ?)", (run, first, blob))
            total = checksum(blob)
        else:
            rows = _rows(codec, run, trials)
            connection.executemany("INSERT INTO sweep_trials VALUES (?, ?, ?, ?, ?)", rows)
            codes = [run, _narrow(trials.positions), _packed(codec, trials.codes)]
            row = run, first, codec.encode(codes)
            connection.execute("INSERT INTO sweep_codes VALUES (?, ?, ?)", row)
            total = sum(checksum(trial, seed, params) for _, _, trial, params, seed in rows)
        connection.execute(ADD_TO_CHECKSUM, (total, run))


def save_run(store: Store, number: int, started: str, settings: dict[str, Any]) -> None:
    """Record a run, as yet without trials."""
    store.create(*TABLES)
    with store.transaction() as connection:
        row = number, started, store.codec.encode(settings)
        connection.execute("INSERT INTO sweeps VALUES (?, ?, ?)", row)
        connection.execute("REPLACE INTO sweep_checksums VALUES (?, 0)", (number,))


def _rows(codec: Codec, run: int, trials: AskedTrials) -> list[tuple[int, int, str, bytes, str]]:
    rows = []
    for row, id in enumerate(trials.ids):
        params = codec.encode({name: column.at(row) for name, column in trials.params.items()})
        rows.append((run, int(trials.positions[row]), id, params, str(trials.seeds[row])))
    return rows


def _columns(codec: Codec, trials: AskedTrials) -> dict[str, Any]:
    seeds = trials.seeds
    return {
        "positions": _narrow(trials.positions),
        "ids": as_array(trials.ids),
        "seeds": seeds.astype("S") if seeds.dtype == object else seeds,
        "params": {name: _packed(codec, column) for name, column in trials.params.items()},
        "codes": _packed(codec, trials.codes),
    }


def _packed(codec: Codec, column: ParamColumn) -> tuple[Any, ...]:
    """The values become an array too, so that a long list of them is stored only once."""
    values = np.frombuffer(codec.encode(list(column.values)), np.uint8)
    return values, _narrow(column.index), dict(column.floats)


def _unpacked(codec: Codec, packed: tuple[Any, ...]) -> ParamColumn:
    values, index, floats = packed
    return ParamColumn(codec.decode(values.tobytes()), index, floats)


def _narrow(indices: np.ndarray) -> np.ndarray:
    return np.asarray(indices, np.min_scalar_type(int(np.max(indices, initial=0))))


def _seeds(texts: list[Any]) -> np.ndarray:
    seeds = list(map(int, texts))
    try:
        return np.array(seeds, np.int64)
    except OverflowError:
        return np.array(seeds, object)


class Asked:
    """Trials that one writer has recorded, read back."""

    positions: np.ndarray
    ids: np.ndarray
    seeds: np.ndarray
    codes: ParamColumn

    def params_at(self, row: int) -> dict[str, Any]:
        raise NotImplementedError

    def param_columns(self) -> dict[str | None, ParamColumn]:
        """Under None, a column's values are dicts of all the parameters."""
        raise NotImplementedError


class _AskedColumns(Asked):
    def __init__(self, codec: Codec, columns: dict[str, Any]) -> None:
        self.positions, self.ids, seeds = columns["positions"], columns["ids"], columns["seeds"]
        self.seeds = _seeds(seeds.tolist()) if seeds.dtype.kind == "S" else seeds.astype(np.int64)
        self.codes = _unpacked(codec, columns["codes"])
        self._params = {name: _unpacked(codec, x) for name, x in columns["params"].items()}

    def params_at(self, row: int) -> dict[str, Any]:
        return {name: column.at(row) for name, column in self._params.items()}

    def param_columns(self) -> dict[str | None, ParamColumn]:
        return dict(self._params)


class _AskedRows(Asked):
    def __init__(self, codec: Codec, rows: list[Any], codes: list[Any]) -> None:
        positions, ids, self._blobs, seeds = zip(*rows, strict=True)
        self.positions, self.ids = np.array(positions, np.int64), as_array(ids)
        self.seeds, self._codec = _seeds(list(seeds)), codec
        known: dict[int, Any] = {}
        for _, own_positions, packed in codes:
            column = _unpacked(codec, packed)
            texts = (column.values[place] for place in column.index)
            known.update(zip(own_positions.tolist(), texts, strict=True))
        self.codes = _distinct([known.get(position) for position in positions])

    def params_at(self, row: int) -> dict[str, Any]:
        return self._codec.decode(self._blobs[row])

    def param_columns(self) -> dict[str | None, ParamColumn]:
        return {None: self._params}

    @cached_property
    def _params(self) -> ParamColumn:
        blobs = _distinct(list(self._blobs))
        return blobs._replace(values=list(map(self._codec.decode, blobs.values)))


def _distinct(items: list[Any]) -> ParamColumn:
    places: dict[Any, int] = {}
    index = np.array([places.setdefault(item, len(places)) for item in items])
    return ParamColumn(list(places), index, {})


def load_asked(store: Store, run: int) -> list[Asked]:
    """The trials that this store has recorded of a run.

    Raises:
        StoreError: if one has changed or vanished since it was written.
    """

    def select(columns: str, table: str, rest: str = " ORDER BY position") -> list[Any]:
        sql = f"SELECT {columns} FROM {table} WHERE sweep = ?{rest}"
        return store.query(sql, (run,)) if store.has_table(table) else []

    rows = select("position, trial, params, seed", "sweep_trials")
    blobs = [blob for (blob,) in select("value", "sweep_columns")]
    total = sum(checksum(trial, seed, params) for _, trial, params, seed in rows)
    total += sum(map(checksum, blobs))
    if select("checksum", "sweep_checksums", "") not in ([], [(total,)]):
        raise damaged(store.folder, f"the trials of run {run} do not match their checksum")
    codec = store.codec
    asked: list[Asked] = [_AskedColumns(codec, codec.decode(blob)[1]) for blob in blobs]
    if rows:
        codes = [codec.decode(blob) for (blob,) in select("value", "sweep_codes")]
        asked.append(_AskedRows(codec, rows, codes))
    return asked
