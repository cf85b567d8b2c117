"""Tracing a body once, with the values that it closes over made explicit."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend import core

from jaxplan.control.tracing.staging import Arrays, Flat


class Captured(NamedTuple):
    """`fn(*consts, *args)` replays the body."""

    fn: Flat
    consts: list[Any]
    forwards: list[int | None]
    """For each output, the argument that it merely passes on, if any."""
    jaxpr: core.Jaxpr


def capture(body: Callable[..., Arrays], types: Arrays) -> Captured:
    """Trace `body`. Its captured arrays become operands, so that lanes can share them."""
    closed = jax.make_jaxpr(lambda *args: list(body(*args)))(*types)
    jaxpr, count = closed.jaxpr, len(closed.consts)

    def replay(*args: jax.Array) -> Arrays:
        return jax.core.eval_jaxpr(jaxpr, args[:count], *args[count:])

    place = {id(v): i for i, v in enumerate(jaxpr.invars)}
    return Captured(replay, list(closed.consts), [place.get(id(v)) for v in jaxpr.outvars], jaxpr)
