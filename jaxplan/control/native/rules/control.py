"""Loops and branches inside a kernel's body: JAX's, and our own."""

import functools
import math
import operator
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from jaxplan.control.calls import LoopCall, PullCall
from jaxplan.control.native import arrays, backward, cells, forward
from jaxplan.control.native.arrays import Array, Index
from jaxplan.control.native.cells import Cell
from jaxplan.control.native.evaluate import Evaluator, Rule, Site, always, mask_of
from jaxplan.control.native.ir import flow
from jaxplan.control.native.ir import values as ir
from jaxplan.control.native.ir.memory import Variable
from jaxplan.control.native.ir.pairs import Element, choose
from jaxplan.control.native.ir.values import Value
from jaxplan.control.tracing.cost import LOOPS, size_of
from jaxplan.control.tracing.staging import equations, select
from jaxplan.core.jaxprs import scan_counts

_MOST_UNROLLED_STEPS = 16
_UNROLLED_SCAN = 100
"""Times the size of a small array: the elements that a scan's steps may compute, if unrolled."""
_CHEAP_ARM = 24
"""Elements that an arm may compute for it to run always, which is quicker than to ask."""
_NESTED_RING_BYTES = 8 << 10


def _weight(function: Any) -> float:
    """About how many elements a jaxpr computes, counting a large array as one that is unrolled."""
    most, total = ir.current().unrolled, 0.0
    for eqn in equations(getattr(function, "jaxpr", function)):
        if eqn.primitive.name in LOOPS:
            return math.inf
        total += sum(min(size_of(v), most) for v in eqn.outvars)
        total += eqn.params["length"] if eqn.primitive.name == "scan" else 0
    return total


def _carried(site: Site, start: int, count: int) -> list[Cell]:
    places = range(start, start + count)
    return [Cell(site.operands[i], site.is_spare_among_operands(i)) for i in places]


def _while(
    site: Site, *operands: Array, cond_jaxpr: Any, body_jaxpr: Any, **counts: int
) -> list[Array]:
    a, b = counts["cond_nconsts"], counts["cond_nconsts"] + counts["body_nconsts"]
    evaluator, consts = site.evaluator, list(map(arrays.settled, operands[:b]))
    carry = _carried(site, b, len(operands) - b)
    with flow.forever():
        before = [cell.get() for cell in carry]
        (flags,) = evaluator.run(cond_jaxpr, [*consts[:a], *before])
        flags = arrays.settled(flags)
        goes_on = _any(flags)
        flow.leave_if(~ir.in_any_slot(goes_on & evaluator.live))
        flag = mask_of(goes_on)
        spare = frozenset() if flags.shape else cells.memories(carry)
        after = evaluator.within(flag).run(body_jaxpr, [*consts[a:], *before], spare)
        if flags.shape:  # Under `vmap`, the predicate has a flag for each row of the carry.
            after = [_by_row(flags, *pair) for pair in zip(after, before, strict=True)]
        cells.assign(carry, after, flag, evaluator.live)
        evaluator.alarms.leave_if_raised()
    return [cell.get() for cell in carry]


def _any(flags: Array) -> Value:
    if arrays.is_small(flags.shape):
        return functools.reduce(operator.or_, flags.elements(), ~always())
    is_any_set = Variable(~always())
    for index in arrays.each_index(flags.shape, spreads=False):
        is_any_set.set(is_any_set.get() | flags.at(index))
    return is_any_set.get()


def _by_row(flags: Array, yes: Array, no: Array) -> Array:
    def at(index: Index, flags: Array, yes: Array, no: Array) -> Element:
        return choose(flags.at(index[: len(flags.shape)]), yes.at(index), no.at(index))

    return arrays.computed(yes.shape, yes.dtype, at, flags, yes, no)


def _scan(
    site: Site, *operands: Array, jaxpr: Any, length: int, reverse: bool, **params: Any
) -> list[Array]:
    a, n = scan_counts(params)
    budget = _UNROLLED_SCAN * ir.current().unrolled
    unrolls = length <= 1 or (length <= _MOST_UNROLLED_STEPS and length * _weight(jaxpr) <= budget)
    evaluator, consts = site.evaluator, list(map(arrays.settled, operands[:a]))
    rows = [x if unrolls else arrays.addressable(arrays.settled(x)) for x in operands[a + n :]]
    carry = _carried(site, a, n)
    stacks = [arrays.blank(t, not unrolls) for t in site.types[n:]]
    for turn in flow.steps(0, length if unrolls else ir.as_index(length), unrolls):
        index = length - 1 - turn if reverse else turn
        args = [*consts, *(cell.get() for cell in carry), *(arrays.row(x, index) for x in rows)]
        outs = evaluator.run(jaxpr, args, cells.memories(carry))
        for stack, x in zip(stacks, outs[n:], strict=True):
            arrays.write_row(stack, index, x)
        cells.assign(carry, outs[:n], always(), evaluator.live)
    return [*(cell.get() for cell in carry), *stacks]


def _cond(site: Site, which: Array, *operands: Array, branches: Sequence[Any], **_: Any) -> Any:
    evaluator, index = site.evaluator, ir.clamp(which.at(()), 0, len(branches) - 1)
    # An array that several arms capture is an operand once for each.
    spares = {
        i: x
        for i, x in enumerate(operands)
        if site.is_spare(x, *(other for other in site.operands if other is not x))
    }
    spare = frozenset().union(*(x.reads for x in spares.values()))
    if index.known is not None:
        return evaluator.run(branches[index.known], operands, spare)
    args = list(map(arrays.settled, operands))
    results = [_result(evaluator, branches, place, t, spares) for place, t in enumerate(site.types)]
    for number, arm in enumerate(branches):
        flag, is_cheap = index.eq(number), _weight(arm) <= _CHEAP_ARM and not spare
        with nullcontext() if is_cheap else flow.only_if(ir.in_any_slot(flag & evaluator.live)):
            flag = flag if is_cheap else mask_of(flag)
            outs = evaluator.within(flag).run(arm, args, spare)
            cells.assign(results, outs, flag, evaluator.live)
    return [cell.get() for cell in results]


def _result(
    evaluator: Evaluator, arms: Sequence[Any], place: int, like: Any, spares: dict[int, Array]
) -> Cell:
    """Where a branch puts a result. A buffer that some arm only passes on stays where it is."""
    for body in map(evaluator.body, arms):
        for i in spares:
            if body.outputs[place] is body.inputs[i]:
                taken = spares[i]
                for same in [k for k, x in spares.items() if x is taken]:
                    del spares[same]
                return Cell(taken, spare=True)
    return Cell(arrays.blank(like), spare=True)


def _loop(site: Site, *operands: Array, call: LoopCall, **_: Any) -> list[Array]:
    iteration = call.iteration
    history = [arrays.copied(arrays.zeros(t)) for t in iteration.history_types]
    carry, passes, done = forward.run(
        site.evaluator,
        iteration,
        iteration.split(operands),
        history,
        lambda i: site.is_spare_among_operands(iteration.n_consts + i),
    )
    blank_tape = map(arrays.zeros, iteration.outputs(site.types).tape)
    return [*carry, *history, passes, done, *blank_tape]


def _pull(site: Site, *args: Array, call: PullCall, **_: Any) -> list[Array]:
    iteration, (residuals, cts) = call.iteration, call.split(args)
    places = select(range(iteration.n_operands), call.reached)
    first_row = iteration.n_consts + iteration.n_carry
    rows = {i: arrays.copied(arrays.zeros(args[i])) for i in places if i >= first_row}

    def put_row(place: int, index: Value, ct: Array, mask: Value) -> None:
        arrays.write_row(rows[place], index, ct, mask)

    def is_spare(ct: Array) -> bool:
        return site.is_spare_among_operands(args.index(ct))

    operands, passes = iteration.split(residuals.operands), residuals.passes.at(())
    operand_cts = backward.pull(
        site.evaluator,
        iteration,
        operands,
        passes,
        call.wrt,
        cts,
        put_row,
        _NESTED_RING_BYTES,
        is_spare,
    )
    return [rows.get(i) or operand_cts[i] or arrays.zeros(args[i]) for i in places]


def _alarm(site: Site, is_raised: Array, message: Array, *values: Array, callback: Any) -> Any:
    flag = is_raised.at(()).ne(0) & site.evaluator.live
    site.evaluator.alarms.raise_if(flag, message.at(()), callback)
    return values


RULES: dict[str, Rule] = {
    "alarm": _alarm,
    "while": _while,
    "scan": _scan,
    "cond": _cond,
    "jaxplan_loop": _loop,
    "jaxplan_pull": _pull,
}
