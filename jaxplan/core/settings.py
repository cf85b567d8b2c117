"""The settings that a thread computes under: JAX's own, and the choice of backend for loops."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import jax

from jaxplan.core.errors import GraphError

BACKENDS = ("auto", "native", "xla")
BACKEND: Any = jax.make_user_context(default_value=None)
"""As one of JAX's own contexts, it is part of the key of every `jit`."""


Numerics = tuple[tuple[str, Any], ...]
"""The name and value of each of JAX's settings that change results, apart from its precision."""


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


class UnknownBackend(GraphError, ValueError):
    """A name that is none of `BACKENDS`."""


def backend(name: str) -> AbstractContextManager[Any]:
    """A context that says how the loops that are traced in it will run.

    Args:
        name: `"auto"` makes a loop one native kernel if its body allows that, and else leaves it
            to XLA. `"xla"` turns kernels off. Under `"native"`, a loop that cannot be a kernel
            raises `GraphError` with the reason. Outside any such context, the environment variable
            `JAXPLAN_BACKEND` decides, and without that it is `"auto"`.

    Like JAX's own settings, it holds for this thread. Sweeps and runs pass it on to theirs.

    Example:
        >>> halve = lambda x: jp.while_loop(lambda v: v > 1, lambda v: v / 2, x)
        >>> with jp.backend("xla"):
        ...     jp.explain(halve, 40.0)[0].backend
        'xla'
    """
    return BACKEND(_checked(name, "jp.backend"))


def current_backend() -> str:
    return BACKEND.value or _checked(os.environ.get("JAXPLAN_BACKEND") or "auto", "JAXPLAN_BACKEND")


def _checked(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise UnknownBackend(f"{source} was given {name!r}.", "Use 'auto', 'native' or 'xla'.")
    return name


class JaxSettings(NamedTuple):
    """One thread's settings, to be taken on by another thread or process. It pickles."""

    x64: bool
    numerics: Numerics
    backend: str | None
    """None leaves the choice to `JAXPLAN_BACKEND`."""

    @classmethod
    def now(cls) -> "JaxSettings":
        """Those of this thread, for another in this process."""
        return cls(jax.enable_x64.value, current_numerics(), BACKEND.value)

    @classmethod
    def portable(cls) -> "JaxSettings":
        """Those of this thread, for a process whose environment variables may differ."""
        return cls.now()._replace(backend=current_backend())

    @contextmanager
    def entered(self) -> Iterator[None]:
        with jax.enable_x64(self.x64), using_numerics(self.numerics), BACKEND(self.backend):
            yield
