"""An array as its kind and its numbers.

The kind is `numpy`, `scalar` (NumPy's), `jax`, `weak` (weakly typed), or for PRNG keys, their
implementation's name after a format's own `key_prefix`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.core.host import is_key
from jaxplan.core.values import weaken


def split_array(value: Any, key_prefix: str = "") -> tuple[str, np.ndarray]:
    if not isinstance(value, jax.Array):
        return "scalar" if isinstance(value, np.generic) else "numpy", np.asarray(value)
    if is_key(value):
        return f"{key_prefix}{jax.random.key_impl(value)}", np.asarray(jax.random.key_data(value))
    return "weak" if jax.typeof(value).weak_type else "jax", np.asarray(value)


def join_array(kind: str, numbers: np.ndarray, key_prefix: str = "") -> Any:
    if kind in ("numpy", "scalar"):
        return numbers if kind == "numpy" else numbers[()]
    if kind in ("jax", "weak"):
        return to_device(numbers) if kind == "jax" else weaken(jnp.asarray(numbers))
    return jax.random.wrap_key_data(to_device(numbers), impl=kind.removeprefix(key_prefix))


def to_device(array: np.ndarray | jax.Array) -> jax.Array:
    """A JAX array of the same dtype, whatever the precision in use."""
    with jax.enable_x64(True):
        return jnp.asarray(array)
