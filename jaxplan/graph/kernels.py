"""Kernels, their marks, and the registry that gives them names."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp

from jaxplan.core.errors import GraphError, KernelNotFound, suggest
from jaxplan.core.identity.libraries import release
from jaxplan.core.values import function_name
from jaxplan.graph.names import ByName, import_name
from jaxplan.graph.variables import Rebound, Snapshot, call_replacing, snapshot


class Kernel:
    """A function with its marks. Calling it calls the function."""

    _snapshot: Snapshot | None = None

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
        self.written: Callable[..., Any] = fn.fn if isinstance(fn, Kernel) else fn
        self.name = name or function_name(fn)
        self.differentiable = differentiable and not host
        self.host = host
        self.cache = cache

    @property
    def fn(self) -> Callable[..., Any]:
        """The function, with its variables as they were bound. Read it anew for each use."""
        if self._snapshot is None:
            return self.written
        (fn, *new), old = self._snapshot.restored(), self._snapshot.roots[1:]
        if all(map(operator.is_, old, new)):
            return fn
        return functools.partial(call_replacing, fn, old, tuple(new))

    def bound(self, given: Sequence[Any] = (), rebound: Rebound = ()) -> "Kernel":
        """This kernel with its variables bound, and those of the functions that it is `given`.

        They keep their present values, or those in `rebound`. A host kernel's stay live.
        """
        if self.host:
            return self
        made = Kernel(self, self.name, self.differentiable, self.host, self.cache)
        roots = (made.written, *given)
        made._snapshot = Snapshot(roots, rebound) if rebound else snapshot(roots)
        return made

    def binding(self) -> tuple[Sequence[Any], Rebound]:
        """The arguments of `bound` that give this kernel from `written`."""
        taken = self._snapshot
        return ((), ()) if taken is None else (taken.roots[1:], taken.rebound())

    @property
    def is_effect(self) -> bool:
        return self.host or self.cache

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A library's function goes by name: `pickle` refuses `jnp.tanh`, which is jitted."""
        marks = self.name, self.differentiable, self.host, self.cache
        if self._snapshot is None:
            return Kernel, (_picklable(self.written), *marks)
        given, rebound = self.binding()
        return Kernel.bound, (Kernel(self.written, *marks), given, rebound)

    def __copy__(self) -> "Kernel":
        made = Kernel(self.written, self.name, self.differentiable, self.host, self.cache)
        made._snapshot = self._snapshot
        return made

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"


def _picklable(fn: Any) -> Any:
    name = import_name(fn)
    return ByName(name) if name and release(name.partition(":")[0]) else fn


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
    """Mark a function for `g.call`, as `@kernel` or `@kernel(...)`. A JAX function needs no mark.

    Args:
        name: the stem of its nodes' default ids.
        differentiable: False stops gradients at the kernel.
        host: whether it is ordinary Python, to be called with NumPy values and not traced. It is
            then an effect, and stops gradients.
        cache: whether to keep its results in the store, keyed by its code and arguments. It is
            then an effect.

    Returns:
        The marked function, which can still be called directly.

    Example:
        >>> @jp.kernel(host=True)
        ... def distinct(x):
        ...     return len(set(x.tolist()))
        >>> g = jp.Graph()
        >>> g.output(n=g.call(distinct, g.input("x")))
        >>> int(jp.compile(g)(x=np.array([1, 1, 2]))["n"])
        2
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
    """Kernels by name, for `g.call("name", ...)`. Pass it to `jaxplan.compile`.

    A new registry is empty, and `KernelRegistry.default()` has the built-in kernels. It supports
    `in`, `len` and iteration over its names.

    Example:
        >>> registry = jp.KernelRegistry.default()
        >>> registry.register("cube", lambda x: x**3)
        >>> g = jp.Graph()
        >>> g.output(y=g.call("cube", g.call("add", g.input("x"), 1.0)))
        >>> float(jp.compile(g, registry)(x=1.0)["y"])
        8.0
    """

    def __init__(self) -> None:
        self._kernels: dict[str, Callable[..., Any]] = {}

    @classmethod
    def default(cls) -> "KernelRegistry":
        """A new registry with `"add"`, `"matmul"`, `"relu"` and other common functions of JAX's."""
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
        """The function that is registered as `name`, or None."""
        return self._kernels.get(name)

    def resolve(self, kernel: Kernel | str, node: str) -> Kernel:
        """The kernel that the node with the id `node` calls: `kernel`, or the one of that name.

        Raises:
            KernelNotFound: if the name is not registered.
        """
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
