"""Pickles that carry users' own code to a process that cannot import it, and bring it back.

Libraries go by name. Users' functions, classes and modules go by value, with the globals that they
use. A reply refers to them by number, so the caller gets its own objects back and not copies.
"""

import dataclasses
import functools
import inspect
import io
import pickle
import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any, Generic

import equinox as eqx
import jax
from ray import cloudpickle

from jaxplan.cluster.modules import Needs, partial_module
from jaxplan.core.identity.libraries import release
from jaxplan.core.values import flatten
from jaxplan.graph.names import ByName, import_name

_FIELD_OPTIONS = "default", "default_factory", "init", "repr", "compare", "kw_only"
_MADE_WITH_A_CLASS = {
    "__dict__",
    "__weakref__",
    "_abc_impl",
    "__dataclass_fields__",
    "__annotations__",
    "__annotate_func__",
    "__orig_bases__",
}
_JIT: Any = type(jax.jit(abs))
_registering = threading.Lock()


def pack(value: Any, known: Sequence[Any] = (), by_value: bool = True) -> tuple[bytes, list[Any]]:
    """`value` as bytes, and the code in it. The reader has its own copy of `known` already."""
    needs = Needs()
    while True:  # What is sent of a module may name more of it, or another module.
        file = io.BytesIO()
        pickler = _Pickler(file, known, by_value, needs)
        pickler.dump((value, pickler.code))  # The list fills while `value` is written.
        if needs.are_met():
            return file.getvalue(), pickler.code


def unpack(data: bytes, known: Sequence[Any] = ()) -> tuple[Any, list[Any]]:
    """The value, and this process's copy of the code that `pack` returned."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return known[number]

    return Unpickler(io.BytesIO(data)).load()


class _Pickler(cloudpickle.Pickler):
    def __init__(
        self, file: io.BytesIO, known: Sequence[Any], by_value: bool, needs: Needs
    ) -> None:
        super().__init__(file)
        self._needs = needs
        self.code: list[Any] = []
        self._numbers = {id(obj): number for number, obj in enumerate(known)}
        self._by_value, self._release = by_value, functools.cache(release)

    def persistent_id(self, obj: Any) -> int | None:
        if type(obj) is str:
            self._needs.note_text(obj)
        return self._numbers.get(id(obj))

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Exception):
            return _reduce_error(obj)
        if isinstance(obj, types.ModuleType):
            self.code.append(obj)
            if not self._is_sent(obj.__name__):
                return super().reducer_override(obj)
            return partial_module, (obj.__name__,), self._needs.part_of(obj)
        if not callable(obj):
            return self._reduce_sentinel(obj)
        self.code.append(obj)
        home = getattr(obj, "__module__", None)
        if isinstance(obj, type):
            return self._reduce_class(obj)
        if isinstance(obj, types.FunctionType):
            if self._is_sent(home):
                self._needs.note_function(obj)
            return self._reduce_code(obj)
        if self._is_sent(home) and isinstance(obj, functools._lru_cache_wrapper):
            return functools.lru_cache, (obj.__wrapped__,)
        # A library's jitted function or custom rule would otherwise be copied.
        if hasattr(obj, "__wrapped__") and self._release(home) and (name := import_name(obj)):
            return ByName(name).__reduce__()
        if type(obj) is _JIT and hasattr(obj, "__wrapped__"):
            make, args, state, *_ = obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
            return make, args, (state, obj.__wrapped__), None, None, _fill_jit
        return NotImplemented

    def _is_sent(self, module: Any) -> bool:
        if not (self._by_value and isinstance(module, str)):
            return False
        file = getattr(sys.modules.get(module), "__file__", None) or ".py"
        return file.endswith(".py") and not self._release(module)

    def _reduce_sentinel(self, obj: Any) -> Any:
        """A library's stateless global is known by identity. Equinox has one in every treedef."""
        home = type(obj).__module__
        if getattr(obj, "__dict__", None) == {} and self._release(home):
            for name, item in list(getattr(sys.modules.get(home), "__dict__", {}).items()):
                if item is obj:
                    return ByName(f"{home}:{name}").__reduce__()
        return NotImplemented

    def _reduce_code(self, obj: Any) -> Any:
        module = sys.modules.get(obj.__module__)
        if module is None or not self._is_sent(obj.__module__):
            return super().reducer_override(obj)
        with _registering:  # The registry is the whole process's, so it is left as it was.
            if module.__name__ in cloudpickle.list_registry_pickle_by_value():
                return super().reducer_override(obj)
            cloudpickle.register_pickle_by_value(module)
            try:
                return super().reducer_override(obj)
            finally:
                cloudpickle.unregister_pickle_by_value(module)

    def _reduce_class(self, cls: type) -> Any:
        """cloudpickle makes an empty class and then fills it, which leaves JAX none the wiser."""
        reduced = self._reduce_code(cls)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        if issubclass(cls, eqx.Module):
            return _reduce_module_class(cls)
        if issubclass(cls, tuple) or not jax.tree_util.is_tree_node(cls):
            return reduced
        *start, state, _, _, fill = reduced
        return *start, (fill, state, _registration(cls)), None, None, _fill_and_register


def _fill_jit(jitted: Any, parts: tuple[Any, Any]) -> None:
    """JAX's own pickle drops the name of the function inside, by which its variables are found."""
    state, function = parts
    jitted.__setstate__(state)
    functools.update_wrapper(jitted, function, updated=())


def _reduce_error(error: Exception) -> Any:
    """With its cause, and without calling a constructor that may take other arguments."""
    args = error.__reduce__()[1] if isinstance(error, OSError) else error.args
    state = vars(error) | {"args": error.args, "__cause__": error.__cause__}
    return _blank_error, (type(error), args), state, None, None, _set_state


def _blank_error(kind: type[Exception], args: tuple[Any, ...]) -> Exception:
    return kind.__new__(kind, *args)


def _set_state(obj: Any, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(obj, name, value)


def _reduce_module_class(cls: Any) -> Any:
    """Equinox reads a class's fields, and whether it has an `__init__`, as the class is made."""
    own = inspect.get_annotations(cls)
    fields = {field.name: _options(field) for field in dataclasses.fields(cls) if field.name in own}
    state = {name: item for name, item in vars(cls).items() if name not in _MADE_WITH_A_CLASS}
    bases = tuple(base for base in cls.__bases__ if base is not Generic)
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    has_init = "__init__" in state and not cls.__dataclass_params__.init
    args = type(cls), cls.__name__, bases, names, fields, has_init
    return _module_class, args, state, None, None, _set_state


def _options(field: dataclasses.Field[Any]) -> dict[str, Any]:
    given = {name: getattr(field, name) for name in _FIELD_OPTIONS}
    options = {name: value for name, value in given.items() if value is not dataclasses.MISSING}
    return options | {"metadata": dict(field.metadata)}


def _module_class(
    meta: type, name: str, bases: Any, names: dict[str, Any], fields: Any, has_init: bool
) -> type:
    names |= {field: dataclasses.field(**options) for field, options in fields.items()}
    names |= {"__init__": lambda self: None} if has_init else {}
    return meta(name, bases, names | {"__annotations__": dict.fromkeys(fields, Any)})


def _registration(cls: Any) -> Callable[[type], object]:
    """How `cls` became a pytree, as far as that can be told from outside."""
    if hasattr(cls, "tree_flatten_with_keys"):
        return jax.tree_util.register_pytree_with_keys_class
    if hasattr(cls, "tree_flatten"):
        return jax.tree_util.register_pytree_node_class
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls) if field.init]
        probe = object.__new__(cls)  # type: ignore[arg-type]
        for name in names:
            object.__setattr__(probe, name, name)
        data, treedef = flatten(probe)
        meta = treedef.node_data()[1]
        if isinstance(meta, tuple) and sorted([*data, *meta]) == sorted(names):
            register = jax.tree_util.register_dataclass
            return functools.partial(register, data_fields=data, meta_fields=list(meta))
    raise pickle.PicklingError(
        f"JAX does not tell how the pytree class {cls.__name__} is flattened. Register it with "
        "register_pytree_node_class or register_dataclass, or make it an Equinox module"
    )


def _fill_and_register(cls: type, parts: tuple[Any, Any, Callable[[type], object]]) -> None:
    fill, state, register = parts
    fill(cls, state)
    if not jax.tree_util.is_tree_node(cls):
        register(cls)
