"""Tracing one node."""

import functools
import operator
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.control.plain.rewrite import rewritten
from jaxplan.control.tracing.forward_mode import push_jointly, with_rule
from jaxplan.control.tracing.staging import Arrays, Staged, type_of
from jaxplan.core.keys import derive_key
from jaxplan.core.values import Skeleton, split
from jaxplan.graph import nodes
from jaxplan.graph.kernels import Kernel
from jaxplan.graph.semantics import rules
from jaxplan.graph.semantics.derivatives import differentiate
from jaxplan.graph.semantics.operations import call_kernel, check_inputs
from jaxplan.lowering.report import Report
from jaxplan.lowering.tracing import unify
from jaxplan.lowering.tracing.branch import evaluate_branch
from jaxplan.lowering.tracing.frame import Frame
from jaxplan.lowering.tracing.loop import evaluate_loop
from jaxplan.lowering.tracing.slices import evaluate_index
from jaxplan.lowering.tracing.stream import evaluate_stream
from jaxplan.lowering.tracing.traced_body import trace_body

_CODE: Any = jax.make_user_context(default_value=None)
"""JAX reuses a function's trace in `jit` or `scan`, though a value that it captures has changed.
As one of JAX's own contexts, this is part of the key of every such trace."""


def evaluate(node: nodes.Node, frame: Frame) -> Any:
    with jax.named_scope(re.sub(r"[^\w./-]", "_", node.id, flags=re.ASCII)):
        match node:
            case nodes.Call(kernel=Kernel() as kernel):
                return _call(node, kernel, frame)
            case nodes.Index():
                return evaluate_index(node, frame)
            case nodes.Bind():
                return check_inputs(node, frame.read(node.args[0]))
            case nodes.Key():
                seed = frame.context.seed if node.args[0].is_none else frame.read(node.args[0])
                return derive_key(seed, frame.context.salts[node.id], frame.position)
            case nodes.Loop():
                return evaluate_loop(node, frame)
            case nodes.Branch():
                return evaluate_branch(node, frame)
            case nodes.Map():
                return _map(node, frame)
            case nodes.Stream():
                return evaluate_stream(node, frame)
            case nodes.Grad():
                return _grad(node, frame)
    raise AssertionError(f"node {node.id!r} does not belong in a region")


def _call(node: nodes.Call, kernel: Kernel, frame: Frame) -> Any:
    """A kernel's result, with its own loops and branches given to our primitives."""
    call = functools.partial(call_kernel, node.id, kernel, *map(frame.read, node.args))
    is_operator = getattr(kernel.written, "__module__", None) == operator.add.__module__
    if is_operator or jax.config.jax_disable_jit:
        return call()
    with _CODE(frame.context.code):
        return rewritten(call, node.id, lanes_are_apart=True)


def _map(node: nodes.Map, frame: Frame) -> Any:
    xs = frame.read(node.args[0])
    count = rules.row_count(node.id, xs, "xs")
    data, skeleton = split(xs)
    found: list[Skeleton] = []

    def one_row(row: Arrays, number: Any) -> tuple[Arrays, Report]:
        (result,), report = frame.run(node.body, skeleton.fill(row), rows=count, row=number)
        outs, result_skeleton = split(result)
        found.append(result_skeleton)
        return outs, report

    outs, reports = jax.vmap(one_row)(data, jnp.arange(count, dtype=np.int32))
    frame.add(reports.over_rows())
    return found[0].fill(outs)


def _grad(node: nodes.Grad, frame: Frame) -> Any:
    def body(x: Any) -> tuple[Any, Report]:
        (result,), report = frame.run(node.body, x)
        return result, report

    def forward_only(x: Any) -> tuple[Any, Report]:
        traced = trace_body(node.body, frame, x)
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
