"""Calling a kernel from a JAX function: its operands, its results and its working memory."""

from typing import Protocol

import jax
import numpy as np

from jaxplan.control.calls import LoopCall, PullCall
from jaxplan.control.lanes import lane_count
from jaxplan.control.native import alarms
from jaxplan.control.native.drivers.batch import Division
from jaxplan.control.native.kernel import NativeKernel, Style
from jaxplan.control.tracing.staging import Arrays, key_words, select, type_of, with_keys, zeros


class Device(Protocol):
    """A kind of processor that runs kernels."""

    def style(self, has_lanes: bool) -> Style: ...

    def division(self, kernel: NativeKernel, lanes: int, is_pull: bool) -> Division: ...

    def workspace(self, kernel: NativeKernel, division: Division) -> int:
        """The bytes of scratch memory for all the threads."""

    def start(
        self,
        kernel: NativeKernel,
        division: Division,
        operands: Arrays,
        types: Arrays,
        aliases: dict[int, int],
    ) -> Arrays:
        """Results of these `types`. `aliases` has the operands that some of them start as."""


def run(device: Device, kernel: NativeKernel, call: LoopCall, args: Arrays) -> Arrays:
    types = call.iteration.outputs(call.result_types(args))
    lanes = 1 if call.is_batched is None else lane_count(args, call.is_batched)
    division = device.division(kernel, lanes, False)
    outs = _started(device, kernel, division, args, types.without_tape())
    return [*outs, *map(zeros, types.tape)]  # A tape of zeros says that it is not filled.


def pull(device: Device, kernel: NativeKernel, call: PullCall, args: Arrays) -> Arrays:
    residuals, cts = call.split(args)
    cts = select(cts, call.has_cotangent)
    division = device.division(kernel, 1 if call.is_batched is None else len(cts[0]), True)
    places = select(range(call.iteration.n_operands), call.reached)
    is_own = [bool(call.is_batched and call.is_batched[i]) for i in places]
    types = [
        type_of(args[i], None if own else (division.tasks, *args[i].shape))
        for i, own in zip(places, is_own, strict=True)
    ]
    operand_cts = _started(device, kernel, division, (*residuals.without_tape(), *cts), types)
    return [x if own else x.sum(0) for x, own in zip(operand_cts, is_own, strict=True)]


def _started(
    device: Device, kernel: NativeKernel, division: Division, args: Arrays, types: Arrays
) -> Arrays:
    types = [*types, *[alarms.CODE] * bool(kernel.callbacks)]
    is_written = tuple(x is not None for x in kernel.outputs)
    results = [jax.eval_shape(key_words, t) for t in select(types, is_written)]
    operands = [
        np.array(division, np.int32),
        *(key_words(x) for x, argument in zip(args, kernel.inputs, strict=True) if argument),
        *(x for _, x in kernel.constants),
    ]
    aliases = {}
    for place in select(range(len(results)), select(kernel.cleared, is_written)):
        aliases[len(operands)] = place
        operands.append(zeros(results[place]))
    workspace = jax.ShapeDtypeStruct((device.workspace(kernel, division),), np.uint8)
    assert len(operands) + len(results) + 1 == len(kernel.names)
    outs = iter(device.start(kernel, division, operands, [*results, workspace], aliases))
    pairs = zip(types, is_written, strict=True)
    values = [with_keys(next(outs), t) if written else zeros(t) for t, written in pairs]
    return alarms.checked(values[:-1], values[-1], kernel.callbacks) if kernel.callbacks else values
