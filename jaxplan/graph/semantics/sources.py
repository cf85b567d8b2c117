"""Reading the source of a host stream, a chunk at a time."""

import mmap
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import jax
import numpy as np

from jaxplan.core.errors import InputShapeMismatch
from jaxplan.core.host import is_key
from jaxplan.core.narrowing import check_unmasked
from jaxplan.core.values import PyTree, Skeleton, describe, flatten, is_array, native, split
from jaxplan.graph.kernels import Kernel
from jaxplan.graph.nodes import Call, Input, Stream
from jaxplan.graph.semantics import rules
from jaxplan.graph.semantics.bindings import conform, input_mismatch
from jaxplan.graph.semantics.host import Once, is_chunks
from jaxplan.graph.semantics.operations import blame
from jaxplan.graph.template import Static, Use

Chunks = Generator[Any, None, None]

_READ_AROUND = 1 << 21
"""A page fault may also map this many bytes before the one that was read."""


def read_source(
    node: Stream,
    inputs: Sequence[Input],
    values: Mapping[str, Any],
    skip: int = 0,
    keeps_wide: bool = True,
) -> Chunks:
    """The source in chunks of `chunk_size` rows, after `skip` of them. Each owns its memory.

    A source with no rows gives one chunk with none, if its types can be told. With `keeps_wide`,
    a first stage that is host code gets 64-bit rows as they are.
    """
    template, hosts = node.args[0], {each.id: each for each in inputs if each.host}
    is_wide = keeps_wide and is_host_stage(node, 0)
    with ExitStack() as stack:
        readers = []
        for leaf in template.leaves:
            if not isinstance(leaf, Static):
                value = leaf.project(values[leaf.node]) if isinstance(leaf, Use) else leaf.value
                declared = hosts.get(leaf.node) if isinstance(leaf, Use) else None
                reader = _chunks(node, declared, value, skip, is_wide)
                readers.append(stack.enter_context(closing(reader)))
        for parts in zip_longest(*readers):
            if len({None if p is None else len(split(p)[0][0]) for p in parts}) > 1:
                raise InputShapeMismatch(
                    f"the parts of the source of stream {node.id!r} end at different rows.",
                    "Give every part the same number of rows.",
                    node.id,
                )
            rest = iter(parts)
            yield template.treedef.unflatten(
                [leaf.value if isinstance(leaf, Static) else next(rest) for leaf in template.leaves]
            )


def is_host_stage(node: Stream, number: int) -> bool:
    stage = node.stage(number) if number < len(node.kinds) else None
    return isinstance(stage, Call) and isinstance(stage.kernel, Kernel) and stage.kernel.host


def cut(node: Stream, rows: Any, stage: int) -> Chunks:
    """The rows that a barrier gave, in chunks for the stage of this number."""
    return _chunks(node, None, rows, 0, is_host_stage(node, stage))


def _chunks(node: Stream, declared: Input | None, value: Any, skip: int, is_wide: bool) -> Chunks:
    pieces = _pieces(node, value) if declared and is_chunks(value) else [value]
    declared = declared or Input(node.id, node.id)
    shape = declared.shape
    if shape and isinstance(shape[0], int):
        shape = ("rows", *shape[1:])
    of_chunk = replace(declared, host=is_wide and declared.dtype is None, shape=shape)
    size, to_skip = node.chunk_size, skip * node.chunk_size
    held: list[list[Any]] = []
    first, total, filled = None, 0, 0
    for piece in pieces:
        data, skeleton, count = _arrays(node, piece)
        blank = conform(of_chunk, skeleton.fill([_copy_rows(declared, x, 0, 0) for x in data]), {})
        if first is None:
            first = blank
        elif _layout(blank) != _layout(first):
            found, expected = (jax.tree.map(describe, tree) for tree in (blank, first))
            problem = f"gives rows like {expected}, and then, from row {total}, like {found}"
            raise input_mismatch(declared, problem, "Give every chunk the same columns and dtype.")
        start, total = max(to_skip - total, 0), total + count
        while start < count:
            stop = min(start + size - filled, count)
            held.append([_copy_rows(declared, x, start, stop) for x in data])
            filled, start = filled + stop - start, stop
            if filled == size:
                yield conform(of_chunk, _joined(skeleton, held), {}, is_part=True)
                held, filled = [], 0
    if declared.shape and isinstance(rows := declared.shape[0], int) and rows != total:
        raise input_mismatch(declared, f"has {total} rows, but expected {rows}", "Pass that many.")
    if total <= to_skip - size:
        problem = f"has {total} rows, but an earlier run had read more"
        raise input_mismatch(
            declared, problem, "To resume, pass the same source, from its first row."
        )
    if held:
        yield conform(of_chunk, _joined(skeleton, held), {}, is_part=True)
    elif total == 0 and first is not None:
        yield first


def _pieces(node: Stream, source: Any) -> Iterator[Any]:
    end = object()
    with blame(node.id, "reading its source"):
        reader = source.iterator if isinstance(source, Once) else iter(source)
    while True:
        with blame(node.id, "reading its source"):
            piece = next(reader, end)
        if piece is end:
            return
        yield piece


def _arrays(node: Stream, piece: Any) -> tuple[list[Any], Skeleton, int]:
    """The arrays in `piece`, and their rows. Whatever has a shape and can be sliced is one."""
    if isinstance(piece, list) and not is_chunks(piece):
        piece = np.asarray(piece)
    leaves, treedef = flatten(piece)
    likes = [
        np.broadcast_to(0, x.shape) if hasattr(x, "shape") and not is_array(x) else x
        for x in leaves
    ]
    count = rules.row_count(node.id, treedef.unflatten(likes), "source")
    return *split(piece, [hasattr(x, "shape") for x in leaves]), count


def _layout(tree: PyTree) -> Any:
    data, skeleton = split(tree)
    return skeleton, [describe(jax.typeof(native(leaf))) for leaf in data]


def _joined(skeleton: Skeleton, held: list[list[Any]]) -> PyTree:
    columns = zip(*held, strict=True)
    return skeleton.fill(held[0] if len(held) == 1 else list(map(rules.concatenate, columns)))


def _copy_rows(declared: Input, array: Any, start: int, stop: int) -> Any:
    """Rows that no reader can refill: on CPU, JAX may alias the NumPy buffer that it is given."""
    if isinstance(array, jax.Array):
        return array[start:stop] if is_key(array) else np.asarray(array)[start:stop]
    rows = array[start:stop]
    check_unmasked(rows, f"input {declared.name!r}", declared.id)
    copy = np.array(rows, order="C")
    if isinstance(rows, np.ndarray) and rows.size:
        _release(rows)
    return copy


def _release(view: np.ndarray) -> None:
    """Unmap the pages of a file that `view` was read through, which count as resident memory."""
    owner: Any = view
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    # A copy-on-write map would lose its changes.
    is_shared = isinstance(owner, np.memmap) and owner.mode != "c"
    if is_shared and isinstance(mapped := owner.base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        origin = np.frombuffer(mapped, np.uint8).ctypes.data
        low, high = (bound - origin for bound in np.lib.array_utils.byte_bounds(view))
        low = max(low - _READ_AROUND, 0) // mmap.PAGESIZE * mmap.PAGESIZE
        mapped.madvise(mmap.MADV_DONTNEED, low, high - low)
