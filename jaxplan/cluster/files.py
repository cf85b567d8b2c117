"""Copying the caller's code and data files to a machine that shares no file system with it."""

import os
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from jaxplan.core.errors import ConfigError
from jaxplan.core.identity.libraries import release

_BLOCK_BYTES = 1 << 26


class Upload(NamedTuple):
    """The files and folders that one function needs. A worker is sent each of them once."""

    files: "Files"
    paths: list[Path]
    folders: tuple[Path, ...]
    """Where the function imports the user's modules from."""


class Files:
    """The caller's side. Code is read once, so that a later edit reaches no worker."""

    def __init__(self) -> None:
        self.name = uuid.uuid4().hex
        self._code: dict[Path, bytes] = {}

    def upload(self, folders: Sequence[Path], values: Any) -> tuple[Upload, Any]:
        """The code in `folders`, the user's other loaded modules, and each path in `values`.

        Also `values`, with its paths as `FileCopy.moved` takes them.
        """
        given = []

        def note(path: Path) -> Path:
            # A link keeps its name, which the code may read. A `..` could lead out of the copy.
            path = path.resolve() if path.name == ".." else path.parent.resolve() / path.name
            given.extend([path, *path.rglob("*")] if path.is_dir() else [path])
            return path

        values = _map_paths(note, values)
        roots, code = _imported_code()
        code += [file for folder in folders for file in folder.glob("*.py")]
        for file in code:
            if file not in self._code and os.access(file, os.R_OK) and file.is_file():
                self._code[file] = file.read_bytes()
        folders = tuple(dict.fromkeys([*folders, *roots]))
        data = [path for path in given if path.is_file() or path.is_dir()]
        return Upload(self, [*folders, *self._code, *data], folders), values

    def blocks(self, path: Path) -> Iterator[tuple[int, bytes | None]]:
        """Each offset and block for `FileCopy.write`."""
        if path in self._code or path.is_dir():
            yield 0, self._code.get(path)
            return
        try:
            with path.open("rb") as stream:
                for offset in range(0, max(1, path.stat().st_size), _BLOCK_BYTES):
                    yield offset, stream.read(_BLOCK_BYTES)
        except OSError as error:
            problem = f"cannot send {path} to the cluster: {error.strerror}."
            raise ConfigError(problem, "Keep it in place while the sweep runs.") from error


class FileCopy(ExitStack):
    """A worker's side: the files at their own paths, under a temporary root until it is closed."""

    def __init__(self) -> None:
        super().__init__()
        folder = tempfile.TemporaryDirectory(prefix="jaxplan-", ignore_cleanup_errors=True)
        self.root = Path(self.enter_context(folder)).resolve()
        self._loaded: list[Any] = []

    def write(self, path: Path, offset: int, block: bytes | None) -> None:
        """A part of a file, in any order. With no block, an empty folder."""
        if not self.root.exists():  # A large block may arrive after the order to close.
            return
        file = self.moved(path)
        (file if block is None else file.parent).mkdir(parents=True, exist_ok=True)
        if block is not None:
            file.touch()
            with file.open("r+b") as stream:
                stream.seek(offset)
                stream.write(block)

    def moved(self, value: Any) -> Any:
        """`value`, with each of the caller's paths changed to that of its copy."""
        return _map_paths(lambda path: self.root / path.relative_to(path.anchor), value)

    def load_once(self, importing: AbstractContextManager[Any]) -> Any:
        """What the first `importing` gave. It stays entered for as long as the files are here."""
        if not self._loaded:
            self._loaded.append(self.enter_context(importing))
            self.callback(self._loaded.clear)
        return self._loaded[0]


def _map_paths(fn: Callable[[Path], Path], value: Any) -> Any:
    """`value` with each path changed. Unlike a pytree's, its dicts keep their order."""
    if isinstance(value, dict):
        return {key: _map_paths(fn, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_paths(fn, item) for item in value]
    return fn(value) if isinstance(value, Path) else value


def _imported_code() -> tuple[list[Path], list[Path]]:
    """Where the loaded modules that are no library's came from, and their packages' files."""
    roots: list[Path] = []
    files: list[Path] = []
    loaded = dict(sys.modules)
    tops = {top for top in {name.partition(".")[0] for name in loaded} if not release(top)}
    for name, module in loaded.items():
        if name.partition(".")[0] not in tops or name.startswith("__"):
            continue
        if not isinstance(origin := getattr(module, "__dict__", {}).get("__file__"), str):
            continue
        file = Path(os.path.abspath(origin))
        is_package = file.name == "__init__.py"
        depth = name.count(".") + is_package
        if depth < len(file.parents) and {"site-packages", "dist-packages"}.isdisjoint(file.parts):
            roots.append(file.parents[depth])
            files += file.parent.rglob("*.py") if is_package else [file]
    return roots, files
