"""What host code captures and names, found without running it.

A fingerprint is one hash for everything. Host code may change what it captures, such as a count of
its calls, so here each captured value has a hash of its own.
"""

import argparse
import collections
import dataclasses
import functools
import inspect
import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from jaxplan.core.identity.bytecode import summarise
from jaxplan.core.identity.captures import ADDERS, assigned, is_constant, is_kernel
from jaxplan.core.identity.content import NOTES, Content, cell_value, imported, resolve
from jaxplan.core.identity.hasher import Hasher
from jaxplan.core.identity.libraries import is_from_index, is_users_source, release
from jaxplan.core.identity.reads import Reads

_ENVIRONMENT = frozenset({"environ", "environb", "getenv", "expandvars"})
_IMPORTERS = frozenset({"import_module", "__import__", "modules", "spec_from_file_location"})
_SEQUENCES = list | set | frozenset | collections.deque
_RECORDS = SimpleNamespace | argparse.Namespace
_MOST_ITEMS = 10_000
"""A larger container is data, in which no name is looked for."""

Parts = list[tuple[Any, Any]]
"""What an object holds, each after a label that is the same in any process."""


class Survey:
    """Of `roots`, and of all the users' code and data that they reach."""

    def __init__(self, *roots: Any, hasher: Hasher | None = None) -> None:
        self.settings: dict[str, str] = {}
        """With a `hasher`: the hash of each captured value, by the way to it. The way starts with
        `=` if it leads only through plain data, and with `?` if through another kind of object."""
        self._texts: set[str] = set()
        self._words: set[str] = set()
        self._hasher = hasher
        self._seen: dict[int, Any] = {}
        self._walk("=" if hasher else None, roots)

    def _walk(self, start: str | None, root: Any) -> None:
        pending = [(start, root)]
        while pending:
            way, value = pending.pop()
            if isinstance(value, str | PurePath):
                self._texts.add(str(value))
            parts = self._parts(value)
            is_whole = parts is None or _counts_whole(value)
            if way and self._hasher and is_whole:
                is_data = isinstance(value, _SEQUENCES | dict) or _is_plain(value)
                self.settings[way if is_data else f"?{way}"] = self._hasher(value)
            if parts is None or id(value) in self._seen:
                continue
            self._seen[id(value)] = value
            if way and not is_whole and not _is_plain(value):
                way = f"?{way}"
            for label, part in reversed(parts):
                pending.append((f"{way}/{label}" if way and not is_whole else None, part))

    def _parts(self, value: Any) -> Parts | None:
        """None for a value that is not looked into."""
        if value is None or isinstance(value, int | float | str | bytes | PurePath | Content):
            return None
        if id(value) in self._seen:
            return []
        if value is os.environ:
            self._words.add("environ")
            return []
        match value:
            case FunctionType():
                return self._variables(value)
            case MethodType():
                return [("function", value.__func__), ("self", value.__self__)]
            case functools.partial():
                return [("function", value.func), *enumerate(value.args), *value.keywords.items()]
            case staticmethod() | classmethod():
                return [("function", value.__func__)]
            case property():
                return [("function", value.fget)]
            case ModuleType():
                return [] if is_from_index(value.__name__) else _attributes(vars(value))
            case type():
                is_library = is_from_index(value.__module__)
                return [] if is_library else [*_attributes(vars(value)), (0, value.__bases__)]
            case dict() if len(value) <= _MOST_ITEMS:
                label = self._hasher or str
                items = [(label(key), item) for key, item in list(value.items())]
                return [("keys", list(value)), *items]
            case tuple() | list() | set() | frozenset() | collections.deque():
                return list(enumerate(value)) if len(value) <= _MOST_ITEMS else None
        if inspect.isbuiltin(value):
            self._words.add(value.__name__)
            return [("self", value.__self__)]
        if is_kernel(type(value)):
            return [("function", value.fn)]
        if hasattr(type(value), "__fingerprint__"):
            return [("custom", value.__fingerprint__())]
        is_known = type(value).__module__.startswith("jaxplan.") or not _counts_whole(value)
        if not (is_known or callable(value)):
            return None
        return [*_attributes(getattr(value, "__dict__", {})), (0, type(value))]

    def _variables(self, fn: FunctionType) -> Parts:
        """Without those that it assigns or only adds to, which are its own state."""
        code = fn.__code__
        cells = dict(zip(code.co_freevars, map(cell_value, fn.__closure__ or ()), strict=True))
        if is_from_index(fn.__globals__.get("__name__")):
            self._words.add(fn.__name__)
            return [(name, value) for name, value in cells.items() if callable(value)]
        summary, written, texts, words = _describe(code)
        self._texts |= texts
        self._words |= words
        parts: Parts = [("defaults", fn.__defaults__), ("keywords", fn.__kwdefaults__)]
        for number, read in enumerate(summary.reads):
            value = resolve(read, fn.__globals__, cells)
            is_log = isinstance(value, _SEQUENCES) and ADDERS.intersection(read.attributes)
            if not is_log and read.name not in written:
                parts.append((number, value))
        package = fn.__globals__.get("__package__")
        parts += [(each.module, tuple(imported(each, package))) for each in summary.imports]
        return parts + _attributes(vars(fn))

    def name_files(self, reads: Reads, given: Iterable[str]) -> None:
        """Before the code runs. `given` is the text among its arguments."""
        reads.name_files({*self._texts, *given})

    def name_others(self, reads: Reads, given: Iterable[str]) -> None:
        """After it has run: the modules that it imports by a computed name, and its variables."""
        texts = {*self._texts, *given}
        if self._words & _IMPORTERS:
            for module in _named_modules(texts):
                if release(module.__name__):
                    reads.read(f"library:{module.__name__.partition('.')[0]}")
                else:
                    reads.read(f"file:{os.path.abspath(module.__file__ or '')}")
                self._walk(None, module)
            texts |= self._texts
        if self._words & _ENVIRONMENT:
            expanded = (name for text in texts for name in re.findall(r"\$\{?(\w+)", text))
            reads.name_variables({*texts, *expanded})


def _attributes(state: Mapping[str, Any]) -> Parts:
    return [(name, state[name]) for name in sorted(state.keys() - NOTES, key=str)]


def _counts_whole(value: Any) -> bool:
    """Whether it has one hash: a sequence's items move, and a library knows what matters."""
    if isinstance(value, dict | tuple | _RECORDS | ModuleType | type) or inspect.isroutine(value):
        return False
    if isinstance(value, functools.partial | property) or is_kernel(type(value)):
        return False
    if callable(value) and hasattr(value, "__wrapped__"):
        return False
    is_open = hasattr(value, "__dict__") and not hasattr(type(value), "__fingerprint__")
    return not is_open or is_from_index(type(value).__module__)


def _is_plain(value: Any) -> bool:
    """Other objects, such as a client of a server, may differ from one process to the next."""
    kind = type(value)
    is_record = dataclasses.is_dataclass(kind) or hasattr(kind, "model_fields")
    is_code = isinstance(value, ModuleType | type | functools.partial) or inspect.isroutine(value)
    is_container = isinstance(value, dict | tuple | _RECORDS) or is_kernel(kind)
    return is_record or is_code or is_container or is_constant(value)


@functools.lru_cache(4096)
def _describe(code: CodeType) -> tuple[Any, set[str], set[str], set[str]]:
    """Its summary, the variables that it assigns, its strings, and the names that it uses."""
    texts: set[str] = set()
    words: set[str] = set()
    pending: list[Any] = [code]
    while pending:
        if isinstance(item := pending.pop(), CodeType):
            words.update(item.co_names)
            pending += item.co_consts
        elif isinstance(item, tuple | frozenset):
            pending += item
        elif isinstance(item, str):
            texts.add(item)
    return summarise(code), assigned(code), texts, words


def _named_modules(texts: set[str]) -> list[ModuleType]:
    """The loaded modules that `texts` name or start the name of, and the users' that those use."""
    starts = tuple(text for text in texts if text[-1:] in (".", "_"))
    found: dict[str, ModuleType] = {}
    loaded = dict(sys.modules)
    pending = [
        name
        for name in loaded
        if name in texts or (_is_users(loaded[name]) and _is_named(name, texts, starts))
    ]
    while pending:
        if (name := pending.pop()) in found or name not in loaded or name == "__main__":
            continue
        if _is_users(module := loaded[name]):
            found[name] = module
            for value in list(vars(module).values()):
                if isinstance(value, ModuleType | FunctionType | type):
                    pending.append(getattr(value, "__module__", value.__name__))
        elif release(name):
            found[name] = module
    return list(found.values())


def _is_named(name: str, texts: set[str], starts: tuple[str, ...]) -> bool:
    last = name.rpartition(".")[2]
    return last in texts or f".{last}" in texts or name.startswith(starts)


def _is_users(module: ModuleType) -> bool:
    file = getattr(module, "__dict__", {}).get("__file__")
    if not isinstance(file, str) or "site-packages" in file:
        return False
    return is_users_source(file) and not release(module.__name__)
