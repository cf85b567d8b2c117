"""The hash of an array's bytes. A memory map passes through in blocks, and is never resident."""

import mmap
import os
import weakref
from typing import Any

import jax
import numpy as np

from jaxplan.core.identity.hashes import content_hash

_BLOCK_BYTES = 1 << 24
_known: weakref.WeakKeyDictionary[mmap.mmap, dict[Any, str]] = weakref.WeakKeyDictionary()
"""Every trial of a sweep may be given one large map."""


def without_key_type(array: Any) -> Any:
    """`array`, or if it holds PRNG keys, their integers. They are concrete even while tracing."""
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            return jax.random.key_data(array)
    return array


def digest_bytes(array: Any) -> str:
    """A hash of the array's elements in row order, without its dtype and shape."""
    mapping = array
    while isinstance(mapping, np.ndarray):
        mapping = mapping.base
    is_file = isinstance(mapping, mmap.mmap) and getattr(array, "mode", None) == "r"
    if not is_file or array.nbytes <= _BLOCK_BYTES:
        return content_hash(_bytes(array)).hexdigest()
    known, key = _known.setdefault(mapping, {}), _version(array)
    if key is None or key not in known:
        digest, rows = content_hash(), max(1, _BLOCK_BYTES // array[:1].nbytes)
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
