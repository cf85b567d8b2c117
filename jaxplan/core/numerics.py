"""JAX's settings that change what a function computes, apart from its precision."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax

Numerics = tuple[tuple[str, Any], ...]
"""Each setting's name and value. It pickles."""

_PER_THREAD = (
    "default_matmul_precision",
    "default_prng_impl",
    "threefry_partitionable",
    "numpy_dtype_promotion",
    "numpy_rank_promotion",
    "softmax_custom_jvp",
)
_PER_PROCESS = ("random_seed_offset", "high_dynamic_range_gumbel")
"""JAX offers no context manager for these."""


def current_numerics() -> Numerics:
    return tuple((name, _value(name)) for name in (*_PER_THREAD, *_PER_PROCESS))


@contextmanager
def using_numerics(numerics: Numerics) -> Iterator[None]:
    """Give this thread the settings of another, which may be in another process.

    A setting that is right already is left alone, so `jax.config.update` can still change it.
    """
    with ExitStack() as stack:
        for name, value in numerics:
            if _value(name) == value:
                continue
            if name in _PER_THREAD:
                stack.enter_context(getattr(jax, name)(value))
            else:
                jax.config.update(f"jax_{name}", value)
        yield


def _value(name: str) -> Any:
    value = getattr(jax.config, f"jax_{name}")
    return getattr(value, "value", value)  # Some are members of enums.
