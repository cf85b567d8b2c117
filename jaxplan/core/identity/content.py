"""What each kind of object consists of: a label, and the objects that it holds."""

import builtins
import copyreg
import dataclasses
import enum
import functools
import inspect
import os
import re
import uuid
import weakref
from collections.abc import Mapping, Sequence
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

from jaxplan.core.identity.arrays import digest_bytes, without_key_type
from jaxplan.core.identity.bytecode import summarise
from jaxplan.core.identity.libraries import holder, public_name, release, sentinel_name
from jaxplan.core.identity.policies import EXACT, Policy, is_code, is_kernel
from jaxplan.core.identity.walk import (
    ABSENT,
    CapturedVariable,
    Content,
    attributes_in,
    closure_of,
    imports_of,
    variables_of,
    walk,
)
from jaxplan.core.values import is_array

_DATA = Content("data")
"""Stands for a captured value that does not count."""
_CONSOLE = ("print", "input")
"""Ray and Jupyter replace these built-ins in some processes, at times of their own choosing."""
_JIT = type(jax.jit(abs))
_is_plain_tree = re.compile(r"PyTreeDef(?:[*,:()\[\]{} ]|None|'\w*')*+").fullmatch
_HEAP_TYPE = 1 << 9
"""CPython's `Py_TPFLAGS_HEAPTYPE`, which every class that is written in Python has."""


def atom(obj: Any) -> bytes | None:
    """The bytes that stand for a value with no parts. None for any other."""
    kind = type(obj)
    if kind is str:
        return b"s" + obj.encode(errors="surrogatepass")
    if kind is int:
        return b"i%x" % obj
    if obj is None or obj is ... or kind is bool or kind is float or kind is complex:
        return b"r" + repr(obj).encode()
    return b"b" + obj if kind is bytes else None


class ContentReader:
    """Gives the `Content` of any object, with as much of what code captures as `policy` counts."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._opaque = _by_type if policy.opaque_by_type else _identity
        self._records: set[type] = set()

    def read(self, obj: Any) -> Content:
        kind = type(obj)
        if kind is tuple or kind is list:
            return Content(kind.__name__, tuple(obj))
        if kind is dict or kind is MappingProxyType:
            return Content("dict", (*obj, *obj.values()))
        if kind is Content:
            return obj
        if kind is set or kind is frozenset:
            return Content("set", tuple(obj), ordered=False)
        try:
            if kind in self._records:
                return _record(obj)
            return self._read(obj)
        except Exception:  # Any object may refuse to be read, in any way.
            return self._opaque(obj)

    def _read(self, obj: Any) -> Content:
        if isinstance(obj, jax.tree_util.PyTreeDef):
            if _is_plain_tree(text := str(obj)):
                return Content(text)
            return Content("tree", (obj.node_data(), *obj.children()))
        if hasattr(type(obj), "__fingerprint__"):
            return Content("custom", (type(obj), obj.__fingerprint__()))
        if obj is os.environ:  # Only the variables that code names count: see `reads.py`.
            return Content("environ")
        if isinstance(obj, jax.core.Tracer):
            return self._opaque(obj)
        if isinstance(obj, jax.Array | np.generic) or type(obj) in (np.ndarray, np.memmap):
            return _array(obj)
        if callable(obj) and (name := public_name(obj)):
            return Content(name)
        match obj:
            case FunctionType():
                return self._function(obj)
            case type():
                return self._class(obj)
            case ModuleType():
                if library := release(obj.__name__):
                    return Content(f"{obj.__name__} of {library}")
                return self._attributes(vars(obj), captures=True)
            case MethodType():
                return Content("method", (obj.__func__, self._capture(obj.__self__)))
            case functools.partial():
                arguments = Content("arguments", [self._capture(arg) for arg in obj.args])
                keywords = {key: self._capture(value) for key, value in obj.keywords.items()}
                return Content("partial", (type(obj), obj.func, arguments, keywords))
            case staticmethod() | classmethod():
                return Content(type(obj).__name__, (obj.__func__,))
            case property():
                return Content("property", (obj.fget, obj.fset, obj.fdel))
            case functools.cached_property():
                return Content("property", (obj.func,))
            case enum.Enum():
                return Content("member", (type(obj), obj.name, obj.value))
            case dataclasses.Field():
                return Content("field", (obj.name, obj.default, obj.default_factory, obj.metadata))
            case inspect.Signature():
                return Content("signature", [p.default for p in obj.parameters.values()])
            case CodeType():
                return Content(summarise(obj).digest)
            case weakref.ref():
                return Content("weak", (obj(),))
        if type(obj) is _JIT:
            state: Any = obj.__getstate__()
            return Content("jit", (state["fun"], state["static_argnums"]))
        return self._instance(obj)

    def _capture(self, value: Any) -> Any:
        """A value that code holds, or a placeholder if it does not count."""
        return value if self._policy.counts(value) or isinstance(value, Content) else _DATA

    def _variable(self, variable: CapturedVariable) -> Any:
        """What stands for a variable. A function that its maker was handed is not its code."""
        read, value, is_own_state = variable
        if read.name in _CONSOLE and value is getattr(builtins, read.name):
            return Content(read.name)
        if is_own_state and not self._policy.own_state:
            return _DATA
        if not (self._policy.constants or read.is_global or read.attributes):
            helper = value.fn if is_kernel(type(value)) else value
            if not is_code(value) or getattr(helper, "__name__", None) != read.name:
                return _DATA
        counted = self._capture(value)
        if counted is _DATA and read.is_global and read.attributes:
            # A global object is data, but the method that is taken from it is a helper.
            method = inspect.getattr_static(type(value), read.attributes[0], None)
            if isinstance(method, FunctionType) and not release(method.__module__):
                return method
        return counted

    def _attributes(self, state: Mapping[str, Any], captures: bool) -> Content:
        """With `captures`, they belong to code. Its data may come and go, as well as change."""
        held = {name: self._capture(x) if captures else x for name, x in attributes_in(state)}
        names = [name for name, value in held.items() if value is not _DATA]
        return Content(repr(names), [held[name] for name in names])

    def _function(self, fn: FunctionType) -> Content:
        code = fn.__code__
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(fn.__defaults__ or ()), strict=False))
        defaults |= fn.__kwdefaults__ or {}
        parts: list[Any] = [{name: self._capture(value) for name, value in defaults.items()}]
        module = fn.__globals__.get("__name__")
        if not code.co_filename.startswith("<") and (library := release(module)):
            # The line tells lambdas apart, unless they share it.
            label = f"{module}.{code.co_qualname}:{code.co_firstlineno} of {library}"
            closure = dict.fromkeys(code.co_freevars, ABSENT) | closure_of(fn)
            return Content(label, (code, *parts, *map(self._capture, closure.values())))
        parts.append(self._attributes(vars(fn), captures=True))
        parts += map(self._variable, variables_of(fn))
        parts += (self._capture(value) for _, values in imports_of(fn) for value in values)
        if any(part is builtins.globals or part is builtins.eval for part in parts):
            parts.append(self._attributes(fn.__globals__, captures=True))
        return Content(summarise(code).digest, parts)

    def _class(self, cls: type) -> Content:
        if not cls.__flags__ & _HEAP_TYPE:
            return Content(f"{cls.__module__}.{cls.__qualname__} of {release(cls.__module__)}")
        members = {
            name: member
            for name, member in vars(cls).items()
            if type(member).__name__ not in ("member_descriptor", "_tuplegetter")
        }
        # The name counts: two empty classes differ to `isinstance`.
        parts = (cls.__name__, type(cls), cls.__bases__, self._attributes(members, captures=True))
        return Content("class", parts)

    def _instance(self, obj: Any) -> Content:
        """An object's attributes, and whatever else `copy` would rebuild it from."""
        kind = type(obj)
        state = getattr(obj, "__dict__", {})
        if kind is object:
            name = sentinel_name(obj)
            return Content(name) if name else self._opaque(obj)
        is_data = dataclasses.is_dataclass(kind) and not callable(obj)
        slots = any(getattr(base, "__slots__", ()) for base in kind.__mro__)
        if is_kernel(kind) or (is_data and not slots and kind.__new__ is object.__new__):
            self._records.add(kind)
            return _record(obj)
        attributes = self._attributes(state, captures=callable(obj))
        reduce = copyreg.dispatch_table.get(kind)
        reduced: Any = reduce(obj) if reduce else obj.__reduce_ex__(4)
        if isinstance(reduced, str):
            if "__wrapped__" in state:
                return Content("wrapper", (kind, attributes))
            library = holder(obj, reduced)
            return Content(f"{reduced} of {library}", (kind,)) if library else self._opaque(obj)
        make, arguments, saved, items, pairs = (*reduced, None, None, None)[:5]
        if isinstance(saved, dict) and saved.keys() == state.keys():
            saved = None
        elif _has_own_pickling(kind) and release(kind.__module__):
            attributes = ABSENT  # The library knows which of its attributes matter.
        rest = (saved, list(items or ()), list(pairs or ()))
        return Content("instance", (kind, attributes, make, arguments, *rest))


def captured_arrays(fn: Any, seen: dict[int, Any]) -> list[Any]:
    """The arrays that `fn` holds on to, apart from those of classes and of whole modules.

    Objects in `seen`, by id, are skipped, and those that are met are added to it.
    """
    reader, arrays = ContentReader(EXACT.portable), []

    def visit(obj: Any, depth: int) -> Sequence[Any] | None:
        if id(obj) in seen or isinstance(obj, int | float | str | bytes | type | ModuleType | None):
            return None
        seen[id(obj)] = obj
        if is_array(obj):
            arrays.append(obj)
        return None if isinstance(obj, np.ndarray | jax.Array) else reader.read(obj).parts

    walk(fn, visit)
    return arrays


def _has_own_pickling(kind: type) -> bool:
    return kind.__reduce__ is not object.__reduce__ or kind.__getstate__ is not object.__getstate__


def _record(obj: Any) -> Content:
    """The short way, for the dataclasses and kernels that a large graph is made of."""
    if is_kernel(type(obj)):
        return Content(f"kernel {obj.differentiable} {obj.host} {obj.cache}", (obj.fn,))
    state = obj.__dict__
    return Content("record " + " ".join(state), (type(obj), *state.values()))


def _array(array: Any) -> Content:
    label = f"{array.dtype!r}{array.shape}"
    if isinstance(array, jax.Array):
        label += f" jax, weak={jax.typeof(array).weak_type}"
    elif array.dtype.hasobject:
        return Content(label, (array.tolist(),))
    return Content(label + digest_bytes(without_key_type(array)))


def _by_type(obj: Any) -> Content:
    return Content("opaque", (type(obj),))


_identities: dict[int, tuple[Any, Content]] = {}


def _identity(obj: Any) -> Content:
    """Content that no other object has, in this process or another, even after `obj` has died."""
    key = id(obj)
    if key not in _identities:
        try:
            anchor: Any = weakref.ref(obj, lambda _, forget=_identities.pop: forget(key, None))  # type: ignore[misc]
        except TypeError:
            anchor = obj
        _identities.setdefault(key, (anchor, Content(uuid.uuid4().hex)))
    return _identities[key][1]
