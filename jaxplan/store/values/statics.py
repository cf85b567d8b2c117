"""The parts of a value that are not data, as text, so that a skeleton can be checked against them.

The text is read again years later, so unlike a fingerprint it holds no library's version.
"""

import dataclasses
import dis
import enum
import functools
import sys
import types
import zlib
from collections.abc import Collection
from pathlib import PurePath
from typing import Any

import jax
import numpy as np

from jaxplan.core.identity.libraries import release
from jaxplan.core.identity.walk import closure_of
from jaxplan.core.lru import LRU

_DEPTH = 8
_PYTHON = "{}.{}".format(*sys.version_info)
_SAMPLE = 4096
"""How many items of a captured array count. It is described again for each trial."""
_NO_MEANING = {"PUSH_NULL", "COPY_FREE_VARS", "RESUME", "PRECALL", "NOP", "EXTENDED_ARG"}
_PLAIN: Any = type(None) | int | float | complex | str | bytes | range | slice | PurePath | np.dtype
_bytecodes: LRU[types.CodeType, bytes] = LRU(256)
_is_library = functools.cache(lambda module: release(module) is not None)

Description = list[str]
"""Readable text, the version of Python, and a checksum of the bytecode of users' functions."""


def static_parts(node: Any, children: Collection[str], treedef: Any) -> dict[str, Description]:
    """What a pytree node holds beside its `children`, by name."""
    if dataclasses.is_dataclass(node) and set(children) <= set(names := _field_names(node)):
        rest = (name for name in names if name not in children)
        return {name: description(getattr(node, name, None)) for name in rest}
    return {"static data": description(treedef.node_data()[1])}


def description(value: Any) -> Description:
    code: list[bytes] = []
    text = _text(value, code, _DEPTH)
    return [text, _PYTHON, f"{zlib.crc32(b''.join(code)):08x}"] if code else [text]


def difference(stored: Description, given: Description) -> tuple[str, str] | None:
    """Both in words, if they differ. Bytecode can be compared only within a version of Python."""
    if stored[0] != given[0]:
        return stored[0], given[0]
    if stored[1:2] == given[1:2] and stored != given:
        return stored[0], "one with other code"
    return None


def _field_names(value: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(value)]


def _text(value: Any, code: list[bytes], depth: int) -> str:
    kind = type(value).__name__
    if isinstance(value, enum.Enum):
        return f"{kind}.{value.name}"
    if isinstance(value, np.generic | _PLAIN):
        return repr(value) if isinstance(value, str) else str(value)
    if isinstance(value, np.ndarray | jax.Array):
        is_plain = isinstance(value.dtype, np.dtype) and not value.dtype.hasobject
        checksum = zlib.crc32(np.asarray(value).flat[:_SAMPLE].tobytes()) if is_plain else 0
        return f"{value.dtype}{list(value.shape)} #{checksum:08x}"
    if not depth:
        return kind

    def text(item: Any) -> str:
        return _text(item, code, depth - 1)

    if isinstance(value, list | tuple):
        return f"({', '.join(map(text, value))})"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(text, value)))}}}"
    if isinstance(value, dict):
        pairs = sorted(((text(key), item) for key, item in value.items()), key=lambda x: x[0])
        return f"{{{', '.join(f'{key}: {text(item)}' for key, item in pairs)}}}"
    if isinstance(value, functools.partial):
        return f"partial{text([value.func, *value.args, value.keywords])}"
    if isinstance(value, types.MethodType):
        return f"{text(value.__self__)}.{value.__name__}"
    if isinstance(value, type | types.ModuleType):
        return value.__name__
    if (wrapped := getattr(value, "__wrapped__", None)) is not None:  # As by `jit`.
        return text(wrapped)
    if isinstance(value, types.FunctionType):
        held = _held_by(value, code)
        return value.__name__ + (_hidden(text(held)) if held else "")
    if dataclasses.is_dataclass(value):
        return kind + text({name: getattr(value, name, None) for name in _field_names(value)})
    if isinstance(name := getattr(value, "__name__", None), str):
        return name
    state = {} if _is_library(type(value).__module__) else getattr(value, "__dict__", {})
    return kind + (_hidden(text(_settings(state))) if state else "")


def _hidden(text: str) -> str:
    """What code has captured may be long, or a secret."""
    return f" with values #{zlib.crc32(ascii(text).encode()):08x}"


def _held_by(function: types.FunctionType, code: list[bytes]) -> dict[str, Any]:
    """The values that make this function differ from others of its name. Its code joins `code`."""
    is_library = _is_library(function.__module__)
    if is_library and "<locals>" not in function.__qualname__:
        return {}
    held = closure_of(function)
    if not is_library:
        own = function.__code__
        code.append(_bytecodes.get_or_make(own, lambda: _bytecode(own)))
        names = own.co_names
        held |= {name: function.__globals__[name] for name in names if name in function.__globals__}
        if function.__defaults__ or function.__kwdefaults__:
            held["defaults"] = function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
    return _settings(held)


def _settings(values: dict[str, Any]) -> dict[str, Any]:
    """Without the lists and other objects that a function may fill as it runs, such as a log."""
    kinds = _PLAIN | tuple | enum.Enum | np.generic | np.ndarray | jax.Array
    return {
        name: item for name, item in values.items() if isinstance(item, kinds) or callable(item)
    }


def _bytecode(code: types.CodeType) -> bytes:
    """The same wherever the function is written: a cell compiles calls otherwise than a file."""
    steps: list[Any] = []
    for step in dis.get_instructions(code):
        value = step.argval
        if step.opname in _NO_MEANING:
            continue
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD"):
            steps.append(value)
        elif isinstance(value, types.CodeType):
            steps.append(_bytecode(value))
        elif step.opcode in dis.hasconst:
            steps.append((step.opname, _text(value, [], _DEPTH)))
        else:
            steps.append((step.opname, None if step.opcode in dis.hasjrel else step.arg))
    return ascii(steps).encode()
