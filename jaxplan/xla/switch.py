"""A branch as a JAX primitive. On lanes, an arm runs only for the lanes that chose it."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplan.xla import policy
from jaxplan.xla.forward_mode import push_jointly
from jaxplan.xla.linear import LinearMap
from jaxplan.xla.primitive import define
from jaxplan.xla.staging import (
    Arrays,
    Mask,
    Staged,
    either,
    lane_axes,
    memoised,
    or_zeros,
    present,
    pull_back,
    scatter,
    select,
    spread,
    take_lanes,
    with_lanes,
    zeros,
)


@dataclass(frozen=True, eq=False, repr=False)
class Arms:
    """Functions with the same operands and the same result types."""

    functions: tuple[Staged, ...]

    def __repr__(self) -> str:
        return f"<{len(self.functions)} arms>"

    @property
    def in_types(self) -> Arrays:
        return self.functions[0].in_types

    @property
    def out_types(self) -> Arrays:
        return self.functions[0].out_types

    def _derive(self, transform: Any, in_types: Arrays) -> "Arms":
        return Arms(tuple(Staged(transform(arm), in_types) for arm in self.functions))

    def perturbed(self, operands: Mask) -> Mask:
        return either(*(arm.perturbed(operands) for arm in self.functions))

    def reached(self, wrt: Mask, results: Mask) -> Mask:
        return either(*(arm.reached(wrt, results) for arm in self.functions))

    def batched(self, operands: Mask) -> Mask:
        return either(*(arm.batched(operands) for arm in self.functions))

    @memoised
    def as_differentiated(self, wrt: Mask) -> "Arms":
        functions = tuple(arm.as_differentiated(wrt) for arm in self.functions)
        return self if functions == self.functions else Arms(functions)

    @memoised
    def pushed(self, given: Mask) -> "Arms":
        """`(*operands, *tangents) -> (*results, *tangents of the perturbed results)`."""
        n, perturbed = len(given), self.perturbed(given)

        def push(arm: Staged, *args: Any) -> Arrays:
            outs, found = push_jointly(arm, args[:n], scatter(args[n:], given))
            return (*outs, *or_zeros(select(found, perturbed), select(outs, perturbed)))

        types = (*self.in_types, *select(self.in_types, given))
        return self._derive(lambda arm: functools.partial(push, arm), types)

    @memoised
    def pulled(self, wrt: Mask, given: Mask) -> "Arms":
        """`(*operands, *cotangents) ->` the cotangents of the `reached` operands."""
        n, reached = len(wrt), self.reached(wrt, given)

        def transform(arm: Staged) -> Any:
            return lambda *xs: or_zeros(
                select(pull_back(arm, xs[:n], reached, scatter(xs[n:], given)), reached),
                select(self.in_types, reached),
            )

        return self._derive(transform, (*self.in_types, *select(self.out_types, given)))

    @memoised
    def in_lockstep(self, laned: Mask, size: int) -> "Arms":
        """These on `size` lanes that all take the same arm."""
        axes = lane_axes(laned), list(lane_axes(self.batched(laned)))
        types = with_lanes(self.in_types, laned, size)
        return self._derive(lambda arm: jax.vmap(arm, *axes, axis_size=size), types)

    @memoised
    def with_idle_arm(self) -> "Arms":
        idle = Staged(lambda *_: [zeros(t) for t in self.out_types], self.in_types)
        return Arms((*self.functions, idle))


def switch(arms: Arms, index: Any, operands: Arrays) -> list[Any]:
    """The results of arm `index`, which must exist."""
    return switch_p.bind(index, *operands, arms=arms)


def _run(index: Any, *operands: Any, arms: Arms) -> Arrays:
    return lax.switch(index, arms.functions, *operands)


def _push(args: Arrays, tangents: Arrays, *, arms: Arms) -> tuple[Arrays, Arrays]:
    given, n = present(tangents[1:]), len(arms.out_types)
    outs = switch(arms.pushed(given), args[0], (*args[1:], *select(tangents[1:], given)))
    return outs[:n], scatter(outs[n:], arms.perturbed(given))


def _jvp(args: Arrays, tangents: Arrays, *, arms: Arms) -> tuple[Arrays, Arrays]:
    # Reverse mode recomputes the arm. Keeping its intermediate values instead would mean keeping
    # every arm's, and on lanes copying any weights among them for each lane.
    wrt = present(tangents[1:])

    def push(residuals: Arrays, tangents: Arrays) -> Arrays:
        return _push(residuals, (None, *tangents), arms=arms)[1]

    def pull(residuals: Arrays, cts: Arrays) -> Arrays:
        given = present(cts)
        found = switch(arms.pulled(wrt, given), residuals[0], (*residuals[1:], *select(cts, given)))
        return scatter(found, arms.reached(wrt, given))

    outs, results = switch_p.bind(*args, arms=arms.as_differentiated(wrt)), arms.perturbed(wrt)
    derivative = LinearMap(push, pull, arms.functions)
    return outs, derivative(args, tangents[1:], scatter(select(outs, results), results))


def _batch(args: Arrays, mask: Mask, size: int, *, arms: Arms) -> tuple[Arrays, Mask]:
    index, operands, laned = args[0], args[1:], mask[1:]
    if not mask[0]:
        return switch(arms.in_lockstep(laned, size), index, operands), arms.batched(laned)
    width = policy.group_width(arms.functions, laned, size)
    if width is None:
        outs = jax.vmap(lambda *xs: _run(*xs, arms=arms), lane_axes(mask))(*args)
    elif width == 1:
        outs = lax.map(
            lambda lane: switch(arms, lane[0], scatter(lane[1:], laned, operands)),
            select(args, mask),
        )
    else:
        outs = _grouped(arms, index, operands, laned, width)
    return outs, (True,) * len(outs)


def _grouped(arms: Arms, index: Any, operands: Arrays, laned: Mask, width: int) -> Arrays:
    """Sort the lanes by arm into blocks of `width`, and run a real switch for each block.

    A block is padded with copies of a lane that chose its arm, so no arm sees a foreign operand.
    """
    size, count = len(index), len(arms.functions)
    order = jnp.argsort(index).astype(np.int32)
    members = jnp.zeros(count, np.int32).at[index].add(1)
    blocks = (members + (width - 1)) // width
    lane_end, block_end = jnp.cumsum(members, dtype=np.int32), jnp.cumsum(blocks, dtype=np.int32)
    # For each arm, how far its lanes move from their sorted places to make room for padding.
    shift = (block_end - blocks) * width - (lane_end - members)

    most_blocks = (size + min(count, size) * (width - 1)) // width
    arm = (np.arange(most_blocks)[:, None] >= block_end).sum(1, dtype=np.int32)
    slot = np.arange(most_blocks * width, dtype=np.int32).reshape(most_blocks, width)
    owner = jnp.minimum(arm, count - 1)[:, None]
    lanes = order[jnp.minimum(slot - shift[owner], lane_end[owner] - 1)]
    place = jnp.zeros(size, np.int32).at[order].set(slot.ravel()[:size] + shift[index[order]])

    wide, batched = arms.in_lockstep(laned, width).with_idle_arm(), arms.batched(laned)

    def one_block(block: Any) -> Arrays:
        outs = switch(wide, block[0], scatter(block[1], laned, operands))
        return spread(outs, batched, (True,) * len(outs), width)

    outs = lax.map(one_block, (arm, [take_lanes(x, lanes) for x in select(operands, laned)]))
    return [take_lanes(x.reshape(slot.size, *x.shape[2:]), place) for x in outs]


switch_p = define(
    "jaxplan_switch",
    _run,
    lambda *_, arms: arms.out_types,
    _batch,
    _jvp,
    _push,
    lambda arms: frozenset().union(*(arm.effects for arm in arms.functions)),
)
