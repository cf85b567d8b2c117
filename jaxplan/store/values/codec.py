"""Values as checksummed JSON, exactly and without pickle.

None, booleans, strings and ordinary numbers are themselves. Any other value is a list that starts
with a tag. Reading imports nothing and runs no stored code.
"""

import collections
import enum
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxplan.core.codec import tags
from jaxplan.core.codec.arrays import to_device
from jaxplan.core.errors import StoreError
from jaxplan.core.identity.libraries import loaded
from jaxplan.core.values import describe
from jaxplan.core.words import Word
from jaxplan.store.files.disk import with_checksum, without_checksum
from jaxplan.store.files.failures import damaged
from jaxplan.store.values import arrays
from jaxplan.store.values.statics import description, difference, static_parts

MAX_DEPTH = 100
"""How deeply a stored value may nest."""
_WIDE = 10
"""An array with two axes this long is taken for weights. A trajectory or a history has only one."""
_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Unstorable(StoreError):
    """A value has no stored form. The store itself is sound."""


class Codec:
    """Encodes values for the store in `folder`. It has no state, so threads may share it."""

    _tags = tags.Tags(**tags.COMMON, list=tags.LIST, int=tags.BIG_INT, path=tags.PATH)

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def encode(self, value: Any, statics: bool = False) -> bytes:
        """`value` as a blob for a table. Its large arrays are on disk when this returns.

        A leaf that is not data, such as a function, is stored by name alone if it is inside an
        Equinox module or `statics` is set. Otherwise it is an error.
        """
        return with_checksum(self._dumps(self._form(value, statics, 0)).encode())

    def decode(self, blob: bytes, like: Any = None) -> Any:
        """The value again. A module is a dict of its fields, unless `like` gives its skeleton."""
        return self._value(self._parse(blob), like)

    def decode_item(self, blob: bytes, key: str, like: Any = None) -> Any:
        """One item of an encoded dict, without reading the arrays of the others."""
        return self._value(dict(self._parse(blob)[1:])[key], like)

    def outline(self, blob: bytes, weights: bool = True) -> Any:
        """The value in dicts, lists and scalars, with each large array as its file's path.

        Without `weights`, the value is a dict, and keeps only the arrays that are its own items.
        Of those, a wide matrix becomes its shape, as in `<64x64 array>`.
        """
        form = self._parse(blob)
        return self._outline(form if weights else _without_weights(form, keeps_arrays=True))

    def is_intact(self, blob: bytes) -> bool:
        """Whether the blob, and every file that it cites, matches its checksum."""
        try:
            form = self._parse(blob)
            if b",null," in blob:  # Only then can it cite a file.
                self._value(form, None)
        except StoreError:
            return False
        return True

    def _parse(self, blob: bytes) -> Any:
        if not isinstance(blob, bytes) or (text := without_checksum(blob)) is None:
            raise damaged(self.folder, "a value does not match its checksum")
        return self._loads(text.decode())

    def _dumps(self, form: Any) -> str:
        return _dumps(form)

    def _loads(self, text: str) -> Any:
        return json.loads(text)

    def _form(self, value: Any, statics: bool, depth: int) -> Any:
        kind = type(value)
        if value is None or kind is str or kind is bool:
            return value
        if (kind is float and math.isfinite(value)) or (kind is int and value.bit_length() <= 64):
            return value
        if kind is Word:
            return str(value)
        name = self._tags.by_class.get(kind)
        if name is None and _is_array(value):
            return ["array", *arrays.save(self.folder, value)]
        if depth > MAX_DEPTH and kind not in (int, float):
            raise Unstorable(
                f"cannot store a value that nests more than {MAX_DEPTH} deep, or holds itself.",
                "Flatten it.",
            )

        def form(item: Any, statics: bool = statics) -> Any:
            return self._form(item, statics, depth + 1)

        if (name := name or self._tags.name_for(value)) is None:
            return self._object_form(value, statics, form)
        tag = self._tags[name]
        parts = tag.split(value)
        if tag.layout == "pairs":
            return [name, *[[form(key), form(item)] for key, item in parts]]
        return [name, parts] if tag.layout == "text" else [name, *map(form, parts)]

    def _object_form(self, value: Any, statics: bool, form: Callable[..., Any]) -> Any:
        kind = type(value)
        origin = f"{kind.__module__}:{kind.__qualname__}"
        if isinstance(value, enum.Enum):
            return ["enum", origin, form(value.value)]
        if tags.is_namedtuple(kind):
            fields = zip(kind._fields, map(form, value), strict=True)
            return ["namedtuple", origin, *map(list, fields)]
        if not jax.tree_util.all_leaves([value]):
            children, treedef = _fields(value)
            node = ["node", origin, *([key, form(item, True)] for key, item in children)]
            parts = static_parts(value, dict(children), treedef)
            return ["with", node, parts] if parts else node
        if statics:
            return ["static", _static_name(value), *description(value)]
        raise unstorable(value)

    def _value(self, form: Any, like: Any) -> Any:
        if type(form) is not list:
            if callable(like):  # A function's place, which the stored value has left empty.
                raise _unlike(repr(form), description(like)[0])
            return form
        name, *rest = form
        if name == "array":
            return self._array(arrays.StoredArray(*rest), like)
        if (tag := self._tags.get(name)) is None:
            return self._object(form, like)
        if tag.layout == "text":
            return tag.join(*rest)
        if tag.layout == "pairs":
            likes = like if isinstance(like, dict) else {}
            pairs = ((self._value(key, None), item) for key, item in rest)
            return tag.join([(key, self._value(item, likes.get(key))) for key, item in pairs])
        if tag.length is None and isinstance(like, list | tuple):
            if len(like) != len(rest):
                raise _unlike(f"{len(rest)} items", f"{len(like)}")
            return tag.join(map(self._value, rest, like))
        parts = [self._value(item, None) for item in rest]
        if tag.layout == "instance" and not tag.fits(parts[0]):
            raise undefined(rest[0])
        return tag.join(parts)

    def _object(self, form: list[Any], like: Any) -> Any:
        match form:
            case ["static", name, *stored]:
                if like is None:
                    return name
                given = description(like) if stored else [_static_name(like)]
                if found := difference(stored or [name], given):
                    raise _unlike(*found)
                return like
            case ["with", node, parts]:
                value = self._object(node, like)
                if like is not None:
                    children, treedef = _fields(like)
                    own = static_parts(like, dict(children), treedef)
                    for name in sorted(parts.keys() & own.keys()):
                        if found := difference(parts[name], own[name]):
                            raise _unlike(f"{name} = {found[0]}", found[1])
                return value
            case ["enum", origin, item]:
                kind, value = loaded(origin), self._value(item, None)
                return kind(value) if isinstance(kind, enum.EnumType) else value
            case ["namedtuple" | "node" as tag, origin, *fields]:
                return self._record(tag, origin, dict(fields), like)
        raise StoreError(f"a stored value is of unknown kind {form[0]!r}.", "Upgrade jaxplan.")

    def _array(self, stored: arrays.StoredArray, like: Any) -> Any:
        array = arrays.load(self.folder, stored)
        if getattr(like, "shape", array.shape) != array.shape:
            raise _unlike(describe(array), describe(like))
        on_device = isinstance(like, jax.Array | jax.ShapeDtypeStruct)
        return to_device(array) if on_device else array

    def _record(self, tag: str, origin: str, fields: dict[str, Any], like: Any) -> Any:
        name = origin.replace(":", ".").rpartition(".")[2]
        if like is not None:
            likes, treedef = _fields(like)
            is_other_class = tag == "node" and type(like).__name__ != name
            if is_other_class or [key for key, _ in likes] != list(fields):
                raise _unlike(f"a {name} with fields {list(fields)}", describe(like))
            return treedef.unflatten([self._value(fields[key], item) for key, item in likes])
        values = {key: self._value(item, None) for key, item in fields.items()}
        if tag == "node":
            return values
        kind = loaded(origin)
        if not tags.is_namedtuple(kind) or kind._fields != tuple(fields):
            make: Any = collections.namedtuple
            kind = make(name, fields, rename=True)
        return kind._make(values.values())

    def _outline(self, form: Any) -> Any:
        match form:
            case ["array", *rest]:
                stored = arrays.StoredArray(*rest)
                if stored.checksum is not None:
                    return arrays.path(self.folder, stored.checksum)
                return arrays.load_numpy(self.folder, stored).tolist()
            case ["dict" | "OrderedDict", *pairs] | ["namedtuple" | "node", _, *pairs]:
                return {str(self._value(key, None)): self._outline(item) for key, item in pairs}
            case ["list" | "tuple" | "set" | "frozenset", *items]:
                return [self._outline(item) for item in items]
            case ["enum", _, item] | ["with", item, _]:
                return self._outline(item)
        return self._value(form, None)


def _without_weights(form: list[Any], keeps_arrays: bool = False) -> list[Any]:
    """A dict or named tuple loses only its arrays. A module or list that has one goes whole."""
    start = 2 if form[0] == "namedtuple" else 1
    kept = form[:start]
    for key, item in form[start:]:
        if not _has_array(item):
            kept.append([key, item])
        elif keeps_arrays and item[0] == "array":
            kept.append([key, _shape_text(arrays.StoredArray(*item[1:])) or item])
        elif item[0] in ("dict", "OrderedDict", "namedtuple"):
            rest = _without_weights(item)
            kept += [[key, rest]] if type(rest[-1]) is list else []
    return kept


def _shape_text(stored: arrays.StoredArray) -> str | None:
    """None for an array that is narrow, or has a file whose path can stand for it."""
    if stored.checksum is not None or sum(length >= _WIDE for length in stored.shape) < 2:
        return None
    return f"<{'x'.join(map(str, stored.shape))} array>"


def _has_array(form: Any) -> bool:
    """Whether a stored value holds an array that is not a scalar."""
    match form:
        case ["array", _, _, shape, *_]:
            return bool(shape)
        case ["dict" | "OrderedDict", *pairs] | ["namedtuple" | "node", _, *pairs]:
            return any(_has_array(item) for _, item in pairs)
        case ["list" | "tuple", *items]:
            return any(map(_has_array, items))
        case ["with", item, _]:
            return _has_array(item)
    return False


def unstorable(value: Any) -> Unstorable:
    return Unstorable(
        f"cannot store {describe(value)}, of type {type(value).__name__}.",
        "Use arrays, numbers and strings, in lists, tuples, dicts or Equinox modules.",
    )


def undefined(reference: Any) -> StoreError:
    return StoreError(
        f"cannot rebuild a recorded value: {reference!r} is not defined in this process.",
        "Import or define it as it was, before resuming.",
    )


def _static_name(value: Any) -> str:
    return f"<{getattr(value, '__name__', type(value).__name__)}>"


def _is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        plain = not value.dtype.hasobject and value.dtype.names is None
        return plain and not hasattr(value, "mask")
    return isinstance(value, jax.Array)


def _fields(node: Any) -> tuple[list[tuple[str, Any]], Any]:
    """The children of one pytree node, by name, and the treedef that they fill."""
    pairs, treedef = jax.tree.flatten_with_path(node, is_leaf=lambda item: item is not node)
    return [(jax.tree_util.keystr(path, simple=True), item) for path, item in pairs], treedef


def _unlike(stored: str, given: str) -> StoreError:
    return StoreError(
        f"the stored value has {stored} where like= has {given}.",
        "Build the skeleton with the settings that the value was made with.",
    )
