"""A branch as a JAX primitive, with its rules for `vmap` and differentiation."""

from typing import Any

import jax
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


def switch(
    arms: Arms, index: jax.Array, operands: Arrays, is_batched: Mask | None = None
) -> list[Any]:
    """The results of arm `index`, which must exist.

    With `is_batched`, the index, those operands and the results have lanes on their first axis.
    """
    return switch_p.bind(index, *operands, arms=arms, is_batched=is_batched)


def _run(index: jax.Array, *operands: jax.Array, arms: Arms, is_batched: Mask | None) -> Arrays:
    if is_batched is None:
        return lax.switch(index, arms.functions, *operands)
    if (where := target()) and where.platform == "kernel":
        return lanes.one_by_one(
            lambda own: switch(arms, own[0], own[1:]), (index, *operands), (True, *is_batched)
        )
    return run_lanes(switch, arms, index, operands, is_batched, differentiable=False)


def _result_types(index: jax.Array, *_: Any, arms: Arms, is_batched: Mask | None) -> Arrays:
    return [type_of(t, (*index.shape, *t.shape)) for t in arms.out_types]


def _push(
    args: Arrays, tangents: Arrays, *, arms: Arms, is_batched: Mask | None
) -> tuple[Arrays, Arrays]:
    (index, *operands), (_, *tangents) = args, tangents
    has_tangent, n = present(tangents), len(arms.out_types)
    joint = (*operands, *select(tangents, has_tangent))
    outs = switch(
        arms.pushed(has_tangent),
        index,
        joint,
        is_batched and (*is_batched, *select(is_batched, has_tangent)),
    )
    return outs[:n], scatter(outs[n:], arms.perturbed(has_tangent))


def _jvp(
    args: Arrays, tangents: Arrays, *, arms: Arms, is_batched: Mask | None
) -> tuple[Arrays, Arrays]:
    # Reverse mode recomputes the arm. Keeping its intermediate values instead would mean keeping
    # every arm's, and on lanes copying any weights among them for each lane.
    (index, *operands), (_, *tangents) = args, tangents
    wrt = present(tangents)
    outs = switch(arms.as_differentiated(wrt), index, operands, is_batched)
    arms = arms.quiet()

    def push(residuals: Arrays, tangents: Arrays) -> Arrays:
        return _push(residuals, (None, *tangents), arms=arms, is_batched=is_batched)[1]

    def pull(residuals: Arrays, cts: Arrays) -> Arrays:
        (index, *operands), has_cotangent = residuals, present(cts)
        reached = arms.reached(wrt, has_cotangent)
        if is_batched is None or both(reached, is_batched) == reached:
            own = None if is_batched is None else (*is_batched, *[True] * sum(has_cotangent))
            operand_cts = switch(
                arms.pulled(wrt, has_cotangent),
                index,
                (*operands, *select(cts, has_cotangent)),
                own,
            )
            return scatter(operand_cts, reached)
        # A shared operand's cotangent is a sum over lanes, which is cheapest a block at a time.
        return pull_back(
            lambda *xs: run_lanes(switch, arms, index, xs, is_batched, differentiable=True),
            operands,
            reached,
            cts,
        )

    derivative, results = LinearMap(push, pull, arms.functions), arms.perturbed(wrt)
    return outs, derivative(args, tangents, scatter(select(outs, results), results))


def _batch(
    args: Arrays, mask: Mask, size: int, *, arms: Arms, is_batched: Mask | None
) -> tuple[Arrays, Mask]:
    (index, *operands), index_varies, varies = args, mask[0], mask[1:]
    if not index_varies:  # These lanes all take the same arm.
        wide, batched = arms.in_lockstep(varies, size), arms.batched(varies)
        if is_batched is None:
            return switch(wide, index, operands), batched
        outs = switch(wide, index, lanes.swap_axes(operands, both(is_batched, varies)), is_batched)
        return lanes.swap_axes(outs, batched), batched

    def run(args: Arrays, mask: Mask) -> Arrays:
        return switch(arms, args[0], args[1:], mask[1:])

    everything = (True,) * len(arms.out_types)
    if is_batched is None:
        return run(args, mask), everything
    return lanes.over_two_levels(run, args, (True, *is_batched), mask), everything


switch_p = define("jaxplan_switch", _run, _result_types, _batch, _jvp, _push)
