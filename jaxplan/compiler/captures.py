"""The arrays that a function holds on to, found without running it."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType
from typing import Any

from jaxplan.core.values import is_array

_LIBRARIES = frozenset({"jax", "numpy", "equinox", "optax"})


def captured_arrays(fn: Any, seen: set[int]) -> Iterator[Any]:
    """Arrays in the closure, defaults and globals of `fn`, and of the functions that it names.

    Objects whose ids are in `seen` are skipped, and those that are met are added to it.
    """
    pending = [fn]
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if is_array(value):
            yield value
        else:
            pending += _held_by(value)


def _held_by(value: Any) -> list[Any]:
    match value:
        case dict():
            return list(value.values())
        case list() | tuple():
            return list(value)
        case functools.partial():
            return [value.func, *value.args, *value.keywords.values()]
        case MethodType():
            return [value.__func__, value.__self__]
        case FunctionType():
            return _held_by_function(value)
    if inspect.ismodule(value) or inspect.isclass(value):
        return []
    return list(getattr(value, "__dict__", {}).values())


def _held_by_function(fn: FunctionType) -> list[Any]:
    held = [*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]
    for cell in fn.__closure__ or ():
        with suppress(ValueError):  # The variable is not assigned yet.
            held.append(cell.cell_contents)
    if str(fn.__globals__.get("__name__")).partition(".")[0] not in _LIBRARIES:
        held += [fn.__globals__[name] for name in _names(fn.__code__) if name in fn.__globals__]
    return held


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
