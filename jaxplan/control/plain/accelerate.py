"""`accelerate` and `while_loop`: our loops for functions that were written in plain JAX."""

import functools
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxplan.control.plain import equinox
from jaxplan.control.plain.rewrite import rewritten
from jaxplan.control.tracing.staging import Arrays, equations
from jaxplan.core.errors import GraphError
from jaxplan.core.values import Skeleton, is_array, is_number, leaf_names, split

P = ParamSpec("P")
T = TypeVar("T")

_KEPT = 256
"""Kinds of call, over all functions, whose compiled forms are kept."""


class UnhashableArgument(GraphError, TypeError):
    """A static argument that could change with no sign of it."""


def accelerate(fn: Callable[P, T]) -> Callable[P, T]:
    """The same JAX function, compiled, with its loops and branches run by jaxplan.

    Each `lax.while_loop`, `scan`, `fori_loop`, `cond` and `switch` in it keeps its meaning, at any
    depth, and so do the loops of Diffrax, Optimistix and BlackJAX. A small loop becomes one native
    kernel. Under `jax.vmap` no lane waits for the slowest, so put the `vmap` outside. Reverse mode
    works through `while_loop`. `jp.explain` tells how each loop runs.

    Args:
        fn: a function, or a callable pytree such as an Equinox module.

    Returns:
        A function of the same arguments. As under `equinox.filter_jit`, the arrays in them are
        traced. All else, Python numbers included, is static and must be hashable.

    Example:
        >>> @jp.accelerate
        ... def halved(x):
        ...     return jax.lax.while_loop(lambda x: x > 1, lambda x: x / 2, x)
        >>> jax.vmap(jax.grad(halved))(jnp.array([1.0, 3.0])).tolist()
        [1.0, 0.25]
    """
    if not callable(fn):
        raise GraphError(
            f"jp.accelerate takes a function, but got a {type(fn).__name__}.",
            "Write jp.accelerate(fn)(x), not jp.accelerate(fn(x)).",
        )

    @functools.wraps(fn, updated=())
    def accelerated(*args: P.args, **kwargs: P.kwargs) -> T:
        if jax.config.jax_disable_jit:
            return fn(*args, **kwargs)
        arrays, skeleton = _split_arrays((fn, args, kwargs))
        outs, result = _compiled(skeleton)(arrays)
        return result.skeleton.fill(outs)

    return accelerated


def while_loop(cond_fun: Callable[[T], Any], body_fun: Callable[[T], T], init_val: T) -> T:
    """`jax.lax.while_loop`, as `jp.accelerate` runs it: with reverse mode, lanes and kernels.

    Args:
        cond_fun: from the carry to whether there is another pass. There may be none at all.
        body_fun: from the carry to the next, which has the same structure and types.
        init_val: the first carry.

    Returns:
        The last carry.

    Example:
        >>> float(jax.grad(lambda x: jp.while_loop(lambda y: y < 9, lambda y: y * x, x))(2.0))
        32.0
    """
    start = jax.tree.map(lambda x: jnp.asarray(x) if is_number(x) else x, init_val)
    return accelerate(lax.while_loop)(cond_fun, body_fun, start)


def _split_arrays(tree: Any) -> tuple[Arrays, Skeleton]:
    return split(tree, list(map(is_array, jax.tree.leaves(tree))))


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    skeleton: Skeleton


@functools.lru_cache(_KEPT)
def _compiled(skeleton: Skeleton) -> Callable[[Arrays], tuple[Arrays, _Static]]:
    """The function of a call's arrays, given the rest of the call."""
    fn, args, kwargs = skeleton.fill([0] * sum(leaf is None for leaf in skeleton.statics))
    _check_hashable(args, "args")
    _check_hashable(kwargs, "kwargs")
    name = getattr(fn, "__name__", type(fn).__name__)

    def run(arrays: Arrays) -> tuple[Arrays, _Static]:
        fn, args, kwargs = skeleton.fill(arrays)
        outs, result = _split_arrays(rewritten(lambda: fn(*args, **kwargs), name))
        return outs, _Static(result)

    run.__name__ = run.__qualname__ = name
    jitted = jax.jit(run)
    chosen: list[Callable[[Arrays], Any]] = []

    def call(arrays: Arrays) -> tuple[Arrays, _Static]:
        if not chosen:
            # Only under its own `jit` does Equinox raise its error, with the stack that led to it.
            may_raise = any(
                map(equinox.is_error_check, equations(jitted.trace(arrays).jaxpr.jaxpr))
            )
            chosen.append(sys.modules["equinox"].filter_jit(jitted) if may_raise else jitted)
        return chosen[0](arrays)

    return call


def _check_hashable(tree: Any, root: str) -> None:
    for name, leaf in zip(leaf_names(tree, root), jax.tree.leaves(tree), strict=True):
        if not isinstance(leaf, Hashable):
            raise UnhashableArgument(
                f"{name} is a {type(leaf).__name__}, which is neither an array nor hashable.",
                "Pass arrays, pytrees, or values that cannot change, such as a frozen dataclass.",
            )
