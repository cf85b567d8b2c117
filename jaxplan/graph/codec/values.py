"""Literals as JSON. Anything that JSON lacks is an object with one key, which names its kind."""

import base64
import dataclasses
import functools
import math
import pkgutil
import reprlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxplan.core.codec import tags
from jaxplan.core.codec.arrays import join_array, split_array
from jaxplan.core.errors import GraphError, JaxplanError
from jaxplan.core.narrowing import as_declared, needs_x64
from jaxplan.core.values import is_array
from jaxplan.graph.codec.document import Malformed, Part
from jaxplan.graph.kernels import Kernel
from jaxplan.graph.names import import_name
from jaxplan.graph.template import Access, Static, Template, Traced, Use

MAX_DEPTH = 48
"""How deeply one value may nest."""

_TAGS = tags.Tags(
    **tags.COMMON,
    slice=tags.SLICE,
    partial=tags.PARTIAL,
    enum=tags.ENUM,
    namedtuple=tags.NAMEDTUPLE,
)
_OWN_TAGS = "array", "bound", "dataclass", "dtype", "dtype64", "import", "kernel", "pytree"
"""Those that no store has: they import code, or know what a graph holds."""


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
        if (name := _TAGS.name_for(value)) is not None:
            return {name: self._parts(_TAGS[name], value, form)}
        if is_array(value) and not hasattr(value, "mask"):
            return {"array": self._array(value)}
        match value:
            case Use(node, path):
                return {"ref": [node, *([step.kind, form(step.key)] for step in path)]}
            case Traced():
                return {"traced": form(value.value)}
            case Static():
                return self.value(value.value, depth)
            case Kernel():
                return self._kernel(value, form)
            case np.dtype():
                return {"dtype64" if needs_x64(value) else "dtype": self._dtype(value)}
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

    def _parts(self, tag: tags.Tag, value: Any, form: Callable[[Any], Any]) -> Any:
        parts = tag.split(value)
        match tag.layout:
            case "items" if isinstance(value, set | frozenset):
                return sorted(map(form, parts), key=repr)
            case "items":
                return list(map(form, parts))
            case "pairs":
                return [[form(key), form(item)] for key, item in parts]
            case "instance":
                return [self._name(parts[0]), form(parts[1])]
        return parts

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
        if isinstance(value, jax.core.Tracer):
            raise self._refuse("a tracer", "Write the graph outside JAX's transformations.")
        kind, numbers = split_array(value)
        dtype = self._dtype(numbers.dtype)
        data = base64.b64encode(np.asarray(numbers, dtype).tobytes()).decode()
        return [kind, dtype, list(numbers.shape), data]


def _is_record(value: Any) -> bool:
    """Whether `value` is a dataclass, such as an Equinox module, with its state in `__dict__`."""
    is_dataclass, state = dataclasses.is_dataclass(type(value)), getattr(value, "__dict__", {})
    return is_dataclass and all(field.name in state for field in dataclasses.fields(value))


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
    Part(tag, part.place).choice(*_TAGS, *_OWN_TAGS, *("ref", "traced") * leaves)
    content = part.field(tag)
    try:
        return _read_tagged(tag, content, read)
    except Malformed:
        raise
    except JaxplanError as error:
        raise content.blamed_for(error) from error
    except Exception as error:  # Importing runs a module's own code.
        problem = f"cannot make {reprlib.repr(content.data)}: {type(error).__name__}: {error}"
        raise content.error(
            problem, "Check the text, and that its code can be imported."
        ) from error


def _read_parts(name: str, part: Part, read: Callable[[Part], Any]) -> Any:
    tag = _TAGS[name]
    match tag.layout:
        case "items":
            return map(read, part.items(tag.length))
        case "pairs":
            return (tuple(map(read, pair.items(2))) for pair in part.items())
        case "instance":
            origin, state = part.items(2)
            if not tag.fits(cls := pkgutil.resolve_name(origin.of(str))):
                raise TypeError(f"{cls!r} is not that kind of {name}")
            return cls, read(state)
    return part.of(str)


def _read_tagged(tag: str, part: Part, read: Callable[[Part], Any]) -> Any:
    if tag in _TAGS:
        return _TAGS[tag].join(_read_parts(tag, part, read))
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
        case "dtype":
            return np.dtype(part.of(str))
        case "dtype64":
            return as_declared(part.of(str))
        case "import":
            return pkgutil.resolve_name(part.of(str))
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
    return join_array(kind.of(str), array)
