"""From a `Loop` node to the loop primitive."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.control.implicit import fixed_point
from jaxplan.control.iteration import COUNT, Iteration
from jaxplan.control.loop import loop
from jaxplan.control.nans import Watch, has_nan
from jaxplan.control.tracing.capture import Captured, capture
from jaxplan.control.tracing.staging import Arrays, Staged, scatter, select, type_of, zeros
from jaxplan.core.blindness import may_be_blind, with_blindness
from jaxplan.core.status import Status
from jaxplan.core.values import PyTree, Skeleton, flatten, is_inexact, split
from jaxplan.graph.nodes import Loop
from jaxplan.graph.results import LoopResult
from jaxplan.graph.semantics import rules
from jaxplan.graph.walk import all_nodes
from jaxplan.lowering.report import Report
from jaxplan.lowering.saved.loop import SavedLoop, record_paths, saved_loop_p
from jaxplan.lowering.tracing import unify
from jaxplan.lowering.tracing.frame import Frame
from jaxplan.plan import ExecutionPlan


class TracedPass(NamedTuple):
    """A traced body: `(*carry, *row, index) -> (*carry, *record, *report, *verdict, until)`."""

    body: Captured
    carry_types: Arrays
    """For every leaf of the carry, static ones too."""
    record: Skeleton
    record_types: Arrays
    report: Report
    """An empty report, of the structure that the body gives."""


class Notes(NamedTuple):
    """What a loop carries beside the user's carry. A part is None where it is not needed."""

    report: Report
    verdict: Any
    fired: Any
    """The primitive's `done` is also set by a fault, and on some backends by a NaN."""
    is_blind: Any


def evaluate_loop(node: Loop, plan: ExecutionPlan, frame: Frame) -> LoopResult:
    init, over = map(frame.read, node.args)
    limit = rules.pass_limit(node, over)
    leaves, treedef = flatten(init)
    traced = _trace(node, plan, frame, init, over)
    carry: Arrays = unify.cast_all(leaves, traced.carry_types)
    history: Arrays
    if limit == 0:
        history, passes = [zeros(t, 0) for t in traced.record_types], jnp.int32(0)
        status, why = map(jnp.asarray, rules.ending(node, False, False))
    else:
        carry, history, passes, status, why = _run(
            node, frame, traced, carry, split(over)[0], limit
        )

    if node.may_not_finish:
        if node.on_cap in ("raise", None):
            frame.fail_if(why != 0, node, passes, why)
        elif node.on_cap == "warn" or (node.on_cap == "report" and frame.region.reports_caps):
            frame.report_if(why != 0, node)
        elif node.on_cap == "nan":
            carry, history = rules.spoilt((carry, history), why != 0)

    result = LoopResult(unify.fill(treedef, traced.carry_types, carry), passes, status, None, None)
    if limit is None or not node.has_record:
        return result
    recorded = jnp.arange(rules.history_length(node, limit), dtype=np.int32) * node.record_every
    return result._replace(history=traced.record.fill(history), history_mask=recorded < passes)


def _trace(node: Loop, plan: ExecutionPlan, frame: Frame, init: PyTree, over: PyTree) -> TracedPass:
    """Trace the body, again if a Python number in `init` acts unlike the type that it is given."""
    leaves, treedef = flatten(init)
    rows, row_skeleton = split(over)
    types = [unify.leaf_type(leaf) for leaf in leaves]
    learnt: list[Any] = []

    def body(*args: Any) -> Arrays:
        n = len(args) - len(rows) - 1
        before, row = unify.fill(treedef, types, args[:n]), row_skeleton.fill(args[n:-1])
        (after, until, record, *verdict), report = frame.run(
            node.body, plan, before, row, index=args[-1]
        )
        if node.has_until:
            rules.check_until(node, until)
        if node.has_verdict:
            rules.check_verdict(node, *verdict)
        common = unify.carry_types(node, before, after)
        data, skeleton = split(record)
        data = [jnp.asarray(x) for x in data]
        learnt[:] = common, skeleton, [type_of(x) for x in data], report.cleared()
        carry = unify.cast_all(jax.tree.leaves(after), common)
        notes = (*jax.tree.leaves(report), *(jnp.asarray(x, np.int32) for x in verdict))
        return (*carry, *data, *notes, until if node.has_until else False)

    row_types = [unify.leaf_type(x, x.shape[1:]) for x in rows]
    while True:
        traced = TracedPass(
            capture(body, (*filter(unify.is_type, types), *row_types, COUNT)), *learnt
        )
        if _is_settled(types, traced):
            return traced
        types = list(traced.carry_types)


def _is_settled(inputs: Arrays, traced: TracedPass) -> bool:
    """Whether a body traced on the types `given` acts as it would on those that it gives."""
    pairs = [
        pair for pair in zip(inputs, traced.carry_types, strict=True) if unify.is_type(pair[1])
    ]
    if not all(unify.is_type(old) and old.dtype == new.dtype for old, new in pairs):
        return False
    firmed = [old.dtype for old, new in pairs if old.weak_type and not new.weak_type]
    return not (firmed and unify.gives_way(firmed, unify.dtypes_in(traced.body.jaxpr)))


def _run(
    node: Loop, frame: Frame, traced: TracedPass, init: Arrays, rows: Arrays, limit: int | None
) -> tuple[Arrays, Arrays, Any, Any, Any]:
    """`(carry, history, passes, status, ending)`. What the passes report is added to `frame`."""
    # A leaf that the body only passes on is a constant: it needs no select, tape or linear solve.
    changes = tuple(source != i for i, source in enumerate(traced.body.forwards[: len(init)]))
    unchanged = tuple(not c for c in changes)
    fixed, moving = select(init, unchanged), select(init, changes)
    # After a fault the values mean nothing, and a loop on them might never end.
    halted = frame.is_halted() if node.has_until else None
    has_inner_loop = any(isinstance(inner, Loop) for inner in all_nodes(node.body.nodes))
    stops = node.has_until or (has_inner_loop and traced.report.fault is not None)

    can_be_blind = node.has_until and may_be_blind(traced.body.jaxpr, -1)
    is_watched = node.has_until and (can_be_blind or limit is None)
    was_nan = [jnp.isnan(x) for x in moving if is_inexact(x)]
    notes = Notes(
        traced.report,
        np.int32(Status.DONE) if node.has_verdict else None,
        np.False_ if is_watched else None,
        np.False_ if can_be_blind else None,
    )
    consts = traced.body.consts, fixed, halted, was_nan if is_watched else []
    operands, structure = flatten((consts, moving, notes, rows))
    n_records, report_def = len(traced.record_types), flatten(traced.report)[1]

    def step(*args: Any) -> Arrays:
        (consts, fixed, halted, _), carry, earlier, row = structure.unflatten(args[:-1])
        inputs = (*consts, *scatter(carry, changes, scatter(fixed, unchanged)), *row, args[-1])
        (*outs, fired), is_blind = with_blindness(traced.body.jaxpr, inputs, -1)
        verdict = outs.pop() if node.has_verdict else None
        carry, rest = select(outs[: len(init)], changes), outs[len(init) :]
        now = report_def.unflatten(rest[n_records:])
        done = fired if halted is None else fired | halted
        if now.fault is not None and stops:
            done = done | now.has_fault
        notes = Notes(
            earlier.report.then(now),
            verdict,
            fired if is_watched else None,
            is_blind if can_be_blind else None,
        )
        return (*carry, *jax.tree.leaves(notes), *rest[:n_records], done)

    (*_, marks), places, noted, _ = structure.unflatten(range(len(operands)))
    floats = select(places, map(is_inexact, moving))
    watch = Watch(tuple(zip(floats, marks, strict=False)), noted.is_blind, limit is not None)
    n_consts, n_fixed = len(jax.tree.leaves(consts)), len(operands) - len(rows)
    types = [type_of(x, x.shape[i >= n_fixed :]) for i, x in enumerate(operands)]
    iteration = Iteration(
        name=node.id,
        step=Staged(step, (*types, COUNT)),
        n_consts=n_consts,
        n_carry=n_fixed - n_consts,
        limit=limit,
        stops=stops,
        watch=watch if is_watched and watch.places else None,
        record_every=node.record_every,
        record_paths=record_paths(traced.record),
    )

    def ended(outs: Arrays, has_sign: Any) -> tuple[Any, Any]:
        """The status and the ending. A derivative rule holds this, so it must hold no array."""
        fired = outs[-1] if noted.fired is None else outs[noted.fired - n_consts]
        verdict = Status.DONE if noted.verdict is None else outs[noted.verdict - n_consts]
        return rules.ending(node, fired, has_sign, verdict)

    region = frame.region
    if node.save_every and node.id in region.saved:
        saved = SavedLoop(
            iteration,
            node.id,
            is_batched=(False,) * len(operands),
            save_every=node.save_every,
            site=region.sites[node.id],
            own_leaves=len(moving),
        )
        outs = saved_loop_p.bind(*operands, region.lane, *frame.position, saved=saved)
    elif node.gradient == "implicit" and node.may_not_finish:
        outs = fixed_point(iteration, operands, lambda outs: ended(outs, False)[1] != 0)
    else:
        outs = (fixed_point if node.gradient == "implicit" else loop)(iteration, operands)
    _, carry, notes, _ = structure.unflatten(
        [*operands[:n_consts], *outs[: iteration.n_carry], *rows]
    )
    frame.add(notes.report)
    pairs = zip(filter(is_inexact, carry), was_nan, strict=True)
    has_sign = has_nan([jnp.where(old, 0, x) for x, old in pairs])
    has_sign = has_sign | notes.is_blind if can_be_blind else has_sign
    return (
        scatter(carry, changes, init),
        iteration.groups(outs)[1],
        outs[-2],
        *ended(outs, has_sign),
    )
