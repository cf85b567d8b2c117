"""PRNG keys as a function of the seed and a place in the graph, never of execution order."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.core.identity.hashes import hash_bytes

_IMPL = "threefry2x32"


def salt(node_id: str) -> np.ndarray:
    """64 bits of a node's id. With 32, two of 10,000 ids would collide in one graph in 100."""
    digest = hash_bytes(node_id.encode(errors="surrogatepass"), size=8)
    return np.frombuffer(digest, "<u4").astype(np.uint32)


def root_key(seed: Any) -> jax.Array:
    """The key for a seed, which is an integer or already a key. The same in either precision."""
    if isinstance(seed, int):
        words = jnp.asarray(np.array(divmod(seed % 2**64, 2**32), np.uint32))
        return jax.random.wrap_key_data(words, impl=_IMPL)
    if jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
        return seed
    seed = jnp.asarray(seed)
    signed = jnp.issubdtype(seed.dtype, jnp.signedinteger)
    high = seed >> 32 if seed.dtype.itemsize == 8 else jnp.where(signed & (seed < 0), -1, 0)
    data = jnp.stack([high.astype(jnp.uint32), seed.astype(jnp.uint32)])
    return jax.random.wrap_key_data(data, impl=_IMPL)


def derive_key(seed: Any, node_salt: jax.Array | np.ndarray, position: Sequence[Any]) -> jax.Array:
    """The key of one node at `position`: the enclosing passes and rows, outermost first.

    `split(k)[i]` equals `fold_in(k, i)`, so a key that is handed out must never be folded further
    here. That holds because the salt comes first and a node always has the same depth.
    """
    key = root_key(seed)
    for word in (node_salt[0], node_salt[1], *position):
        key = jax.random.fold_in(key, word)
    return key
