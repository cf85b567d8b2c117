"""Importing the function that builds a config's graph, as its source is now."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from jaxplan.core.errors import JaxplanError, suggest
from jaxplan.core.fingerprint.libraries import release
from jaxplan.sweep.config import Config


class _SourceLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Never cached bytecode, which misses an edit of the same length in the same second."""
        return self.source_to_code(self.get_data(self.path), self.path)


class _Siblings:
    """Finds the modules in the experiment's folders, and remembers which they were."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self.folders = folders
        self.names: list[str] = []

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if name != top and top not in self.names:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or (spec.origin and not spec.origin.endswith(".py")):
            return None
        location = next(iter(spec.submodule_search_locations or [spec.origin or ""]))
        if name == top and Path(location).parent not in self.folders:
            return None
        if spec.origin:
            spec.loader = _SourceLoader(name, spec.origin)
        self.names.append(name)
        return spec


@contextmanager
def imported(config: Config) -> Iterator[Callable[..., Any]]:
    """The build function. Its siblings can be imported in the block, and are forgotten after."""
    place = config.place("experiment")
    source, _, function = config.settings.experiment.rpartition(":")
    if not source or not function.isidentifier():
        raise place.error(
            f"experiment is {config.settings.experiment!r}, which names no function.",
            "Write file.py:build, or package.module:build.",
        )
    file = place.find(source).resolve() if source.endswith(".py") else None
    siblings = _Siblings([file.parent] if file else [place.folder.resolve(), Path.cwd()])
    folders = [str(folder) for folder in siblings.folders]
    sys.path[:0] = folders
    sys.meta_path.insert(sys.meta_path.index(PathFinder), siblings)  # type: ignore[arg-type]
    importlib.invalidate_caches()
    try:
        try:
            module = _run_file(file, siblings) if file else importlib.import_module(source)
        except (Exception, SystemExit) as error:
            raise place.error(f"cannot import {source}: {explain(error)}") from error
        if not callable(build := getattr(module, function, None)):
            names = [name for name, value in vars(module).items() if inspect.isfunction(value)]
            fix = suggest(function, names, "functions")
            raise place.error(f"{source} has no function {function!r}.", fix)
        yield build
    finally:
        sys.meta_path.remove(siblings)
        for folder in folders:
            if folder in sys.path:
                sys.path.remove(folder)
        for name in siblings.names:
            sys.modules.pop(name, None)


def _run_file(file: Path, siblings: _Siblings) -> ModuleType:
    name = file.stem.replace(".", "_")
    while name in sys.modules or name in sys.stdlib_module_names:
        name += "_"
    loader = _SourceLoader(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    siblings.names.append(name)
    loader.exec_module(module)
    return module


def explain(error: BaseException) -> str:
    """An error's class and message, and the line of the user's code that it came from."""
    text = f"{type(error).__name__}: {error}"
    origin = error.__cause__ if isinstance(error, JaxplanError) and error.__cause__ else error
    for frame, line in reversed(list(traceback.walk_tb(origin.__traceback__))):
        file = frame.f_code.co_filename
        if not file.startswith("<") and not release(frame.f_globals.get("__name__")):
            return f"{text}\n  At {file}:{line}, in {frame.f_code.co_name}."
    return text
