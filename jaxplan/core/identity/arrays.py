"""The hash of an array's bytes. A memory map passes through in blocks, and is never resident."""

import hashlib
import mmap
import os
import weakref
from typing import Any

import numpy as np

_BLOCK_BYTES = 1 << 24
_known: weakref.WeakKeyDictionary[mmap.mmap, dict[Any, str]] = weakref.WeakKeyDictionary()
"""Every trial of a sweep may be given one large map."""


def digest_bytes(array: Any) -> str:
    mapping = array
    while isinstance(mapping, np.ndarray):
        mapping = mapping.base
    is_file = isinstance(mapping, mmap.mmap) and getattr(array, "mode", None) == "r"
    if not is_file or array.nbytes <= _BLOCK_BYTES:
        return hashlib.sha256(_bytes(array)).hexdigest()
    known, key = _known.setdefault(mapping, {}), _version(array)
    if key is None or key not in known:
        digest, rows = hashlib.sha256(), max(1, _BLOCK_BYTES // array[:1].nbytes)
        for start in range(0, len(array), rows):
            digest.update(_bytes(array[start : start + rows]))
            if hasattr(mmap, "MADV_DONTNEED"):
                mapping.madvise(mmap.MADV_DONTNEED)
        known[key] = digest.hexdigest()
    return known[key]


def _bytes(array: Any) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _version(array: np.memmap) -> Any:
    """Which bytes of the map these are, and when its file last changed. None if it is gone."""
    try:
        file = os.stat(array.filename or "")
    except OSError:
        return None
    return array.ctypes.data, array.shape, array.strides, array.dtype, file.st_ctime_ns
