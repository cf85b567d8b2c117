"""Kernels, their marks, and the registry that gives them names."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, overload

import jax
import jax.numpy as jnp

from jaxplan.core.errors import GraphError, KernelNotFound, suggest
from jaxplan.core.fingerprint.libraries import release
from jaxplan.graph.names import ByName, import_name


def function_name(fn: object) -> str:
    """The stem of a default node id."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = getattr(fn, "__name__", None)
    return (name if isinstance(name, str) else type(fn).__name__).strip("<>_") or "call"


class Kernel:
    """A function with its marks. Calling it calls the function."""

    def __init__(
        self,
        fn: Callable[..., Any],
        name: str | None = None,
        differentiable: bool = True,
        host: bool = False,
        cache: bool = False,
    ) -> None:
        if not callable(fn):
            raise GraphError(
                f"a kernel must be callable, but got a {type(fn).__name__}.",
                "Pass a function.",
            )
        self.fn: Callable[..., Any] = fn.fn if isinstance(fn, Kernel) else fn
        self.name = name or function_name(fn)
        self.differentiable = differentiable and not host
        self.host = host
        self.cache = cache

    @property
    def is_effect(self) -> bool:
        return self.host or self.cache

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A library's function goes by name: `pickle` refuses `jnp.tanh`, which is jitted."""
        name = import_name(self.fn)
        fn = ByName(name) if name and release(name.partition(":")[0]) else self.fn
        return Kernel, (fn, self.name, self.differentiable, self.host, self.cache)

    def __copy__(self) -> "Kernel":
        return Kernel(self.fn, self.name, self.differentiable, self.host, self.cache)

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"


def as_kernel(fn: Callable[..., Any]) -> Kernel:
    """`fn` as a kernel. A `functools.partial` of a marked function keeps the marks."""
    if isinstance(fn, functools.partial) and isinstance(marked := fn.func, Kernel):
        return Kernel(fn, marked.name, marked.differentiable, marked.host, marked.cache)
    return fn if isinstance(fn, Kernel) else Kernel(fn)


@overload
def kernel(name: Callable[..., Any]) -> Kernel: ...
@overload
def kernel(
    name: str | None = None, differentiable: bool = True, host: bool = False, cache: bool = False
) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(
    name: Any = None, differentiable: bool = True, host: bool = False, cache: bool = False
) -> Any:
    """Mark a function, as `@kernel` or `@kernel(...)`.

    Args:
        name: the stem of its nodes' default ids.
        differentiable: False stops gradients at the kernel.
        host: the function is ordinary Python, and the shell runs it on NumPy values.
        cache: keep its results in the store, keyed by its code and arguments.
    """

    def mark(fn: Callable[..., Any]) -> Kernel:
        marked = Kernel(fn, None if callable(name) else name, differentiable, host, cache)
        functools.update_wrapper(marked, fn, updated=())
        return marked

    return mark(name) if callable(name) else mark


_FROM_NUMPY = (
    "add subtract multiply divide negative power matmul dot abs sign sqrt square exp log log1p "
    "sin cos tan tanh maximum minimum clip where sum prod mean std var max min argmax argmin "
    "cumsum transpose reshape concatenate stack"
)
_FROM_NN = "relu gelu sigmoid softplus softmax log_softmax"
_SHORT_NAMES = {"sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative"}


class KernelRegistry:
    """Kernels by name, for `g.call("name", ...)`. A new registry is empty."""

    def __init__(self) -> None:
        self._kernels: dict[str, Callable[..., Any]] = {}

    @classmethod
    def default(cls) -> "KernelRegistry":
        """A new registry that holds the built-in kernels."""
        registry = cls()
        for module, names in ((jnp, _FROM_NUMPY), (jax.nn, _FROM_NN)):
            for name in names.split():
                registry.register(name, getattr(module, name))
        for short, name in _SHORT_NAMES.items():
            registry.register(short, getattr(jnp, name))
        return registry

    def register(self, name: str, fn: Callable[..., Any]) -> Callable[..., Any] | None:
        """Give `fn` a name. Returns the function that had the name before, if any."""
        if not isinstance(name, str) or not callable(fn):
            raise GraphError(
                f"register takes a name and a function, but got {name!r} and {fn!r}.",
                'Write registry.register("name", fn).',
            )
        replaced = self._kernels.get(name)
        self._kernels[name] = fn
        return replaced

    def get(self, name: str) -> Callable[..., Any] | None:
        return self._kernels.get(name)

    def resolve(self, kernel: Kernel | str, node: str) -> Kernel:
        """The kernel that `node` calls."""
        if not isinstance(kernel, str):
            return kernel
        if kernel not in self._kernels:
            raise KernelNotFound(
                f"node {node!r} calls {kernel!r}, which is not in the registry.",
                f"{suggest(kernel, self, 'registered kernels')} "
                "To add one, call registry.register(name, fn) and pass registry=.",
                node,
            )
        return as_kernel(self._kernels[kernel])

    def __contains__(self, name: object) -> bool:
        return name in self._kernels

    def __iter__(self) -> Iterator[str]:
        return iter(self._kernels)

    def __len__(self) -> int:
        return len(self._kernels)
