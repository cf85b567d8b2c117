"""A loop with an effect inside."""

from typing import Any

import jax
import numpy as np

from jaxplan.core.host import to_host
from jaxplan.core.narrowing import is_wide
from jaxplan.core.status import NAN_CHECK_EVERY, Status, Unfinished
from jaxplan.core.values import flatten, is_array, split
from jaxplan.graph.nodes import Loop
from jaxplan.graph.results import LoopResult
from jaxplan.graph.semantics import rules
from jaxplan.graph.walk import ancestors
from jaxplan.lowering.function import describe_place
from jaxplan.lowering.host.values import reconcile, rows_of, stack
from jaxplan.lowering.region import LoweredRegion
from jaxplan.lowering.saved.loop import column_names, record_paths
from jaxplan.plan import ExecutionPlan
from jaxplan.shell.context import RunContext
from jaxplan.store.autosave import Timer
from jaxplan.store.checkpoints import Records, joined
from jaxplan.store.segments import misfit


def run_loop(node: Loop, plan: ExecutionPlan, context: RunContext) -> LoopResult:
    init, over = (context.read_held(arg) for arg in node.args)
    limit, row = rules.pass_limit(node, over), rows_of(over)
    saved = _SavedPasses(node, context, limit)
    passes, next_carry = saved.resume(init)
    records: list[Any] = []
    carry, inner, verdict = init, None, [np.int32(Status.DONE)]
    first, fired, is_finished = passes, False, limit == 0

    def is_blind() -> bool:
        return node.has_until and inner is not None and _is_blind(node, inner)

    while not is_finished:
        inner = context.at_pass(passes).inside(node.body, next_carry, row(passes))
        after, until, record, *verdict = inner.run(node.body, plan)
        if node.has_until:
            rules.check_until(node, until)
            fired = bool(until)
        if node.has_verdict:
            rules.check_verdict(node, *verdict)
        if node.has_record and passes == first > 0:
            records = saved.earlier_records(record, passes)
        if node.has_record and passes % node.record_every == 0:
            records.append(record)
        before, (carry, next_carry) = next_carry, reconcile(node, next_carry, after)
        passes += 1
        is_finished = fired or passes == limit
        if node.has_until and not is_finished and passes % NAN_CHECK_EVERY == 0:
            has_turned = rules.has_turned_nan(init, carry)
            is_finished = has_turned or is_blind() if limit is None else has_turned and is_blind()
        if saved.is_due(passes, is_finished, before):
            saved.save(passes, before, records)

    has_nan = rules.has_turned_nan(init, carry) or is_blind()
    status, why = rules.ending(node, fired, has_nan, *map(np.asarray, verdict))
    history = mask = None
    if node.has_record and limit is not None:
        length = rules.history_length(node, limit)
        history = stack(node.id, records, node.body.results[2], length)
        mask = np.arange(length) < len(records)
    if why and node.on_cap == "raise":
        raise rules.unfinished(
            node.id, int(why), passes, describe_place(context.pass_number, context.row)
        )
    if why and node.on_cap in ("warn", "report"):
        context.report_cap(Unfinished(node.id, warns=node.on_cap == "warn"))
    if why and node.on_cap == "nan":
        carry, history = rules.spoilt((carry, history), True)
    return context.hold(LoopResult(carry, np.int32(passes), np.int32(status), history, mask))


def _is_blind(node: Loop, context: RunContext) -> bool:
    """Whether the pass that `context` is in made its `until` by comparing a NaN."""
    compiled, until = context.compiled, node.body.results[1]

    def after_the_effects() -> LoweredRegion:
        members = ancestors(node.body, until, lambda inner: inner.id not in compiled.effectful)
        return LoweredRegion(members, [until])

    region = compiled.part(node, after_the_effects)
    prepared, arguments = region.prepare(context.values, context.seed, context.position)
    return prepared.is_blind(arguments)


def _stored(leaf: Any) -> Any:
    return np.asarray(leaf) if is_wide(leaf) else leaf if is_array(leaf) else None


class _SavedPasses:
    """The checkpoints of a loop, which spare a resumed run most of its replay.

    Each holds the carry before the latest pass. That pass is replayed from the journal, and shows
    the structure of the records, so that nothing but arrays has to be stored.
    """

    def __init__(self, node: Loop, context: RunContext, limit: int | None) -> None:
        self._node, self._context, self._limit = node, context, limit
        self._saved = context.checkpoints(node)
        self._restored: list[Records] = []
        self._passes, self._timer = 0, Timer()

    def is_due(self, passes: int, is_finished: bool, carry: Any) -> bool:
        node = self._node
        if node.save_every:
            return is_finished or passes % node.save_every == 0
        if self._saved is None:
            return False
        nbytes = sum(x.nbytes for x in jax.tree.leaves(carry) if is_array(x))
        return (is_finished and node.has_record) or self._timer.is_due(nbytes)

    def resume(self, init: Any) -> tuple[int, Any]:
        """The pass to start at, and its carry."""
        node, context, saved = self._node, self._context, self._saved
        latest = saved and saved.load()
        context.warn_if_damaged(node, saved)
        if not latest:
            return 0, init
        (data, capped), (leaves, structure) = latest.state, flatten(init)
        if len(data) != len(leaves) or (self._limit is not None and latest.done > self._limit):
            if node.save_every:
                raise misfit(node.id, latest.done)
            self._saved = context.checkpoints(node)  # Its first save replaces what is there.
            return 0, init
        for loop in capped:
            context.report_cap(loop)
        self._restored, self._passes = latest.records, latest.done
        carry = [old if new is None else new for old, new in zip(leaves, data, strict=True)]
        return latest.done - 1, structure.unflatten(carry)

    def earlier_records(self, like: Any, passes: int) -> list[Any]:
        """Those of the first `passes`, in the structure of the record `like`."""
        columns = list(joined(self._restored).values())[1:]
        row = rows_of(split(like)[1].fill(columns))
        return [row(i) for i in range(rules.history_length(self._node, passes))]

    def save(self, passes: int, before: Any, records: list[Any]) -> None:
        node, context = self._node, self._context
        if passes <= self._passes:
            return
        added: Records = {}
        first = rules.history_length(node, self._passes)
        if rows := records[first:]:
            data, skeleton = split(stack(node.id, rows, node.body.results[2], len(rows)))
            added["pass"] = np.arange(first, len(records)) * node.record_every
            added |= zip(column_names(record_paths(skeleton)), to_host(data), strict=True)
        if self._saved:
            leaves = [_stored(x) for x in jax.tree.leaves(before)]
            with self._timer.doing():
                self._saved.save(passes, (leaves, list(map(str, context.session.capped))), added)
        self._passes = passes
        context.emit_passes(node.id, passes, self._limit, added)
