"""Choosing how a loop runs, when it is lowered: as one native kernel, or in XLA's operations."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from jax import lax

from jaxplan.control import lanes
from jaxplan.control.calls import LoopCall, PullCall
from jaxplan.control.iteration import Iteration
from jaxplan.control.tracing.primitive import Target, target
from jaxplan.control.tracing.staging import (
    Arrays,
    Mask,
    memoised,
    present,
    scatter,
    select,
    spread,
    zeros,
)
from jaxplan.control.xla import loops as xla_loops
from jaxplan.core.errors import GraphError

if TYPE_CHECKING:
    from jaxplan.control.native.kernel import Job, Kernel, Style
    from jaxplan.control.native.launch import Device

Bind = Callable[..., Arrays]
"""`(*args, call) -> results`: the primitive that is being expanded."""


class Native(NamedTuple):
    device: "Device"
    kernel: "Kernel"


def choose(call: LoopCall | PullCall, args: Arrays, where: Target) -> Native | str:
    """The kernel for a call with operands of these types, or the reason why XLA runs it."""
    it = call.it
    if it.backend == "xla":
        return "kernels are turned off"
    if where.is_export:
        return "an exported function holds only XLA's operations"

    # A program with no loop does not wait for these imports.
    from jaxplan.control.native import devices
    from jaxplan.control.native.ir.values import Unfusable
    from jaxplan.control.native.kernel import Job

    rows = it.split(args).rows
    laned_rows = it.split(call.laned).rows if call.laned else [False] * len(rows)
    axes = getattr(call, "axes", 0)
    if isinstance(call, PullCall):
        call = PullCall(it, call.laned, call.wrt, call.given)
    lengths = tuple(x.shape[own] for x, own in zip(rows, laned_rows, strict=True))
    everything = (True,) * (sum(call.reached) if isinstance(call, PullCall) else it.n_results + 2)
    job = Job(call, everything if axes or where.used is None else where.used, lengths)
    try:
        device = devices.device(where.platform)
        kernel = _built(it, job, device.style(call.laned is not None))
    except Unfusable as reason:
        return str(reason)
    return kernel if isinstance(kernel, str) else Native(device, kernel)


@memoised
def _built(it: Iteration, job: "Job", style: "Style") -> "Kernel | str":
    from jaxplan.control.native.ir.values import Unfusable
    from jaxplan.control.native.kernel import build

    try:
        return build(job, style)
    except Unfusable as reason:
        return str(reason)
    except Exception as error:  # Another version of JAX may hold what no rule expects.
        return f"its kernel could not be built ({type(error).__name__}: {error})"


def _chosen(call: LoopCall | PullCall, args: Arrays) -> Native | None:
    where = target()
    is_empty = call.laned is not None and lanes.lane_count(args, call.laned) == 0
    if where is None or where.is_checked or is_empty:
        return None
    choice = choose(call, args, where)
    if isinstance(choice, Native):
        return choice
    if call.it.backend == "native":
        raise GraphError(
            f"loop {call.it.name!r} cannot be a native kernel: {choice}.",
            'Use the backend "auto", which leaves such a loop to XLA.',
            call.it.name,
        )
    return None


def _is_in_kernel() -> bool:
    return (where := target()) is not None and where.platform == "kernel"


def run(*args: Any, call: LoopCall, bind: Bind) -> Arrays:
    if _is_in_kernel():
        return _lanes_in_kernel(call, args, bind)
    if (native := _chosen(call, args)) is None:
        return xla_loops.run(call, args)
    from jaxplan.control.native import launch

    return launch.run(*native, call, args)


def pull(*args: Any, call: PullCall, bind: Bind) -> Arrays:
    native = None if _is_in_kernel() else _chosen(call, args)
    if native is None and not _is_in_kernel():
        return xla_loops.pull(call, args)
    from jaxplan.control.native import launch

    plain = PullCall(call.it, call.laned, call.wrt, call.given)
    fixed = len(args) - sum(call.given)

    def one_row(cts: Arrays) -> Arrays:
        if native is None:
            return _pull_in_kernel(plain, (*args[:fixed], *cts), bind)
        return launch.pull(*native, plain, (*args[:fixed], *cts))

    for _ in range(call.axes):
        one_row = functools.partial(lax.map, one_row)
    return one_row(list(args[fixed:]))


def _lanes_in_kernel(call: LoopCall, args: Arrays, bind: Bind) -> Arrays:
    """A kernel's slots are taken, so the lanes of a loop in its body are part of one lane."""
    it, laned, n = call.it, call.laned, call.it.n_results + 2
    assert laned is not None

    def one_loop(it: Iteration, operands: Arrays) -> Arrays:
        return bind(*operands, call=LoopCall(it, None))

    if it.stop_together(laned):
        outs, batched = lanes.run_in_lockstep(one_loop, it, args, laned)
        outs = spread(outs, batched, (True,) * n, lanes.lane_count(args, laned))
    else:
        outs = lanes.one_by_one(functools.partial(one_loop, it), args, laned)
    return [*outs, *map(zeros, call.result_types(args)[n:])]


def _pull_in_kernel(call: PullCall, args: Arrays, bind: Bind) -> Arrays:
    it, laned, (residuals, cts) = call.it, call.laned, call.split(args)
    residuals = residuals[: it.n_operands + 1]

    def one_loop(it: Iteration, residuals: Arrays, wrt: Mask, cts: Arrays) -> Arrays:
        inner = PullCall(it, None, wrt, present(cts))
        return scatter(bind(*residuals, *select(cts, inner.given), call=inner), inner.reached)

    if laned is None:
        found = one_loop(it, residuals, call.wrt, cts)
    elif laned[-1]:
        found = lanes.pull_one_by_one(one_loop, it, residuals, laned, call.wrt, cts)
    else:
        found = lanes.pull_in_lockstep(one_loop, it, residuals, laned[:-1], call.wrt, cts)
    return select(found, call.reached)
