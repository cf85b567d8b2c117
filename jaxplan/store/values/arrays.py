"""Arrays in a store: small ones as text, large ones as `.npy` files named by their checksum."""

import base64
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxplan.core.codec.arrays import join_array, split_array
from jaxplan.core.identity.hashes import content_hash
from jaxplan.store.files.disk import make_folder, sync_file, sync_folder
from jaxplan.store.files.failures import damaged, reporting

INLINE_BYTES = 1 << 14
"""An array that is larger than this gets a file of its own."""
_KEY_PREFIX = "key:"


class StoredArray(NamedTuple):
    kind: str
    """`numpy`, `scalar`, `jax`, `weak` (weakly typed), or `key:` and an implementation."""
    dtype: str
    shape: list[int]
    data: str | None
    """The bytes in base64, for a small array."""
    checksum: str | None
    """The name of the file, for a large one."""


def save(folder: Path, value: Any) -> StoredArray:
    kind, array = split_array(value, _KEY_PREFIX)
    # NumPy has no code for bfloat16 and its kin, so their files hold plain bytes.
    extended = array.dtype.isbuiltin == 2
    dtype = array.dtype.name if extended else array.dtype.str
    if array.nbytes <= INLINE_BYTES:
        data = base64.b64encode(array.tobytes()).decode()
        return StoredArray(kind, dtype, list(array.shape), data, None)
    array = np.asarray(array.view(f"V{array.itemsize}") if extended else array, order="C")
    checksum = _checksum(array)
    with reporting(folder):
        _write(path(folder, checksum), array)
    return StoredArray(kind, dtype, list(array.shape), None, checksum)


def path(folder: Path, checksum: str) -> Path:
    return folder / "arrays" / f"{checksum}.npy"


def load_numpy(folder: Path, stored: StoredArray) -> np.ndarray:
    if stored.checksum is None:
        data = bytearray(base64.b64decode(stored.data or ""))
        return np.ndarray(stored.shape, stored.dtype, data)
    file = path(folder, stored.checksum)
    try:
        with file.open("rb") as stream:
            array = np.lib.format.read_array(stream, allow_pickle=False)
    except Exception as error:  # A damaged header fails in many ways.
        raise damaged(folder, f"cannot read {file.name} ({error})") from error
    if _checksum(array) != stored.checksum:
        raise damaged(folder, f"{file.name} does not match its checksum")
    return array.view(stored.dtype)


def load(folder: Path, stored: StoredArray) -> Any:
    kind, array = stored.kind, load_numpy(folder, stored)
    if kind == "weak" and jnp.result_type(array.dtype.type(0).item()) != array.dtype:
        kind = "jax"  # It was stored in another precision, which a weak type would not keep.
    return join_array(kind, array, _KEY_PREFIX)


def _checksum(array: np.ndarray) -> str:
    digest = content_hash(f"{array.dtype.str}{array.shape}".encode())
    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:32]


def _write(file: Path, array: np.ndarray) -> None:
    """The file is whole and on disk before it has its name, and named before a row cites it."""
    make_folder(file.parent)
    temporary = file.with_name(f"{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("wb") as stream:
            # Not `np.save`, whose error for a full disk has no errno.
            header = np.lib.format.header_data_from_array_1_0(array)
            np.lib.format.write_array_header_1_0(stream, header)
            stream.write(array.reshape(-1).view(np.uint8).data)
            stream.flush()
            sync_file(stream.fileno())
        temporary.replace(file)
    finally:
        temporary.unlink(missing_ok=True)
    sync_folder(file.parent)
