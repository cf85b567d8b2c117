"""What a `Grad` node computes, given a function that evaluates its body."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxplan.core.errors import GraphError, JaxplanError
from jaxplan.core.values import PyTree, Skeleton, describe, is_array, is_float, split
from jaxplan.graph.nodes import Grad
from jaxplan.graph.semantics.operations import blame


def differentiate(node: Grad, fn: Callable[[Any], tuple[Any, Any]], x: PyTree) -> tuple[Any, Any]:
    """`(the node's value, extra)`, where `fn(x)` gives `(the body's result, extra)`.

    `extra` is not differentiated. Only floating-point arrays have derivatives; every other leaf
    of `x`, or of a Jacobian's result, gets None.
    """
    point, x_skeleton = _split_by(is_float, x)
    if not point:
        raise GraphError(
            f"node {node.id!r} has no floating-point array to differentiate by in {describe(x)}.",
            "Pass floats (2.0, not 2).",
            node.id,
        )
    # JAX passes only arrays out of a transformed function, so the skeletons are kept here.
    skeletons: dict[str, Skeleton] = {}

    def on_arrays(leaves: list[Any]) -> tuple[Any, list[Any]]:
        result, extra = fn(x_skeleton.fill(leaves))
        value, aux = _value_and_aux(node, result)
        floats, skeletons["value"] = _split_by(is_float, value)
        passed, skeletons["passed"] = _split_by(is_array, (aux, extra))
        return (value if node.mode == "value_and_grad" else floats), passed

    with blame(node.id, "differentiation", spare=JaxplanError):
        found = _TRANSFORMS[node.mode](on_arrays, has_aux=True)(point)

    if node.mode == "value_and_grad":
        (value, passed), gradient = found
        aux, extra = skeletons["passed"].fill(passed)
        return ((value, aux) if node.has_aux else value, _with_none(x_skeleton, gradient)), extra
    blocks, passed = found
    aux, extra = skeletons["passed"].fill(passed)
    jacobian = _with_none(skeletons["value"], [_with_none(x_skeleton, row) for row in blocks])
    return ((jacobian, aux) if node.has_aux else jacobian), extra


_TRANSFORMS: dict[str, Callable[..., Any]] = {
    "value_and_grad": jax.value_and_grad,
    "forward": jax.jacfwd,
    "reverse": jax.jacrev,
}


def _split_by(keep: Callable[[Any], bool], tree: PyTree) -> tuple[list[Any], Skeleton]:
    return split(tree, [keep(leaf) for leaf in jax.tree.leaves(tree)])


def _with_none(skeleton: Skeleton, data: Sequence[Any]) -> PyTree:
    """`skeleton` filled with `data`, and with None in its other places."""
    rest = iter(data)
    return skeleton.treedef.unflatten([next(rest) if s is None else None for s in skeleton.statics])


def _value_and_aux(node: Grad, result: PyTree) -> tuple[Any, Any]:
    if node.has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise GraphError(
            f"node {node.id!r} has has_aux=True, but its function gives {describe(result)}.",
            "Return a pair, (value, aux).",
            node.id,
        )
    value, aux = result if node.has_aux else (result, None)
    is_scalar = is_array(value) and value.shape == () and jnp.issubdtype(value.dtype, jnp.floating)
    if node.mode == "value_and_grad" and not is_scalar:
        raise GraphError(
            f"node {node.id!r} needs one real floating-point value, but its function gives "
            f"{describe(value)}.",
            "Reduce it to a scalar, use g.jacobian, or return (value, aux) with has_aux=True.",
            node.id,
        )
    return value, aux
