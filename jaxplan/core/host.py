"""What ordinary Python gets from a graph: NumPy values, and seeds for its children."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import jax
import numpy as np

from jaxplan.core.keys import root_key

_PLAIN = frozenset({type(None), bool, int, float, str})


def is_key(leaf: Any) -> TypeGuard[jax.Array]:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def to_host(value: Any) -> Any:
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


def child_seeds(seed: Any, node: str, position: Sequence[int]) -> Callable[[int], int]:
    """The seed for each ordinal of a batch. `position` is its passes and rows, turn and index."""
    words = np.asarray(jax.random.key_data(root_key(seed))).tolist()
    stem = ascii((words, node, list(position))).encode()

    def of_child(ordinal: int) -> int:
        return int.from_bytes(hashlib.blake2b(b"%b%d" % (stem, ordinal), digest_size=8).digest())

    return of_child
