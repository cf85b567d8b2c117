"""Trials as columns, so that a million of them take a few arrays and no objects of their own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from jaxplan.core.identity.hashes import SIZE, hash_each
from jaxplan.sweep.trials.params import FLOAT_TAG, Param, value_digest

T = TypeVar("T")
KeyPath = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Column(Generic[T]):
    """A value for each trial: one of a few `values`, with some leaves that are the trial's own."""

    values: Sequence[T]
    index: np.ndarray
    """For each trial, its place in `values`."""
    leaves: dict[KeyPath, np.ndarray]
    """By their path through dicts, the leaves that have a row for each trial."""

    @property
    def is_constant(self) -> bool:
        """Whether every trial has the same value, bit for bit."""
        rows = (x.reshape(len(x), -1).view(np.uint8) for x in self.leaves.values())
        return len(self.values) == 1 and all((x == x[0]).all() for x in rows)

    def take(self, rows: np.ndarray) -> "Column[T]":
        """The column of these trials, with only the values that they have."""
        if len(self.values) == 1:
            used, index = [0], np.broadcast_to(np.intp(0), len(rows))
        else:
            used, index = np.unique(self.index[rows], return_inverse=True)  # type: ignore[assignment]
        leaves = {key: taken(column, rows) for key, column in self.leaves.items()}
        return Column([self.values[place] for place in used], index, leaves)

    def at(self, row: int) -> Any:
        value = self.values[self.index[row]]
        return with_leaves(value, {key: column[row, ...] for key, column in self.leaves.items()})


def taken(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`array[rows]`, without a copy if that is all of it."""
    is_all = len(rows) == len(array) and (rows[1:] > rows[:-1]).all()
    return array if is_all else array[rows]


def with_leaves(tree: Any, leaves: dict[KeyPath, Any]) -> Any:
    """A copy of `tree`, which is made of dicts, with these leaves at their paths."""
    for key, leaf in leaves.items():
        tree = tree | {key[0]: with_leaves(tree[key[0]], {key[1:]: leaf})} if key else leaf
    return tree


def is_plain(param: Param) -> bool:
    """Whether a parameter's digest is that of its value's text, as it is unless it has a file."""
    return not (param.paths or param.tables) and param.digest == value_digest(param.value)


def param_at(column: Column[Param], row: int) -> Param:
    """One trial's parameter. A column with leaves of its own holds only plain parameters."""
    param = column.values[column.index[row]]
    if not column.leaves:
        return param
    leaves = {key: float(x[row]) for key, x in column.leaves.items()}
    written, value = with_leaves(param.written, leaves), with_leaves(param.value, leaves)
    return replace(param, written=written, value=value, digest=value_digest(value))


def without_leaves(column: Column[Param]) -> Column[Param]:
    """The same column, with a whole parameter for each trial where it had leaves."""
    if not column.leaves:
        return column
    rows = np.arange(len(column.index))
    return Column([param_at(column, row) for row in rows.tolist()], rows, {})


class _Blank(NamedTuple):
    number: int

    def __repr__(self) -> str:
        return f"\0{self.number}\0"  # The text of a string has no such character.


def digests(column: Column[Param], rows: np.ndarray) -> np.ndarray:
    """A row for each of `rows`, with the bytes of `param_at(column, row).digest`."""
    if () in column.leaves:
        numbers = column.leaves[()][rows].astype("<f8").reshape(-1, 1).view(np.uint8)
        return np.hstack([np.tile(np.frombuffer(FLOAT_TAG, np.uint8), (len(rows), 1)), numbers])
    if not column.leaves:
        used = column.take(rows)
        return _as_bytes([param.digest for param in used.values])[used.index]
    blanks = {key: _Blank(number) for number, key in enumerate(column.leaves)}
    formats = []
    for param in column.values:
        parts = ascii(with_leaves(param.value, blanks)).split("\0")
        parts[::2] = [text.replace("{", "{{").replace("}", "}}") for text in parts[::2]]
        parts[1::2] = [f"{{{number}!r}}" for number in parts[1::2]]
        formats.append("".join(parts))
    floats = [x[rows].tolist() for x in column.leaves.values()]
    texts = map(str.format, map(formats.__getitem__, column.index[rows].tolist()), *floats)
    return _as_bytes(hash_each(map(str.encode, texts)))


def _as_bytes(hexes: list[str]) -> np.ndarray:
    return np.frombuffer(bytes.fromhex("".join(hexes)), np.uint8).reshape(-1, SIZE)


def joined_rows(arrays: Sequence[np.ndarray]) -> list[bytes]:
    """Each row of these arrays of bytes, side by side."""
    table = np.hstack(arrays)
    return table.view(f"V{table.shape[1]}").ravel().tolist()


def grouped(labels: Sequence[np.ndarray], count: int) -> list[np.ndarray]:
    """The numbers below `count`, in sets that agree in every label, ordered by their first."""
    if not (differing := [x for x in labels if (x != x[0]).any()]):
        return [np.arange(count)]
    order = np.lexsort(differing)
    starts = np.flatnonzero(np.any([np.diff(x[order]) != 0 for x in differing], axis=0)) + 1
    return sorted(np.split(order, starts), key=lambda rows: rows[0])


def numbered(keys: Sequence[Any]) -> np.ndarray:
    """A number for each key, the same for equal keys."""
    numbers: dict[Any, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.intp)


def seed_bits(seeds: np.ndarray) -> np.ndarray:
    """Seeds as uint64. They are objects if some seed is too wide for int64."""
    return (seeds % 2**64 if seeds.dtype == object else seeds).astype(np.uint64)


class Trial(NamedTuple):
    params: dict[str, Param]
    seed: int


@dataclass(eq=False)
class Trials:
    """Trials in the config's order."""

    columns: dict[str, Column[Param]]
    seeds: np.ndarray
    own_seeds: np.ndarray | None
    """Those of their random draws, which take the place of `seeds` if a graph draws from them."""

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, row: int) -> Trial:
        params = {name: param_at(column, row) for name, column in self.columns.items()}
        return Trial(params, int(self.seeds[row]))

    def __iter__(self) -> Iterator[Trial]:
        return map(self.__getitem__, range(len(self)))

    def use_own_seeds(self, rows: np.ndarray | slice) -> None:
        if self.own_seeds is not None:
            self.seeds[rows] = self.own_seeds[rows]
