"""What each kind of object consists of: a label, and the objects that it holds."""

import builtins
import collections
import copyreg
import dataclasses
import enum
import functools
import importlib
import importlib.util
import inspect
import os
import re
import uuid
import weakref
from collections.abc import Mapping, Sequence
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxplan.core.identity.arrays import digest_bytes
from jaxplan.core.identity.bytecode import Import, Read, Summary, summarise
from jaxplan.core.identity.captures import (
    ADDERS,
    Captured,
    assigned,
    is_code,
    is_constant,
    is_kernel,
)
from jaxplan.core.identity.libraries import holder, public_name, release, sentinel_name


class Content(NamedTuple):
    label: str
    parts: Sequence[Any] = ()
    ordered: bool = True


_ABSENT, _DATA = Content("absent"), Content("data")
_CONSOLE = ("print", "input")
"""Ray and Jupyter replace these built-ins in some processes, at times of their own choosing."""
_JIT = type(jax.jit(abs))
_is_plain_tree = re.compile(r"PyTreeDef(?:[*,:()\[\]{} ]|None|'\w*')*+").fullmatch
_HEAP_TYPE = 1 << 9
# Names, places, documentation and caches. `update_wrapper` copies `_jit_info` onto wrappers, and
# pydantic derives these from a model's fields and methods, with addresses in them.
NOTES = frozenset(
    """__module__ __name__ __qualname__ __doc__ __annotations__ __annotate__ __annotate_func__
    __annotations_cache__ __type_params__ __firstlineno__ __static_attributes__ __dict__ __weakref__
    __slotnames__ __orig_bases__ __orig_class__ __parameters__ __dataclass_params__ __signature__
    __file__ __cached__ __path__ __spec__ __loader__ __package__ __builtins__ __warningregistry__
    __pydantic_core_schema__ __pydantic_validator__ __pydantic_serializer__
    __pydantic_parent_namespace__ __pydantic_setattr_handlers__
    _abc_impl _jit_info""".split()  # noqa: SIM905
)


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


class Reader:
    def __init__(self, captured: Captured, opaque_by_type: bool) -> None:
        self._captured, self._takes_data = captured, captured in ("all", "read")
        self._opaque = _by_type if opaque_by_type else _identity
        self._summaries: dict[int, tuple[CodeType, Summary]] = {}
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
                return Content(self._summary(obj).digest)
            case weakref.ref():
                return Content("weak", (obj(),))
        if type(obj) is _JIT:
            state: Any = obj.__getstate__()
            return Content("jit", (state["fun"], state["static_argnums"]))
        return self._instance(obj)

    def _capture(self, value: Any) -> Any:
        """A value that code holds, or a placeholder if it does not count."""
        if self._takes_data or isinstance(value, Content) or is_code(value):
            return value
        return value if self._captured == "constants" and is_constant(value) else _DATA

    def _variable(self, read: Read, value: Any, written: set[str]) -> Any:
        """What a function reads by name. A function that its maker was handed is not its code."""
        if read.name in _CONSOLE and value is getattr(builtins, read.name):
            return Content(read.name)
        if self._captured == "all":
            return value
        is_log = isinstance(value, list | set | collections.deque) and ADDERS & {*read.attributes}
        if is_log or read.name in written:
            return _DATA
        if self._captured == "code" and not read.is_global and not read.attributes:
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
        names = sorted(state.keys() - NOTES)
        values = [self._capture(state[name]) if captures else state[name] for name in names]
        if not self._takes_data:  # Data may come and go, as well as change.
            names = [name for name, value in zip(names, values, strict=True) if value is not _DATA]
            values = [value for value in values if value is not _DATA]
        return Content(repr(names), values)

    def _summary(self, code: CodeType) -> Summary:
        if id(code) not in self._summaries:
            self._summaries[id(code)] = code, summarise(code)
        return self._summaries[id(code)][1]

    def _function(self, fn: FunctionType) -> Content:
        code = fn.__code__
        cells = dict(zip(code.co_freevars, map(cell_value, fn.__closure__ or ()), strict=True))
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(fn.__defaults__ or ()), strict=False))
        defaults |= fn.__kwdefaults__ or {}
        parts: list[Any] = [{name: self._capture(value) for name, value in defaults.items()}]
        module = fn.__globals__.get("__name__")
        if not code.co_filename.startswith("<") and (library := release(module)):
            # The line tells lambdas apart, unless they share it.
            label = f"{module}.{code.co_qualname}:{code.co_firstlineno} of {library}"
            return Content(label, (code, *parts, *map(self._capture, cells.values())))
        summary = self._summary(code)
        parts.append(self._attributes(vars(fn), captures=True))
        written = set() if self._captured == "all" else assigned(code)
        for read in summary.reads:
            parts.append(self._variable(read, resolve(read, fn.__globals__, cells), written))
        for statement in summary.imports:
            parts += map(self._capture, imported(statement, fn.__globals__.get("__package__")))
        if any(part is builtins.globals or part is builtins.eval for part in parts):
            parts.append(self._attributes(fn.__globals__, captures=True))
        return Content(summary.digest, parts)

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
        recipe: Any = reduce(obj) if reduce else obj.__reduce_ex__(4)
        if isinstance(recipe, str):
            if "__wrapped__" in state:
                return Content("wrapper", (kind, attributes))
            library = holder(obj, recipe)
            return Content(f"{recipe} of {library}", (kind,)) if library else self._opaque(obj)
        make, arguments, saved, items, pairs = (*recipe, None, None, None)[:5]
        if isinstance(saved, dict) and saved.keys() == state.keys():
            saved = None
        elif _has_own_recipe(kind) and release(kind.__module__):
            attributes = _ABSENT  # The library knows which of its attributes matter.
        rest = (saved, list(items or ()), list(pairs or ()))
        return Content("instance", (kind, attributes, make, arguments, *rest))


def _has_own_recipe(kind: type) -> bool:
    return kind.__reduce__ is not object.__reduce__ or kind.__getstate__ is not object.__getstate__


def _record(obj: Any) -> Content:
    """The short way, for the dataclasses and kernels that a large graph is made of."""
    if is_kernel(type(obj)):
        return Content(f"kernel {obj.differentiable} {obj.host} {obj.cache}", (obj.fn,))
    state = obj.__dict__
    return Content("record " + " ".join(state), (type(obj), *state.values()))


def cell_value(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def resolve(read: Read, scope: Mapping[str, Any], cells: Mapping[str, Any]) -> Any:
    """What `read` gives. Of a user's module, only the attribute that is taken counts."""
    if not read.is_global:
        value = cells[read.name]
    elif read.name == "__name__":
        return _ABSENT
    else:
        value = scope.get(read.name, vars(builtins).get(read.name, _ABSENT))
    for name in read.attributes:
        if not isinstance(value, ModuleType) or release(value.__name__):
            break
        value = getattr(value, name, _ABSENT)
    return value


def imported(statement: Import, package: str | None) -> list[Any]:
    """What an import inside a function gives. A user's module is imported to see that."""
    try:
        name = importlib.util.resolve_name(statement.module, package)
        if library := release(name):
            return [Content(library)]
        module = builtins.__import__(name, fromlist=statement.names)
    except ImportError:
        return [_ABSENT]
    return [getattr(module, item, _ABSENT) for item in statement.names] or [module]


def _array(array: Any) -> Content:
    label = f"{array.dtype!r}{array.shape}"
    if isinstance(array, jax.Array):
        label += f" jax, weak={jax.typeof(array).weak_type}"
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            with jax.ensure_compile_time_eval():
                array = jax.random.key_data(array)
    elif array.dtype.hasobject:
        return Content(label, (array.tolist(),))
    return Content(label + digest_bytes(array))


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
