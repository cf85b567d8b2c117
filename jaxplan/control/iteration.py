"""An iteration as a flat function, and the iterations that transformations derive from it."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.control.nans import Watch
from jaxplan.control.tracing.effects import quiet
from jaxplan.control.tracing.forward_mode import push_jointly
from jaxplan.control.tracing.staging import (
    Arrays,
    Mask,
    Staged,
    both,
    either,
    lane_axes,
    memoised,
    or_zeros,
    pull_back,
    scatter,
    select,
    type_of,
    where_lanes,
    with_lanes,
)
from jaxplan.core.settings import current_backend

COUNT = jax.ShapeDtypeStruct((), np.int32)
FLAG = jax.ShapeDtypeStruct((), np.bool_)


class Operands(NamedTuple):
    """What a loop takes, or a mask or tangents for it. A pass takes one row of each of `rows`."""

    consts: Arrays
    carry: Arrays
    rows: Arrays

    def flat(self) -> tuple[Any, ...]:
        return (*self.consts, *self.carry, *self.rows)


class Flow(NamedTuple):
    """How far a property spreads: to a pass's operands, and to the carry and records it gives."""

    operands: Mask
    results: Mask


@dataclass(frozen=True, eq=False, repr=False)
class Iteration:
    """`step(*consts, *carry, *row, index) -> (*carry, *records, done)`, until it is done."""

    name: str
    step: Staged
    n_consts: int
    n_carry: int
    limit: int | None
    stops: bool
    """Whether it may take fewer than `limit` passes."""
    watch: Watch | None = None
    record_every: int = 1
    has_gate: bool = False
    """Whether the first const is a flag, without which it is done before any pass."""
    tangents: frozenset[int] = frozenset()
    """The places of the operands that are tangents of others."""
    backend: str = field(default_factory=current_backend)
    """The user's setting where it was traced."""
    origin: object = field(default_factory=object)
    """The same for all the iterations that are derived from one loop."""

    def __repr__(self) -> str:
        return f"<iteration {self.name}>"

    @property
    def functions(self) -> tuple[Staged, ...]:
        return (self.step,)

    @property
    def most_passes(self) -> np.int32:
        return np.int32(np.iinfo(np.int32).max if self.limit is None else self.limit)

    @property
    def carry_types(self) -> Arrays:
        return self.step.out_types[: self.n_carry]

    @property
    def history_types(self) -> Arrays:
        records = self.step.out_types[self.n_carry : -1]
        return [type_of(t, (-(-(self.limit or 0) // self.record_every), *t.shape)) for t in records]

    @property
    def n_operands(self) -> int:
        return len(self.step.in_types) - 1

    @property
    def n_results(self) -> int:
        return len(self.step.out_types) - 1

    @property
    def read_carry(self) -> Mask:
        """The leaves of the carry that a pass reads."""
        return tuple(self.split(self.step.read((*[True] * self.n_results, False))).carry)

    def split(self, flat: Arrays) -> Operands:
        a, b = self.n_consts, self.n_consts + self.n_carry
        return Operands(flat[:a], flat[a:b], flat[b : self.n_operands])

    def groups(self, results: Arrays) -> tuple[Arrays, Arrays]:
        """The carry and the records among a loop's results."""
        return results[: self.n_carry], results[self.n_carry : self.n_results]

    def _spread(self, through: Any, given: Mask) -> tuple[Flow, bool]:
        """Feed a property round the carry until it stops spreading. Also: does `done` have it?"""
        consts, carry, rows = self.split(given)
        while True:
            operands = (*consts, *carry, *rows)
            outs = through((*operands, False))
            carry, before = either(carry, outs[: self.n_carry]), tuple(carry)
            if carry == before:
                return Flow(operands, (*carry, *outs[self.n_carry : -1])), outs[-1]

    def perturbed(self, operands: Mask) -> Flow:
        """What has a tangent when `operands` do."""
        return self._spread(self.step.perturbed, operands)[0]

    def reached(self, wrt: Mask, results: Mask) -> Flow:
        """What has a cotangent on the way from `results` back to the operands `wrt`."""
        perturbed = self.perturbed(wrt)
        results = both(results, perturbed.results)
        while True:
            operands = self.step.reached((*perturbed.operands, False), (*results, False))[:-1]
            carry = either(results[: self.n_carry], self.split(operands).carry)
            results, before = (*carry, *results[self.n_carry :]), results
            if results == before:
                return Flow(operands, results)

    def reached_operands(self, wrt: Mask, results: Mask) -> Mask:
        """Those of the operands `wrt` that a pullback gives a cotangent for."""
        return both(wrt, self.reached(wrt, results).operands)

    def batched(self, operands: Mask) -> tuple[Flow, bool]:
        """What has lanes when `operands` do, and whether `done` has."""
        flow, done_differs = self._spread(self.step.batched, operands)
        return flow, done_differs or (self.has_gate and operands[0])

    def stop_together(self, laned: Mask) -> bool:
        """Whether lanes that differ in these operands are sure to take the same passes."""
        flow, done_differs = self.batched(laned)
        return not (
            done_differs or any(flow.operands[i] for i in (self.watch.places if self.watch else ()))
        )

    def are_tangents(self, operands: Mask) -> bool:
        return self.tangents.issuperset(select(range(len(operands)), operands))

    def apart(self, laned: Mask) -> Mask:
        """The arguments of a pass that have lanes, once lanes are at different passes."""
        return (*self.split(laned).consts, *[True] * (self.n_operands - self.n_consts + 1))

    @memoised
    def counted(self) -> "Iteration":
        """For when the number of passes is known: nothing stops this early."""
        step = Staged(lambda *args: (*self.step(*args)[:-1], False), self.step.in_types)
        return replace(self, step=step, has_gate=False, watch=None)

    @memoised
    def quiet(self) -> "Iteration":
        """For passes that are repeated for a derivative. Their effects have happened already."""
        return replace(self, step=quiet(self.step)) if self.step.effects else self

    @memoised
    def as_differentiated(self, wrt: Mask) -> "Iteration":
        step = self.step.as_differentiated((*self.perturbed(wrt).operands, False))
        return self if step is self.step else replace(self, step=step)

    @memoised
    def with_tangents(self, given: Mask) -> "Iteration":
        """This with tangents. Each group of operands or results is followed by its own."""
        flow = self.perturbed(given)
        n, masks = self.n_carry, self.split(flow.operands)
        types = self.split(self.step.in_types)

        def step(*args: Any) -> Arrays:
            operands, tangents = unzip(args[:-1], masks)
            outs, found = push_jointly(self.step, (*operands, args[-1]), (*tangents, None))
            return (*zip_tangents(outs, found, self.groups(flow.results)), outs[-1])

        in_types = [x for t, m in zip(types, masks, strict=True) for x in (*t, *select(t, m))]
        places = unzip(range(len(in_types)), masks)
        added = [place for place in places[1] if place is not None]
        return replace(
            self,
            step=Staged(step, (*in_types, COUNT)),
            tangents=frozenset([*(places[0][i] for i in self.tangents), *added]),
            n_consts=self.n_consts + sum(masks.consts),
            n_carry=n + sum(masks.carry),
            watch=self.watch and self.watch.moved(places[0].__getitem__),
        )

    @memoised
    def reversed_pass(self, flow: Flow) -> Staged:
        """From a pass's arguments and the cotangents of `flow.results` to those of its operands."""
        n = self.n_operands + 1

        def step(*args: Any) -> Arrays:
            cts = scatter(args[n:], (*flow.results, False))
            found = pull_back(self.step, args[:n], (*flow.operands, False), cts)[:-1]
            return or_zeros(select(found, flow.operands), select(args[: n - 1], flow.operands))

        return Staged(step, (*self.step.in_types, *select(self.step.out_types[:-1], flow.results)))

    @memoised
    def in_lockstep(self, flow: Flow, size: int) -> "Iteration":
        """This on `size` lanes that all take the same passes."""
        axes = (*lane_axes(flow.operands), None)
        run = jax.vmap(
            lambda *args: tuple(self.step(*args)), axes, (*lane_axes(flow.results), None)
        )
        types = with_lanes(self.step.in_types, (*flow.operands, False), size)
        return replace(self, step=Staged(run, types))

    @memoised
    def masked(self, laned: Mask, size: int) -> "Iteration":
        """This on `size` lanes, each for its own number of passes. The whole carry has lanes.

        Its consts are followed by the first carry, the first row and the pass counts. A lane that
        has finished takes its first pass again, and the result is dropped. A pass that never
        happened could hang, or have an infinite derivative, which no mask removes.
        """
        consts_mask, _, rows_mask = self.split(laned)
        masks = Operands(consts_mask, (True,) * self.n_carry, rows_mask)
        types = self.split(with_lanes(self.step.in_types[:-1], masks.flat(), size))
        extra = (*types.carry, *types.rows, type_of(COUNT, (size,)))

        def step(*args: Any) -> Arrays:
            consts, first_carry, first_row = self.split(args)
            counts, *rest, index = args[self.n_operands :]
            carry, row = rest[: self.n_carry], rest[self.n_carry :]
            active = index < counts

            def safe(now: Any, first: Any, has_lanes: bool = True) -> Any:
                if not has_lanes:
                    now, first = now[None], first[None]
                return where_lanes(active, now, first)

            inputs = (*map(safe, carry, first_carry), *map(safe, row, first_row, rows_mask))
            run = jax.vmap(self.step, (*lane_axes(consts_mask), *[0] * (len(inputs) + 1)))
            outs = run(*consts, *inputs, jnp.where(active, index, 0))
            kept = (*carry, *map(jnp.zeros_like, outs[self.n_carry : -1]))
            return (*map(safe, outs[:-1], kept), False)

        return replace(
            self,
            step=Staged(step, (*types.consts, *extra, *types.carry, *types.rows, COUNT)),
            n_consts=self.n_consts + len(extra),
            has_gate=False,
            watch=None,
        )


def zip_tangents(values: Arrays, tangents: Arrays, masks: Arrays) -> list[Any]:
    """Lay out values and tangents as `with_tangents` does. `masks` has a mask for each group."""
    flat: list[Any] = []
    start = 0
    for mask in masks:
        group = slice(start, start + len(mask))
        flat += [
            *values[group],
            *or_zeros(select(tangents[group], mask), select(values[group], mask)),
        ]
        start += len(mask)
    return flat


def unzip(flat: Arrays, masks: Arrays) -> tuple[list[Any], list[Any]]:
    """The inverse of `zip_tangents`."""
    values: list[Any] = []
    tangents: list[Any] = []
    rest = iter(flat)
    for mask in masks:
        values += [next(rest) for _ in mask]
        tangents += scatter(rest, mask)
    return values, tangents
