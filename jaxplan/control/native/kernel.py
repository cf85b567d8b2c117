"""Building the kernel for a loop or its pullback, or finding why there can be none.

Nothing here depends on the number of lanes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxplan.control.calls import LoopCall, PullCall
from jaxplan.control.iteration import COUNT, FLAG
from jaxplan.control.native.alarms import CODE, Alarms
from jaxplan.control.native.drivers import blocks, refill
from jaxplan.control.native.drivers.batch import Argument, arguments
from jaxplan.control.native.evaluate import Evaluator, always
from jaxplan.control.native.ir import analysis
from jaxplan.control.native.ir.memory import Memory
from jaxplan.control.native.ir.values import (
    Builder,
    LexicalScope,
    TooLong,
    Unfusable,
    Value,
    building,
)
from jaxplan.control.native.rules import RULES
from jaxplan.control.tracing.staging import Mask, equations, select, type_of

_LONGEST = 25_000
"""Operations in a kernel's text. LLVM takes about a second for 10,000."""
_PULLBACK = 4
"""About how many times as large as its loop's kernel that of a pullback is."""
_UNROLLED = (32, 8, 2)
"""The largest array that is taken apart: at first, and then if the kernel comes out too long."""
_WIDEST = 64
"""Slots. Which of them have finished is kept in one 64-bit word."""
_FOUR_VECTORS_BELOW, _TWO_VECTORS_BELOW = 100, 3000
"""Operations in a pass. A longer pass needs more registers, so fewer vectors fit side by side."""


class KernelSpec(NamedTuple):
    """What a kernel is to compute."""

    call: LoopCall | PullCall
    used: Mask
    """The results that something reads."""
    lengths: tuple[int, ...]
    """The lengths of the operands that a pass takes a row of."""


class Style(NamedTuple):
    """How a target runs a loop, and how large a loop it runs better than XLA does."""

    vector_bytes: int
    """0 where there are no vectors."""
    has_lanes: bool
    """Whether the slots of a vector are lanes."""
    has_queue: bool
    ring_bytes: int
    """For each lane, the part of a tape that holds consecutive carries."""
    most_work: int
    """Operations in a pass."""
    most_bytes: int
    """Scratch memory for a lane, beside the ring."""
    most_buffers: float = np.inf


@dataclass(frozen=True, eq=False)
class NativeKernel:
    """A whole loop or pullback in basic operations, ready to be compiled for a device."""

    scope: LexicalScope
    live: set[Value]
    width: int
    has_lanes: bool
    refills: bool
    work: int
    """Operations in a pass, counting each loop in it that is not over elements as one pass."""
    inputs: Sequence[Argument | None]
    """For each operand, or None if it is not read."""
    constants: Sequence[tuple[Memory, Any]]
    outputs: Sequence[Argument | None]
    cleared: Mask
    """The outputs that have to start as zeros. Each is also passed as an operand."""
    callbacks: Sequence[Any]
    """The callbacks of its `Alarms`. If there are any, one more output says which is to raise."""

    @property
    def names(self) -> list[str]:
        """The names of the buffers, in order. The last is scratch memory."""
        return [
            "division",
            *(x.memory.source for x in self.inputs if x),
            *(memory.source for memory, _ in self.constants),
            *(f"{x.memory.source}.zeros" for x in select(self.outputs, self.cleared) if x),
            *(x.memory.source for x in self.outputs if x),
            "workspace",
        ]


def build(spec: KernelSpec, style: Style) -> NativeKernel:
    """Write a kernel. It raises `Unfusable` if there is none, or if XLA would be faster."""
    call = spec.call
    slots = max(style.vector_bytes // _widest(call), 1)
    for unrolled in _UNROLLED:
        bodies: dict[int, Any] = {}
        try:
            kernel = _written(spec, style, slots, unrolled, bodies)
        except TooLong:
            if unrolled == _UNROLLED[-1]:
                raise
        else:
            break
    factor = _PULLBACK if isinstance(call, PullCall) else 1
    _refuse_if_large(kernel, style, factor)
    if style.has_lanes and (vectors := _interleaved(kernel.work // factor, style)) > 1:
        return _written(spec, style, min(slots * vectors, _WIDEST), unrolled, bodies)
    return kernel


def _refuse_if_large(kernel: NativeKernel, style: Style, factor: int) -> None:
    if kernel.work > style.most_work * factor:
        raise Unfusable(f"a pass takes {kernel.work:,} operations, which XLA runs faster")
    size = analysis.lay_out(kernel.scope, kernel.live, 1)[1]
    if size > (style.most_bytes + style.ring_bytes) * factor:
        raise Unfusable(f"a lane needs {size >> 10:,} KiB of working memory, which XLA uses better")
    if len(kernel.names) > style.most_buffers:
        raise Unfusable(f"it has over {style.most_buffers} operands and results")


def _interleaved(work: int, style: Style) -> int:
    """Vectors that run side by side. They hide each other's latency, until registers run out."""
    has_many_registers = style.vector_bytes != 32  # AVX2 has 16, and the others 32.
    if work < _FOUR_VECTORS_BELOW and has_many_registers:
        return 4
    return 2 if work < _TWO_VECTORS_BELOW else 1


def _widest(call: LoopCall | PullCall) -> int:
    """The bytes of a slot: 8 if the body has 64-bit floats or carries 64-bit integers."""
    step = call.iteration.step
    computed = {
        v.aval.dtype
        for eqn in equations(step.jaxpr)
        for v in eqn.outvars
        if hasattr(v.aval, "dtype")
    }
    is_wide = any(t in (np.float64, np.complex128) for t in computed)
    return 8 if is_wide or any(t.dtype in (np.int64, np.uint64) for t in step.in_types) else 4


def _written(
    spec: KernelSpec, style: Style, width: int, unrolled: int, bodies: Any
) -> NativeKernel:
    """`bodies` keeps the normal forms, which are the same at every width."""
    call, used, lengths = spec
    iteration, is_pull = call.iteration, isinstance(call, PullCall)
    is_batched = call.is_batched or (False,) * (iteration.n_operands + is_pull)
    consts, carry, rows = iteration.split(iteration.step.in_types)
    rows = [type_of(t, (n, *t.shape)) for t, n in zip(rows, lengths, strict=True)]
    types = [*consts, *carry, *rows]
    results = [*iteration.carry_types, *iteration.history_types]
    refills = False
    with building(Builder(width, style.has_lanes, unrolled, _LONGEST)) as builder:
        evaluator = Evaluator(RULES, always(), Alarms(), bodies)
        if isinstance(call, PullCall):
            ct_types = select(results, call.has_cotangent)
            inputs = arguments(
                "input", [*types, COUNT, *ct_types], [*is_batched, *[True] * len(ct_types)]
            )
            outputs = _outputs(select(types, call.reached), used)
            places = select(range(iteration.n_operands), call.reached)
            cleared = tuple(not is_batched[i] or i >= len(types) - len(rows) for i in places)
            blocks.pull(evaluator, call, inputs, outputs, style.has_queue, style.ring_bytes)
        else:
            inputs = arguments("input", types, is_batched)
            outputs = _outputs([*results, COUNT, FLAG], used)
            cleared = tuple(
                iteration.n_carry <= i < iteration.n_results for i in range(len(outputs))
            )
            if refills := style.has_lanes and iteration.batched(is_batched)[1]:
                refill.run(evaluator, iteration, inputs, outputs)
            else:
                blocks.run(evaluator, iteration, inputs, outputs, style.has_queue)
    if evaluator.alarms.callbacks:
        alarm = Argument(evaluator.alarms.memory, CODE, has_lanes=False)
        outputs, cleared = [*outputs, alarm], (*cleared, True)
    live = analysis.used(builder.root)
    read = {value.attr for value in live if value.op == "load"}
    return NativeKernel(
        builder.root,
        live,
        width,
        style.has_lanes,
        refills,
        analysis.work(builder.root, live),
        [x if x.memory in read else None for x in inputs],
        [(m, name.constant) for name, m in evaluator.constants.items() if m in read],
        outputs,
        cleared,
        evaluator.alarms.callbacks,
    )


def _outputs(types: Sequence[object], used: Mask) -> list[Argument | None]:
    outputs = arguments("output", types, [True] * len(types))
    return [
        x if wanted and all(x.type.shape) else None
        for x, wanted in zip(outputs, used, strict=False)
    ]
