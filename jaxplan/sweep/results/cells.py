"""Parameters and outputs as columns, by their dotted names.

A column is an array of numbers of one kind, masked where a trial lacks one, or else of objects.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxplan.core.values import PyTree
from jaxplan.store.sweeps.asked import Asked
from jaxplan.store.sweeps.blocks import OutcomeBlock, row_of
from jaxplan.store.sweeps.ids import first_equal
from jaxplan.store.sweeps.listing import Listing

Columns = dict[str, np.ndarray]
_DTYPES = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}
_WIDEST = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float64, "c": np.complex128}
_NAN_BITS = 0x7FF8_0000_0000_0001
"""These bits of a float64, and those that follow, are NaNs that no config can hold."""
LAST_CODE = 2**63 - 1
"""No parameter has a code near this."""


def flatten(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def as_plain(tree: PyTree) -> Any:
    """Outputs from a block in dicts, lists and scalars, as `Codec.outline` gives those of a row."""
    if isinstance(tree, np.ndarray):
        return tree.tolist()
    if isinstance(tree, dict) or hasattr(tree, "_fields"):
        return {name: as_plain(item) for name, item in _fields(tree).items()}
    return tree if tree is None else list(map(as_plain, tree))


def _fields(tree: Any) -> dict[str, Any]:
    return tree if isinstance(tree, dict) else tree._asdict()


def objects(cells: Sequence[Any]) -> np.ndarray:
    return np.fromiter(cells, object, len(cells))


def as_column(cells: Sequence[Any]) -> np.ndarray:
    kinds = set(map(type, cells)) - {type(None)}
    if len(kinds) != 1 or (dtype := _DTYPES.get(kinds.pop())) is None:
        return objects(cells)
    try:
        numbers: np.ndarray = np.array([0 if cell is None else cell for cell in cells], dtype)
    except OverflowError:
        return objects(cells)
    return np.ma.array(numbers, mask=[x is None for x in cells]) if None in cells else numbers


def as_objects(column: np.ndarray) -> np.ndarray:
    return column if column.dtype == object else objects(column.tolist())


def _by_name(rows: Sequence[dict[str, Any]]) -> Columns:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: as_column([row.get(name) for row in rows]) for name in names}


def _gathered(tables: Sequence[Columns], sizes: Sequence[int], rows: np.ndarray) -> Columns:
    """These rows of the tables, which are numbered in turn. Row -1 has nothing."""
    used = np.zeros(sum(sizes) + 1, bool)
    used[rows] = True
    starts = np.cumsum([0, *sizes])
    tables = [x if used[starts[i] : starts[i + 1]].any() else {} for i, x in enumerate(tables)]
    columns = {}
    for name in dict.fromkeys(name for table in tables for name in table):
        pieces = [(start, x[name]) for start, x in zip(starts, tables, strict=False) if name in x]
        if len({piece.dtype for _, piece in pieces}) > 1:
            pieces = [(start, as_objects(piece)) for start, piece in pieces]
        dtype = pieces[0][1].dtype
        values = np.full(len(used), None if dtype.kind == "O" else 0, dtype)
        missing = np.full(len(used), dtype.kind != "O")
        for start, piece in pieces:
            values[start : start + len(piece)] = np.ma.getdata(piece)
            missing[start : start + len(piece)] = np.ma.getmask(piece)
        values, missing = values[rows], missing[rows]
        columns[name] = np.ma.array(values, mask=missing) if missing.any() else values
    return columns


def _leaves(asked: Asked) -> Iterator[tuple[str, list[Any] | None, np.ndarray]]:
    """Each parameter's dotted name, with its values and their index, or else None and floats."""
    for name, (values, index, floats) in asked.param_columns().items():
        drawn = {".".join(map(str, (name, *path))): numbers for path, numbers in floats.items()}
        flat = [dict(flatten(value if name is None else {name: value})) for value in values]
        for leaf in dict.fromkeys([*(leaf for each in flat for leaf in each), *drawn]):
            if leaf in drawn:
                yield leaf, None, np.asarray(drawn[leaf], np.float64)
            elif not any(f"{leaf}.".startswith(f"{x}.") or x.startswith(f"{leaf}.") for x in drawn):
                yield leaf, [each.get(leaf) for each in flat], index


def param_columns(listing: Listing) -> Columns:
    tables = [
        {name: x if values is None else as_column(values)[x] for name, values, x in _leaves(asked)}
        for asked in listing.asked
    ]
    return _gathered(tables, np.diff(listing.starts).tolist(), listing.first_asked)


def param_codes(listing: Listing) -> Columns:
    """For each parameter that varies, integers that are equal where its values have equal text."""
    texts = {repr(None): _NAN_BITS}

    def code(value: Any) -> int:
        if type(value) is float:
            return int(np.float64(value).view(np.int64))
        return texts.setdefault(repr(value), _NAN_BITS + len(texts))

    def codes(values: list[Any] | None, array: np.ndarray) -> np.ndarray:
        if values is None:
            return array.view(np.int64)
        return np.array(list(map(code, values)), np.int64)[array]

    tables = [{name: codes(own, x) for name, own, x in _leaves(asked)} for asked in listing.asked]
    gathered = _gathered(tables, np.diff(listing.starts).tolist(), listing.first_asked)
    columns = {name: np.ma.filled(column, _NAN_BITS) for name, column in gathered.items()}
    return {name: column for name, column in columns.items() if (column != column[0]).any()}


def points(codes: Sequence[np.ndarray], count: int) -> np.ndarray:
    """For each of `count` trials, the first that has the same codes."""
    if not codes or not count:
        return np.zeros(count, np.int64)
    return first_equal(np.stack(codes, axis=1).view(f"S{8 * len(codes)}").reshape(count))


def output_columns(listing: Listing) -> Columns:
    """All but models' weights."""
    outcomes = listing.outcomes
    rows = [_apart(flatten(x.codec.outline(x.outputs, weights=False))) for x in outcomes.rows]
    tables = [*map(_block_columns, outcomes.blocks), _by_name(rows)]
    sizes = [*(len(block.ids) for block in outcomes.blocks), len(rows)]
    return _gathered(tables, sizes, outcomes.places)


def _block_columns(block: OutcomeBlock) -> Columns:
    """The block's first trial, as a row, says which of its outputs belong in a table."""
    shown = dict(flatten(block.codec.outline(block.outcome(0, "").outputs, weights=False)))
    leaves = _stacked_leaves(block.outputs)
    stacked = _apart(
        (name, shown[name] if isinstance(shown[name], str) else tree)
        for name, tree in leaves
        if name in shown
    )
    return {name: _unstacked(tree, len(block.ids)) for name, tree in stacked.items()}


def _apart(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """`{"a.b": 1, "a": {"b": 2}}` has one dotted name twice. The later gets `outputs.` in front."""
    named: dict[str, Any] = {}
    for name, item in items:
        while name in named:
            name = f"outputs.{name}"
        named[name] = item
    return named


def _stacked_leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, item in _fields(tree).items():
        if (isinstance(item, dict) or hasattr(item, "_fields")) and item:
            yield from _stacked_leaves(item, f"{prefix}{name}.")
        else:
            yield prefix + name, item


def _unstacked(tree: Any, count: int) -> np.ndarray:
    if isinstance(tree, str):  # The shape of a matrix of weights.
        return objects([tree] * count)
    if not isinstance(tree, np.ndarray):
        return objects([as_plain(row_of(tree, row)) for row in range(count)])
    if tree.ndim > 1:
        return objects(tree.tolist())
    widest = _WIDEST[tree.dtype.kind]
    return tree.astype(widest) if np.can_cast(tree.dtype, widest) else as_column(tree.tolist())
