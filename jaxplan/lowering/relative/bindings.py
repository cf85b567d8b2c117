"""The names and numbers that make a relative graph one graph in particular."""

from dataclasses import dataclass, field, fields
from typing import Any

from jaxplan.core.identity import fingerprint
from jaxplan.graph.codec.document import dump, load
from jaxplan.graph.codec.values import Writer, read_value


@dataclass(eq=False)
class GraphBindings:
    """What `relativize` takes out of a graph. There is nothing here for intermediate values."""

    tensors: list[tuple[int, str]]
    """The relative id and the name of each input, and then of each output."""
    shapes: list[int]
    """The sizes of the inputs' and literal arrays' dims, each distinct size once."""
    scalars: list[Any]
    ranges: list[tuple[int | None, int | None, int | None]]
    """Each slice's start, stop and step."""
    arrays: list[Any] = field(default_factory=list)
    """The literal arrays."""
    keys: list[str] = field(default_factory=list)
    """The ids of the `g.key()` nodes, which determine their keys."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """The values of the inputs that were left to their defaults."""

    def to_json(self) -> str:
        tables = vars(self).items()
        return dump("bindings", {name: Writer(name, "table").value(t) for name, t in tables})

    @classmethod
    def from_json(cls, text: str | bytes) -> "GraphBindings":
        *lists, defaults = load(text, "bindings", *(each.name for each in fields(cls)))
        if not isinstance(given := read_value(defaults), dict):
            raise defaults.expected("a dict")
        tables: list[Any] = [list(map(read_value, part.items())) for part in lists]
        return cls(*tables, given)  # type: ignore[call-arg]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GraphBindings) and fingerprint(vars(self)) == fingerprint(
            vars(other)
        )
