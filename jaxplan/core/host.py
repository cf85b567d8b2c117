"""What ordinary Python gets from a graph: NumPy values, and seeds for its children."""

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import jax
import numpy as np

from jaxplan.core.identity.hashes import hash_bytes
from jaxplan.core.keys import root_key
from jaxplan.core.narrowing import check_unmasked, is_wide
from jaxplan.core.values import HostFloat, PyTree, split, to_jax

_PLAIN = frozenset({type(None), bool, int, float, str})


def is_key(leaf: Any) -> TypeGuard[jax.Array]:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def to_host(value: PyTree) -> Any:
    """`value` with its own NumPy copy of each array, so that a reused buffer changes nothing.

    PRNG keys stay keys, and dicts keep their order.
    """
    kind = type(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, np.ndarray | jax.Array):
        return value if is_key(value) or hasattr(value, "mask") else np.array(value, order="C")
    if kind is dict:
        return {key: to_host(item) for key, item in value.items()}
    if kind is list or kind is tuple:
        return kind(map(to_host, value))
    if jax.tree_util.all_leaves([value]):
        return value
    return jax.tree.map(to_host, value, is_leaf=lambda item: item is not value)


def to_jax_unless_wide(literal: Any) -> Any:
    return literal if is_wide(literal) else to_jax(literal)


def keep_wide(tree: PyTree, what: str = "a value", node: str | None = None) -> PyTree:
    """`normalise(tree)`, except that 64-bit values stay in NumPy until the device needs them."""

    def keep(leaf: Any) -> Any:
        if not jax.enable_x64.value:
            if type(leaf) in (float, HostFloat):
                return HostFloat(leaf)
            if type(leaf) is int and 31 < (leaf + (leaf < 0)).bit_length() < 64:
                return np.array(leaf, np.int64)
        if not is_wide(leaf):
            return to_jax(leaf, what, node)
        check_unmasked(leaf, what, node)
        return np.array(leaf, leaf.dtype.newbyteorder("="))

    data, skeleton = split(tree)
    return skeleton.fill(list(map(keep, data)))


def child_seeds(seed: Any, node: str, position: Sequence[int]) -> Callable[[int], int]:
    """The seed for each ordinal of a batch. `position` is its passes and rows, turn and index."""
    words = np.asarray(jax.random.key_data(root_key(seed))).tolist()
    stem = ascii((words, node, list(position))).encode()
    return lambda ordinal: int.from_bytes(hash_bytes(b"%b%d" % (stem, ordinal), size=8))
