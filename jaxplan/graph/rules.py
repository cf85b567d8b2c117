"""What loops, branches, maps and streams require of their values, and the errors that say so."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.core.errors import BranchError, GraphError, LoopError
from jaxplan.core.values import data_mask, describe, is_array, leaf_names, split
from jaxplan.graph.nodes import Branch, Loop, Node, Stream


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


def carry_mismatch(node: Node, where: str, before: str, after: str) -> LoopError:
    """`node` is a loop, or the call of an evolving stage."""
    kind = "loop" if isinstance(node, Loop) else "stage"
    where = where if kind == "loop" else where.replace("carry", "state", 1)
    records = " To keep a value from each pass, return jp.Next(carry, record=value)."
    return LoopError(
        f"in {kind} {node.id!r}, {where} goes in as {before} and comes out as {after}.",
        "Start it with the structure, shape and dtype that the body gives it."
        + records * (where in ("carry", "the carry")),
        node.id,
    )


def cap_reached(node: str, passes: int, place: str = "") -> LoopError:
    return LoopError(
        f"loop {node!r} reached its cap of {passes} passes before its until fired{place}.",
        'Raise max_iterations, or pass on_cap="warn" and read the status.',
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


def stage_result(node: Stream, number: int, result: Any) -> tuple[Any, Any]:
    """`(state, out)` from what a stage returned."""
    stage = node.stage(number).id
    if node.kinds[number] != "evolving":
        result = (None, result)
    elif not (isinstance(result, tuple | list) and len(result) == 2):
        raise GraphError(
            f"the evolving stage {stage!r} of stream {node.id!r} gives {describe(result)}.",
            "Return a pair, (state, out). The last stage's out may be None.",
            stage,
        )
    check_passed_on(node, number, result[1])
    return result[0], result[1]


def check_passed_on(node: Stream, number: int, out: Any) -> None:
    if out is None and number + 1 < len(node.kinds):
        stage = node.stage(number).id
        raise GraphError(
            f"stage {stage!r} of stream {node.id!r} gives None, but is not the last stage.",
            "Return the rows that the next stage takes.",
            stage,
        )


def has_rows(tree: Any) -> bool:
    """Whether what a barrier gave can be cut into chunks. If not, it goes on whole."""
    sizes = {np.shape(leaf)[:1] for leaf in split(tree)[0]}
    return len(sizes) == 1 and sizes != {()}


def concatenate(parts: Sequence[Any]) -> Any:
    """The rows of `parts`, where a scalar is one row. NumPy arrays stay on the host."""
    xp: Any = jnp if any(isinstance(part, jax.Array) for part in parts) else np
    return xp.concatenate([part if part.ndim else part[None] for part in parts])


def join(node: Stream, chunks: Sequence[Any]) -> Any:
    """The rows of `chunks`, leaf by leaf."""
    parts = [split(chunk) for chunk in chunks]
    layouts = [(skeleton, [x.shape[1:] for x in data]) for data, skeleton in parts]
    for chunk, layout in zip(chunks, layouts, strict=True):
        if layout != layouts[0]:
            first, other = (jax.tree.map(describe, tree) for tree in (chunks[0], chunk))
            raise GraphError(
                f"stream {node.id!r} cannot join the chunks {first} and {other}.",
                "Let only the first axis of a stage's out depend on the size of its chunk.",
                node.id,
            )
    columns = zip(*(data for data, _ in parts), strict=True)
    return parts[0][1].fill(list(map(concatenate, columns)))
