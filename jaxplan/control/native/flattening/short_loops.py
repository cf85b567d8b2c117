"""Writing out the passes of a short inner loop, so that its counter is a constant in each.

The stages of a Runge-Kutta step are such a loop. As it is written, each pass picks a row of a
tableau and a place for its result by an index that may differ between lanes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplan.control.iteration import Iteration
from jaxplan.control.native.flattening.normal_form import Name, NormalForm
from jaxplan.control.tracing.cost import LOOPS, operations_in
from jaxplan.control.tracing.staging import Arrays, zeros

_MOST_PASSES = 16
"""The longest loop that is written out. Each pass is another copy of the body to compile."""
_MOVES = ("convert_element_type", "reduce_or", "reshape", "squeeze", "broadcast_in_dim")


def written_out(
    iteration: Iteration, operands: Sequence[Name], body: Callable[[], NormalForm], budget: int
) -> Callable[..., Arrays] | None:
    """`(*operands) -> (*carry, *history, passes, done)` with no loop, if that is short enough."""
    most = min(_MOST_PASSES, budget // (operations_in(iteration.step.jaxpr) + 1))
    if iteration.watch or iteration.record_every != 1 or iteration.step.uses(*LOOPS, "scan"):
        return None
    if not iteration.stops:
        limit = iteration.limit
        return _counted(iteration, limit) if limit and limit <= most else None
    if not (
        iteration.has_gate and iteration.limit is None and (bounds := _bounds(iteration, body()))
    ):
        return None
    starts = {place: _possible_values(operands[place]) for place in bounds}
    if not all(starts.values()):
        return None
    for place, bound in bounds.items():
        longest = bound - min(starts[place])
        others = [bounds[i] - max(starts[i]) for i in bounds if i != place]
        if max(starts[place]) < bound and longest <= min([most, *others]):
            return _up_to(iteration, place, starts[place], bound)
    return None


def _counted(iteration: Iteration, passes: int) -> Callable[..., Arrays]:
    def run(*operands: Any) -> Arrays:
        (consts, carry, rows), records = iteration.split(operands), []
        for index in range(passes):
            row = [lax.index_in_dim(x, index, keepdims=False) for x in rows]
            carry, record = iteration.groups(iteration.step(*consts, *carry, *row, np.int32(index)))
            records.append(record)
        history = map(jnp.stack, zip(*records, strict=True))
        return [*carry, *history, np.int32(passes), np.False_]

    return run


def _up_to(iteration: Iteration, place: int, starts: set[int], bound: int) -> Callable[..., Arrays]:
    """The loop whose operand `place` counts from one of `starts` to `bound`."""

    def run(*operands: Any) -> Arrays:
        (consts, first, _), start = iteration.split(operands), operands[place]

        def take_pass(count: int, carry: Arrays) -> Arrays:
            args = [*consts, *carry, (count - start).astype(np.int32)]
            args[place] = jnp.asarray(count, start.dtype)
            return iteration.step(*args)[: iteration.n_carry]

        def take_passes(carry: Arrays) -> Arrays:
            for count in range(min(starts), bound):
                if count < max(starts):
                    carry = lax.cond(
                        start <= count, lambda x, k=count: take_pass(k, x), list, carry
                    )
                else:
                    carry = take_pass(count, carry)
            return carry

        carry = lax.cond(consts[0], take_passes, list, list(first))
        passes = jnp.where(consts[0], bound - start, 0).astype(np.int32)
        return [*carry, *map(zeros, iteration.history_types), passes, np.True_]

    return run


def _source(name: Name) -> Name:
    """What a scalar is only a copy of."""
    while (step := name.step) and step.primitive in _MOVES:
        if step.operands[0].shape or step.operands[0].dtype != name.dtype:
            break
        name = step.operands[0]
    return name


def _made_by(name: Name, primitive: str) -> Sequence[Name]:
    step = _source(name).step
    return list(map(_source, step.operands)) if step and step.primitive == primitive else ()


def _possible_values(name: Name) -> set[int]:
    """All that an integer can be, or none if that is not known."""
    if (constant := _source(name).constant) is not None:
        return {int(constant)}
    cases = list(map(_possible_values, _made_by(name, "select_n")[1:]))
    return set().union(*cases) if all(cases) else set()


def _bounds(iteration: Iteration, body: NormalForm) -> dict[int, int]:
    """If the loop goes on just while some counters are below constants: those, by their places."""
    counters = {}
    for place, after in enumerate(body.outputs[: iteration.n_carry], iteration.n_consts):
        terms = _made_by(after, "add") if jnp.issubdtype(after.dtype, jnp.signedinteger) else ()
        is_counted = terms and not after.shape and terms[0] is body.inputs[place]
        if is_counted and _possible_values(terms[1]) == {1}:
            counters[_source(after)] = place
    bounds: dict[int, int] = {}
    conditions = list(_made_by(body.outputs[-1], "not"))
    while conditions:
        if both := _made_by(condition := conditions.pop(), "and"):
            conditions += both
        elif (pair := _made_by(condition, "lt")) and pair[0] in counters:
            if pair[1].constant is None:
                return {}
            place, bound = counters[pair[0]], int(pair[1].constant)
            bounds[place] = min(bound, bounds.get(place, bound))
        else:
            return {}
    return bounds
