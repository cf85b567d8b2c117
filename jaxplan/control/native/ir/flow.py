"""Loops, conditionals and calls in a kernel.

All slots of a vector follow one path, so a condition must be the same in each: see `in_any_slot`.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from jaxplan.control.native.ir.memory import Variable
from jaxplan.control.native.ir.values import (
    Builder,
    LexicalScope,
    Value,
    as_index,
    building,
    current,
    pure,
    statement,
    where,
)

Function = TypeVar("Function", bound=Callable[..., Any])

_INLINED = 1000
"""Operations of routines that a kernel repeats in place. Past this it calls them, which runs a
little slower and compiles much faster."""


@dataclass(eq=False)
class Block:
    """The inside of a loop or a conditional."""

    scope: LexicalScope
    trips: int
    """How often it runs, if that is known. It serves only to estimate the work."""


@contextmanager
def _block(op: str, args: tuple[Value, ...], trips: int = 1) -> Iterator[None]:
    builder = current()
    outer = builder.scope
    depth = outer.depth + 1
    inner = builder.scope = LexicalScope(outer, depth, depth if op == "if" else outer.floor)
    yield
    inner.is_open, builder.scope = False, outer
    # The block is added last, so that what was moved out of it comes before it.
    inner.owner = statement(op, None, args, Block(inner, trips))


def forever(trips: int = 1) -> AbstractContextManager[None]:
    """A loop that repeats until a `leave_if`."""
    return _block("loop", (), trips)


def leave_if(condition: Value) -> None:
    """End the loop. It must stand directly in that loop, and not in a conditional."""
    statement("leave", None, (condition,))


def only_if(condition: Value) -> AbstractContextManager[None]:
    return _block("if", (condition,))


@contextmanager
def counting(start: Any, stop: Any, step: Any = 1, trips: int = 1) -> Iterator[Value]:
    """A loop over `range(start, stop, step)`, for a positive step."""
    if all(isinstance(x, int) for x in (start, stop, step)):
        trips = len(range(start, stop, step))
    counter = Variable(as_index(start))
    with forever(trips):
        index = counter.get()
        leave_if(index >= as_index(stop))
        yield index
        counter.set(index + as_index(step))


def steps(start: Any, stop: Any, unrolled: bool, trips: int = 1) -> Iterator[Any]:
    """For a `for` statement: Python's integers if `unrolled`, and else the index of one loop."""
    if unrolled:
        yield from range(start, stop)
    else:
        with counting(start, stop, trips=trips) as index:
            yield index


@dataclass(frozen=True, eq=False)
class Routine:
    """A function of values, built once."""

    name: str
    scope: LexicalScope
    params: Sequence[Value]
    results: Sequence[Value]
    is_tuple: bool


@functools.cache
def _built(fn: Callable[..., Any], dtypes: tuple[Any, ...]) -> Routine:
    with building(Builder()) as builder:
        params = [pure("parameter", dtype, (), f"p{i}") for i, dtype in enumerate(dtypes)]
        returned = fn(*params)
    is_tuple = isinstance(returned, tuple)
    return Routine(
        fn.__name__, builder.root, params, returned if is_tuple else (returned,), is_tuple
    )


def _call(op: str, fn: Callable[..., Any], args: Sequence[Value], *guard: Value) -> Any:
    built = _built(fn, tuple(x.dtype for x in args))
    call = pure(op, None, (*args, *guard), built)
    outs = tuple(pure("result", x.dtype, (call,), i) for i, x in enumerate(built.results))
    return outs if built.is_tuple else outs[0]


def routine(fn: Function) -> Function:
    """Marks a long function from values to a value or a tuple, which a kernel may share."""

    @functools.wraps(fn)
    def use(*args: Value) -> Any:
        builder = current()
        if builder.inlined > _INLINED:
            return _call("call", fn, args)
        before, inlined = builder.count, builder.inlined
        returned = fn(*args)
        builder.inlined = inlined + builder.count - before
        return returned

    return cast(Function, use)


def rarely(flag: Value, fn: Callable[..., Any], args: Sequence[Value], otherwise: Any) -> Any:
    """`fn(*args)` where `flag` is set, and else `otherwise`, which may be a tuple of values.

    `fn` is a function at the top of its module. It runs only if some slot needs it, but then in
    all of them, so it must end whatever it is given.
    """
    if flag.known is not None and not flag.known:
        return otherwise
    returned = _call("rare_call", fn, args, flag)
    if isinstance(returned, tuple):
        return tuple(where(flag, *pair) for pair in zip(returned, otherwise, strict=True))
    return where(flag, returned, otherwise)
