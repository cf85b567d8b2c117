"""A function of arrays, seen as a function from one real vector to another."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.core.errors import BranchError, LoopError
from jaxplan.core.values import is_float, leaf_names
from jaxplan.gradcheck.promote import wide


def float_leaves(tree: Any) -> list[Any]:
    return list(filter(is_float, jax.tree.leaves(tree)))


def float_names(tree: Any, root: str) -> list[str]:
    pairs = zip(leaf_names(tree, root), jax.tree.leaves(tree), strict=True)
    return [name for name, leaf in pairs if is_float(leaf)]


def pack(leaves: Sequence[Any]) -> np.ndarray:
    """`leaves` end to end. A complex number is its real part, then its imaginary part."""
    parts = (np.asarray(x).astype(wide(x.dtype)).ravel().view(np.float64) for x in leaves)
    return np.concatenate([np.zeros(0), *parts])


class Space:
    """Named arrays, and where each lies in their packed vector."""

    def __init__(self, leaves: Sequence[Any], names: Sequence[str]) -> None:
        self.leaves, self.names = leaves, names
        self.vector = pack(leaves)
        sizes = [leaf.size * (1 + np.iscomplexobj(leaf)) for leaf in leaves]
        self.owners = np.repeat(np.arange(len(leaves)), sizes)
        """For each entry of the vector, the number of its leaf."""
        self._ends = np.cumsum(sizes)[:-1]

    def unpack(self, vector: np.ndarray) -> list[np.ndarray]:
        return [
            part.view(wide(leaf.dtype)).astype(leaf.dtype, copy=False).reshape(leaf.shape)
            for leaf, part in zip(self.leaves, np.split(vector, self._ends), strict=False)
        ]

    def name(self, entries: np.ndarray) -> str:
        """What to call some entries of the vector."""
        first, *others = np.unique(self.owners[entries])
        if others:
            return f"{self.names[first]} and {len(others)} more"
        leaf, place = self.leaves[first], entries[0] - np.searchsorted(self.owners, first)
        if len(entries) > 1 or not leaf.shape:
            return self.names[first]
        index = np.unravel_index(place // (1 + np.iscomplexobj(leaf)), leaf.shape)
        return f"{self.names[first]}{list(map(int, index))}"


class Function:
    """`fn`, from a list of arrays to a list of arrays, near the point `inputs`."""

    def __init__(self, fn: Callable[[list[Any]], list[Any]], inputs: Space, outputs: Space) -> None:
        self.fn, self.inputs, self.outputs = fn, inputs, outputs
        self.evaluations = 1

    def change(self, step: np.ndarray) -> np.ndarray:
        """How far the outputs move. It is NaN where there are none, and 0 from ∞ to ∞."""
        self.evaluations += 1
        before = self.outputs.vector
        try:
            after = pack(self.fn(self._arrays(self.inputs.vector + step)))
        except (BranchError, LoopError):
            return np.full_like(before, np.nan)
        return np.where(after == before, 0, after - before)

    def push(self, tangent: np.ndarray) -> np.ndarray:
        found = jax.jvp(self.fn, (self._point,), (self._arrays(tangent),))[1]
        self.evaluations += 1
        return np.where(np.isinf(self.outputs.vector), 0, pack(found))

    def pull(self, cotangent: np.ndarray) -> np.ndarray:
        # JAX pairs a cotangent with a tangent as Re(c t), and packed vectors as Re(conj(c) t).
        (found,) = self._pullback([jnp.conj(x) for x in self.outputs.unpack(cotangent)])
        self.evaluations += 1
        return pack([np.conj(x) for x in found])

    def _arrays(self, vector: np.ndarray) -> list[jax.Array]:
        return jax.device_put(self.inputs.unpack(vector))

    @cached_property
    def _point(self) -> list[jax.Array]:
        return self._arrays(self.inputs.vector)

    @cached_property
    def _pullback(self) -> Any:
        return jax.vjp(self.fn, self._point)[1]
