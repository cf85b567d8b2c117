"""Matching a million ids at once, as arrays of bytes."""

from collections.abc import Sequence

import numpy as np

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
"""2**64 over the golden ratio: an odd number whose bits are well mixed."""
_AT_ONCE = 65_536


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
    """For each string of bytes, the index of the first that equals it."""
    return find(items, items)


def find(ids: np.ndarray, among: np.ndarray) -> np.ndarray:
    """The first place of each of `ids` in `among`, or -1.

    Sorting their hashes takes a fraction of the time and memory of sorting the strings.
    """
    places = np.full(len(ids), -1)
    if not (len(ids) and len(among)):
        return places
    words = -(-max(ids.itemsize, among.itemsize) // 8)
    low = np.uint64(2 ** max(len(ids), len(among)).bit_length() - 1)
    theirs = _keys(among, words, low)
    asked = theirs if ids is among else _keys(ids, words, low)
    for start in range(0, len(asked), _AT_ONCE):
        keys = asked[start : start + _AT_ONCE]
        met = theirs.take(theirs.searchsorted(keys & ~low), mode="clip")
        is_alike = (met ^ keys) <= low
        own, other = (keys & low)[is_alike], (met & low)[is_alike]
        places[own] = other
        for row in own[ids[own] != among[other]]:  # Two strings with one hash.
            places[row] = next(iter(np.flatnonzero(among == ids[row])), -1)
    return places


def _keys(items: np.ndarray, words: int, low: np.uint64) -> np.ndarray:
    """For each item its hash, with its index in the bits `low`. They are sorted."""
    keys = np.zeros(len(items), np.uint64)
    for start in range(0, len(items), _AT_ONCE):
        padded = np.ascontiguousarray(items[start : start + _AT_ONCE], f"S{8 * words}")
        hashes = keys[start : start + _AT_ONCE]
        for column in (*padded.view(np.uint64).reshape(-1, words).T, np.uint64(0)):
            hashes ^= hashes >> np.uint64(32)
            hashes += column
            hashes *= _MULTIPLIER
        hashes &= ~low
        hashes |= np.arange(start, start + len(hashes), dtype=np.uint64)
    keys.sort()
    return keys
