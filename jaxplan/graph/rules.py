"""What loops, branches and maps require of their values, and the errors that say so."""

from typing import Any

import jax
import numpy as np

from jaxplan.core.errors import BranchError, GraphError, LoopError
from jaxplan.core.values import data_mask, describe, is_array, leaf_names
from jaxplan.graph.nodes import Branch, Loop


def row_count(node: str, xs: Any, name: str) -> int:
    """The number of rows that all data leaves of `xs` share."""
    leaves = zip(leaf_names(xs, name), jax.tree.leaves(xs), data_mask(xs), strict=True)
    data = {where: leaf for where, leaf, is_data in leaves if is_data}
    sizes = {np.shape(leaf)[:1] for leaf in data.values()}
    if len(sizes) != 1 or sizes == {()}:
        found = ", ".join(f"{where} is {describe(leaf)}" for where, leaf in data.items())
        raise GraphError(
            f"node {node!r} needs arrays with equal numbers of rows, but {found or 'got none'}.",
            "Pass arrays with one leading axis in common (a list is a pytree, not an array), and "
            "use shared values directly in the body.",
            node,
        )
    return sizes.pop()[0]


def pass_limit(node: Loop, over: Any) -> int | None:
    """The most passes that a loop can take."""
    if not node.has_over:
        return node.max_iterations
    rows = row_count(node.id, over, "over")
    return rows if node.max_iterations is None else min(rows, node.max_iterations)


def history_length(node: Loop, limit: int) -> int:
    """Passes 0, `record_every`, 2 * `record_every`, ... are recorded."""
    return -(-limit // node.record_every)


def check_until(node: Loop, flag: Any) -> None:
    if not is_array(flag) or flag.shape != () or flag.dtype != bool:
        raise LoopError(
            f"the until of loop {node.id!r} must be one bool, but is {describe(flag)}.",
            "Compare with a tolerance, and reduce with g.call(jnp.all, flags).",
            node.id,
        )


def carry_mismatch(node: Loop, where: str, before: str, after: str) -> LoopError:
    return LoopError(
        f"in loop {node.id!r}, {where} goes in as {before} and comes out as {after}.",
        "Start it with the structure, shape and dtype that the body gives it (2.0, not 2).",
        node.id,
    )


def cap_reached(node: str, passes: int, place: str = "") -> LoopError:
    return LoopError(
        f"loop {node!r} reached its cap of {passes} passes before its until fired{place}.",
        'Raise max_iterations, or pass on_cap="warn" and read the status.',
        node,
    )


def needs_cap(node: str) -> GraphError:
    return GraphError(
        f"reverse mode through loop {node!r} needs a bound on its passes, but it has none.",
        "Pass max_iterations= (a large cap costs little), or use forward mode or "
        'gradient="implicit".',
        node,
    )


def check_selector(node: Branch, selector: Any) -> None:
    if isinstance(selector, str):
        return
    kinds = (np.bool_, np.integer)
    is_scalar = is_array(selector) and selector.shape == ()
    if not (is_scalar and any(jax.dtypes.issubdtype(selector.dtype, kind) for kind in kinds)):
        raise BranchError(
            f"the selector of branch {node.id!r} must be one integer, bool or label, but is "
            f"{describe(selector)}.",
            "Compare or round it first. To choose for each row, put the branch in g.map.",
            node.id,
        )


def no_arm(node: str, labels: tuple[str, ...], selector: int | str, place: str = "") -> BranchError:
    return BranchError(
        f"branch {node!r} has no arm for selector {selector!r}{place}; its arms are "
        f"{', '.join(map(repr, labels))}.",
        "Keep the selector among the arms, or add an arm called 'default'.",
        node,
    )
