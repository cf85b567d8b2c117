"""Which of the driver's files a recipe needs on another machine."""

import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from jaxplan.core.errors import ConfigError
from jaxplan.core.identity.libraries import release
from jaxplan.sweep.run.cluster_worker import map_paths
from jaxplan.sweep.run.jobs import BatchSpec

_BLOCK_BYTES = 1 << 26


class Upload(NamedTuple):
    spec: BatchSpec
    """Its source's folders include those that other modules of the user's were imported from."""
    paths: list[Path]
    """Files and folders."""


class Files:
    """Code is read once, so that an edit during the sweep reaches no worker."""

    def __init__(self) -> None:
        self._code: dict[Path, bytes] = {}

    def upload(self, spec: BatchSpec) -> Upload:
        source, given = spec.source, []

        def note(path: Path) -> Path:
            # A link keeps its name, which build() may read. A `..` could lead out of the copy.
            path = path.resolve() if path.name == ".." else path.parent.resolve() / path.name
            given.extend([path, *path.rglob("*")] if path.is_dir() else [path])
            return path

        arguments, shared = map_paths(note, [spec.arguments, spec.shared])
        roots, code = _imported_code()
        code += [file for folder in source.folders for file in folder.glob("*.py")]
        for file in code:
            if file not in self._code and os.access(file, os.R_OK) and file.is_file():
                self._code[file] = file.read_bytes()
        folders = tuple(dict.fromkeys([*source.folders, *roots]))
        spec = replace(
            spec, source=source._replace(folders=folders), arguments=arguments, shared=shared
        )
        data = [path for path in given if path.is_file() or path.is_dir()]
        return Upload(spec, [*folders, *self._code, *data])

    def blocks(self, path: Path) -> Iterator[tuple[int, bytes | None]]:
        """The arguments of `SweepActor.write`."""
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
