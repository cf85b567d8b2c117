"""A loop and its pullback as JAX primitives, with their rules for `vmap` and differentiation.

Every rule gives a result in terms of these two primitives. It records which operands have lanes,
or derives an iteration that carries tangents, and leaves how to run them to `backends.py`. So
transformations compose in any order and to any depth, and lanes survive all of them.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax.interpreters.partial_eval import JaxprTracer

from jaxplan.control import backends, lanes
from jaxplan.control.calls import LoopCall, PullCall
from jaxplan.control.iteration import Iteration, unzip, zip_tangents
from jaxplan.control.tape import tape_types, wants_tape
from jaxplan.control.tracing.linear import LinearMap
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
    zeros,
)
from jaxplan.control.xla import loops as xla_loops


def loop(it: Iteration, operands: Arrays, laned: Mask | None = None) -> list[Any]:
    """`(*carry, *history, passes, done)`. With `laned`, for each lane of those operands."""
    return loop_p.bind(*operands, call=LoopCall(it, laned))


def _batch(args: Arrays, mask: Mask, size: int, *, call: LoopCall) -> tuple[Arrays, Mask]:
    it, laned = call.it, call.laned
    is_together = it.stop_together(mask)
    if laned is None and is_together and (size == 0 or it.are_tangents(mask)):
        # The columns of a Jacobian are no batch. They are part of one lane's state.
        outs, batched = lanes.run_in_lockstep(loop, it, args, mask)
    else:
        if laned is None:
            outs = loop(it, args, mask)
        else:
            outs = lanes.over_two_levels(lambda *both: loop(it, *both), args, laned, mask)
        batched = (True,) * len(outs)
        if is_together and size:
            batched = (*it.batched(mask)[0].results, False, False)
            outs = [x if has_lanes else x[0] for x, has_lanes in zip(outs, batched, strict=True)]
    # A tape sized for one lane is wrong for many. The pullback makes its own.
    blank = _blank_tape(call, [x[0] if m and laned else x for x, m in zip(args, mask, strict=True)])
    return [*outs, *blank], (*batched, *[False] * len(blank))


def _blank_tape(call: LoopCall, operands: Arrays) -> Arrays:
    return list(map(zeros, tape_types(call.it, operands, call.laned))) if call.taped else []


def _joint_lanes(it: Iteration, laned: Mask, masks: Arrays) -> Mask:
    """Which operands of `it.with_tangents` have lanes. A tangent has them if its value has."""
    pairs = zip(it.split(laned), masks, strict=True)
    return tuple(own for group, mask in pairs for own in (*group, *select(group, mask)))


def _push(operands: Arrays, tangents: Arrays, *, call: LoopCall) -> tuple[Arrays, Arrays]:
    """Forward mode: one loop that carries tangents beside the values, and needs no cap."""
    it, given = call.it, present(tangents)
    flow = it.perturbed(given)
    masks = it.split(flow.operands)
    laned = call.laned and _joint_lanes(it, call.laned, masks)
    outs = loop(it.with_tangents(given), zip_tangents(operands, tangents, masks), laned)
    results, found = unzip(outs, it.groups(flow.results))
    rest = [*outs[-2:], *_blank_tape(call, operands)]
    return [*results, *rest], [*found, *[None] * len(rest)]


def _derivative(it: Iteration, wrt: Mask, laned: Mask | None) -> LinearMap:
    """From the operands' tangents to the results'. Its residuals: operands, passes, any tape.

    `laned` covers the operands and the passes.
    """
    n = it.n_operands

    def push(residuals: Arrays, tangents: Arrays) -> Arrays:
        call = LoopCall(it, laned and laned[:n])
        return _push(residuals[:n], tangents, call=call)[1][: it.n_results]

    def pull(residuals: Arrays, cts: Arrays) -> Arrays:
        return _pull(it, residuals, wrt, cts, laned)

    return LinearMap(push, pull, it.functions)


def _jvp(args: Arrays, tangents: Arrays, *, call: LoopCall) -> tuple[Arrays, Arrays]:
    # Tangents are of this class when JAX is linearising. A wrong guess costs time, nothing else.
    is_reverse = any(isinstance(t, JaxprTracer) for t in tangents)
    it, laned, wrt = call.it, call.laned, present(tangents)
    n, primal = it.n_results, it if call.taped else it.as_differentiated(wrt)
    taped = call.taped or (is_reverse and primal is it and wants_tape(it, laned))
    outs = loop_p.bind(*args, call=LoopCall(primal, laned, taped))
    passes = outs[n]
    if laned is not None:
        is_together = it.stop_together(laned) and passes.shape[0] != 0
        passes, laned = passes[0] if is_together else passes, (*laned, not is_together)
    results = it.perturbed(wrt).results
    found = _derivative(it.quiet(), wrt, laned)(
        (*args, passes, *outs[n + 2 :]), tangents, scatter(select(outs[:n], results), results)
    )
    outs = outs if call.taped else outs[: n + 2]
    return outs, [*found, *[None] * (len(outs) - n)]


def _run(*args: Any, call: LoopCall) -> Arrays:
    return backends.run(*args, call=call, bind=loop_p.bind)


loop_p = define(
    "jaxplan_loop", _run, lambda *args, call: call.result_types(args), _batch, _jvp, _push
)


def _pull(
    it: Iteration,
    residuals: Arrays,
    wrt: Mask,
    cts: Arrays,
    laned: Mask | None = None,
    axes: int = 0,
) -> list[Any]:
    """The operands' cotangents. See `PullCall` for the arguments."""
    call = PullCall(it, laned, wrt, present(cts), axes)
    if not any(call.reached):
        return [None] * it.n_operands
    return scatter(pull_p.bind(*residuals, *select(cts, call.given), call=call), call.reached)


def _batch_pull(args: Arrays, mask: Mask, size: int, *, call: PullCall) -> tuple[Arrays, Mask]:
    it, wrt, axes, reached = call.it, call.wrt, call.axes, call.reached
    n, count, everything = it.n_operands, sum(call.given), (True,) * sum(reached)
    args = spread(args, mask, (*[False] * (len(args) - count), *[True] * count), size)
    residuals, cts = call.split(args)
    if not any(mask[: n + 1]):
        kept = residuals[: n + 1] if any(mask[:-count]) else residuals
        return select(_pull(it, kept, wrt, cts, call.laned, axes + 1), reached), everything

    # Each lane has a cotangent of its own, even for an operand that lanes share.
    outer = (*either(mask[:n], reached), mask[n])
    residuals = spread(residuals[: n + 1], mask[: n + 1], outer, size)

    def run(args: Arrays, laned: Mask) -> Arrays:
        cts = scatter(args[n + 1 :], call.given)
        return select(_pull(it, args[: n + 1], wrt, cts, laned[: n + 1]), reached)

    def pull(cts: Arrays) -> Arrays:
        if call.laned is None:
            return run((*residuals, *cts), outer)
        inner, more = call.laned, (True,) * count
        summed = tuple(not own for own in select(inner[:n], reached))
        args = (*residuals, *cts)
        return lanes.over_two_levels(run, args, (*inner, *more), (*outer, *more), summed)

    moved = [jnp.moveaxis(ct, 0, axes) for ct in select(cts, call.given)]
    return [jnp.moveaxis(x, axes, 0) for x in over_axes(pull, axes)(moved)], everything


def _curvature(call: PullCall, residuals: Arrays, direction: Arrays, wrt: Mask) -> Arrays:
    """How the cotangents of `wrt` change as the operands move in `direction`.

    `residuals` are the operands, the passes and the results' cotangents. The map is a Hessian, so
    it is its own transpose, and it equals the pullback of the loop that carries tangents.
    """
    it, n, moved = call.it, call.it.n_operands, present(direction)
    operands, passes, cts = residuals[:n], residuals[n], residuals[n + 1 :]
    flow = it.perturbed(moved)
    masks, groups = it.split(flow.operands), it.groups(flow.results)
    pairs = zip(it.split(wrt), masks, strict=True)
    joint_wrt = tuple(w for group, mask in pairs for w in (*group, *[False] * sum(mask)))
    joint_cts = [
        ct
        for group, mask in zip(it.groups(scatter(cts, call.given)), groups, strict=True)
        for ct in (*[None] * len(mask), *select(group, mask))
    ]
    joint = (*zip_tangents(operands, direction, masks), passes)
    laned = call.laned and (*_joint_lanes(it, call.laned, masks), call.laned[n])
    return unzip(_pull(it.with_tangents(moved), joint, joint_wrt, joint_cts, laned), masks)[0]


def _written_out_pull(call: PullCall, *args: Any) -> Arrays:
    """The pullback as loops that can be differentiated, with no appeal to a Hessian's symmetry."""
    from jaxplan.control.plain.rewrite import rewritten  # It is built on this module.

    without_tape = (*args[: call.it.n_operands + 1], *args[-sum(call.given) :])
    return rewritten(lambda: xla_loops.pull(call, without_tape), call.it.name)


def _jvp_pull(args: Arrays, tangents: Arrays, *, call: PullCall) -> tuple[Arrays, Arrays]:
    it, n, reached = call.it, call.it.n_operands, call.reached
    if it.step.has_doubtful_rule():
        return push_forward(functools.partial(_written_out_pull, call), args, tangents)
    residuals, cts = call.split(args)
    direction, ct_tangents = tangents[:n], call.split(tangents)[1]

    def towards(target: Mask) -> Any:
        return lambda fixed, vector: _curvature(call, fixed, vector, target)

    curvature = LinearMap(towards(reached), towards(present(direction)), it.functions)

    def tangent(pair: tuple[Arrays, Arrays]) -> Arrays:
        cts, ct_tangents = pair
        fixed = (*residuals[: n + 1], *select(cts, call.given))
        terms = (
            curvature(fixed, direction, scatter(select(residuals[:n], reached), reached)),
            _derivative(it, call.wrt, call.laned).transposed(residuals, ct_tangents),
        )
        pairs = select(zip(*terms, strict=True), reached)
        return [b if a is None else a if b is None else a + b for a, b in pairs]

    return pull_p.bind(*args, call=call), over_axes(tangent, call.axes)((cts, ct_tangents))


def _run_pull(*args: Any, call: PullCall) -> Arrays:
    return backends.pull(*args, call=call, bind=pull_p.bind)


pull_p = define(
    "jaxplan_pull", _run_pull, lambda *args, call: call.result_types(args), _batch_pull, _jvp_pull
)
