"""From a `Branch` node to the switch primitive."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.control.arms import Arms
from jaxplan.control.switch import switch
from jaxplan.control.tracing.staging import Arrays, Staged, type_of, zeros
from jaxplan.core.errors import BranchError
from jaxplan.core.values import PyTree, describe, is_inexact, leaf_names, normalise
from jaxplan.graph.nodes import Branch
from jaxplan.graph.semantics import rules
from jaxplan.lowering.report import NOTHING
from jaxplan.lowering.tracing import unify
from jaxplan.lowering.tracing.frame import Frame, TracedBody, trace_body
from jaxplan.plan import ExecutionPlan


def evaluate_branch(node: Branch, plans: list[ExecutionPlan], frame: Frame) -> PyTree:
    selector, operand = map(frame.read, node.args)
    selector = normalise(selector)
    rules.check_selector(node, selector)
    index, can_miss = _choose(node, selector)
    if isinstance(selector, str) and not can_miss:
        (result,), report = frame.run(node.bodies[index], plans[index], operand)
        frame.add(report)
        return result
    if can_miss:
        kind = selector if isinstance(selector, str) else bool if selector.dtype == bool else int
        frame.region.findings.selectors[frame.region.sites[node.id]] = kind
        frame.fail_if(index == len(node.bodies), node, 0 if isinstance(kind, str) else selector)

    arms = [trace_body(*arm, frame, operand) for arm in zip(node.bodies, plans, strict=True)]
    types = _common_types(node, arms)
    empty = functools.reduce(lambda a, arm: a.then(arm.report).cleared(), arms, NOTHING)
    captured = {id(x): x for arm in arms for x in arm.body.consts}

    def run(arm: TracedBody, *operands: Any) -> Arrays:
        given = dict(zip(captured, operands, strict=True))
        leaves, report = arm.unpack(arm.body.fn(*(given[id(x)] for x in arm.body.consts)))
        return (*unify.cast_all(leaves, types), *jax.tree.leaves(report.then(empty)))

    def no_arm(*operands: Any) -> Arrays:
        data = filter(unify.is_type, types)
        outs = [zeros(t) + jnp.nan if is_inexact(t) else zeros(t) for t in data]
        return (*outs, *jax.tree.leaves(empty))

    functions = [functools.partial(run, arm) for arm in arms] + [no_arm] * can_miss
    operands = list(captured.values())
    staged = tuple(Staged(fn, [type_of(x) for x in operands]) for fn in functions)
    outs = switch(
        Arms(staged, len(arms) if can_miss else None), jnp.asarray(index, np.int32), operands
    )
    count = sum(map(unify.is_type, types))
    frame.add(jax.tree.unflatten(jax.tree.structure(empty), outs[count:]))
    return unify.fill(arms[0].treedef, types, outs[:count])


def _choose(node: Branch, selector: Any) -> tuple[Any, bool]:
    """The chosen arm's place, or one past the last; and whether it may be that."""
    places = {label: i for i, label in enumerate(node.labels)}
    miss = len(places)
    otherwise = places.get("default", miss)
    if isinstance(selector, str):
        return places.get(selector, otherwise), places.get(selector, otherwise) == miss
    if selector.dtype == bool:
        yes, no = places.get("true", otherwise), places.get("false", otherwise)
        return jnp.where(selector, yes, no), miss in (yes, no)
    count = miss - ("default" in places)
    is_known = (selector >= 0) & (selector <= min(count - 1, jnp.iinfo(selector.dtype).max))
    position = selector.astype(np.int32)
    index = jnp.where(
        is_known & (count > 0), jnp.where(position < otherwise, position, position + 1), otherwise
    )
    return index, otherwise == miss


def _common_types(node: Branch, arms: list[TracedBody]) -> Arrays:
    first, types = arms[0], list(arms[0].types)

    def mismatch(where: str, arm: TracedBody, expected: str, found: str) -> BranchError:
        return BranchError(
            f"the arms of branch {node.id!r} disagree: {where} is {expected} in arm "
            f"{first.label!r}, but {found} in arm {arm.label!r}.",
            "Give every arm's result the same structure, shapes and dtypes.",
            node.id,
        )

    for arm in arms[1:]:
        if arm.treedef != first.treedef:
            raise mismatch("the result", arm, str(first.treedef), str(arm.treedef))
        for place, (a, b) in enumerate(zip(types, arm.types, strict=True)):
            try:
                types[place] = unify.unify(a, b)
            except unify.Disagreement:
                name = leaf_names(arm.treedef.unflatten(arm.types), "result")[place]
                raise mismatch(name, arm, describe(first.types[place]), describe(b)) from None
    return types
