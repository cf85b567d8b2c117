"""Separating what a body computes from the names and numbers in it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.core.keys import salt
from jaxplan.core.narrowing import DoesNotFit, narrow
from jaxplan.core.values import is_number, weaken
from jaxplan.graph import nodes
from jaxplan.graph.template import Access, Leaf, Static, Traced, Use
from jaxplan.graph.walk import all_nodes, rewrite, uses_of
from jaxplan.lowering.tracing.slices import start_of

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
            if is_wide(leaf.value):
                return Static(leaf.value)
            place = len(self.literals)
            if not is_scalar(leaf.value):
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
        """The numbers on the device. This compiles nothing."""
        try:
            data = pack(self.literals, self.ranges, self.keys)
        except DoesNotFit:
            self._name_misfit()
            raise
        with jax.ensure_compile_time_eval():
            return jax.tree.map(
                lambda x: x if isinstance(x, jax.Array) else jax.device_put(x), data
            )

    def _name_misfit(self) -> None:
        """Raise for the first node that has a literal which does not fit, if a node has."""
        for node in self.nodes:
            templates = (*node.args, *(result for body in node.bodies for result in body.results))
            for use in uses_of(templates):
                if use.node == LITERALS:
                    what = f"a literal of node {node.id!r}"
                    narrow(use.project(self.literals), what=what, node=node.id)

    def unpack(self, data: Data) -> list[Any]:
        """The value of `LITERALS`."""
        scalars = {dtype: iter(jnp.unstack(packed)) for dtype, packed in data.scalars.items()}
        arrays = iter(data.arrays)

        def take(value: Any) -> Any:
            if not is_scalar(value):
                return next(arrays)
            scalar = next(scalars[scalar_dtype(value)])
            return weaken(scalar) if is_weak(value) else scalar

        return [take(value) for value in self.literals]


def pack(literals: Sequence[Any], ranges: Sequence[slice], keys: Sequence[str]) -> Data:
    """The numbers, in the precision in use."""
    scalars: dict[str, list[Any]] = {}
    for value in filter(is_scalar, literals):
        scalars.setdefault(scalar_dtype(value), []).append(value)
    return Data(
        {dtype: _packed(values, dtype) for dtype, values in scalars.items()},
        [x if isinstance(x, jax.Array) else _own(x) for x in literals if not is_scalar(x)],
        np.array(list(map(start_of, ranges)), np.int32) if ranges else None,
        np.stack(list(map(salt, keys))) if keys else None,
    )


def _packed(scalars: Sequence[Any], dtype: str) -> np.ndarray:
    given = np.array(scalars)
    packed = narrow(given, dtype, "a literal", is_part=True)
    for vanished in given[(packed == 0) & (given != 0)]:  # Each is a value of its own.
        narrow(vanished, dtype, "a literal")
    return packed


def _own(array: np.ndarray) -> np.ndarray:
    """A copy: on CPU, JAX may alias a buffer that is later refilled."""
    return np.array(narrow(array, what="a literal"))


def is_scalar(value: Any) -> bool:
    return is_number(value) or isinstance(value, np.generic)


def is_weak(value: Any) -> bool:
    return is_number(value) and not isinstance(value, bool)


def is_wide(value: Any) -> bool:
    """Whether an integer fits no weak type. It stays static, and what it meets gives it one."""
    return isinstance(value, int) and not -(2**31) <= value < 2**31


def scalar_dtype(scalar: Any) -> str:
    return _name(jax.dtypes.canonicalize_dtype(np.asarray(scalar).dtype))


@functools.cache
def _name(dtype: np.dtype) -> str:
    return dtype.name  # NumPy works this out in Python, each time.
