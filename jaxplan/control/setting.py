"""The user's say in which backend runs a loop."""

import os
from contextlib import AbstractContextManager
from typing import Any

import jax

from jaxplan.core.errors import GraphError

BACKENDS = ("auto", "native", "xla")
SETTING: Any = jax.make_user_context(default_value=None)
"""As one of JAX's own contexts, it is part of the key of every `jit`."""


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
    """
    return SETTING(_checked(name, "jp.backend"))


def current_backend() -> str:
    return SETTING.value or _checked(os.environ.get("JAXPLAN_BACKEND") or "auto", "JAXPLAN_BACKEND")


def _checked(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise UnknownBackend(f"{source} was given {name!r}.", "Use 'auto', 'native' or 'xla'.")
    return name
