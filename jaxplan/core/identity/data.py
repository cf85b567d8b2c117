"""The journal's policy: whether a resumed run has the same data as before.

Unlike a fingerprint, a digest holds no library's version, and knows a record's class by its name
alone. Journals of store format 1 hold digests, so their spelling must not change. `by_name`,
`by_code` and `by_content` say how much counts of what is not plain data.
"""

import dataclasses
import enum
import numbers
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from pathlib import PurePath
from typing import Any
from uuid import UUID

import jax
import numpy as np

from jaxplan.core.identity.arrays import digest_bytes, without_key_type
from jaxplan.core.identity.hasher import fingerprint
from jaxplan.core.identity.hashes import SIZE, content_hash
from jaxplan.core.identity.policies import CODE, CONSTANTS, SETTINGS
from jaxplan.core.identity.walk import walk
from jaxplan.core.values import function_name

_ATOMS = frozenset({type(None), bool, float, complex, str, bytes, range})
_MAX_DEPTH = 100
"""Containers are not entered beyond this depth, which also ends a cycle."""
_MAX_TOO_DEEP = 1000
"""After this many, none is entered a second time: cycles that branch would never end."""


def by_name(value: Any) -> str:
    """A function counts by its name, and any other object by that of its class."""
    return function_name(value) if callable(value) else type(value).__name__


def by_code(value: Any) -> str:
    """A function counts by its code, and any other object by the name of its class."""
    return fingerprint(value, policy=CODE) if callable(value) else by_name(value)


def by_content(value: Any) -> str:
    """A function counts by its code and constants, and any other object by what it holds."""
    return fingerprint(value, policy=(CONSTANTS if callable(value) else SETTINGS).portable)


def digest(value: Any, of_object: Callable[[Any], str] = by_name) -> str:
    """A hash of the data in `value`, the same in any process.

    `of_object` stands in for functions, and for objects that are not plain data.
    """
    stream = content_hash()
    arrays: dict[int, tuple[Any, str]] = {}  # Every child of a batch may be given the same one.
    too_deep = 0
    entered: dict[int, Any] = {}

    def visit(value: Any, depth: int) -> Sequence[Any] | None:
        nonlocal too_deep
        kind = type(value)
        parts: Any = ()
        if kind in _ATOMS:
            label = repr(value)
        elif kind is int:
            label = hex(value)
        elif isinstance(value, list | tuple):
            label, parts = kind.__name__, value
        elif isinstance(value, np.ndarray) and value.dtype.hasobject:
            label, parts = f"objects{value.shape}", value.ravel()
        elif isinstance(value, np.ndarray | np.generic | jax.Array):
            if id(value) not in arrays:
                arrays[id(value)] = value, _array_label(without_key_type(value))
            label = arrays[id(value)][1]
        elif kind.__module__.startswith("pandas") and kind.__name__ in ("DataFrame", "Series"):
            columns = [column for _, column in value.items()] if value.ndim == 2 else [value]
            label, parts = kind.__name__, list(map(np.asarray, (*value.axes, *columns)))
        elif isinstance(value, Mapping):
            label, parts = "dict", sorted(value.items(), key=lambda pair: repr(pair[0]))
        elif isinstance(value, set | frozenset):  # Its items count at any depth.
            label, parts, depth = "set", sorted(digest(item, of_object) for item in value), 0
        elif isinstance(value, PurePath | enum.Enum | str | numbers.Number | date | UUID):
            label = f"{kind.__name__} {value}"
        elif dataclasses.is_dataclass(kind):
            label = kind.__name__
            parts = [getattr(value, field.name, None) for field in dataclasses.fields(kind)]
        elif not jax.tree_util.all_leaves([value]):
            label, parts = kind.__name__, jax.tree.leaves(value)
        else:
            label = of_object(value)
        stream.update(b"%a%d" % (label, count := len(parts)))
        if not count or id(value) in entered:
            return None
        too_deep += depth >= _MAX_DEPTH
        if too_deep > _MAX_TOO_DEEP:
            entered[id(value)] = value
        return parts if depth < _MAX_DEPTH else None

    walk(value, visit)
    return stream.digest()[:SIZE].hex()


def _array_label(array: Any) -> str:
    return f"{array.dtype.type.__name__}{array.dtype.itemsize}{array.shape}{digest_bytes(array)}"
