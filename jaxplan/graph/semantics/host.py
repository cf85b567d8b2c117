"""Host inputs: what kinds of value they take, and which uses each kind allows."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax

from jaxplan.core.errors import InputShapeMismatch
from jaxplan.core.values import PyTree, is_number
from jaxplan.graph.nodes import Body, Definition, Input, Loop, Map, Stream
from jaxplan.graph.walk import uses_of


class HostUse(NamedTuple):
    input: str
    user: str
    is_whole: bool
    """Whether the value is taken all at once, and not streamed."""
    repeats: bool


class Once:
    """An iterator of chunks, as a leaf that JAX does not warn of."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self.iterator = iterator


def is_chunks(value: PyTree) -> bool:
    """Whether a host value is a series of chunks, and not an array or a pytree of arrays."""
    if isinstance(value, list):
        return not value or not all(map(is_number, jax.tree.leaves(value)))
    is_plain = (
        hasattr(value, "shape")
        or isinstance(value, str | bytes)
        or jax.tree_util.is_tree_node(type(value))
    )
    return isinstance(value, Iterable | Once) and not is_plain


def host_uses(definition: Definition) -> list[HostUse]:
    hosts = {declared.id for declared in definition.inputs if declared.host}

    def visit(body: Body, owner: str, repeats: bool) -> Iterator[HostUse]:
        for node in body.nodes:
            for place, arg in enumerate(node.args):
                is_whole = place > 0 or not isinstance(node, Stream)
                yield from (HostUse(use.node, node.id, is_whole, repeats) for use in arg.uses())
            for inner in node.bodies:
                yield from visit(inner, node.id, repeats or isinstance(node, Loop | Map))
        yield from (HostUse(use.node, owner, True, repeats) for use in uses_of(body.results))

    found = visit(definition.body, definition.name, False) if hosts else ()
    return [use for use in found if use.input in hosts]


def is_taken_whole(declared: Input, value: PyTree, uses: list[HostUse]) -> bool:
    """Whether some node needs all of `value` at once. Raises if `value` cannot serve its uses."""
    own = [use for use in uses if use.input == declared.id]
    whole = next((use for use in own if use.is_whole), None)
    if whole is not None and is_chunks(value):
        problem = f"is a series of chunks, but {whole.user!r} takes it whole"
        fix = "Pass an array, or use the input only as the source of g.stream."
    elif isinstance(value, Iterator | Once) and (len(own) > 1 or any(use.repeats for use in own)):
        problem = f"is an iterator, which stream {own[-1].user!r} would find already used up"
        fix = "Pass an array, a list of chunks, or an object whose __iter__ starts again."
    else:
        return whole is not None
    raise InputShapeMismatch(f"input {declared.name!r} {problem}.", fix, declared.id)
