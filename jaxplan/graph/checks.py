"""Checks of the arguments that a graph's methods take. Each gives the value to keep."""

from typing import Any

import numpy as np

from jaxplan.core.errors import GraphError, suggest
from jaxplan.core.narrowing import as_declared
from jaxplan.core.values import function_name
from jaxplan.graph.nodes import MAX_COUNT, Loop


def stem(body: Any, kind: str) -> str:
    """The default id of a node with a body: the body's name, or `kind` for a lambda."""
    if not callable(body):
        raise GraphError(
            f"g.{kind} takes a function first, but got {body!r}.",
            "Pass a Python function over refs.",
            kind,
        )
    name = function_name(body)
    return kind if name == "lambda" else name


def choice(value: Any, options: tuple[str, ...], name: str, node: str) -> None:
    if not isinstance(value, str) or value not in options:
        raise GraphError(
            f"node {node!r} has {name}={value!r}, but expected one of {', '.join(options)}.",
            suggest(value, options, "choices"),
            node,
        )


def count(value: Any, least: int, name: str, node: str) -> int:
    is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not (is_integer and least <= value <= MAX_COUNT):
        raise GraphError(
            f"node {node!r} has {name}={value!r}, but expected an integer from {least} to "
            f"{MAX_COUNT}.",
            "Pass a Python integer. For a bound that the graph computes, use until=.",
            node,
        )
    return int(value)


def optional_count(value: Any, least: int, name: str, node: str) -> int | None:
    return None if value is None else count(value, least, name, node)


def dims(shape: Any, name: str) -> tuple[int | str, ...] | None:
    if shape is None:
        return None
    if not isinstance(shape, tuple | list) or not all(
        isinstance(dim, str) or (isinstance(dim, int | np.integer) and dim >= 0) for dim in shape
    ):
        raise GraphError(
            f"input {name!r} has shape={shape!r}, but expected a tuple of sizes and names.",
            'Write, for example, shape=("n", 3), or shape=() for a scalar.',
            name,
        )
    return tuple(dim if isinstance(dim, str) else int(dim) for dim in shape)


def dtype(given: Any, name: str) -> np.dtype | None:
    try:
        return None if given is None else as_declared(given)
    except TypeError as error:
        raise GraphError(
            f"input {name!r} has dtype={given!r}, which is not a dtype.",
            "Write, for example, dtype=jnp.float32, or dtype=float for the precision in use.",
            name,
        ) from error


def loop(node: Loop) -> None:
    bounded = node.max_iterations is not None or node.has_over
    if not bounded and not node.has_until:
        problem = "would never end"
        fix = "Pass max_iterations= or over=, or return jp.Next(carry, until=flag)."
    elif not bounded and node.has_record:
        problem = "has records but no cap, so its history has no size"
        fix = "Pass max_iterations= or over=."
    elif node.gradient == "implicit" and node.has_over:
        problem = 'has gradient="implicit", but a loop over rows has no fixed point'
        fix = 'Use gradient="passes".'
    else:
        return
    raise GraphError(f"loop {node.id!r} {problem}.", fix, node.id)
