"""A function of arrays as a function of one real vector, and the directions to move it in."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.core.errors import BranchError, LoopError
from jaxplan.core.values import PyTree, is_float, leaf_names
from jaxplan.gradcheck.promote import wide

MAX_SINGLES = 16
"""Up to this many entries each get a direction of their own."""
MAX_GROUPS = 8
"""Up to this many leaves each get one. More are grouped by their influence."""
BANDS = (1e-2, 1e-5)
"""Entries with less than these shares of the largest influence get further directions."""
SMALLEST = 1e-30
"""A smaller value gives no scale."""


def float_leaves(tree: PyTree) -> list[Any]:
    return list(filter(is_float, jax.tree.leaves(tree)))


def float_names(tree: PyTree, root: str) -> list[str]:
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
        """The derivative along `tangent`, by forward mode."""
        moved = jax.jvp(self.fn, (self._point,), (self._arrays(tangent),))[1]
        self.evaluations += 1
        return np.where(np.isinf(self.outputs.vector), 0, pack(moved))

    def pull(self, cotangent: np.ndarray) -> np.ndarray:
        """The gradient of the outputs' sum with the weights `cotangent`, by reverse mode."""
        # JAX pairs a cotangent with a tangent as Re(c t), and packed vectors as Re(conj(c) t).
        (gradient,) = self._pullback([jnp.conj(x) for x in self.outputs.unpack(cotangent)])
        self.evaluations += 1
        return pack([np.conj(x) for x in gradient])

    def _arrays(self, vector: np.ndarray) -> list[jax.Array]:
        return jax.device_put(self.inputs.unpack(vector))

    @cached_property
    def _point(self) -> list[jax.Array]:
        return self._arrays(self.inputs.vector)

    @cached_property
    def _pullback(self) -> Any:
        return jax.vjp(self.fn, self._point)[1]


class Direction(NamedTuple):
    """Entries of a vector that move together, chosen so that large ones do not hide small ones."""

    entries: np.ndarray
    weights: np.ndarray
    is_extra: bool = False
    """Other directions cover its entries, so it need not give an answer."""

    def dense(self, size: int) -> np.ndarray:
        vector = np.zeros(size)
        vector[self.entries] = self.weights
        return vector

    def part(self, chosen: slice) -> "Direction":
        return Direction(self.entries[chosen], self.weights[chosen], is_extra=True)


def random_weights(rng: np.random.Generator, size: int) -> np.ndarray:
    """Random numbers of either sign, and never near zero."""
    return rng.uniform(0.5, 1, size) * rng.choice([-1, 1], size)


def scales(space: Space) -> np.ndarray:
    """The size of each entry. A zero takes the mean size in its leaf, but at most 1."""
    sizes = np.abs(space.vector)
    sizes[~np.isfinite(sizes)] = 0
    means = (np.bincount(space.owners, sizes) / np.bincount(space.owners).clip(1))[space.owners]
    return np.where(sizes > SMALLEST, sizes, np.where(means > SMALLEST, means.clip(max=1), 1))


def directions(space: Space, weights: np.ndarray, influence: np.ndarray) -> list[Direction]:
    """Parts of `weights` that cover the finite entries of `space`."""
    entries = np.flatnonzero(np.isfinite(space.vector))
    if len(entries) <= MAX_SINGLES:
        return [Direction(one, weights[one]) for one in entries[:, None]]
    influence = np.nan_to_num(influence[entries], nan=0, posinf=0)
    owners = space.owners[entries]
    leaves = np.unique(owners)
    leaves = leaves[np.argsort(np.bincount(owners, influence)[leaves], kind="stable")]
    groups = (entries[np.isin(owners, some)] for some in np.array_split(leaves, MAX_GROUPS))
    parts = [Direction(group, weights[group]) for group in groups if len(group)]
    for share in BANDS:
        band = entries[influence < share * influence.max()]
        if len(band) and not any(np.array_equal(band, known.entries) for known in parts):
            parts.append(Direction(band, weights[band], is_extra=True))
    return parts
