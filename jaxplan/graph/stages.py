"""The stages of a stream. A stage's function is a kernel: anything that `g.call` can call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxplan.core.errors import GraphError
from jaxplan.core.values import PyTree, describe
from jaxplan.graph.draft import Draft
from jaxplan.graph.nodes import Body, StageKind
from jaxplan.graph.ref import Ref
from jaxplan.graph.template import Use


@dataclass(frozen=True, eq=False)
class FixedState:
    """A stage of a stream that gets the same state with every chunk, such as a model's weights.

    Attributes:
        fn: a kernel, `fn(state, chunk) -> out`.
        state: a pytree of refs and literals.
    """

    fn: Any
    state: PyTree


@dataclass(frozen=True, eq=False)
class Evolving:
    """A stage of a stream that carries a state from chunk to chunk, such as a running sum.

    Attributes:
        fn: a kernel, `fn(state, chunk) -> (state, out)`. The last stage's `out` may be None.
        init: the first state. The last one is in the stream's `states`.
    """

    fn: Any
    init: PyTree


@dataclass(frozen=True, eq=False)
class Barrier:
    """A stage of a stream that needs all the rows at once, such as a sort.

    Attributes:
        fn: a kernel, `fn(rows) -> out`, which is called once, on all the rows that reach it.
    """

    fn: Any


def check_stages(stages: Sequence[Any], stream: str) -> None:
    if not isinstance(stages, list | tuple):
        raise GraphError(
            f"stream {stream!r} needs a list of stages, but got {describe(stages)}.",
            "Write g.stream(source, [stage, ...], chunk_size).",
            stream,
        )
    for number, stage in enumerate(stages):
        if not (callable(fn := _function(stage)) or isinstance(fn, str)):
            raise GraphError(
                f"stage {number} of stream {stream!r} needs a function, but got {describe(fn)}.",
                "Pass a function, FixedState(fn, state), Evolving(fn, init) or Barrier(fn).",
                stream,
            )


def _function(stage: Any) -> Any:
    return stage.fn if isinstance(stage, FixedState | Evolving | Barrier) else stage


def stage_kind(stage: Any) -> StageKind:
    if isinstance(stage, Evolving):
        return "evolving"
    return "barrier" if isinstance(stage, Barrier) else "fixed"


def stage_body(draft: Draft, stream: str, stage: Any) -> Body:
    """A stage as a body of one call, `(state, chunk) -> (result,)`."""

    def call(state: Ref | None, chunk: Ref) -> tuple[Ref]:
        fixed = [stage.state] if isinstance(stage, FixedState) else []
        args = [*fixed, chunk] if state is None else [state, chunk]
        return (draft.call(_function(stage), args, {}, None),)

    unknown = Ref(draft.scopes[-1], Use(stream))  # Stands for a value of any structure.
    state = unknown if isinstance(stage, Evolving) else None
    return draft.body(stream, call, {"state": state, "chunk": unknown})
