"""Separating what a body computes from the names and numbers in it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.core.keys import salt
from jaxplan.core.values import is_number, to_jax
from jaxplan.graph import nodes
from jaxplan.graph.template import Access, Leaf, Static, Traced, Use
from jaxplan.graph.walk import all_nodes, rewrite
from jaxplan.xla.slices import start_of
from jaxplan.xla.unify import weaken

LITERALS = ""
"""The value that a lifted body reads its literals from, as a list. No node can have this id."""


class Data(NamedTuple):
    """A body's numbers, as arguments. One by one, 10,000 scalars would cost 19 ms a call."""

    scalars: dict[str, Any]
    """A vector for each dtype."""
    arrays: list[Any]
    starts: Any
    salts: Any


class Lifted:
    """A body whose traced literals have become uses of `LITERALS`."""

    def __init__(self, body: nodes.Body, inputs: Sequence[str]) -> None:
        self.inputs = tuple(inputs)
        self.literals: list[Any] = []
        places: dict[int, int] = {}

        def lift(leaf: Leaf) -> Leaf:
            if not isinstance(leaf, Traced):
                return leaf
            if isinstance(leaf.value, int) and not -(2**31) <= leaf.value < 2**31:
                return Static(leaf.value)  # It fits no weak integer; what it meets will tell.
            place = len(self.literals)
            if not _is_scalar(leaf.value):
                place = places.setdefault(id(leaf.value), place)
            if place == len(self.literals):
                self.literals.append(leaf.value)
            return Use(LITERALS, (Access("item", place),))

        self.body = rewrite(body, on_leaf=lift)
        self.nodes = list(all_nodes(self.body.nodes))
        self.keys = [node.id for node in self.nodes if isinstance(node, nodes.Key)]
        self.ranges: list[slice] = []
        self.first_range: dict[str, int] = {}
        for node in self.nodes:
            if isinstance(node, nodes.Index):
                self.first_range[node.id] = len(self.ranges)
                self.ranges += [item for item in node.index if isinstance(item, slice)]

    def pack(self) -> Data:
        """The numbers on the device, in the precision in use."""
        scalars: dict[str, list[Any]] = {}
        for value in filter(_is_scalar, self.literals):
            scalars.setdefault(_dtype(value), []).append(value)
        with jax.ensure_compile_time_eval(), np.errstate(over="ignore"):
            return Data(
                {dtype: jnp.array(np.array(values, dtype)) for dtype, values in scalars.items()},
                [to_jax(value) for value in self.literals if not _is_scalar(value)],
                jnp.array([start_of(r) for r in self.ranges], np.int32) if self.ranges else None,
                jnp.array(np.stack([salt(id) for id in self.keys])) if self.keys else None,
            )

    def unpack(self, data: Data) -> list[Any]:
        """The value of `LITERALS`."""
        scalars = {dtype: iter(jnp.unstack(packed)) for dtype, packed in data.scalars.items()}
        arrays = iter(data.arrays)

        def take(value: Any) -> Any:
            if not _is_scalar(value):
                return next(arrays)
            scalar = next(scalars[_dtype(value)])
            return weaken(scalar) if _is_weak(value) else scalar

        return [take(value) for value in self.literals]


def _is_scalar(value: Any) -> bool:
    return is_number(value) or isinstance(value, np.generic)


def _is_weak(value: Any) -> bool:
    return is_number(value) and not isinstance(value, bool)


def _dtype(scalar: Any) -> str:
    return jax.dtypes.canonicalize_dtype(np.asarray(scalar).dtype).name


def literal_kind(value: Any) -> str:
    """What of a literal an executable fixes, besides the shapes of its arguments."""
    return type(value).__name__ if _is_scalar(value) else "array"
