"""Importing the function that a config names, as its source is now."""

import importlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import jax

from jaxplan.core.errors import JaxplanError, suggest
from jaxplan.core.identity.libraries import is_users_source, reinstalled, release
from jaxplan.sweep.config.origin import Origin
from jaxplan.sweep.config.read import Config

_TRACED = (
    "\n  Floats and arrays are traced. Choose with jnp.where or lax.cond, and write a count or a "
    "size as an integer."
)


class Source(NamedTuple):
    """Where an experiment's code is."""

    module: Path | str
    """A file, or a module's name."""
    function: str
    folders: tuple[Path, ...]
    """Where its siblings are."""
    place: Origin
    is_function: bool = False
    """Whether it is a plain JAX function, and not one that returns a graph."""


def locate(config: Config) -> Source:
    key, target = config.settings.target_key, config.settings.target
    place, is_function = config.place(key), key == "function"
    module, _, function = target.rpartition(":")
    if not module or not function.isidentifier():
        name = "simulate" if is_function else "build"
        raise place.error(
            f"{key} is {target!r}, which names no function.",
            f"Write file.py:{name}, or package.module:{name}.",
        )
    if not module.endswith(".py"):
        return Source(module, function, (place.folder.resolve(), Path.cwd()), place, is_function)
    file = place.find(module).resolve()
    return Source(file, function, (file.parent,), place, is_function)


class _SourceLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Never cached bytecode, which misses an edit of the same length in the same second."""
        return self.source_to_code(self.get_data(self.path), self.path)


class _Siblings:
    """Finds the modules in the experiment's folders, and remembers which they were."""

    def __init__(self, folders: Sequence[Path], edited: Sequence[str]) -> None:
        self.folders, self.edited = folders, edited
        self.names: list[str] = []

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if name != top and top not in self.names and name not in self.edited:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or (spec.origin and not spec.origin.endswith(".py")):
            return None
        location = next(iter(spec.submodule_search_locations or [spec.origin or ""]))
        if top in self.names or (name == top and Path(location).parent in self.folders):
            self.names.append(name)
        elif name not in self.edited:
            return None
        if spec.origin:
            spec.loader = _SourceLoader(name, spec.origin)
        return spec

    def take_loaded(self) -> dict[str, ModuleType]:
        """Remove from `sys.modules` what would stand in for a sibling, as it was or another's."""
        stems = {item.stem for folder in self.folders for item in folder.iterdir()}
        tops = {top for top in stems.intersection(sys.modules) if self._holds(top)}
        names = [name for name in list(sys.modules) if name.partition(".")[0] in tops]
        return {name: sys.modules.pop(name) for name in names}

    def _holds(self, top: str) -> bool:
        if top == "__main__" or release(top):
            return False
        paths = list(map(Path, getattr(sys.modules[top], "__path__", ())))
        return any(
            folder / top in paths
            or (folder / f"{top}.py").is_file()
            or (folder / top / "__init__.py").is_file()
            for folder in self.folders
        )


_elsewhere: dict[str, tuple[int, int] | None] = {}
"""The users' modules that experiments imported from other folders, and each file's stamp then."""


def _stamp(name: str) -> tuple[int, int] | None:
    try:
        status = os.stat(sys.modules[name].__file__ or "")
    except (KeyError, AttributeError, OSError):
        return None
    return status.st_mtime_ns, status.st_size


def _forget_edited() -> list[str]:
    """After an edit to one of them all are imported again, because they may hold each other."""
    if all(_stamp(name) == stamp for name, stamp in _elsewhere.items()):
        return []
    names = list(_elsewhere)
    _elsewhere.clear()
    for name in names:
        sys.modules.pop(name, None)
    return names


def _forget_reinstalled() -> None:
    """A package with compiled parts cannot be imported twice, and goes on counting as it was."""
    for top in reinstalled():
        names = [name for name in list(sys.modules) if name.partition(".")[0] == top]
        if all((getattr(sys.modules[n], "__file__", None) or ".py").endswith(".py") for n in names):
            for name in names:
                del sys.modules[name]


@contextmanager
def imported(source: Source) -> Iterator[Callable[..., Any]]:
    """The function. Its siblings can be imported in the block, and are forgotten after."""
    _forget_reinstalled()
    siblings = _Siblings(source.folders, _forget_edited())
    hidden, before = siblings.take_loaded(), set(sys.modules)
    folders = [str(folder) for folder in source.folders]
    sys.path[:0] = folders
    sys.meta_path.insert(sys.meta_path.index(PathFinder), siblings)  # type: ignore[arg-type]
    importlib.invalidate_caches()
    try:
        yield _function(source, siblings)
    finally:
        sys.meta_path.remove(siblings)
        for folder in folders:
            if folder in sys.path:
                sys.path.remove(folder)
        for name in siblings.names:
            sys.modules.pop(name, None)
        for name in set(sys.modules) - before:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
            if is_users_source(file) and not release(name):
                _elsewhere[name] = _stamp(name)
        sys.modules.update(hidden)


def _function(source: Source, siblings: _Siblings) -> Callable[..., Any]:
    target, function = source.module, source.function
    label = target.name if isinstance(target, Path) else target
    try:
        is_file = isinstance(target, Path)
        module = _run_file(Path(target), siblings) if is_file else importlib.import_module(label)
    except (Exception, SystemExit) as error:
        raise source.place.error(f"cannot import {label}: {explain(error)}") from error
    if not callable(build := getattr(module, function, None)):
        names = [name for name, value in vars(module).items() if inspect.isfunction(value)]
        fix = suggest(function, names, "functions")
        raise source.place.error(f"{label} has no function {function!r}.", fix)
    return build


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


class FunctionFailed(Exception):
    """Its cause is what a plain function raised. Its author has no graph to be told about."""


def explain(error: BaseException) -> str:
    """An error's class and message, and the line of the user's code that it came from."""
    if isinstance(wrapper := error.__cause__, FunctionFailed) and (own := wrapper.__cause__):
        error = own
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        text = text.partition("\n")[0] + _TRACED  # JAX's messages run to many lines.
    if found := re.search(r"_(EquinoxRuntimeError: .*?)\n\n", text, re.DOTALL):
        return found[1]  # JAX has wrapped it in the stack of a callback.
    origin = error.__cause__ if isinstance(error, JaxplanError) and error.__cause__ else error
    for frame, line in reversed(list(traceback.walk_tb(origin.__traceback__))):
        file = frame.f_code.co_filename
        if not file.startswith("<") and not release(frame.f_globals.get("__name__")):
            return f"{text}\n  At {file}:{line}, in {frame.f_code.co_name}."
    return text
