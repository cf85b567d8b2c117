"""Telling whether a resumed run has the same values as before."""

import dataclasses
import enum
import hashlib
import numbers
from collections.abc import Callable, Mapping
from datetime import date
from pathlib import PurePath
from typing import Any
from uuid import UUID

import jax
import numpy as np

from jaxplan.core.host import is_key
from jaxplan.core.identity import Hasher
from jaxplan.core.identity.arrays import digest_bytes
from jaxplan.core.values import function_name

_ATOMS = frozenset({type(None), bool, float, complex, str, bytes, range})
_MAX_DEPTH = 100


def by_name(value: Any) -> str:
    return function_name(value) if callable(value) else type(value).__name__


def by_code(value: Any) -> str:
    return Hasher("code")(value) if callable(value) else by_name(value)


def by_content(value: Any) -> str:
    """What cannot be seen into, such as a connection, still counts by its class."""
    return Hasher("constants" if callable(value) else "read", opaque_by_type=True)(value)


def digest(value: Any, of_object: Callable[[Any], str] = by_name) -> str:
    """A hash of the data in `value`, the same in any process.

    `of_object` stands in for functions, and for objects that are not plain data.
    """
    hasher = hashlib.sha256()
    arrays: dict[int, tuple[Any, str]] = {}  # Every child of a batch may be given the same one.

    def add(label: str, items: Any = (), depth: int = 0) -> None:
        hasher.update(b"%a%d" % (label, len(items)))
        for item in items if depth < _MAX_DEPTH else ():
            visit(item, depth + 1)

    def visit(value: Any, depth: int) -> None:
        kind = type(value)
        if kind in _ATOMS:
            add(repr(value))
        elif kind is int:
            add(hex(value))
        elif isinstance(value, list | tuple):
            add(kind.__name__, value, depth)
        elif isinstance(value, np.ndarray) and value.dtype.hasobject:
            add(f"objects{value.shape}", value.ravel(), depth)
        elif isinstance(value, np.ndarray | np.generic | jax.Array):
            if id(value) not in arrays:
                arrays[id(value)] = value, _array(value)
            add(arrays[id(value)][1])
        elif kind.__module__.startswith("pandas") and kind.__name__ in ("DataFrame", "Series"):
            columns = [column for _, column in value.items()] if value.ndim == 2 else [value]
            add(kind.__name__, list(map(np.asarray, (*value.axes, *columns))), depth)
        elif isinstance(value, Mapping):
            add("dict", sorted(value.items(), key=lambda pair: repr(pair[0])), depth)
        elif isinstance(value, set | frozenset):
            add("set", sorted(digest(item, of_object) for item in value))
        elif isinstance(value, PurePath | enum.Enum | str | numbers.Number | date | UUID):
            add(f"{kind.__name__} {value}")
        elif dataclasses.is_dataclass(kind):
            fields = [getattr(value, field.name, None) for field in dataclasses.fields(kind)]
            add(kind.__name__, fields, depth)
        elif not jax.tree_util.all_leaves([value]):
            add(kind.__name__, jax.tree.leaves(value), depth)
        else:
            add(of_object(value))

    visit(value, 0)
    return hasher.hexdigest()[:32]


def _array(value: Any) -> str:
    array = np.asarray(jax.random.key_data(value)) if is_key(value) else value
    return f"{array.dtype.type.__name__}{array.itemsize}{array.shape}{digest_bytes(array)}"
