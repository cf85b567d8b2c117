"""A loop and its pullback as JAX primitives, with their rules for `vmap` and differentiation.

Every rule gives a result in terms of these two primitives. It records which operands have lanes,
or derives an iteration that carries tangents, and leaves how to run them to `backends.py`. So
transformations compose in any order and to any depth, and lanes survive all of them.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import JaxprTracer

from jaxplan.control import backends, lanes
from jaxplan.control.calls import LoopCall, PullCall
from jaxplan.control.iteration import Iteration, Residuals, unzip, zip_tangents
from jaxplan.control.rewriting.rewriter import Rewriter
from jaxplan.control.tape import wants_tape
from jaxplan.control.tracing.linear import Direction, LinearMap
from jaxplan.control.tracing.primitive import define
from jaxplan.control.tracing.staging import (
    Arrays,
    Mask,
    either,
    over_axes,
    present,
    push_forward,
    scatter,
    select,
    spread,
    type_of,
    zeros,
)
from jaxplan.control.xla import loops as xla_loops


def loop(iteration: Iteration, operands: Arrays, is_batched: Mask | None = None) -> list[Any]:
    """Run an iteration to its end, and give `(*carry, *history, passes, done)`.

    With `is_batched`, those operands and all the outputs have lanes on their first axis.
    """
    return loop_p.bind(*operands, call=LoopCall(iteration, is_batched))


def _batch(args: Arrays, mask: Mask, size: int, *, call: LoopCall) -> tuple[Arrays, Mask]:
    iteration, is_batched = call.iteration, call.is_batched
    is_together = iteration.stop_together(mask)
    if is_batched is None and is_together and (size == 0 or iteration.are_tangents(mask)):
        # The columns of a Jacobian are no batch. They are part of one lane's state.
        outs, batched = lanes.run_in_lockstep(loop, iteration, args, mask)
    else:
        if is_batched is None:
            outs = loop(iteration, args, mask)
        else:
            outs = lanes.over_two_levels(
                lambda *both: loop(iteration, *both), args, is_batched, mask
            )
        batched = (True,) * len(outs)
        if is_together and size:
            batched = (*iteration.batched(mask)[0].results, False, False)
            outs = [x if has_lanes else x[0] for x, has_lanes in zip(outs, batched, strict=True)]
    # A tape sized for one lane is wrong for many. The pullback makes its own.
    # Only the types count here, but stored trials' ids include the slices that find them.
    first = [
        (x[0] if size else type_of(x, x.shape[1:])) if m and is_batched else x
        for x, m in zip(args, mask, strict=True)
    ]
    blank = _blank_tape(call, first)
    return [*outs, *blank], (*batched, *[False] * len(blank))


def _blank_tape(call: LoopCall, operands: Arrays) -> Arrays:
    return list(map(zeros, call.tape_types(operands)))


def _joint_lanes(iteration: Iteration, is_batched: Mask, masks: Arrays) -> Mask:
    """Which operands of `with_tangents` have lanes. A tangent has them if its value has."""
    pairs = zip(iteration.split(is_batched), masks, strict=True)
    return tuple(own for group, mask in pairs for own in (*group, *select(group, mask)))


def _push(operands: Arrays, tangents: Arrays, *, call: LoopCall) -> tuple[Arrays, Arrays]:
    """Forward mode: one loop that carries tangents beside the values, and needs no cap."""
    iteration, has_tangent = call.iteration, present(tangents)
    flow = iteration.perturbed(has_tangent)
    masks = iteration.split(flow.operands)
    is_batched = call.is_batched and _joint_lanes(iteration, call.is_batched, masks)
    joint = iteration.with_tangents(has_tangent)
    outs = joint.outputs(loop(joint, zip_tangents(operands, tangents, masks), is_batched))
    results, out_tangents = unzip(outs.results, iteration.groups(flow.results))
    rest = [outs.passes, outs.done, *_blank_tape(call, operands)]
    return [*results, *rest], [*out_tangents, *[None] * len(rest)]


def _derivative(iteration: Iteration, wrt: Mask, is_batched: Mask | None) -> LinearMap:
    """The map from the operands' tangents to the results', given a loop's flat `Residuals`.

    `is_batched` covers the operands and the passes.
    """
    n = iteration.n_operands

    def push(residuals: Arrays, tangents: Arrays) -> Arrays:
        call = LoopCall(iteration, is_batched and is_batched[:n])
        return _push(residuals[:n], tangents, call=call)[1][: iteration.n_results]

    def pull(residuals: Arrays, cts: Arrays) -> Arrays:
        return _pull(iteration, residuals, wrt, cts, is_batched)

    return LinearMap(push, pull, iteration.functions)


def _jvp(args: Arrays, tangents: Arrays, *, call: LoopCall) -> tuple[Arrays, Arrays]:
    # JAX does not tell a JVP rule whether reverse mode will follow, but tangents are of this class
    # when it is linearising. A wrong guess costs time, nothing else.
    is_reverse = any(isinstance(t, JaxprTracer) for t in tangents)
    iteration, is_batched, wrt = call.iteration, call.is_batched, present(tangents)
    primal = iteration if call.taped else iteration.as_differentiated(wrt)
    taped = call.taped or (is_reverse and primal is iteration and wants_tape(iteration, is_batched))
    outs = iteration.outputs(loop_p.bind(*args, call=LoopCall(primal, is_batched, taped)))
    passes = outs.passes
    if is_batched is not None:
        is_together = iteration.stop_together(is_batched) and passes.shape[0] != 0
        passes, is_batched = passes[0] if is_together else passes, (*is_batched, not is_together)
    moved, residuals = iteration.perturbed(wrt).results, Residuals(args, passes, outs.tape)
    out_tangents = _derivative(iteration.quiet(), wrt, is_batched)(
        residuals.flat(), tangents, scatter(select(outs.results, moved), moved)
    )
    flat = outs.flat() if call.taped else outs.without_tape()
    return flat, [*out_tangents, *[None] * (len(flat) - iteration.n_results)]


def _run(*args: jax.Array, call: LoopCall) -> Arrays:
    return backends.run(*args, call=call, bind=loop_p.bind)


loop_p = define(
    "jaxplan_loop", _run, lambda *args, call: call.result_types(args), _batch, _jvp, _push
)


def _pull(
    iteration: Iteration,
    residuals: Arrays,
    wrt: Mask,
    cts: Arrays,
    is_batched: Mask | None = None,
    axes: int = 0,
) -> list[Any]:
    """The operands' cotangents. See `PullCall` for the arguments."""
    call = PullCall(iteration, is_batched, wrt, present(cts), axes)
    if not any(call.reached):
        return [None] * iteration.n_operands
    operand_cts = pull_p.bind(*residuals, *select(cts, call.has_cotangent), call=call)
    return scatter(operand_cts, call.reached)


def _batch_pull(args: Arrays, mask: Mask, size: int, *, call: PullCall) -> tuple[Arrays, Mask]:
    iteration, wrt, axes, reached = call.iteration, call.wrt, call.axes, call.reached
    count, everything = sum(call.has_cotangent), (True,) * sum(reached)
    args = spread(args, mask, (*[False] * (len(args) - count), *[True] * count), size)
    (residuals, cts), (varies, _) = call.split(args), call.split(mask)
    if not any(varies.without_tape()):
        kept = residuals.without_tape() if any(varies.tape) else residuals.flat()
        operand_cts = _pull(iteration, kept, wrt, cts, call.is_batched, axes + 1)
        return select(operand_cts, reached), everything

    # Each lane has a cotangent of its own, even for an operand that lanes share.
    outer = (*either(varies.operands, reached), varies.passes)
    fixed = spread(residuals.without_tape(), varies.without_tape(), outer, size)

    def run(args: Arrays, is_batched: Mask) -> Arrays:
        residuals, cts = call.split(args)
        operand_cts = _pull(iteration, residuals.flat(), wrt, cts, is_batched[: len(outer)])
        return select(operand_cts, reached)

    def pull(cts: Arrays) -> Arrays:
        if call.is_batched is None:
            return run((*fixed, *cts), outer)
        inner, more = call.is_batched, (True,) * count
        summed = tuple(not own for own in select(iteration.residuals(inner).operands, reached))
        args = (*fixed, *cts)
        return lanes.over_two_levels(run, args, (*inner, *more), (*outer, *more), summed)

    moved = [jnp.moveaxis(ct, 0, axes) for ct in select(cts, call.has_cotangent)]
    return [jnp.moveaxis(x, axes, 0) for x in over_axes(pull, axes)(moved)], everything


def _curvature(call: PullCall, args: Arrays, direction: Arrays, wrt: Mask) -> Arrays:
    """How the cotangents of `wrt` change as the operands move in `direction`.

    `args` are those of the pullback, with no tape. The map is a Hessian, so it is its own
    transpose, and it equals the pullback of the loop that carries tangents.
    """
    iteration, moved = call.iteration, present(direction)
    (operands, passes, _), cts = call.split(args)
    flow = iteration.perturbed(moved)
    masks, groups = iteration.split(flow.operands), iteration.groups(flow.results)
    pairs = zip(iteration.split(wrt), masks, strict=True)
    joint_wrt = tuple(w for group, mask in pairs for w in (*group, *[False] * sum(mask)))
    joint_cts = [
        ct
        for group, mask in zip(iteration.groups(cts), groups, strict=True)
        for ct in (*[None] * len(mask), *select(group, mask))
    ]
    joint = (*zip_tangents(operands, direction, masks), passes)
    own = call.is_batched
    is_batched = own and (*_joint_lanes(iteration, own, masks), own[-1])
    operand_cts = _pull(iteration.with_tangents(moved), joint, joint_wrt, joint_cts, is_batched)
    return unzip(operand_cts, masks)[0]


def _written_out_pull(call: PullCall, *args: jax.Array) -> Arrays:
    """The pullback as loops that can be differentiated, with no appeal to a Hessian's symmetry."""
    residuals, cts = call.split(args)
    without_tape = (*residuals.without_tape(), *select(cts, call.has_cotangent))
    return Rewriter(loop, call.iteration.name).call(lambda: xla_loops.pull(call, without_tape))


def _jvp_pull(args: Arrays, tangents: Arrays, *, call: PullCall) -> tuple[Arrays, Arrays]:
    iteration, reached = call.iteration, call.reached
    if iteration.step.has_doubtful_rule():
        return push_forward(functools.partial(_written_out_pull, call), args, tangents)
    residuals, cts = call.split(args)
    (direction, *_), ct_tangents = call.split(tangents)

    def towards(target: Mask) -> Direction:
        return lambda fixed, vector: _curvature(call, fixed, vector, target)

    curvature = LinearMap(towards(reached), towards(present(direction)), iteration.functions)
    derivative = _derivative(iteration, call.wrt, call.is_batched)

    def tangent(pair: tuple[Arrays, Arrays]) -> Arrays:
        cts, ct_tangents = pair
        fixed = (*residuals.without_tape(), *select(cts, call.has_cotangent))
        terms = (
            curvature(fixed, direction, scatter(select(residuals.operands, reached), reached)),
            derivative.transposed(list(residuals.flat()), ct_tangents),
        )
        pairs = select(zip(*terms, strict=True), reached)
        return [b if a is None else a if b is None else a + b for a, b in pairs]

    return pull_p.bind(*args, call=call), over_axes(tangent, call.axes)((cts, ct_tangents))


def _run_pull(*args: jax.Array, call: PullCall) -> Arrays:
    return backends.pull(*args, call=call, bind=pull_p.bind)


pull_p = define(
    "jaxplan_pull", _run_pull, lambda *args, call: call.result_types(args), _batch_pull, _jvp_pull
)
