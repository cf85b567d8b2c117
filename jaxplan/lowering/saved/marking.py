"""Finding the top-level loops that may be long, and making saved loops of them.

Nothing differentiates the function afterwards, so the calls around a loop can be inlined, whatever
derivative rules they have. A loop in a branch or under a derivative stays as it is.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxplan.control.iteration import Iteration
from jaxplan.control.lanes import lane_count
from jaxplan.control.rewriting.constructs import run_scan, run_while
from jaxplan.control.rewriting.obstacles import fixed_obstacle, scope_of
from jaxplan.control.tracing.cost import size_in_bytes
from jaxplan.control.tracing.staging import Arrays, Mask, equations, select
from jaxplan.core.jaxprs import CALLS, as_written, bind, callee, needed_for, read, weak_as
from jaxplan.lowering.saved import pace
from jaxplan.lowering.saved.chains import in_chains
from jaxplan.lowering.saved.loop import SavedLoop, saved_loop_p

SHORT_SECONDS = 0.3
"""A loop that is sure to take about this long at most is not worth cutting."""
_SMALL_HISTORY, _HUGE_HISTORY, _HISTORY_A_SECOND = 64 << 20, 1 << 30, 20 << 20
"""Bytes. Between the first two, a history is worth saving only if it grows this slowly."""
LOOPS_OF_A_LANE, LOOPS_OF_A_BATCH = ("jaxplan_loop", "scan"), ("while",)
"""JAX's own `while` runs all lanes until the last is done, so it is marked after `vmap`."""


class LoopMarker:
    """Marks the loops of a function that will run on so many `lanes`.

    With `keeps_records`, it marks every loop that has a history.
    """

    def __init__(self, lanes: int = 1, keeps_records: bool = False) -> None:
        self._lanes, self._keeps_records = lanes, keeps_records
        self._names: set[str] = set()
        self._left: dict[tuple[Any, ...], float] = {}
        """The time of each loop that is left alone, by its `_likeness`."""

    def marked(self, closed: Any, kinds: Sequence[str], has_lane: bool = False) -> Any:
        """The closed jaxpr with those `kinds` of loop marked.

        With `has_lane`, its last input is a number that will differ between lanes.
        """
        if not has_loop(closed.jaxpr, kinds) or any(map(_has_no_bytes, equations(closed.jaxpr))):
            return closed

        def function(*args: Any) -> Arrays:
            used = (True,) * len(closed.jaxpr.outvars)
            lane = args[len(args) - has_lane :]
            return self._evaluate(closed.jaxpr, closed.consts, args, used, kinds, lane, "")

        self._left = {}
        marked = jax.make_jaxpr(function)(*closed.in_avals)
        seconds = [self._left.get(_likeness(eqn), 0.0) for eqn in marked.jaxpr.eqns]
        return in_chains(marked, seconds, self._chain)

    def _chain(self, iteration: Iteration, args: Arrays) -> Arrays:
        name, mask = self._unique(iteration.name), (False,) * len(args)
        saved = SavedLoop(replace(iteration, backend="xla"), name, mask)
        return saved_loop_p.bind(*args, saved=saved)

    def _evaluate(
        self,
        jaxpr: Any,
        consts: Arrays,
        args: Arrays,
        used: Mask,
        kinds: Sequence[str],
        lane: Arrays,
        name: str,
    ) -> Arrays:
        values = dict(zip(jaxpr.constvars, consts, strict=True))
        values |= zip(jaxpr.invars, args, strict=True)
        live = needed_for(jaxpr, select(jaxpr.outvars, used))
        for eqn in jaxpr.eqns:
            operands, is_used = read(values, eqn.invars), tuple(v in live for v in eqn.outvars)
            with as_written(eqn):
                if not _leads_to_loop(eqn, kinds):
                    outs = bind(eqn, operands)
                elif eqn.primitive.name in CALLS:
                    inner = eqn.params.get("name", name)
                    outs = self._evaluate(*callee(eqn), operands, is_used, kinds, lane, inner)
                else:
                    is_needed = any(is_used) or bool(eqn.effects)
                    outs = self._loop(eqn, operands, is_needed, lane, scope_of(eqn) or name)
            values.update(zip(eqn.outvars, outs, strict=True))
        return read(values, jaxpr.outvars)

    def _loop(self, eqn: Any, operands: Arrays, is_needed: bool, lane: Arrays, name: str) -> Arrays:
        def save(iteration: Iteration, args: Arrays, is_batched: Mask | None = None) -> Arrays:
            lanes = () if is_batched is None else (lane_count(args, is_batched),)
            keeps_records = self._keeps_records and bool(iteration.history_types)
            count = self._lanes * math.prod(lanes)
            seconds = _seconds(iteration, count) if is_needed and count else 0.0
            is_worth_it = seconds > SHORT_SECONDS and _is_affordable(iteration, count, seconds)
            if not ((keeps_records or is_worth_it) and count and iteration.limit != 0):
                self._left[_likeness(eqn)] = max(seconds, self._left.get(_likeness(eqn), 0.0))
                raise _LeftAlone
            mask = is_batched or (False,) * len(args)
            unique = self._unique(iteration.name)
            saved = SavedLoop(
                iteration, unique, mask, lanes, marked_axes=len(lanes), keeps_records=keeps_records
            )
            # Records are wanted for each lane, even of a loop that all lanes share.
            return saved_loop_p.bind(*args, *(lane if keeps_records else ()), saved=saved)

        def save_on_xla(iteration: Iteration, args: Arrays) -> Arrays:
            return save(replace(iteration, backend="xla"), args)

        kind, arrays = eqn.primitive.name, list(map(jnp.asarray, operands))
        try:
            if kind == "jaxplan_loop":
                return save(eqn.params["call"].iteration, arrays, eqn.params["call"].is_batched)
            run = run_scan if kind == "scan" else run_while
            outs = run(eqn, arrays, _call, save_on_xla, f"{kind} in {name}")
        except _LeftAlone:
            return bind(eqn, operands)
        return weak_as(outs, eqn.outvars)

    def _unique(self, name: str) -> str:
        unique = next(x for x in _numbered(name) if x not in self._names)
        self._names.add(unique)
        return unique


class _LeftAlone(Exception):
    """A loop is not worth cutting. That shows only once it is an `Iteration`."""


def has_loop(jaxpr: Any, kinds: Sequence[str]) -> bool:
    """Whether it has a top-level loop of these kinds."""
    return any(_leads_to_loop(eqn, kinds) for eqn in jaxpr.eqns)


def _leads_to_loop(eqn: Any, kinds: Sequence[str]) -> bool:
    kind = eqn.primitive.name
    if kind not in (*kinds, *CALLS) or _is_differentiated(eqn):
        return False
    if kind in CALLS:
        return has_loop(callee(eqn)[0], kinds)
    return not eqn.params["call"].taped if kind == "jaxplan_loop" else not fixed_obstacle(eqn)


def _likeness(eqn: Any) -> tuple[Any, ...]:
    """What a loop's equation has in common with the one that binding it again makes."""
    body = eqn.params.get("call", eqn.params.get("jaxpr", eqn.params.get("body_jaxpr")))
    return eqn.primitive, id(body), repr(eqn.params.get("length"))


def _call(closed: Any, args: Arrays) -> Arrays:
    return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *args)


def _is_differentiated(eqn: Any) -> bool:
    """JAX notes each transformation in the name stack, as a `Transform` beside the `Scope`s."""
    transforms = (x for x in eqn.source_info.name_stack.stack if type(x).__name__ == "Transform")
    return any(x.name in ("jvp", "transpose") for x in transforms)


def _has_no_bytes(eqn: Any) -> bool:
    """Whether it makes something that cannot pass through the host, such as a mutable array."""
    return eqn.primitive.name in ("new_ref", "empty_ref", "create_token")


def _seconds(iteration: Iteration, lanes: int) -> float:
    """About the longest that a loop may take."""
    if iteration.limit == 0:
        return 0.0
    passes = math.inf if iteration.limit is None else iteration.limit
    return passes * pace.pass_seconds(iteration, lanes) * pace.overrun(iteration.step.jaxpr)


def _is_affordable(iteration: Iteration, lanes: int, seconds: float) -> bool:
    """Whether saving a loop's history would cost little beside running it."""
    affordable = min(max(_SMALL_HISTORY, seconds * _HISTORY_A_SECOND), _HUGE_HISTORY)
    return lanes * sum(map(size_in_bytes, iteration.history_types)) <= affordable


def _numbered(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name} {number}" for number in itertools.count(2))
