"""What the nodes without control flow compute. Every executor evaluates them through here."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplan.core.errors import KernelExecutionFailed, problem_of
from jaxplan.core.values import PyTree, is_array, normalise
from jaxplan.graph.draft import running_kernel
from jaxplan.graph.kernels import Kernel
from jaxplan.graph.nodes import Bind, Index, Marker
from jaxplan.graph.semantics.bindings import Dims, conform


@contextmanager
def blame(node: str, what: str, spare: type[Exception] | tuple[()] = ()) -> Iterator[None]:
    """Report any exception, except those of class `spare`, as the failure of `node`."""
    try:
        yield
    except spare:
        raise
    except Exception as error:
        fix = "The traceback above shows where; jp.Executor() runs the graph node by node."
        if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
            fix = (
                "A kernel is traced by JAX: choose with jnp.where or g.branch, or mark plain "
                "Python with @jp.kernel(host=True)."
            )
        first_line = problem_of(error).partition("\n")[0]  # JAX's messages run to many lines.
        cause = f"{type(error).__name__}: {first_line}"
        raise KernelExecutionFailed(
            f"node {node!r} failed in {what}: {cause}", fix, node
        ) from error


def stop_gradient(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: lax.stop_gradient(x) if isinstance(x, jax.Array) else x, tree)


def call_kernel(
    node: str, kernel: Kernel, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> PyTree:
    token = running_kernel.set(kernel)
    try:
        with blame(node, f"kernel {kernel.name!r}"):
            if kernel.differentiable:
                return normalise(kernel.fn(*args, **kwargs))
            # On the way in too, so that the kernel needs no derivative rule.
            args, kwargs = stop_gradient((args, kwargs))
            return stop_gradient(normalise(kernel.fn(*args, **kwargs)))
    finally:
        running_kernel.reset(token)


def check_inputs(node: Bind, values: Sequence[Any]) -> tuple[Any, ...]:
    dims: Dims = {}
    return normalise(tuple(conform(*pair, dims) for pair in zip(node.inputs, values, strict=True)))


def indexed_axes(index: Sequence[Any], ndim: int) -> dict[int, int]:
    """For each place in `index` that consumes an axis, that axis."""
    count = sum(item is not None and item is not Ellipsis for item in index)
    if count > ndim:
        raise IndexError(f"{count} indices were given for an array of {ndim} dims")
    axes, axis = {}, 0
    for place, item in enumerate(index):
        if item is Ellipsis:
            axis += ndim - count
        elif item is not None:
            axes[place] = axis
            axis += 1
    return axes


def take(node: Index, operand: PyTree, arrays: Sequence[Any], index: Sequence[Any]) -> Any:
    """`operand[index]`, where an integer out of range is an error and is not clamped."""
    with blame(node.id, "indexing"):
        rest = iter(arrays)
        items = tuple(next(rest) if item is Marker.OPERAND else item for item in index)
        if not is_array(operand):
            return operand[items[0] if len(items) == 1 else items]
        for place, axis in indexed_axes(index, operand.ndim).items():
            size = operand.shape[axis]
            if isinstance(index[place], int) and not -size <= index[place] < size:
                raise IndexError(f"index {index[place]} is outside axis {axis}, of size {size}")
        return operand[items]


def outside(
    operand: PyTree, arrays: Sequence[Any], index: Sequence[Any]
) -> list[tuple[Any, Any, int]]:
    """For each index array: whether it leaves its axis, an entry that does, and the axis's size."""
    if not is_array(operand):
        return []
    places = [place for place, item in enumerate(index) if item is Marker.OPERAND]
    axes, found = indexed_axes(index, operand.ndim), []
    for place, array in zip(places, map(jnp.ravel, arrays), strict=True):
        if array.dtype.kind in "iu" and array.size:
            size, limits = operand.shape[axes[place]], np.iinfo(array.dtype)
            is_out = (array < max(-size, limits.min)) | (array > max(min(size - 1, limits.max), 0))
            is_out |= size == 0
            found.append((is_out.any(), array[jnp.argmax(is_out)], size))
    return found
