"""Literals as JSON. Anything that JSON lacks is an object with one key, which names its kind."""

import base64
import dataclasses
import enum
import functools
import math
import pkgutil
import reprlib
import struct
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.core.errors import GraphError, JaxplanError
from jaxplan.core.narrowing import as_declared, needs_x64
from jaxplan.core.values import is_array, weaken
from jaxplan.graph.codec.document import Part
from jaxplan.graph.kernels import Kernel
from jaxplan.graph.names import import_name
from jaxplan.graph.template import Access, Static, Template, Traced, Use

MAX_DEPTH = 48
"""How deeply one value may nest."""

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS = {"dict": dict, "OrderedDict": OrderedDict}


class Writer:
    """Encodes the values of one node, input or output, which its errors name."""

    def __init__(self, owner: str, what: str = "node") -> None:
        self._owner, self._what = owner, what

    def template(self, template: Template) -> Any:
        return self.value(template.tree())

    def value(self, value: Any, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise self._refuse(f"a value that nests more than {MAX_DEPTH} deep", "Flatten it.")
        kind, form = type(value), functools.partial(self.value, depth=depth + 1)
        if value is None or kind in (str, bool, int) or (kind is float and math.isfinite(value)):
            return value
        if kind is list:
            return list(map(form, value))
        if _COLLECTIONS.get(kind.__name__) is kind:
            items = list(map(form, value))
            return {kind.__name__: items if kind is tuple else sorted(items, key=repr)}
        if _MAPPINGS.get(kind.__name__) is kind:
            return {type(value).__name__: [[form(key), form(item)] for key, item in value.items()]}
        if is_array(value) and not hasattr(value, "mask"):
            return {"array": self._array(value)}
        match value:
            case Use(node, path):
                return {"ref": [node, *([step.kind, form(step.key)] for step in path)]}
            case Traced():
                return {"traced": form(value.value)}
            case Static():
                return self.value(value.value, depth)
            case enum.Enum():
                return {"enum": [self._name(kind), form(value.value)]}
            case Kernel():
                return self._kernel(value, form)
            case np.dtype():
                return {"dtype64" if needs_x64(value) else "dtype": self._dtype(value)}
            case slice():
                return {"slice": form([value.start, value.stop, value.step])}
            case tuple() if hasattr(kind, "_fields"):
                return {"namedtuple": [self._name(kind), form(list(value))]}
        if kind is float:
            return {"float": struct.pack(">d", value).hex()}
        if kind is complex:
            return {"complex": form([value.real, value.imag])}
        if kind is bytes:
            return {"bytes": value.hex()}
        if kind is functools.partial:
            return {"partial": form([value.func, value.args, value.keywords])}
        if value is Ellipsis:
            return {"import": "builtins:Ellipsis"}
        if (name := import_name(value)) is not None:
            return {"import": name}
        if _is_record(value):
            return {"dataclass": [self._name(kind), form(vars(value))]}
        if not jax.tree_util.all_leaves([value]):
            children, aux = jax.tree_util.flatten_one_level(value)
            return {"pytree": [self._name(kind), form(aux), form(list(children))]}
        return {"import": self._name(value)}

    def _kernel(self, kernel: Kernel, form: Callable[[Any], Any]) -> Any:
        """A name does not give the old values of variables that have changed, so they go too."""

        def function(fn: Any) -> Any:
            name = import_name(fn, lambda k: k.written if isinstance(k, Kernel) else k)
            return {"import": name} if name else form(fn)

        marks = [kernel.name, kernel.differentiable, kernel.host, kernel.cache]
        written, (given, rebound) = {"kernel": [function(kernel.written), *marks]}, kernel.binding()
        if not rebound:
            return written
        variables = [[function(fn), name, form(value)] for fn, name, value in rebound]
        return {"bound": [written, form(list(given)), variables]}

    def _name(self, obj: Any) -> str:
        if (name := import_name(obj)) is None:
            shown = getattr(obj, "__qualname__", None) or reprlib.repr(obj)
            raise self._refuse(
                f"{shown}, which cannot be imported",
                "Define it at the top of a module. Register a lambda or a closure, and call it by "
                "that name.",
            )
        return name

    def _refuse(self, what: str, fix: str) -> GraphError:
        message = f"{self._what} {self._owner!r} cannot be written as JSON: it holds {what}."
        return GraphError(message, fix, self._owner)

    def _dtype(self, dtype: np.dtype) -> str:
        if dtype.kind in "OUS" or dtype.names is not None:
            raise self._refuse(f"the dtype {dtype}", "Use a numeric dtype.")
        return dtype.name

    def _array(self, value: Any) -> list[Any]:
        kind = "scalar" if isinstance(value, np.generic) else "numpy"
        if isinstance(value, jax.core.Tracer):
            raise self._refuse("a tracer", "Write the graph outside JAX's transformations.")
        if isinstance(value, jax.Array):
            kind = "weak" if jax.typeof(value).weak_type else "jax"
            if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
                kind, value = str(jax.random.key_impl(value)), jax.random.key_data(value)
        dtype = self._dtype(value.dtype)
        data = base64.b64encode(np.asarray(value, dtype).tobytes()).decode()
        return [kind, dtype, list(value.shape), data]


def _is_record(value: Any) -> bool:
    """Whether `value` is a dataclass, such as an Equinox module, with its state in `__dict__`."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return False
    return {field.name for field in dataclasses.fields(value)} <= getattr(
        value, "__dict__", {}
    ).keys()


def read_template(part: Part) -> Template:
    tree = read_value(part, leaves=True)
    try:
        leaves, treedef = jax.tree.flatten(tree)
    except Exception as error:  # A pytree's own class does the flattening.
        raise part.error(f"this is not a pytree: {error}") from error
    return Template(treedef, tuple(x if isinstance(x, Use | Traced) else Static(x) for x in leaves))


def read_value(part: Part, depth: int = 0, leaves: bool = False) -> Any:
    """With `leaves`, the value may hold refs and traced literals."""
    if depth > MAX_DEPTH:
        raise part.error(f"the value nests more than {MAX_DEPTH} deep", "Flatten it.")
    read = functools.partial(read_value, depth=depth + 1, leaves=leaves)
    if isinstance(part.data, list):
        return list(map(read, part.items()))
    if not isinstance(part.data, dict):
        return part.data
    if len(part.data) != 1:
        raise part.expected("an object with one key, naming a kind of value")
    (tag,) = part.data
    Part(tag, part.place).choice(*_TAGS, *("ref", "traced") * leaves)
    content = part.field(tag)
    try:
        return _read_tagged(tag, content, read)
    except JaxplanError as error:
        if str(error).startswith("at "):
            raise
        raise content.error(str(error).partition("\n")[0].rstrip(".")) from error
    except Exception as error:  # Importing runs a module's own code.
        problem = f"cannot make {reprlib.repr(content.data)}: {type(error).__name__}: {error}"
        raise content.error(
            problem, "Check the text, and that its code can be imported."
        ) from error


_TAGS = (
    *_COLLECTIONS,
    *_MAPPINGS,
    *"array bytes complex dataclass dtype enum float import kernel namedtuple partial".split(),  # noqa: SIM905
    *("bound", "dtype64", "pytree", "slice"),
)


def _read_tagged(tag: str, part: Part, read: Callable[[Part], Any]) -> Any:
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](map(read, part.items()))
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](tuple(map(read, pair.items(2))) for pair in part.items())
    match tag:
        case "ref":
            node, *steps = part.items()
            pairs = (step.items(2) for step in steps)
            path = (
                Access(kind.choice("item", "field", "unpack"), read(key)) for kind, key in pairs
            )
            return Use(node.of(str), tuple(path))
        case "traced":
            if not (is_array(value := read(part)) or isinstance(value, int | float | complex)):
                raise part.expected("a number or an array")
            return Traced(value)
        case "array":
            return _read_array(*part.items(4))
        case "float":
            return struct.unpack(">d", bytes.fromhex(part.of(str)))[0]
        case "complex":
            return complex(*map(read, part.items(2)))
        case "bytes":
            return bytes.fromhex(part.of(str))
        case "dtype":
            return np.dtype(part.of(str))
        case "dtype64":
            return as_declared(part.of(str))
        case "slice":
            return slice(*map(read, part.items(3)))
        case "import":
            return pkgutil.resolve_name(part.of(str))
        case "partial":
            fn, args, keywords = map(read, part.items(3))
            return functools.partial(fn, *args, **keywords)
        case "kernel":
            fn, name, *marks = part.items(5)
            return Kernel(read(fn), name.name(), *(mark.of(bool) for mark in marks)).bound()
        case "bound":
            kernel, given, variables = map(read, part.items(3))
            rebound = [(getattr(fn, "written", fn), name, value) for fn, name, value in variables]
            return kernel.bound(given, rebound)
    name, *content = part.items(3 if tag == "pytree" else 2)
    return _instance(tag, pkgutil.resolve_name(name.of(str)), *map(read, content))


def _instance(tag: str, cls: Any, state: Any, children: Any = None) -> Any:
    if tag == "enum" and issubclass(cls, enum.Enum):
        return cls(state)
    if tag == "namedtuple" and issubclass(cls, tuple):
        return cls._make(state)  # type: ignore[attr-defined]
    if tag == "dataclass" and isinstance(cls, type) and dataclasses.is_dataclass(cls):
        record = object.__new__(cls)
        vars(record).update(state)
        if _is_record(record):
            return record
    if tag == "pytree":
        leaves = [jax.tree.structure(0)] * len(children)
        make: Any = jax.tree_util.PyTreeDef.from_node_data_and_children
        return make(jax.tree_util.default_registry, (cls, state), leaves).unflatten(children)
    raise TypeError(f"{cls!r} is not that kind of {tag}")


def _read_array(kind: Part, dtype: Part, shape: Part, data: Part) -> Any:
    raw = base64.b64decode(data.of(str), validate=True)
    array = np.frombuffer(raw, dtype.of(str)).reshape([n.count() for n in shape.items()]).copy()
    if not is_array(array):
        raise dtype.expected("a numeric dtype")
    if kind.of(str) in ("numpy", "scalar"):
        return array if kind.data == "numpy" else array[()]
    if kind.data == "weak":
        return weaken(jnp.asarray(array))
    with jax.enable_x64(True):
        stored = jnp.asarray(array)
    return stored if kind.data == "jax" else jax.random.wrap_key_data(stored, impl=kind.data)
