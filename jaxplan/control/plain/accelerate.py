"""`accelerate` and `while_loop`: our loops for functions that were written in plain JAX."""

import functools
import sys
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core.primitives import while_p

from jaxplan.control.loop import loop
from jaxplan.control.rewriting import equinox
from jaxplan.control.rewriting.rewriter import Rewriter
from jaxplan.control.tracing.staging import Arrays, Flat, equations
from jaxplan.core.errors import GraphError
from jaxplan.core.jaxprs import bind, read
from jaxplan.core.lru import LRU
from jaxplan.core.values import PyTree, Skeleton, flatten, is_array, leaf_names, split

P = ParamSpec("P")
T = TypeVar("T")

_KEPT = 256
"""Kinds of call whose compiled forms are kept, for each function."""
_compiled: weakref.WeakKeyDictionary[Callable[..., Any], Callable[[Skeleton], Any]]
_compiled = weakref.WeakKeyDictionary()
"""For each function, a cache from the static part of a call to its compiled form."""
_loops: LRU[Hashable, Flat] = LRU(_KEPT)
"""The compiled forms of `while_loop`, by the parameters of JAX's equation."""


class UnhashableArgument(GraphError, TypeError):
    """A static argument that could change with no sign of it."""


def accelerate(fn: Callable[P, T]) -> Callable[P, T]:
    """The same JAX function, compiled, with its loops and branches run by jaxplan.

    Each `lax.while_loop`, `scan`, `fori_loop`, `cond` and `switch` in it keeps its meaning, at any
    depth, and so do the loops of Diffrax, Optimistix and BlackJAX. A small loop becomes one native
    kernel. Under `jax.vmap` no lane waits for the slowest, so put the `vmap` outside. Reverse mode
    works through `while_loop`. `jp.explain` tells how each loop runs.

    It is a decorator too, and composes with `jit`, `vmap`, `grad`, `jvp` and itself in any order.
    `fn` is traced once for each type of call, and Python values that it captures are read then. A
    custom derivative rule still decides the derivative. A loop that jaxplan cannot take, such as
    one with a collective, stays as it was written. Under `jax.disable_jit`, `fn` is just called.

    Args:
        fn: a function, or a callable pytree such as an Equinox module.

    Returns:
        A function of the same arguments. As under `equinox.filter_jit`, the arrays in them are
        traced. All else, Python numbers included, is static and must be hashable.

    Raises:
        GraphError: if `fn` is not callable. The function that is returned raises it, as an error
            that is also a `TypeError`, for an argument that is neither an array nor hashable.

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

    # A function keeps what was compiled for as long as it lives, as in `jax.jit`. Any other
    # callable may be a pytree with arrays of its own, so it counts as an argument.
    owner, tree = (fn, None) if isinstance(fn, FunctionType) else (accelerate, fn)
    if isinstance(fn, MethodType):  # Its object may have changed since it was last wrapped.
        owner, tree = lambda *args, **kwargs: fn(*args, **kwargs), None
        owner.__name__ = fn.__name__
    # This is every warm call's path. `lru_cache` hashes a skeleton once, and `LRU` several times.
    compile = functools.lru_cache(_KEPT)(functools.partial(_compile, weakref.ref(owner)))
    _compiled.setdefault(owner, compile)

    @functools.wraps(fn, updated=())
    def accelerated(*args: P.args, **kwargs: P.kwargs) -> T:
        if jax.config.jax_disable_jit:
            return fn(*args, **kwargs)
        arrays, skeleton = _split_arrays((tree, args, kwargs))
        outs, result = _compiled[owner](skeleton)(arrays)
        return result.skeleton.fill(outs)

    return accelerated


def while_loop(cond_fun: Callable[[T], Any], body_fun: Callable[[T], T], init_val: T) -> T:
    """`jax.lax.while_loop`, as `jp.accelerate` runs it: with reverse mode, lanes and kernels.

    Use it to replace one loop in code that is otherwise plain JAX. It means what `lax.while_loop`
    means: it has no cap, and a NaN does not stop it. Its functions may close over arrays and
    tracers, and the loops and branches in them are accelerated too.

    Args:
        cond_fun: from the carry to whether there is another pass. There may be none at all.
        body_fun: from the carry to the next, which has the same structure and types.
        init_val: the first carry.

    Returns:
        The last carry. Passes are counted in 31 bits, and a loop that uses them up gives NaN for
        its floats and an extreme value for its integers.

    Raises:
        TypeError: as `lax.while_loop` does, if `cond_fun` does not give one bool, or if `body_fun`
            changes the carry's structure or types.

    Example:
        >>> def first_power_from_nine(x):
        ...     return jp.while_loop(lambda y: y < 9, lambda y: y * x, x)
        >>> jax.vmap(first_power_from_nine)(jnp.array([2.0, 3.0, 10.0])).tolist()
        [16.0, 9.0, 10.0]
        >>> float(jax.grad(first_power_from_nine)(2.0))  # Near 2 it is x ** 4.
        32.0
    """
    if jax.config.jax_disable_jit:
        return lax.while_loop(cond_fun, body_fun, init_val)
    trace = jax.make_jaxpr(lambda init: lax.while_loop(cond_fun, body_fun, init), return_shape=True)
    closed, types = trace(init_val)
    jaxpr = closed.jaxpr
    inputs = (*jaxpr.constvars, *jaxpr.invars)
    values = dict(zip(inputs, (*closed.consts, *jax.tree.leaves(init_val)), strict=True))
    for eqn in jaxpr.eqns:
        operands = read(values, eqn.invars)
        is_loop = eqn.primitive is while_p
        outs = _while(eqn.params)(*operands) if is_loop else bind(eqn, operands)
        values.update(zip(eqn.outvars, outs, strict=True))
    return flatten(types)[1].unflatten(map(jnp.asarray, read(values, jaxpr.outvars)))


def _while(params: dict[str, Any]) -> Flat:
    """The compiled form of a `while` equation.

    Its parameters make a sound key: JAX has made operands of all that the loop captures, and it
    reuses the jaxprs of functions that it has traced before.
    """

    def while_loop(*operands: Any) -> Arrays:
        return rewritten(lambda: while_p.bind(*operands, **params), "jp.while_loop")

    return _loops.get_or_make(tuple(params.items()), lambda: jax.jit(while_loop))


def _split_arrays(tree: PyTree) -> tuple[Arrays, Skeleton]:
    return split(tree, list(map(is_array, jax.tree.leaves(tree))))


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    skeleton: Skeleton


def _compile(owner: Callable[[], Any], skeleton: Skeleton) -> Callable[[Arrays], Any]:
    """The function of a call's arrays, given the rest of the call and a weak reference."""
    tree, args, kwargs = skeleton.fill([0] * sum(leaf is None for leaf in skeleton.statics))
    _check_hashable(args, "args")
    _check_hashable(kwargs, "kwargs")
    name = getattr(owner() if tree is None else tree, "__name__", type(tree).__name__)

    def run(arrays: Arrays) -> tuple[Arrays, _Static]:
        tree, args, kwargs = skeleton.fill(arrays)
        fn = owner() if tree is None else tree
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


def _check_hashable(tree: PyTree, root: str) -> None:
    for name, leaf in zip(leaf_names(tree, root), jax.tree.leaves(tree), strict=True):
        if not isinstance(leaf, Hashable):
            raise UnhashableArgument(
                f"{name} is a {type(leaf).__name__}, which is neither an array nor hashable.",
                "Pass arrays, pytrees, or values that cannot change, such as a frozen dataclass.",
            )


def rewritten(thunk: Callable[[], PyTree], name: str, lanes_are_apart: bool = False) -> PyTree:
    """What `thunk()` gives, computed with our primitives. It may close over tracers.

    Args:
        name: what `explain` calls the function that a loop is in, unless a `jit` is nearer.
        lanes_are_apart: whether lanes never see each other here, whatever the code asks for.
    """
    return Rewriter(loop, name, lanes_are_apart).call(thunk)
