"""A loop with an effect inside."""

from typing import Any

import jax
import numpy as np

from jaxplan.core.host import to_host
from jaxplan.core.narrowing import is_wide
from jaxplan.core.status import NAN_CHECK_EVERY, Status, Unfinished
from jaxplan.core.values import describe, flatten, is_array, leaf_names, split, stand_in
from jaxplan.graph.nodes import Loop
from jaxplan.graph.results import LoopResult
from jaxplan.graph.semantics import rules
from jaxplan.lowering.region import describe_place
from jaxplan.lowering.tracing import unify
from jaxplan.shell.context import RunContext
from jaxplan.shell.rows import rows_of, stack
from jaxplan.shell.segments import column_names, misfit
from jaxplan.shell.wide import hold, read_held
from jaxplan.store.checkpoints import Records, joined


def run_loop(node: Loop, place: RunContext) -> LoopResult:
    init, over = (read_held(place, arg) for arg in node.args)
    limit, row = rules.pass_limit(node, over), rows_of(over)
    progress = _Progress(node, place, limit)
    passes, given = progress.resume(init)
    records: list[Any] = []
    carry, inner, verdict = init, None, [np.int32(Status.DONE)]
    first, fired, is_finished = passes, False, limit == 0

    def is_blind() -> bool:
        return node.has_until and inner is not None and place.script.until_of(node).is_blind(inner)

    while not is_finished:
        inner = place.at_pass(passes).inside(node.body, given, row(passes))
        after, until, record, *verdict = place.session.walk(inner, node.body)
        if node.has_until:
            rules.check_until(node, until)
            fired = bool(until)
        if node.has_verdict:
            rules.check_verdict(node, *verdict)
        if node.has_record and passes == first > 0:
            records = progress.earlier_records(record, passes)
        if node.has_record and passes % node.record_every == 0:
            records.append(record)
        before, (carry, given) = given, _reconcile(node, given, after)
        passes += 1
        is_finished = fired or passes == limit
        if node.has_until and not is_finished and passes % NAN_CHECK_EVERY == 0:
            has_turned = rules.has_turned_nan(init, carry)
            is_finished = has_turned or is_blind() if limit is None else has_turned and is_blind()
        if node.save_every and (is_finished or passes % node.save_every == 0):
            progress.save(passes, before, records)

    has_nan = rules.has_turned_nan(init, carry) or is_blind()
    status, why = rules.ending(node, fired, has_nan, *map(np.asarray, verdict))
    history = mask = None
    if node.has_record and limit is not None:
        length = rules.history_length(node, limit)
        history = stack(node.id, records, node.body.results[2], length)
        mask = np.arange(length) < len(records)
    if why and node.on_cap == "raise":
        raise rules.unfinished(node.id, int(why), passes, describe_place(place.turn, place.row))
    if why and node.on_cap in ("warn", "report"):
        place.report_cap(Unfinished(node.id, warns=node.on_cap == "warn"))
    if why and node.on_cap == "nan":
        carry, history = rules.spoilt((carry, history), True)
    return hold(place, LoopResult(carry, np.int32(passes), np.int32(status), history, mask))


def _reconcile(node: Loop, before: Any, after: Any) -> tuple[Any, Any]:
    """`after` in the carry's types, which may change shape; and as the next pass takes it.

    As on the device, a leaf that started as a Python number goes into every pass weakly typed,
    unless its dtype changes. So the second pass compiles nothing. A 64-bit value from host code
    stays as it is, if the carry has the dtype that it would be narrowed to.
    """
    (olds, structure), (news, found) = flatten(before), flatten(after)
    if structure != found:
        raise rules.carry_mismatch(node, "the carry", str(structure), str(found))
    carry, given = list(news), list(news)
    for i, (old, new) in enumerate(zip(map(stand_in, olds), map(stand_in, news), strict=True)):
        if is_array(old) and is_array(new) and jax.typeof(old) == jax.typeof(new):
            continue
        was, now = unify.leaf_type(old), unify.leaf_type(new)
        if unify.is_type(was) and unify.is_type(now):
            was = was.update(shape=now.shape)
        try:
            common = unify.unify(was, now)
        except unify.Disagreement:
            name = leaf_names(before, "carry")[i]
            raise rules.carry_mismatch(node, name, describe(old), describe(new)) from None
        if unify.is_type(common) and not (is_wide(news[i]) and now.dtype == common.dtype):
            carry[i] = given[i] = unify.cast(news[i], common)
            if unify.is_type(was) and was.dtype == common.dtype:
                given[i] = unify.cast(news[i], was)
    return structure.unflatten(carry), structure.unflatten(given)


def _stored(leaf: Any) -> Any:
    return np.asarray(leaf) if is_wide(leaf) else leaf if is_array(leaf) else None


class _Progress:
    """The checkpoints of a `save_every` loop, which spare a resumed run most of its replay.

    Each holds the carry before the latest pass. That pass is replayed from the journal, and shows
    the structure of the records, so that nothing but arrays has to be stored.
    """

    def __init__(self, node: Loop, place: RunContext, limit: int | None) -> None:
        self._node, self._place, self._limit = node, place, limit
        self._saved = place.checkpoints(node) if node.save_every else None
        self._restored: list[Records] = []
        self._passes = 0

    def resume(self, init: Any) -> tuple[int, Any]:
        """The pass to start at, and its carry."""
        node, place, saved = self._node, self._place, self._saved
        found = saved and saved.load()
        if saved and saved.damage:
            place.warn(node.id, f"loop {node.id!r} goes back: {saved.damage}")
        if not found:
            return 0, init
        (data, capped), (leaves, structure) = found.state, flatten(init)
        if len(data) != len(leaves) or (self._limit is not None and found.done > self._limit):
            raise misfit(node.id, found.done)
        for loop in capped:
            place.report_cap(loop)
        self._restored, self._passes = found.records, found.done
        carry = [old if new is None else new for old, new in zip(leaves, data, strict=True)]
        return found.done - 1, structure.unflatten(carry)

    def earlier_records(self, like: Any, passes: int) -> list[Any]:
        """Those of the first `passes`, in the structure of the record `like`."""
        columns = list(joined(self._restored).values())[1:]
        row = rows_of(split(like)[1].fill(columns))
        return [row(i) for i in range(rules.history_length(self._node, passes))]

    def save(self, passes: int, before: Any, records: list[Any]) -> None:
        node, place = self._node, self._place
        if passes <= self._passes:
            return
        added: Records = {}
        first = rules.history_length(node, self._passes)
        if rows := records[first:]:
            data, skeleton = split(stack(node.id, rows, node.body.results[2], len(rows)))
            added["pass"] = np.arange(first, len(records)) * node.record_every
            added |= zip(column_names(skeleton), to_host(data), strict=True)
        if self._saved:
            leaves = [_stored(x) for x in jax.tree.leaves(before)]
            self._saved.save(passes, (leaves, list(map(str, place.session.capped))), added)
        self._passes = passes
        message = f"loop {node.id!r} has taken {passes} passes"
        place.emit("progress", node.id, message, passes=passes, total=self._limit, records=added)
