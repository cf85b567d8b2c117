"""Pytrees whose leaves are other nodes' values, or literals."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxplan.core.errors import KernelExecutionFailed
from jaxplan.core.narrowing import is_wide
from jaxplan.core.values import PyTree, describe, is_array, to_jax


class Access(NamedTuple):
    """One step into a value: `value[key]`, `value.key`, or a check that it has `key` items."""

    kind: Literal["item", "field", "unpack"]
    key: Hashable

    def __str__(self) -> str:
        forms = {"item": f"[{self.key!r}]", "field": f".{self.key}"}
        return forms.get(self.kind, f".unpack({self.key})")


@dataclass(frozen=True)
class Use:
    """The value of a node or of a body's parameter, or the part of it at `path`."""

    node: str
    path: tuple[Access, ...] = ()

    def __str__(self) -> str:
        return self.node + "".join(map(str, self.path))

    def project(self, value: PyTree) -> PyTree:
        """The part of the node's `value` that this names."""
        for step in self.path:
            try:
                value = _access(value, step)
            except (LookupError, AttributeError, TypeError) as error:
                raise KernelExecutionFailed(
                    f"cannot take {self}: {describe(value)} has no {step} ({error}).",
                    f"Check what node {self.node!r} returns.",
                    self.node,
                ) from error
        return value


def _access(value: PyTree, step: Access) -> Any:
    kind, key = step
    if kind == "unpack":
        if len(value) != key:
            raise TypeError(f"it has {len(value)} items")
        return value
    if kind == "field" and not isinstance(value, Mapping):
        return getattr(value, str(key))
    # JAX would clamp the index.
    if is_array(value) and isinstance(key, int) and not -len(value) <= key < len(value):
        raise IndexError(f"it has {len(value)} rows")
    return value[key]


@dataclass(frozen=True, eq=False)
class Traced:
    """A literal number or array. It reaches the executable as data, so changing it is free."""

    value: Any


@dataclass(frozen=True, eq=False)
class Static:
    """A literal that is part of the program's structure."""

    value: Any


Leaf = Use | Traced | Static


@dataclass(frozen=True, eq=False)
class Template:
    """A pytree of leaves. One `Use` may stand for a whole subtree."""

    treedef: Any
    leaves: tuple[Leaf, ...]

    @classmethod
    def of(cls, tree: PyTree) -> "Template":
        """The template for a pytree whose leaves are already `Leaf`s."""
        leaves, treedef = jax.tree.flatten(tree)
        return cls(treedef, tuple(leaves))

    @property
    def is_none(self) -> bool:
        return self.treedef == _NONE

    def tree(self) -> PyTree:
        return self.treedef.unflatten(self.leaves)

    def uses(self) -> Iterator[Use]:
        return (leaf for leaf in self.leaves if isinstance(leaf, Use))

    def replace(self, change: Callable[[Leaf], Leaf]) -> "Template":
        return Template(self.treedef, tuple(map(change, self.leaves)))

    def fill(self, values: Mapping[str, Any], literal: Callable[[Any], Any]) -> PyTree:
        """The value, given each node's value and a function that turns literals into arrays."""

        def resolve(leaf: Leaf) -> Any:
            if isinstance(leaf, Use):
                return leaf.project(values[leaf.node])
            return literal(leaf.value) if isinstance(leaf, Traced) else leaf.value

        return self.treedef.unflatten([resolve(leaf) for leaf in self.leaves])

    def fill_wide(self, values: Mapping[str, Any]) -> PyTree:
        """The value for host code: literals are JAX arrays, and 64-bit values NumPy arrays."""
        tree = self.fill(values, lambda value: value if is_wide(value) else to_jax(value))
        if not any(is_wide(leaf) and not leaf.ndim for leaf in jax.tree.leaves(tree)):
            return tree
        return jax.tree.map(lambda leaf: np.asarray(leaf) if is_wide(leaf) else leaf, tree)

    def match(self, value: PyTree) -> dict[str, Any]:
        """Read this template as a body's parameters, and give the part of `value` for each."""
        parts = zip(self.leaves, self.treedef.flatten_up_to(value), strict=True)
        return {leaf.node: part for leaf, part in parts if isinstance(leaf, Use)}


_NONE = jax.tree.structure(None)
