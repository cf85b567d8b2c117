"""A branch as a JAX primitive, with its rules for `vmap` and differentiation."""

from typing import Any

from jax import lax

from jaxplan.control import lanes
from jaxplan.control.arms import Arms
from jaxplan.control.tracing.linear import LinearMap
from jaxplan.control.tracing.primitive import define, target
from jaxplan.control.tracing.staging import (
    Arrays,
    Mask,
    both,
    present,
    pull_back,
    scatter,
    select,
    type_of,
)
from jaxplan.control.xla.branches import run_lanes


def switch(arms: Arms, index: Any, operands: Arrays, laned: Mask | None = None) -> list[Any]:
    """The results of arm `index`, which must exist.

    With `laned`, the index, those operands and the results have lanes on their first axis.
    """
    return switch_p.bind(index, *operands, arms=arms, laned=laned)


def _run(index: Any, *operands: Any, arms: Arms, laned: Mask | None) -> Arrays:
    if laned is None:
        return lax.switch(index, arms.functions, *operands)
    if (where := target()) and where.platform == "kernel":
        return lanes.one_by_one(
            lambda own: switch(arms, own[0], own[1:]), (index, *operands), (True, *laned)
        )
    return run_lanes(switch, arms, index, operands, laned, differentiable=False)


def _result_types(index: Any, *_: Any, arms: Arms, laned: Mask | None) -> Arrays:
    return [type_of(t, (*index.shape, *t.shape)) for t in arms.out_types]


def _push(
    args: Arrays, tangents: Arrays, *, arms: Arms, laned: Mask | None
) -> tuple[Arrays, Arrays]:
    given, n = present(tangents[1:]), len(arms.out_types)
    operands = (*args[1:], *select(tangents[1:], given))
    outs = switch(arms.pushed(given), args[0], operands, laned and (*laned, *select(laned, given)))
    return outs[:n], scatter(outs[n:], arms.perturbed(given))


def _jvp(
    args: Arrays, tangents: Arrays, *, arms: Arms, laned: Mask | None
) -> tuple[Arrays, Arrays]:
    # Reverse mode recomputes the arm. Keeping its intermediate values instead would mean keeping
    # every arm's, and on lanes copying any weights among them for each lane.
    wrt = present(tangents[1:])
    outs = switch(arms.as_differentiated(wrt), args[0], args[1:], laned)
    arms = arms.quiet()

    def push(residuals: Arrays, tangents: Arrays) -> Arrays:
        return _push(residuals, (None, *tangents), arms=arms, laned=laned)[1]

    def pull(residuals: Arrays, cts: Arrays) -> Arrays:
        (index, *operands), given = residuals, present(cts)
        reached = arms.reached(wrt, given)
        if laned is None or both(reached, laned) == reached:
            own = None if laned is None else (*laned, *[True] * sum(given))
            found = switch(arms.pulled(wrt, given), index, (*operands, *select(cts, given)), own)
            return scatter(found, reached)
        # A shared operand's cotangent is a sum over lanes, which is cheapest a block at a time.
        return pull_back(
            lambda *xs: run_lanes(switch, arms, index, xs, laned, differentiable=True),
            operands,
            reached,
            cts,
        )

    derivative, results = LinearMap(push, pull, arms.functions), arms.perturbed(wrt)
    return outs, derivative(args, tangents[1:], scatter(select(outs, results), results))


def _batch(
    args: Arrays, mask: Mask, size: int, *, arms: Arms, laned: Mask | None
) -> tuple[Arrays, Mask]:
    if not mask[0]:  # These lanes all take the same arm.
        operands, batched = args[1:], arms.batched(mask[1:])
        if laned is None:
            return switch(arms.in_lockstep(mask[1:], size), args[0], operands), batched
        operands = lanes.swap_axes(operands, both(laned, mask[1:]))
        outs = switch(arms.in_lockstep(mask[1:], size), args[0], operands, laned)
        return lanes.swap_axes(outs, batched), batched

    def run(args: Arrays, mask: Mask) -> Arrays:
        return switch(arms, args[0], args[1:], mask[1:])

    everything = (True,) * len(arms.out_types)
    if laned is None:
        return run(args, mask), everything
    return lanes.over_two_levels(run, args, (True, *laned), mask), everything


switch_p = define("jaxplan_switch", _run, _result_types, _batch, _jvp, _push)
