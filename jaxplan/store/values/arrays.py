"""Arrays in a store: small ones as text, large ones as `.npy` files named by their checksum."""

import base64
import hashlib
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.core.values import weaken
from jaxplan.store.files.disk import make_folder, sync_file, sync_folder
from jaxplan.store.files.failures import damaged, reporting

INLINE_BYTES = 1 << 14


class Stored(NamedTuple):
    kind: str
    """`numpy`, `scalar`, `jax`, `weak` (weakly typed), or `key:` and an implementation."""
    dtype: str
    shape: list[int]
    data: str | None
    """The bytes in base64, for a small array."""
    checksum: str | None
    """The name of the file, for a large one."""


def save(folder: Path, value: Any) -> Stored:
    kind = "scalar" if isinstance(value, np.generic) else "numpy"
    if isinstance(value, jax.Array):
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            kind, value = f"key:{jax.random.key_impl(value)}", jax.random.key_data(value)
        else:
            kind = "weak" if jax.typeof(value).weak_type else "jax"
    array = np.asarray(value)
    # NumPy has no code for bfloat16 and its kin, so their files hold plain bytes.
    extended = array.dtype.isbuiltin == 2
    dtype = array.dtype.name if extended else array.dtype.str
    if array.nbytes <= INLINE_BYTES:
        data = base64.b64encode(array.tobytes()).decode()
        return Stored(kind, dtype, list(array.shape), data, None)
    array = np.asarray(array.view(f"V{array.itemsize}") if extended else array, order="C")
    checksum = _checksum(array)
    with reporting(folder):
        _write(path(folder, checksum), array)
    return Stored(kind, dtype, list(array.shape), None, checksum)


def path(folder: Path, checksum: str) -> Path:
    return folder / "arrays" / f"{checksum}.npy"


def load_numpy(folder: Path, stored: Stored) -> np.ndarray:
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


def load(folder: Path, stored: Stored) -> Any:
    array = load_numpy(folder, stored)
    if stored.kind in ("numpy", "scalar"):
        return array if stored.kind == "numpy" else array[()]
    if stored.kind.startswith("key:"):
        return jax.random.wrap_key_data(to_device(array), impl=stored.kind.removeprefix("key:"))
    if stored.kind == "weak" and jnp.result_type(array.dtype.type(0).item()) == array.dtype:
        return weaken(jnp.asarray(array))
    return to_device(array)


def to_device(array: Any) -> jax.Array:
    """A JAX array of the same dtype, whatever the precision in use."""
    with jax.enable_x64(True):
        return jnp.asarray(array)


def _checksum(array: np.ndarray) -> str:
    digest = hashlib.sha256(f"{array.dtype.str}{array.shape}".encode())
    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:32]


def _write(file: Path, array: np.ndarray) -> None:
    """The file is whole and on disk before it has its name, and named before a row cites it."""
    make_folder(file.parent)
    draft = file.with_name(f"{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as stream:
            # Not `np.save`, whose error for a full disk has no errno.
            header = np.lib.format.header_data_from_array_1_0(array)
            np.lib.format.write_array_header_1_0(stream, header)
            stream.write(array.reshape(-1).view(np.uint8).data)
            stream.flush()
            sync_file(stream.fileno())
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(file.parent)
