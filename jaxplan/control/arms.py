"""A branch's arms as flat functions, and the arms that transformations derive from them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxplan.control.tracing.effects import quiet
from jaxplan.control.tracing.forward_mode import push_jointly
from jaxplan.control.tracing.staging import (
    Arrays,
    Flat,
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
from jaxplan.core.values import is_inexact


@dataclass(frozen=True, eq=False, repr=False)
class Arms:
    """Functions with the same operands and the same result types."""

    functions: tuple[Staged, ...]
    missing: int | None = None
    """The number of the arm that stands in when no other matches. Its derivatives are NaN."""

    def __repr__(self) -> str:
        return f"<{len(self.functions)} arms>"

    @property
    def in_types(self) -> Arrays:
        return self.functions[0].in_types

    @property
    def out_types(self) -> Arrays:
        return self.functions[0].out_types

    def _differentiate(
        self, transform: Callable[[Staged], Flat], in_types: Arrays, values: int = 0
    ) -> "Arms":
        """The results of each transformed arm are derivatives, after the first `values`."""
        derived = list(map(transform, self.functions))
        if self.missing is not None:
            derived[self.missing] = _spoilt(derived[self.missing], values)
        return Arms(tuple(Staged(fn, in_types) for fn in derived), self.missing)

    def perturbed(self, operands: Mask) -> Mask:
        return either(*(arm.perturbed(operands) for arm in self.functions))

    def reached(self, wrt: Mask, results: Mask) -> Mask:
        return either(*(arm.reached(wrt, results) for arm in self.functions))

    def batched(self, operands: Mask) -> Mask:
        return either(*(arm.batched(operands) for arm in self.functions))

    @memoised
    def quiet(self) -> "Arms":
        """These arms with no effects, for when one is repeated for a derivative."""
        functions = tuple(map(quiet, self.functions))
        return self if functions == self.functions else Arms(functions, self.missing)

    @memoised
    def as_differentiated(self, wrt: Mask) -> "Arms":
        functions = tuple(arm.as_differentiated(wrt) for arm in self.functions)
        return self if functions == self.functions else Arms(functions, self.missing)

    @memoised
    def pushed(self, has_tangent: Mask) -> "Arms":
        """`(*operands, *tangents) -> (*results, *tangents of the perturbed results)`."""
        n, perturbed = len(has_tangent), self.perturbed(has_tangent)

        def push(arm: Staged, *args: jax.Array) -> Arrays:
            outs, out_tangents = push_jointly(arm, args[:n], scatter(args[n:], has_tangent))
            return (*outs, *or_zeros(select(out_tangents, perturbed), select(outs, perturbed)))

        types = (*self.in_types, *select(self.in_types, has_tangent))
        return self._differentiate(lambda arm: functools.partial(push, arm), types, len(perturbed))

    @memoised
    def pulled(self, wrt: Mask, has_cotangent: Mask) -> "Arms":
        """`(*operands, *cotangents) ->` the cotangents of the `reached` operands."""
        n, reached = len(wrt), self.reached(wrt, has_cotangent)

        def transform(arm: Staged) -> Flat:
            return lambda *xs: or_zeros(
                select(pull_back(arm, xs[:n], reached, scatter(xs[n:], has_cotangent)), reached),
                select(self.in_types, reached),
            )

        types = (*self.in_types, *select(self.out_types, has_cotangent))
        return self._differentiate(transform, types)

    @memoised
    def in_lockstep(self, is_batched: Mask, size: int) -> "Arms":
        """These arms on `size` lanes that all take the same arm."""
        axes = lane_axes(is_batched), list(lane_axes(self.batched(is_batched)))
        types = with_lanes(self.in_types, is_batched, size)
        wide = (Staged(jax.vmap(arm, *axes, axis_size=size), types) for arm in self.functions)
        return Arms(tuple(wide), self.missing)

    @memoised
    def with_idle_arm(self) -> "Arms":
        idle = Staged(lambda *_: [zeros(t) for t in self.out_types], self.in_types)
        return Arms((*self.functions, idle), self.missing)


def _spoilt(fn: Flat, start: int) -> Flat:
    """`fn` with NaN for its results from `start` on, where a derivative would be a plausible zero.

    They depend on its cotangents, or XLA would drop the check that those come through.
    """

    def run(*args: jax.Array) -> Arrays:
        used = jax.lax.stop_gradient([x.ravel()[:1].real.sum() for x in args if is_inexact(x)])
        nan = sum((x.astype(jnp.float32) for x in used), jnp.float32(jnp.nan))
        outs = fn(*args)
        return [*outs[:start], *(x + nan.astype(x.dtype) for x in outs[start:])]

    return run
