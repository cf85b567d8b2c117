"""What loops, branches, maps and streams require of their values, and the errors that say so."""

import warnings
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.core.errors import (
    BranchError,
    GraphError,
    KernelExecutionFailed,
    LoopError,
    LoopWarning,
)
from jaxplan.core.status import Status
from jaxplan.core.values import PyTree, data_mask, describe, is_array, is_float, leaf_names, split
from jaxplan.graph.nodes import Branch, Loop, Node, Stream


def row_count(node: str, xs: PyTree, name: str) -> int:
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


def pass_limit(node: Loop, over: PyTree) -> int | None:
    """The most passes that a loop can take."""
    if not node.has_over:
        return node.max_iterations
    rows = row_count(node.id, over, "over")
    return rows if node.max_iterations is None else min(rows, node.max_iterations)


def history_length(node: Loop, limit: int) -> int:
    """The rows of a history, in which passes 0, `record_every`, ... up to `limit` are recorded."""
    return -(-limit // node.record_every)


def check_until(node: Loop, flag: Any) -> None:
    if not is_array(flag) or flag.shape != () or flag.dtype != bool:
        raise LoopError(
            f"the until of loop {node.id!r} must be one bool, but is {describe(flag)}.",
            "Compare with a tolerance, and reduce with g.call(jnp.all, flags).",
            node.id,
        )


def carry_mismatch(node: Node, where: str, before: str, after: str) -> LoopError:
    """The error for a carry that changed type. `node` is a loop, or an evolving stage's call."""
    kind = "loop" if isinstance(node, Loop) else "stage"
    where = where if kind == "loop" else where.replace("carry", "state", 1)
    records = " To keep a value from each pass, return jp.Next(carry, record=value)."
    return LoopError(
        f"in {kind} {node.id!r}, {where} goes in as {before} and comes out as {after}.",
        "Start it with the structure, shape and dtype that the body gives it."
        + records * (where in ("carry", "the carry")),
        node.id,
    )


def check_verdict(node: Loop, status: Any) -> None:
    if not is_array(status) or status.shape != () or status.dtype.kind not in "iu":
        raise LoopError(
            f"the status of loop {node.id!r} must be one integer, but is {describe(status)}.",
            "Give a jp.Status, as in jnp.where(failed, jp.Status.NAN, jp.Status.DONE).",
            node.id,
        )


class Ending(IntEnum):
    """Whether a loop has finished, or else why not."""

    FINISHED = 0
    CAP = 1
    NAN = 2
    VERDICT = 3
    """Its body gave a status that is not `DONE`."""


def ending(node: Loop, fired: Any, has_nan: Any, verdict: Any = Status.DONE) -> tuple[Any, Any]:
    """A loop's status and its `Ending`, as int32. `has_nan`: it ended with a sign of NaN."""
    xp: Any = jnp if any(isinstance(x, jax.Array) for x in (fired, has_nan, verdict)) else np
    is_waiting = xp.logical_not(fired) & node.has_until
    status = xp.where(has_nan, Status.NAN.value, xp.where(is_waiting, Status.CAPPED.value, 0))
    why = xp.where(is_waiting, xp.where(has_nan, Ending.NAN.value, Ending.CAP.value), 0)
    if node.has_verdict:
        status = xp.where(verdict == 0, status, verdict)
        why = xp.where((verdict == 0) | is_waiting, why, Ending.VERDICT.value)
    return status.astype(np.int32), why.astype(np.int32)


def has_turned_nan(init: PyTree, carry: PyTree) -> bool:
    """Whether an element that started as a number is NaN. In the shell, a leaf may change shape."""

    def has_turned(first: Any, last: Any) -> bool:
        xp: Any = jnp if isinstance(last, jax.core.Tracer) else np
        was_nan = jnp.isnan(first) if isinstance(first, jax.core.Tracer) else np.isnan(first)
        was_nan = was_nan if np.shape(first) == last.shape else was_nan.any()
        return bool((xp.isnan(last) & ~was_nan).any())

    pairs = zip(jax.tree.leaves(init), jax.tree.leaves(carry), strict=True)
    return any(has_turned(first, last) for first, last in pairs if is_float(last))


def unfinished(node: str, why: int, passes: int, place: str = "") -> LoopError:
    problem, fix = {
        Ending.CAP: (
            f"reached its cap of {passes} passes before its until fired",
            "Raise max_iterations",
        ),
        Ending.NAN: (
            f"met a NaN, and its until had not fired after {passes} passes",
            "Find where the NaN comes from",
        ),
        Ending.VERDICT: (
            f"gave up after {passes} passes, with a status that is not DONE",
            "Give it a better start, a looser tolerance or more passes",
        ),
    }[Ending(why)]
    return LoopError(
        f"loop {node!r} {problem}{place}.",
        f'{fix}, or use its status. If the cap is a budget, pass on_cap="ignore".',
        node,
    )


def describe_unfinished(loop: str) -> str:
    rows = getattr(loop, "rows", None)
    where = f" in {rows[0]:,} of {rows[1]:,} rows" if rows else ""
    return f"loop {str(loop)!r} ended unfinished{where}: it reached its cap, met a NaN or gave up."


def warn_of(loops: Iterable[str]) -> None:
    """Give the warning of each unfinished loop that has `on_cap="warn"`."""
    for loop in loops:
        if getattr(loop, "warns", False):
            warnings.warn(describe_unfinished(loop), LoopWarning, stacklevel=2)


def spoilt(tree: PyTree, flag: Any) -> PyTree:
    """`tree` with NaN for its floats, and for their derivatives, if `flag` is set."""
    factor = jnp.where(flag, jnp.nan, 1.0)
    return jax.tree.map(lambda x: x * factor if is_float(x) else x, tree)


def outside_axis(node: str, index: int, size: int, place: str = "") -> KernelExecutionFailed:
    return KernelExecutionFailed(
        f"node {node!r} failed in indexing: index {index} is outside an axis of size "
        f"{size}{place}.",
        'To clamp or fill instead, write g.call(jnp.take, x, index, mode="clip").',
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


def has_rows(tree: PyTree) -> bool:
    """Whether what a barrier gave can be cut into chunks. If not, it goes on whole."""
    sizes = {np.shape(leaf)[:1] for leaf in split(tree)[0]}
    return len(sizes) == 1 and sizes != {()}


def concatenate(parts: Sequence[Any]) -> Any:
    """The rows of `parts`, where a scalar is one row. NumPy arrays stay on the host."""
    xp: Any = jnp if any(isinstance(part, jax.Array) for part in parts) else np
    return xp.concatenate([part if part.ndim else part[None] for part in parts])


def join(node: Stream, chunks: Sequence[Any]) -> PyTree:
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
