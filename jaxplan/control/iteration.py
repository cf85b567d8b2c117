"""An iteration as a flat function, and the iterations that transformations derive from it."""

from collections.abc import Callable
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


class LoopOutputs(NamedTuple):
    """What a loop gives, or a mask, types or places for it."""

    carry: Arrays
    history: Arrays
    passes: Any
    done: Any
    tape: Arrays = ()

    @property
    def results(self) -> list[Any]:
        """The outputs that can have a derivative."""
        return [*self.carry, *self.history]

    def without_tape(self) -> list[Any]:
        return [*self.results, self.passes, self.done]

    def flat(self) -> list[Any]:
        return [*self.without_tape(), *self.tape]


class Residuals(NamedTuple):
    """What a loop's pullback needs to know of the forward run, or a mask for that."""

    operands: Arrays
    passes: Any
    tape: Arrays = ()
    """If it is empty, the pullback repeats the passes to make one."""

    def without_tape(self) -> tuple[Any, ...]:
        return (*self.operands, self.passes)

    def flat(self) -> tuple[Any, ...]:
        return (*self.without_tape(), *self.tape)


class PassMasks(NamedTuple):
    """How far a property spreads: to a pass's operands, and to the carry and records it gives."""

    operands: Mask
    results: Mask


@dataclass(frozen=True, eq=False, repr=False)
class Iteration:
    """`step(*consts, *carry, *row, index) -> (*carry, *records, done)`, until it is done.

    Stored trials' ids depend on the order of the fields: see `lowering/traces.py`.
    """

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
    record_paths: tuple[str, ...] = ()
    """Where each record was in the pytree that the user gave, if that is known."""
    bound: int | None = None
    """The place of a const that lowers `limit` as it runs. It is at least 1, and lanes share it.

    That costs a pass nothing, as a test in `step` would. Such a loop has no derivative.
    """

    def __repr__(self) -> str:
        return f"<iteration {self.name}>"

    @property
    def functions(self) -> tuple[Staged, ...]:
        return (self.step,)

    @property
    def most_passes(self) -> np.int32:
        return np.int32(np.iinfo(np.int32).max if self.limit is None else self.limit)

    def end(self, consts: Arrays) -> Any:
        """`most_passes`, or the const that bounds them."""
        return self.most_passes if self.bound is None else consts[self.bound]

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
        """The leaves of the carry and of the history."""
        return len(self.step.out_types) - 1

    @property
    def n_outputs(self) -> int:
        """The results, the passes and `done`."""
        return self.n_results + 2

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

    def outputs(self, flat: Arrays) -> LoopOutputs:
        passes, done, *tape = flat[self.n_results :]
        return LoopOutputs(*self.groups(flat), passes, done, tape)

    def residuals(self, flat: Arrays) -> Residuals:
        passes, *tape = flat[self.n_operands :]
        return Residuals(flat[: self.n_operands], passes, tape)

    def _spread(self, through: Callable[[Mask], Mask], start: Mask) -> tuple[PassMasks, bool]:
        """Where a property has spread once it has gone round the carry, and whether to `done`."""
        consts, carry, rows = self.split(start)
        while True:
            operands = (*consts, *carry, *rows)
            outs = through((*operands, False))
            carry, before = either(carry, outs[: self.n_carry]), tuple(carry)
            if carry == before:
                return PassMasks(operands, (*carry, *outs[self.n_carry : -1])), outs[-1]

    def perturbed(self, operands: Mask) -> PassMasks:
        """What has a tangent when `operands` do."""
        return self._spread(self.step.perturbed, operands)[0]

    def reached(self, wrt: Mask, results: Mask) -> PassMasks:
        """What has a cotangent on the way from `results` back to the operands `wrt`."""
        perturbed = self.perturbed(wrt)
        results = both(results, perturbed.results)
        while True:
            operands = self.step.reached((*perturbed.operands, False), (*results, False))[:-1]
            carry = either(results[: self.n_carry], self.split(operands).carry)
            results, before = (*carry, *results[self.n_carry :]), results
            if results == before:
                return PassMasks(operands, results)

    def reached_operands(self, wrt: Mask, results: Mask) -> Mask:
        """Those of the operands `wrt` that a pullback gives a cotangent for."""
        return both(wrt, self.reached(wrt, results).operands)

    def batched(self, operands: Mask) -> tuple[PassMasks, bool]:
        """What has lanes when `operands` do, and whether `done` has."""
        flow, done_differs = self._spread(self.step.batched, operands)
        return flow, done_differs or (self.has_gate and operands[0])

    def stop_together(self, is_batched: Mask) -> bool:
        """Whether lanes that differ in these operands are sure to take the same passes."""
        flow, done_differs = self.batched(is_batched)
        watched = self.watch.places if self.watch else ()
        return not (done_differs or any(flow.operands[i] for i in watched))

    def are_tangents(self, operands: Mask) -> bool:
        return self.tangents.issuperset(select(range(len(operands)), operands))

    def apart(self, is_batched: Mask) -> Mask:
        """The arguments of a pass that have lanes, once lanes are at different passes."""
        return (*self.split(is_batched).consts, *[True] * (self.n_operands - self.n_consts + 1))

    @memoised
    def counted(self) -> "Iteration":
        """This iteration with nothing to stop it early, for when its passes are known."""
        step = Staged(lambda *args: (*self.step(*args)[:-1], False), self.step.in_types)
        return replace(self, step=step, has_gate=False, watch=None)

    @memoised
    def quiet(self) -> "Iteration":
        """This iteration with no effects, for passes that are repeated for a derivative."""
        return replace(self, step=quiet(self.step)) if self.step.effects else self

    @memoised
    def as_differentiated(self, wrt: Mask) -> "Iteration":
        """This iteration as reverse mode runs it: see `Staged.as_differentiated`."""
        step = self.step.as_differentiated((*self.perturbed(wrt).operands, False))
        return self if step is self.step else replace(self, step=step)

    @memoised
    def with_tangents(self, has_tangent: Mask) -> "Iteration":
        """This iteration with tangents. Each group of operands or results precedes its own."""
        flow = self.perturbed(has_tangent)
        n, masks = self.n_carry, self.split(flow.operands)
        types = self.split(self.step.in_types)

        def step(*args: jax.Array) -> Arrays:
            operands, tangents = unzip(args[:-1], masks)
            outs, out_tangents = push_jointly(self.step, (*operands, args[-1]), (*tangents, None))
            return (*zip_tangents(outs, out_tangents, self.groups(flow.results)), outs[-1])

        in_types = [x for t, m in zip(types, masks, strict=True) for x in (*t, *select(t, m))]
        places, tangent_places = unzip(range(len(in_types)), masks)
        added = [place for place in tangent_places if place is not None]
        return replace(
            self,
            step=Staged(step, (*in_types, COUNT)),
            tangents=frozenset([*(places[i] for i in self.tangents), *added]),
            n_consts=self.n_consts + sum(masks.consts),
            n_carry=n + sum(masks.carry),
            watch=self.watch and self.watch.moved(places.__getitem__),
        )

    @memoised
    def reversed_pass(self, flow: PassMasks) -> Staged:
        """From a pass's arguments and the cotangents of `flow.results` to those of its operands."""
        n = self.n_operands + 1

        def step(*args: jax.Array) -> Arrays:
            cts = scatter(args[n:], (*flow.results, False))
            operand_cts = pull_back(self.step, args[:n], (*flow.operands, False), cts)[:-1]
            return or_zeros(
                select(operand_cts, flow.operands), select(args[: n - 1], flow.operands)
            )

        return Staged(step, (*self.step.in_types, *select(self.step.out_types[:-1], flow.results)))

    @memoised
    def in_lockstep(self, flow: PassMasks, size: int) -> "Iteration":
        """This iteration on `size` lanes that all take the same passes."""
        axes = (*lane_axes(flow.operands), None)
        run = jax.vmap(
            lambda *args: tuple(self.step(*args)), axes, (*lane_axes(flow.results), None)
        )
        types = with_lanes(self.step.in_types, (*flow.operands, False), size)
        return replace(self, step=Staged(run, types))

    @memoised
    def masked(self, is_batched: Mask, size: int) -> "Iteration":
        """This iteration on `size` lanes, each for its own number of passes.

        The whole carry has lanes. The consts are followed by the first carry, the first row and the
        pass counts. A lane that has finished takes its first pass again, and the result is dropped.
        A pass that never happened could hang, or have an infinite derivative, which no mask
        removes.
        """
        consts_mask, _, rows_mask = self.split(is_batched)
        masks = Operands(consts_mask, (True,) * self.n_carry, rows_mask)
        types = self.split(with_lanes(self.step.in_types[:-1], masks.flat(), size))
        extra = (*types.carry, *types.rows, type_of(COUNT, (size,)))

        def step(*args: jax.Array) -> Arrays:
            consts, first_carry, first_row = self.split(args)
            counts, *rest, index = args[self.n_operands :]
            carry, row = rest[: self.n_carry], rest[self.n_carry :]
            active = index < counts

            def safe(now: jax.Array, first: jax.Array, has_lanes: bool = True) -> jax.Array:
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
