"""Running a piece of plain JAX on our primitives, inside a trace that is under way."""

from collections.abc import Callable

from jaxplan.control.loop import loop
from jaxplan.control.rewriting.rewriter import Rewriter
from jaxplan.core.values import PyTree


def rewritten(thunk: Callable[[], PyTree], name: str, lanes_are_apart: bool = False) -> PyTree:
    """What `thunk()` gives, computed with our primitives. It may close over tracers.

    Args:
        name: what `explain` calls the function that a loop is in, unless a `jit` is nearer.
        lanes_are_apart: whether lanes never see each other here, whatever the code asks for.
    """
    return Rewriter(loop, name, lanes_are_apart).call(thunk)
