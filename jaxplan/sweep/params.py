"""Parameters' values, with their files read and their content hashed."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxplan.core.errors import ConfigError, suggest
from jaxplan.core.fingerprint import fingerprint
from jaxplan.sweep.document import Text, plain
from jaxplan.sweep.tables import find_columns, read_table
from jaxplan.sweep.text import Place

_FILE_KEYS = ("file", "columns", "decimal")


@dataclass(frozen=True, slots=True)
class Param:
    written: Any
    """As in the config, in plain Python values."""
    value: Any
    digest: str
    """Of the value. A file counts by its content, and a `path:` by its last name too."""
    paths: tuple[tuple[Path, str], ...]
    """Those in the value, with their digests. What is built may depend on their folders."""


class Loader:
    """Reads each file once, however many trials name it."""

    def __init__(self) -> None:
        self._files: dict[Any, tuple[Any, str]] = {}
        self._paths: list[tuple[Path, str]] = []

    def param(self, written: Any, place: Place) -> Param:
        self._paths.clear()
        value, content = self._load(written, place)
        digest = hashlib.blake2b(ascii(content).encode(), digest_size=16).hexdigest()
        return Param(plain(written), value, digest, tuple(self._paths))

    def _load(self, written: Any, place: Place) -> tuple[Any, Any]:
        """The value, and literals that stand for its content."""
        if isinstance(written, list):
            pairs = [self._load(item, place) for item in written]
            return [value for value, _ in pairs], [content for _, content in pairs]
        if not isinstance(written, dict):
            return plain(written), written
        if "file" in written or written.keys() == {"path"}:
            value, digest = self._file(written, place)
            self._paths += [(value, digest)] if isinstance(value, Path) else []
            return value, ("file", digest)
        items = {key: self._load(item, place) for key, item in written.items()}
        content = {key: items[key][1] for key in sorted(items)}
        return {key: value for key, (value, _) in items.items()}, content

    def _file(self, spec: dict[str, Any], place: Place) -> tuple[Any, str]:
        name = spec.get("file", spec.get("path"))
        if not isinstance(name, Text) or not name:
            raise place.error(f"expected a file's name, but got {name!r}.", "Write it in quotes.")
        path = name.place.find(name).absolute()
        key = path, ascii(spec)
        if key not in self._files:
            try:
                if "file" in spec:
                    value = _read(path, *_options(spec, place))
                    self._files[key] = value, fingerprint(value)
                else:
                    self._files[key] = path, fingerprint(path.name, _digest(path))
            except ConfigError:
                raise
            except Exception as error:  # Each format's reader has its own ways to fail.
                problem = f"cannot read {path}: {str(error).partition(chr(10))[0]}"
                raise name.place.error(problem, "Check the file, and its extension.") from error
        return self._files[key]


def _options(spec: dict[str, Any], place: Place) -> tuple[list[str] | None, str | None]:
    for key, value in spec.items():
        if key not in _FILE_KEYS:
            where = value.place if isinstance(value, Text) else place
            raise where.error(f"unknown key {key!r} beside file.", suggest(key, _FILE_KEYS, "keys"))
    columns, decimal = spec.get("columns"), spec.get("decimal")
    if decimal not in (None, ".", ","):
        raise place.error(f"decimal is {decimal!r}.", "Write decimal: '.' or decimal: ','.")
    if columns is None:
        return None, decimal
    columns = columns if isinstance(columns, list) else [columns]
    if not columns or not all(isinstance(name, str | int | float) for name in columns):
        raise place.error(f"columns is {columns!r}.", "List names, as in columns: [time, signal].")
    return [str(name) for name in columns], decimal


def _read(path: Path, columns: list[str] | None, decimal: str | None) -> Any:
    match path.suffix.lower():
        case ".npy":
            array = np.lib.format.open_memmap(path, mode="r")
            if array.dtype.names:
                return _matrix(path, array, array.dtype.names, columns)
            if columns:
                raise ConfigError(f"{path}: its columns have no names.", "Remove columns.")
            return array
        case ".npz":
            with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as archive:
                return _matrix(path, archive, archive.files, columns) if columns else dict(archive)
        case ".parquet" | ".pq":
            try:
                from pyarrow import parquet
            except ImportError as error:
                fix = "Install jaxplan[parquet]."
                raise ConfigError(f"{path}: reading Parquet needs pyarrow.", fix) from error
            table = parquet.read_table(path)
            names = [name for name in table.column_names if not name.startswith("__index_level_")]
            for name in (names[i] for i in find_columns(names, columns or names, path)):
                if table[name].null_count:
                    row = table[name].is_null().to_pylist().index(True) + 1
                    raise ConfigError(f"{path}: row {row}, column {name!r} is empty.", "Fill it.")
            return _matrix(path, table, names, columns)
    return read_table(path, columns, decimal)


def _matrix(path: Path, table: Any, names: Any, columns: list[str] | None) -> np.ndarray:
    chosen = [names[i] for i in find_columns(names, columns or names, path)]
    arrays = [np.asarray(table[name]) for name in chosen]
    for name, array in zip(chosen, arrays, strict=True):
        if array.dtype.kind not in "biufc":
            raise ConfigError(
                f"{path}: column {name!r} does not hold numbers.", "Leave it out of columns."
            )
    return np.column_stack(arrays).astype(np.result_type(np.float64, *arrays))


def _digest(path: Path) -> str:
    """Of a file's bytes, or of the names and bytes of all the files in a folder."""
    if path.is_dir():
        files = sorted(file for file in path.rglob("*") if file.is_file())
        return fingerprint([(file.relative_to(path).as_posix(), _digest(file)) for file in files])
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
