"""Choosing how a loop runs, when it is lowered: as one native kernel, or in XLA's operations."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import jax
from jax import lax

from jaxplan.control import lanes
from jaxplan.control.calls import LoopCall, PullCall
from jaxplan.control.iteration import Iteration, Residuals
from jaxplan.control.tracing.primitive import Target, target
from jaxplan.control.tracing.staging import (
    Arrays,
    Mask,
    memoised,
    present,
    scatter,
    select,
    zeros,
)
from jaxplan.control.xla import loops as xla_loops
from jaxplan.core.errors import GraphError

if TYPE_CHECKING:
    from jaxplan.control.native.kernel import KernelSpec, NativeKernel, Style
    from jaxplan.control.native.launch import Device

Bind = Callable[..., Arrays]
"""`(*args, call) -> results`: the primitive that is being expanded."""


class Native(NamedTuple):
    """A kernel, with the device that runs it."""

    device: "Device"
    kernel: "NativeKernel"


def choose(call: LoopCall | PullCall, args: Arrays, where: Target) -> Native | str:
    """The kernel for a call with operands of these types, or the reason why XLA runs it."""
    iteration = call.iteration
    if iteration.backend == "xla":
        return "kernels are turned off"
    if where.is_export:
        return "an exported function holds only XLA's operations"

    # A program with no loop does not wait for these imports.
    from jaxplan.control.native import devices
    from jaxplan.control.native.ir.values import Unfusable
    from jaxplan.control.native.kernel import KernelSpec

    rows = iteration.split(args).rows
    batched_rows = iteration.split(call.is_batched).rows if call.is_batched else [False] * len(rows)
    axes = getattr(call, "axes", 0)
    if isinstance(call, PullCall):
        call = replace(call, axes=0)
    lengths = tuple(x.shape[own] for x, own in zip(rows, batched_rows, strict=True))
    outputs = sum(call.reached) if isinstance(call, PullCall) else iteration.n_outputs
    everything = (True,) * outputs
    spec = KernelSpec(call, everything if axes or where.used is None else where.used, lengths)
    try:
        device = devices.device(where.platform)
        kernel = _built(iteration, spec, device.style(call.is_batched is not None))
    except Unfusable as reason:
        return str(reason)
    return kernel if isinstance(kernel, str) else Native(device, kernel)


@memoised
def _built(iteration: Iteration, spec: "KernelSpec", style: "Style") -> "NativeKernel | str":
    """The kernel, or why there is none. Either is kept for as long as the iteration lives."""
    from jaxplan.control.native.ir.values import Unfusable
    from jaxplan.control.native.kernel import build

    try:
        return build(spec, style)
    except Unfusable as reason:
        return str(reason)
    except Exception as error:  # Another version of JAX may hold what no rule expects.
        return f"its kernel could not be built ({type(error).__name__}: {error})"


def _chosen(call: LoopCall | PullCall, args: Arrays) -> Native | None:
    where = target()
    is_empty = call.is_batched is not None and lanes.lane_count(args, call.is_batched) == 0
    if where is None or where.is_checked or is_empty:
        return None
    choice = choose(call, args, where)
    if isinstance(choice, Native):
        return choice
    if call.iteration.backend == "native":
        raise GraphError(
            f"loop {call.iteration.name!r} cannot be a native kernel: {choice}.",
            'Use the backend "auto", which leaves such a loop to XLA.',
            call.iteration.name,
        )
    return None


def _is_in_kernel() -> bool:
    return (where := target()) is not None and where.platform == "kernel"


def run(*args: jax.Array, call: LoopCall, bind: Bind) -> Arrays:
    if _is_in_kernel():
        return _lanes_in_kernel(call, args, bind)
    if (native := _chosen(call, args)) is None:
        return xla_loops.run(call, args)
    from jaxplan.control.native import launch

    return launch.run(*native, call, args)


def pull(*args: jax.Array, call: PullCall, bind: Bind) -> Arrays:
    native = None if _is_in_kernel() else _chosen(call, args)
    if native is None and not _is_in_kernel():
        return xla_loops.pull(call, args)
    from jaxplan.control.native import launch

    plain = replace(call, axes=0)
    fixed = len(args) - sum(call.has_cotangent)

    def one_row(cts: Arrays) -> Arrays:
        if native is None:
            return _pull_in_kernel(plain, (*args[:fixed], *cts), bind)
        return launch.pull(*native, plain, (*args[:fixed], *cts))

    for _ in range(call.axes):
        one_row = functools.partial(lax.map, one_row)
    return one_row(list(args[fixed:]))


def _lanes_in_kernel(call: LoopCall, args: Arrays, bind: Bind) -> Arrays:
    """A kernel's slots are taken, so the lanes of a loop in its body are part of one lane."""
    iteration, is_batched = call.iteration, call.is_batched
    assert is_batched is not None

    def one_loop(iteration: Iteration, operands: Arrays) -> Arrays:
        return bind(*operands, call=LoopCall(iteration, None))

    if iteration.stop_together(is_batched):
        outs = lanes.run_together(one_loop, iteration, args, is_batched)
    else:
        outs = lanes.one_by_one(functools.partial(one_loop, iteration), args, is_batched)
    return [*outs, *map(zeros, call.tape_types(args))]


def _pull_in_kernel(call: PullCall, args: Arrays, bind: Bind) -> Arrays:
    iteration, is_batched, (residuals, cts) = call.iteration, call.is_batched, call.split(args)
    residuals = residuals._replace(tape=())  # A kernel writes its own.

    def one_loop(iteration: Iteration, residuals: Residuals, wrt: Mask, cts: Arrays) -> Arrays:
        inner = PullCall(iteration, None, wrt, present(cts))
        outs = bind(*residuals.flat(), *select(cts, inner.has_cotangent), call=inner)
        return scatter(outs, inner.reached)

    if is_batched is None:
        operand_cts = one_loop(iteration, residuals, call.wrt, cts)
    else:
        passes_differ = is_batched[-1]
        pull = lanes.pull_one_by_one if passes_differ else lanes.pull_in_lockstep
        operand_cts = pull(one_loop, iteration, residuals, is_batched[:-1], call.wrt, cts)
    return select(operand_cts, call.reached)
