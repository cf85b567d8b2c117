"""Named policies: how much of what a function captures counts towards its fingerprint."""

import dataclasses
import enum
import functools
import inspect
import numbers
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

from jaxplan.core.values import is_module


@dataclasses.dataclass(frozen=True)
class Policy:
    """What counts in a fingerprint, beside code and the objects that are hashed directly."""

    own_state: bool = True
    """The variables that a function assigns or only adds to, such as counters and logs."""
    mutable_data: bool = True
    """The containers and other objects that it captures, which may change as it runs."""
    constants: bool = True
    """The numbers, text, arrays and frozen records that it captures, and its maker's arguments."""
    opaque_by_type: bool = False
    """Whether an object that cannot be seen into equals any of its class, or only itself."""

    @property
    def portable(self) -> "Policy":
        """This policy for an id that another process must find again, with its own connections."""
        return dataclasses.replace(self, opaque_by_type=True)

    def counts(self, captured: Any) -> bool:
        return self.mutable_data or is_code(captured) or (self.constants and is_constant(captured))


EXACT = Policy()
"""Everything. For executables, into which tracing has copied whatever a kernel read."""
SETTINGS = Policy(own_state=False)
"""All that a function reads, without what it changes itself. For the results of host code."""
CONSTANTS = Policy(own_state=False, mutable_data=False)
"""Code, and the values that running it cannot change. For finding a run that has no id."""
CODE = Policy(own_state=False, mutable_data=False, constants=False)
"""Code alone. For telling whether a run's functions were edited before it resumed."""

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
    """Whether `value` is of a kind that code does not change in place."""
    if isinstance(value, tuple | frozenset):
        return all(is_constant(item) or is_code(item) for item in value)
    if is_module(value):
        return True
    if dataclasses.is_dataclass(kind := type(value)):
        return bool(vars(kind).get("__dataclass_params__") and kind.__dataclass_params__.frozen)  # type: ignore[attr-defined]
    return isinstance(value, (*_CONSTANT, np.ndarray, np.generic, jax.Array))


def is_kernel(kind: type) -> bool:
    """Whether `kind` is `Kernel`, which lies in a layer above this one."""
    return kind.__name__ == "Kernel" and kind.__module__ == "jaxplan.graph.kernels"
