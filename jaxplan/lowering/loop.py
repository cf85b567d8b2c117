"""From a `Loop` node to the loop primitive."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.control.implicit import fixed_point
from jaxplan.control.iteration import COUNT, Iteration
from jaxplan.control.loop import loop
from jaxplan.control.nans import has_nan
from jaxplan.control.tracing.capture import Captured, capture
from jaxplan.control.tracing.staging import Arrays, Staged, scatter, select, type_of, zeros
from jaxplan.core.status import NAN_CHECK_EVERY, Status
from jaxplan.core.values import Skeleton, describe, flatten, is_inexact, leaf_names, split
from jaxplan.graph import rules
from jaxplan.graph.nodes import Loop
from jaxplan.graph.results import LoopResult
from jaxplan.graph.walk import all_nodes
from jaxplan.lowering import unify
from jaxplan.lowering.frame import Frame
from jaxplan.lowering.report import Report
from jaxplan.lowering.segment import saved_loop


class Pass(NamedTuple):
    """A traced body: `(*carry, *row, index) -> (*carry, *record, *report, until)`."""

    body: Captured
    carry_types: Arrays
    """For every leaf of the carry, static ones too."""
    record: Skeleton
    record_types: Arrays
    report: Report
    """An empty report, of the structure that the body gives."""


def evaluate_loop(node: Loop, frame: Frame) -> LoopResult:
    init, over = map(frame.read, node.args)
    limit = rules.pass_limit(node, over)
    leaves, treedef = flatten(init)
    traced = _trace(node, frame, init, over)
    carry: Arrays = unify.cast_all(leaves, traced.carry_types)
    history: Arrays
    if limit == 0:
        history, passes, done = (
            [zeros(t, 0) for t in traced.record_types],
            jnp.int32(0),
            jnp.bool_(0),
        )
    else:
        carry, history, passes, done = _run(node, frame, traced, carry, split(over)[0], limit)

    ended = jnp.where(done | (not node.has_until), Status.DONE.value, Status.CAPPED.value)
    status = jnp.where(has_nan(carry), Status.NAN.value, ended).astype(np.int32)
    is_capped = status == Status.CAPPED.value
    if node.has_until and node.on_cap == "raise":
        frame.fail_if(is_capped, node, passes)
    elif node.has_until and node.on_cap == "warn" and frame.context.reports_caps:
        frame.add(Report(None, {frame.context.sites[node.id]: is_capped}))

    result = LoopResult(unify.fill(treedef, traced.carry_types, carry), passes, status, None, None)
    if limit is None or not node.has_record:
        return result
    recorded = jnp.arange(rules.history_length(node, limit), dtype=np.int32) * node.record_every
    return result._replace(history=traced.record.fill(history), history_mask=recorded < passes)


def _trace(node: Loop, frame: Frame, init: Any, over: Any) -> Pass:
    """Trace the body, again if a Python number in `init` acts unlike the type that it is given."""
    leaves, treedef = flatten(init)
    rows, row_skeleton = split(over)
    types = [unify.leaf_type(leaf) for leaf in leaves]
    found: list[Any] = []

    def body(*args: Any) -> Arrays:
        n = len(args) - len(rows) - 1
        before, row = unify.fill(treedef, types, args[:n]), row_skeleton.fill(args[n:-1])
        (after, until, record), report = frame.run(node.body, before, row, index=args[-1])
        if node.has_until:
            rules.check_until(node, until)
        common = _common_types(node, before, after)
        data, skeleton = split(record)
        data = [jnp.asarray(x) for x in data]
        found[:] = common, skeleton, [type_of(x) for x in data], report.cleared()
        carry = unify.cast_all(jax.tree.leaves(after), common)
        return (*carry, *data, *jax.tree.leaves(report), until if node.has_until else False)

    row_types = [unify.leaf_type(x, x.shape[1:]) for x in rows]
    while True:
        traced = Pass(capture(body, (*filter(unify.is_type, types), *row_types, COUNT)), *found)
        if _is_settled(types, traced):
            return traced
        types = list(traced.carry_types)


def _is_settled(given: Arrays, traced: Pass) -> bool:
    """Whether a body traced on the types `given` acts as it would on those that it gives."""
    pairs = [pair for pair in zip(given, traced.carry_types, strict=True) if unify.is_type(pair[1])]
    if not all(unify.is_type(old) and old.dtype == new.dtype for old, new in pairs):
        return False
    firmed = [old.dtype for old, new in pairs if old.weak_type and not new.weak_type]
    return not (firmed and unify.gives_way(firmed, unify.dtypes_in(traced.body.jaxpr)))


def _common_types(node: Loop, before: Any, after: Any) -> Arrays:
    (old, old_def), (new, new_def) = flatten(before), flatten(after)
    if old_def != new_def:
        raise rules.carry_mismatch(node, "the carry", str(old_def), str(new_def))
    types = []
    for place, (a, b) in enumerate(zip(old, new, strict=True)):
        try:
            types.append(unify.unify(unify.leaf_type(a), unify.leaf_type(b)))
        except unify.Disagreement:
            name = leaf_names(before, "carry")[place]
            raise rules.carry_mismatch(node, name, describe(a), describe(b)) from None
    return types


def _run(
    node: Loop, frame: Frame, traced: Pass, init: Arrays, rows: Arrays, limit: int | None
) -> tuple[Arrays, Arrays, Any, Any]:
    """`(carry, history, passes, done)`. What the passes report is added to `frame`."""
    # A leaf that the body only passes on is a constant: it needs no select, tape or linear solve.
    changes = tuple(source != i for i, source in enumerate(traced.body.forwards[: len(init)]))
    unchanged = tuple(not c for c in changes)
    fixed = select(init, unchanged)
    # After a fault the values mean nothing, and a loop on them might never end.
    halted = frame.is_halted()
    has_inner_loop = any(isinstance(inner, Loop) for inner in all_nodes(node.body.nodes))
    stops = node.has_until or (has_inner_loop and traced.report.fault is not None)
    deadlines = [] if halted is None or not node.has_until else [(halted, 1)]
    if node.has_until and any(map(is_inexact, fixed)):
        deadlines.append((has_nan(fixed), NAN_CHECK_EVERY))

    report, report_def = flatten(traced.report)
    groups = (
        traced.body.consts,
        fixed,
        [flag for flag, _ in deadlines],
        select(init, changes),
        report,
    )
    operands, structure = flatten((*groups, rows))
    n_carry, n_records = sum(changes), len(traced.record_types)

    def step(*args: Any) -> Arrays:
        consts, fixed, flags, carry, earlier, row = structure.unflatten(args[:-1])
        carry = scatter(carry, changes, scatter(fixed, unchanged))
        *outs, done = traced.body.fn(*consts, *carry, *row, args[-1])
        carry, rest = select(outs[: len(init)], changes), outs[len(init) :]
        now = report_def.unflatten(rest[n_records:])
        for flag, (_, passes) in zip(flags, deadlines, strict=True):
            done = done | (flag & (args[-1] >= passes - 1))
        if now.fault is not None and stops:
            done = done | now.has_fault
        so_far = report_def.unflatten(earlier).then(now)
        return (*carry, *jax.tree.leaves(so_far), *rest[:n_records], done)

    n_consts = len(operands) - n_carry - len(report) - len(rows)
    types = [type_of(x) for x in operands[: len(operands) - len(rows)]]
    watch = [node.has_until and is_inexact(x) for x in select(init, changes)]
    it = Iteration(
        name=node.id,
        step=Staged(step, (*types, *[type_of(x, x.shape[1:]) for x in rows], COUNT)),
        n_consts=n_consts,
        n_carry=n_carry + len(report),
        limit=limit,
        stops=stops,
        watch=(*watch, *[False] * len(report)),
        record_every=node.record_every,
    )
    context = frame.context
    if node.save_every and node.id in context.saved:
        site, place = context.sites[node.id], (context.lane, *frame.position)
        *outs, passes, done = saved_loop(it, operands, site, node.save_every, traced.record, place)
    else:
        *outs, passes, done = (fixed_point if node.gradient == "implicit" else loop)(it, operands)
    carry, history = it.groups(outs)
    frame.add(report_def.unflatten(carry[n_carry:]))
    return scatter(carry[:n_carry], changes, init), history, passes, done
