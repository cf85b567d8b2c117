"""The walk over a pure plan, under a JAX trace. The plan gives the order, and nodes the values."""

import functools
import operator
import re
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.compiler.emit import body_plans
from jaxplan.control.plain.accelerate import rewritten
from jaxplan.control.tracing.forward_mode import push_jointly, with_rule
from jaxplan.control.tracing.staging import Arrays, Staged, type_of
from jaxplan.core.keys import derive_key
from jaxplan.core.values import PyTree, Skeleton, split
from jaxplan.graph import nodes
from jaxplan.graph.kernels import Kernel
from jaxplan.graph.semantics import rules
from jaxplan.graph.semantics.derivatives import differentiate
from jaxplan.graph.semantics.operations import call_kernel, check_inputs
from jaxplan.lowering.report import Report
from jaxplan.lowering.tracing import unify
from jaxplan.lowering.tracing.branch import evaluate_branch
from jaxplan.lowering.tracing.frame import Frame, trace_body
from jaxplan.lowering.tracing.loop import evaluate_loop
from jaxplan.lowering.tracing.slices import evaluate_index
from jaxplan.lowering.tracing.stream import evaluate_stream
from jaxplan.plan import Composite, ExecutionPlan, Parallel, Sequence
from jaxplan.plan.variants import own_ids

_CODE: Any = jax.make_user_context(default_value=None)
"""JAX reuses a function's trace in `jit` or `scan`, though a value that it captures has changed.
As one of JAX's own contexts, this is part of the key of every such trace."""


def walk(plan: ExecutionPlan, frame: Frame) -> None:
    """Trace the nodes of `plan`, and put their values in `frame`."""
    match plan:
        case Sequence(items) | Parallel(items):  # XLA finds what can overlap by itself.
            for item in items:
                walk(item, frame)
        case Composite(ids) if ids:
            with _scope(f"composite_{ids[0]}..{ids[-1]}"):
                for id in ids:
                    _trace_node(id, plan, frame)
        case _:
            for id in own_ids(plan):
                _trace_node(id, plan, frame)


def _scope(name: str) -> AbstractContextManager[object]:
    """The name shows in profiles and in XLA's errors."""
    return jax.named_scope(re.sub(r"[^\w./-]", "_", name, flags=re.ASCII))


def _trace_node(id: str, plan: ExecutionPlan, frame: Frame) -> None:
    node = frame.region.nodes[id]
    with _scope(id):
        frame.values[id] = _evaluate(node, body_plans(plan, node), frame)


def _evaluate(node: nodes.Node, plans: list[ExecutionPlan], frame: Frame) -> PyTree:
    """The value of `node`. `plans` has one for each of its bodies."""
    match node:
        case nodes.Call(kernel=Kernel() as kernel):
            return _call(node, kernel, frame)
        case nodes.Index():
            return evaluate_index(node, frame)
        case nodes.Bind():
            return check_inputs(node, frame.read(node.args[0]))
        case nodes.Key():
            seed = frame.region.seed if node.args[0].is_none else frame.read(node.args[0])
            return derive_key(seed, frame.region.salts[node.id], frame.position)
        case nodes.Loop():
            return evaluate_loop(node, plans[0], frame)
        case nodes.Branch():
            return evaluate_branch(node, plans, frame)
        case nodes.Map():
            return _map(node, plans[0], frame)
        case nodes.Stream():
            return evaluate_stream(node, frame)
        case nodes.Grad():
            return _grad(node, plans[0], frame)
    raise AssertionError(f"node {node.id!r} does not belong in a region")


def _call(node: nodes.Call, kernel: Kernel, frame: Frame) -> PyTree:
    """A kernel's result, with its own loops and branches given to our primitives."""
    call = functools.partial(call_kernel, node.id, kernel, *map(frame.read, node.args))
    is_operator = getattr(kernel.written, "__module__", None) == operator.add.__module__
    if is_operator or jax.config.jax_disable_jit:
        return call()
    with _CODE(frame.region.code):
        return rewritten(call, node.id, lanes_are_apart=True)


def _map(node: nodes.Map, plan: ExecutionPlan, frame: Frame) -> PyTree:
    xs = frame.read(node.args[0])
    count = rules.row_count(node.id, xs, "xs")
    data, skeleton = split(xs)
    skeletons: list[Skeleton] = []

    def one_row(row: Arrays, number: jax.Array) -> tuple[Arrays, Report]:
        (result,), report = frame.run(node.body, plan, skeleton.fill(row), rows=count, row=number)
        outs, result_skeleton = split(result)
        skeletons.append(result_skeleton)
        return outs, report

    outs, reports = jax.vmap(one_row)(data, jnp.arange(count, dtype=np.int32))
    frame.add(reports.over_rows())
    return skeletons[0].fill(outs)


def _grad(node: nodes.Grad, plan: ExecutionPlan, frame: Frame) -> PyTree:
    def body(x: PyTree) -> tuple[PyTree, Report]:
        (result,), report = frame.run(node.body, plan, x)
        return result, report

    def forward_only(x: PyTree) -> tuple[PyTree, Report]:
        traced = trace_body(node.body, plan, frame, x)
        fn = Staged(traced.body.fn, [type_of(x) for x in traced.body.consts])
        outs = with_rule(fn, functools.partial(push_jointly, fn))(*traced.body.consts)
        leaves, report = traced.unpack(outs)
        return unify.fill(
            traced.treedef, traced.types, unify.cast_all(leaves, traced.types)
        ), report

    fn = forward_only if node.mode == "forward" else body
    value, report = differentiate(node, fn, frame.read(node.args[0]))
    frame.add(report)
    return value
