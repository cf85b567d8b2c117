"""Choosing how a loop runs, when it is lowered: as one native kernel, or in XLA's operations."""

from collections.abc import Callable
from typing import Any

from jaxplan.control.calls import LoopCall, PullCall
from jaxplan.control.tracing.staging import Arrays
from jaxplan.control.xla import loops as xla_loops


def run(*args: Any, call: LoopCall) -> Arrays:
    return xla_loops.run(call, args)


def pull(*args: Any, call: PullCall, bind: Callable[..., Arrays]) -> Arrays:
    return xla_loops.pull(call, args)
