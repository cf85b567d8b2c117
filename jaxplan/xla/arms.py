"""A branch's arms as flat functions, and the arms that transformations derive from them."""

import functools
from dataclasses import dataclass
from typing import Any

import jax

from jaxplan.xla.forward_mode import push_jointly
from jaxplan.xla.staging import (
    Arrays,
    Mask,
    Staged,
    either,
    lane_axes,
    memoised,
    or_zeros,
    pull_back,
    scatter,
    select,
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
