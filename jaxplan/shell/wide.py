"""64-bit values between one piece of host code and the next, where a run keeps them."""

from typing import Any

from jaxplan.core.host import keep_wide, to_jax_unless_wide
from jaxplan.core.values import normalise
from jaxplan.graph.template import Template
from jaxplan.shell.context import RunContext

KEEPS_WIDE = {"wide values": "kept"}
"""In a run's identity. Without it, its journal holds requests that were made of narrowed values,
and a replay has to make the same."""


def keeps_wide(place: RunContext) -> bool:
    journal = place.session.journal
    return journal is None or KEEPS_WIDE.items() <= (journal.identity or {}).items()


def hold(place: RunContext, tree: Any, what: str = "a value", node: str | None = None) -> Any:
    """`tree` as the shell holds it between nodes."""
    return keep_wide(tree, what, node) if keeps_wide(place) else normalise(tree, what, node)


def read_wide(place: RunContext, template: Template) -> Any:
    """`place.read(template)`, for host code."""
    return template.fill_wide(place.values) if keeps_wide(place) else place.read(template)


def read_held(place: RunContext, template: Template) -> Any:
    """`place.read(template)`, on its way into or out of a body that has host code."""
    if keeps_wide(place):
        return keep_wide(template.fill(place.values, to_jax_unless_wide))
    return normalise(place.read(template))
