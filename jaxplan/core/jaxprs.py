"""Evaluating a jaxpr one equation at a time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import Literal


def read(values: Mapping[Any, Any], atoms: Sequence[Any]) -> list[Any]:
    return [v.val if isinstance(v, Literal) else values[v] for v in atoms]


@contextmanager
def as_written(eqn: Any) -> Iterator[None]:
    """The names, the traceback and the settings that an equation was traced with."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        yield


def bind(eqn: Any, operands: Sequence[Any]) -> Sequence[Any]:
    outs = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return outs if eqn.primitive.multiple_results else [outs]
