"""A program, and values, in double precision."""

import copy
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxplan.core.values import PyTree, is_array
from jaxplan.graph.nodes import Bind, Definition, Input, Node
from jaxplan.graph.template import Leaf, Traced
from jaxplan.graph.walk import rewrite
from jaxplan.lowering.compiled import CompiledGraph
from jaxplan.program import Program


def wide(dtype: Any) -> Any:
    """The 64-bit dtype of the same kind, for floats and complex numbers. Others are unchanged."""
    if jax.dtypes.issubdtype(dtype, np.complexfloating):
        return np.dtype(np.complex128)
    return np.dtype(np.float64) if jax.dtypes.issubdtype(dtype, np.floating) else dtype


def widen(tree: PyTree) -> PyTree:
    """`tree` with its floating-point arrays in 64 bits. Python's floats are that already."""

    def change(leaf: Any) -> Any:
        is_narrow = is_array(leaf) and wide(leaf.dtype) != leaf.dtype
        return leaf.astype(wide(leaf.dtype)) if is_narrow else leaf

    return jax.tree.map(change, tree)


def promote(program: Program) -> Program:
    """A copy of `program` that computes in 64 bits. It and its graph are left as they are."""
    promoted, compiled = copy.copy(program), program.compiled
    source = _promote_nodes(program.definition)
    promoted.compiled = CompiledGraph(compiled.graph, compiled.registry, source=source)
    return promoted


def _promote_nodes(definition: Definition) -> Definition:
    """`definition` with its literals, defaults and declared dtypes widened."""

    def on_inputs(inputs: tuple[Input, ...]) -> tuple[Input, ...]:
        return tuple(
            replace(x, default=widen(x.default), dtype=None if x.dtype is None else wide(x.dtype))
            for x in inputs
        )

    def on_node(node: Node) -> Node:
        return replace(node, inputs=on_inputs(node.inputs)) if isinstance(node, Bind) else node

    def on_leaf(leaf: Leaf) -> Leaf:
        return Traced(widen(leaf.value)) if isinstance(leaf, Traced) else leaf

    body = rewrite(definition.body, on_node, on_leaf)
    return replace(definition, inputs=on_inputs(definition.inputs), body=body)
