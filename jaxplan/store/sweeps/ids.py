"""Matching a million ids at once, as arrays of bytes."""

from collections.abc import Sequence

import numpy as np

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
"""2**64 over the golden ratio: an odd number whose bits are well mixed."""


def as_array(ids: Sequence[str] | np.ndarray) -> np.ndarray:
    try:
        return np.asarray(ids, "S")
    except UnicodeEncodeError:  # No id is such text, but one that was typed or damaged may be.
        return np.array([id.encode(errors="replace") for id in ids], "S")


def as_text(ids: np.ndarray) -> list[str]:
    return list(map(bytes.decode, ids.tolist()))


def joined(arrays: Sequence[np.ndarray], dtype: type | str = np.int64) -> np.ndarray:
    """The arrays end to end. `dtype` is that of the result if there are none."""
    if len(arrays) == 1:
        return arrays[0]
    return np.concatenate(arrays) if arrays else np.empty(0, dtype)


def first_equal(items: np.ndarray) -> np.ndarray:
    """For each string of bytes, the index of the first that equals it.

    Sorting their hashes takes a fraction of the time of sorting the strings.
    """
    if not (count := len(items)):
        return np.empty(0, np.int64)
    padded = np.ascontiguousarray(items, f"S{-(-items.itemsize // 8) * 8}")
    words = padded.view(np.uint64).reshape(count, -1)
    hashes = np.zeros(count, np.uint64)
    for column in words.T:
        hashes ^= hashes >> np.uint64(32)
        hashes += column
        hashes *= _MULTIPLIER
    order = np.argsort(hashes)
    hashes = hashes[order]
    starts = np.flatnonzero(np.r_[True, hashes[1:] != hashes[:-1]])
    if len(starts) == count:
        return np.arange(count)
    firsts = np.empty(count, np.int64)
    firsts[order] = np.repeat(np.minimum.reduceat(order, starts), np.diff(starts, append=count))
    if np.array_equal(words.take(firsts, axis=0), words):
        return firsts
    _, firsts, inverse = np.unique(items, return_index=True, return_inverse=True)
    return firsts[inverse]


def find(ids: np.ndarray, among: np.ndarray) -> np.ndarray:
    """The first place of each of `ids` in `among`, or -1."""
    if not len(among):
        return np.full(len(ids), -1)
    if np.array_equal(ids, among):
        return first_equal(ids)
    places = first_equal(np.concatenate([among, ids]))[len(among) :]
    return np.where(places < len(among), places, -1)
