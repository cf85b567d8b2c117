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
from collections.abc import Iterable
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from jaxplan.core.identity.hasher import Hasher
from jaxplan.core.identity.libraries import is_from_index, is_users_source, release
from jaxplan.core.identity.policies import is_constant, is_kernel
from jaxplan.core.identity.reads import Reads
from jaxplan.core.identity.walk import (
    Content,
    attributes_in,
    closure_of,
    imports_of,
    variables_of,
    walk,
)

_ENVIRONMENT = frozenset({"environ", "environb", "getenv", "expandvars"})
_IMPORTERS = frozenset({"import_module", "__import__", "modules", "spec_from_file_location"})
_SEQUENCES = list | set | frozenset | collections.deque
_RECORDS = SimpleNamespace | argparse.Namespace
_MOST_ITEMS = 10_000
"""A larger container is data, in which no name is looked for."""

Parts = list[tuple[Any, Any]]
"""What an object holds, each after a label that is the same in any process."""
Entry = tuple[str | None, Any]
"""The labels that lead to a value, or None if it gets no hash of its own; and the value."""


class Survey:
    """The values, strings and names in `roots`, and in the users' code and data that they reach."""

    def __init__(self, *roots: Any, hasher: Hasher | None = None) -> None:
        self.settings: dict[str, str] = {}
        """With a `hasher`: the hash of each captured value, by the path to it. A path starts with
        `=` if it leads only through plain data, and with `?` if through another kind of object."""
        self._texts: set[str] = set()
        self._names: set[str] = set()
        self._hasher = hasher
        self._seen: dict[int, Any] = {}
        walk(("=" if hasher else None, roots), self._visit)

    def _visit(self, entry: Entry, depth: int) -> list[Entry] | None:
        path, value = entry
        if isinstance(value, str | PurePath):
            self._texts.add(str(value))
        parts = self._parts(value)
        if path and self._hasher and (parts is None or _counts_whole(value)):
            is_data = isinstance(value, _SEQUENCES | dict) or _is_plain(value)
            self.settings[path if is_data else f"?{path}"] = self._hasher(value)
            path = None
        if parts is None or id(value) in self._seen:
            return None
        self._seen[id(value)] = value
        if path and not _is_plain(value):
            path = f"?{path}"
        return [(path and f"{path}/{label}", part) for label, part in parts]

    def _parts(self, value: Any) -> Parts | None:
        """What `value` holds, or None if it is not looked into. Stores hold these labels."""
        if value is None or isinstance(value, int | float | str | bytes | PurePath | Content):
            return None
        if id(value) in self._seen:
            return []
        if value is os.environ:
            self._names.add("environ")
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
                return [] if is_from_index(value.__name__) else attributes_in(vars(value))
            case type():
                is_library = is_from_index(value.__module__)
                return [] if is_library else [*attributes_in(vars(value)), (0, value.__bases__)]
            case dict() if len(value) <= _MOST_ITEMS:
                label = self._hasher or str
                items = [(label(key), item) for key, item in list(value.items())]
                return [("keys", list(value)), *items]
            case tuple() | list() | set() | frozenset() | collections.deque():
                return list(enumerate(value)) if len(value) <= _MOST_ITEMS else None
        if inspect.isbuiltin(value):
            self._names.add(value.__name__)
            return [("self", value.__self__)]
        if is_kernel(type(value)):
            return [("function", value.fn)]
        if hasattr(type(value), "__fingerprint__"):
            return [("custom", value.__fingerprint__())]
        is_known = type(value).__module__.startswith("jaxplan.") or not _counts_whole(value)
        if not (is_known or callable(value)):
            return None
        return [*attributes_in(getattr(value, "__dict__", {})), (0, type(value))]

    def _variables(self, fn: FunctionType) -> Parts:
        """What `fn` holds, without its own state. Of a library's function, only what it wraps."""
        if is_from_index(fn.__globals__.get("__name__")):
            self._names.add(fn.__name__)
            return [(name, value) for name, value in closure_of(fn).items() if callable(value)]
        walk(fn.__code__, self._note_constant)
        parts: Parts = [("defaults", fn.__defaults__), ("keywords", fn.__kwdefaults__)]
        parts += [
            (i, each.value) for i, each in enumerate(variables_of(fn)) if not each.is_own_state
        ]
        return [*parts, *imports_of(fn), *attributes_in(vars(fn))]

    def _note_constant(self, item: Any, depth: int) -> Iterable[Any] | None:
        if isinstance(item, CodeType):
            self._names.update(item.co_names)
            return item.co_consts
        if isinstance(item, str):
            self._texts.add(item)
        return item if isinstance(item, tuple | frozenset) else None

    def name_files(self, reads: Reads, given: Iterable[str]) -> None:
        """Note the files that the code names, before it runs. `given` is its arguments' text."""
        reads.name_files({*self._texts, *given})

    def name_others(self, reads: Reads, given: Iterable[str]) -> None:
        """Note the modules imported by a computed name, and the variables named, after it runs."""
        texts = {*self._texts, *given}
        if self._names & _IMPORTERS:
            for module in _named_modules(texts):
                if release(module.__name__):
                    reads.read(f"library:{module.__name__.partition('.')[0]}")
                else:
                    reads.read(f"file:{os.path.abspath(module.__file__ or '')}")
                entry: Entry = None, module
                walk(entry, self._visit)
            texts |= self._texts
        if self._names & _ENVIRONMENT:
            expanded = (name for text in texts for name in re.findall(r"\$\{?(\w+)", text))
            reads.name_variables({*texts, *expanded})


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
    """Whether `value` is code or data. A server's client, say, differs in each process."""
    kind = type(value)
    is_record = dataclasses.is_dataclass(kind) or hasattr(kind, "model_fields")
    is_code = isinstance(value, ModuleType | type | functools.partial) or inspect.isroutine(value)
    is_container = isinstance(value, dict | tuple | _RECORDS) or is_kernel(kind)
    return is_record or is_code or is_container or is_constant(value)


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
