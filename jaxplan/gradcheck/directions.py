"""Which entries of a vector to move together, so that large ones do not hide small ones."""

from typing import NamedTuple

import numpy as np

from jaxplan.gradcheck.vectors import Space

MAX_SINGLES = 16
"""Up to this many entries each get a direction of their own."""
MAX_GROUPS = 8
"""Up to this many leaves each get one. More are grouped by their influence."""
BANDS = (1e-2, 1e-5)
"""Entries with less than these shares of the largest influence get further directions."""
SMALLEST = 1e-30
"""A smaller value gives no scale."""


class Direction(NamedTuple):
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
    """Of either sign, and never near zero."""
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
    found = [Direction(group, weights[group]) for group in groups if len(group)]
    for share in BANDS:
        band = entries[influence < share * influence.max()]
        if len(band) and not any(np.array_equal(band, known.entries) for known in found):
            found.append(Direction(band, weights[band], is_extra=True))
    return found
