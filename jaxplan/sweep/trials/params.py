"""Parameters' values, with their files read and their content hashed."""

import hashlib
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxplan.core.errors import ConfigError
from jaxplan.core.identity import fingerprint
from jaxplan.core.identity.files import files_under
from jaxplan.core.identity.hashes import hash_text
from jaxplan.core.secrets import Secrets
from jaxplan.sweep.config.document import OPTION, Text, plain, unmasked
from jaxplan.sweep.config.origin import Origin
from jaxplan.tables.formats import Table, read_table
from jaxplan.tables.options import TableOptions, parse_options


@dataclass(frozen=True, slots=True)
class Param:
    written: Any
    """As in the config, in plain Python values. It keeps each `${oc.env:...}`, and so is safe."""
    value: Any
    digest: str
    """Of the value. A file counts by its content, and a `path:` by its last name too."""
    paths: tuple[tuple[Path, str], ...]
    """Those in the value, with their digests. What is built may depend on their folders."""
    tables: tuple[Table, ...] = ()
    """Those in the value, with their columns' names."""


FLOAT_TAG = b"float64:"


def value_digest(value: Any) -> str:
    """Of a plain Python value. A float stands for itself, so a million need no hashing."""
    if type(value) is float:
        return (FLOAT_TAG + struct.pack("<d", value)).hex()
    return hash_text(ascii(value))


class Loader:
    """Reads each file once, however many trials name it."""

    def __init__(self) -> None:
        self._files: dict[Any, tuple[Any, str]] = {}
        self._paths: list[tuple[Path, str]] = []
        self._tables: list[Table] = []

    def param(self, written: Any, place: Origin) -> Param:
        self._paths.clear()
        self._tables.clear()
        value, content = self._load(written, place)
        digest = value_digest(content)
        return Param(plain(written), value, digest, tuple(self._paths), tuple(self._tables))

    def _load(self, written: Any, place: Origin) -> tuple[Any, Any]:
        """The value, and literals that stand for its content."""
        if isinstance(written, list):
            pairs = [self._load(item, place) for item in written]
            return [value for value, _ in pairs], [content for _, content in pairs]
        if not isinstance(written, dict):
            value = unmasked(written)
            return value, value
        written = {key: item for key, item in written.items() if key != OPTION}
        if "file" in written or written.keys() == {"path"}:
            try:
                value, digest = self._file(written, place)
            except ConfigError as error:
                if not (secrets := Secrets.of(written)).spellings:
                    raise
                remedy = error.remedy and secrets.redact(error.remedy)
                raise ConfigError(secrets.redact(error.problem), remedy) from None
            if isinstance(value, Table):
                self._tables.append(value)
                return value.value, ("file", digest)
            self._paths.append((value, digest))
            return value, ("file", digest)
        items = {key: self._load(item, place) for key, item in written.items()}
        content = {key: content for key, (_, content) in items.items()}  # `build` sees the order.
        return {key: value for key, (value, _) in items.items()}, content

    def _file(self, spec: dict[str, Any], place: Origin) -> tuple[Any, str]:
        name = spec.get("file", spec.get("path"))
        if not isinstance(name, Text) or not isinstance(text := unmasked(name), str) or not text:
            raise place.error(f"expected a file's name, but got {name!r}.", "Write it in quotes.")
        path = name.place.find(text).absolute()
        key = path, ascii(unmasked(spec))
        if key not in self._files:
            try:
                if "file" in spec:
                    table = read_table(path, _options(spec, place))
                    self._files[key] = table, fingerprint(table.value)
                else:
                    self._files[key] = path, fingerprint(path.name, _digest(path))
            except ConfigError:
                raise
            except Exception as error:  # Each format's reader has its own ways to fail.
                problem = f"cannot read {path}: {str(error).partition(chr(10))[0]}"
                raise name.place.error(problem, "Check the file, and its extension.") from error
        return self._files[key]


def _options(spec: dict[str, Any], place: Origin) -> TableOptions:
    keys = {key: unmasked(value) for key, value in spec.items() if key != "file"}
    return parse_options(keys, place.label)


def _digest(path: Path) -> str:
    """Of a file's bytes, or of the names and bytes of all the files in a folder."""
    if path.is_dir():
        files = [file for file in files_under(path) if "__pycache__" not in file.parts]
        return fingerprint([(file.relative_to(path).as_posix(), _digest(file)) for file in files])
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
