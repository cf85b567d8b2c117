"""Which of the values that a function captures count towards its fingerprint."""

import dataclasses
import dis
import enum
import functools
import inspect
import numbers
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Literal

import jax
import numpy as np

from jaxplan.core.values import is_module

Captured = Literal["all", "read", "constants", "code"]
"""Each leaves out more. "read" leaves out the variables that a function assigns or only adds to,
such as logs and counters. "constants" also leaves out containers and objects that may change."""

ADDERS = frozenset({"append", "appendleft", "extend", "add"})
_CODE = (FunctionType, MethodType, ModuleType, type, functools.partial, property, classmethod)
_CONSTANT = (type(None), numbers.Number, str, bytes, range, PurePath, enum.Enum)


def is_code(value: Any) -> bool:
    """An object that can be called, such as a model, is data, unless it wraps a function."""
    if isinstance(value, _CODE):
        return True
    if inspect.isbuiltin(value):
        return value.__self__ is None or isinstance(value.__self__, ModuleType)
    if type(value) is tuple:
        return bool(value) and all(map(is_code, value))
    return callable(value) and (hasattr(value, "__wrapped__") or is_kernel(type(value)))


def is_constant(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(is_constant(item) or is_code(item) for item in value)
    if is_module(value):
        return True
    if dataclasses.is_dataclass(kind := type(value)):
        return bool(vars(kind).get("__dataclass_params__") and kind.__dataclass_params__.frozen)  # type: ignore[attr-defined]
    return isinstance(value, (*_CONSTANT, np.ndarray, np.generic, jax.Array))


def is_kernel(kind: type) -> bool:
    return kind.__name__ == "Kernel" and kind.__module__ == "jaxplan.graph.kernels"


def assigned(code: CodeType) -> set[str]:
    """The names that it assigns as `global` or `nonlocal`."""
    stores = [op for op in dis.get_instructions(code) if op.opname.startswith("STORE_")]
    names = {op.argval for op in stores if op.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    inner = (assigned(const) for const in code.co_consts if isinstance(const, CodeType))
    return names.union(*inner) - set(code.co_cellvars)
