"""What a graph computes without its names and numbers, and those names and numbers apart."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxplan.core.errors import KernelExecutionFailed
from jaxplan.core.identity import fingerprint
from jaxplan.core.lru import LRU
from jaxplan.core.values import Skeleton, is_array
from jaxplan.graph.codec.bodies import Reader, read_input, write_input, write_node
from jaxplan.graph.codec.document import Part, dump, load
from jaxplan.graph.codec.values import Writer, read_template, read_value
from jaxplan.graph.nodes import Body, Index, Input, Key, Node
from jaxplan.graph.template import Leaf, Static, Template, Traced, Use
from jaxplan.graph.walk import all_nodes, rewrite
from jaxplan.lowering.cache import Executable, Signature
from jaxplan.lowering.function import RECENT_CALLS, RegionFunction
from jaxplan.lowering.lifted import LITERALS, Lifted
from jaxplan.lowering.structure import Structure


class Tensor(NamedTuple):
    """An array's type. Its dims are places in the table `GraphBindings.shapes`."""

    dtype: str
    is_weak: bool
    dims: tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class RelativeGraph:
    """Graphs with equal `key`s differ only in their bindings, and share executables.

    It keeps the ids of the graph that it was made from, but only to name them in errors.
    """

    key: str
    precision: bool
    body: Body
    """It reads its literals from `LITERALS`, and its slices have no bounds."""
    inputs: tuple[Input, ...]
    skeleton: Skeleton
    """Of the list of the inputs' values."""
    tensors: tuple[Tensor, ...]
    """The types of the literal arrays, and then of the arrays that fill `skeleton`."""
    literals: tuple[str | None, ...]
    """Each literal scalar's dtype, or None for an array."""
    functions: LRU[Executable, tuple[Hashable, RegionFunction]] = field(
        default_factory=lambda: LRU(RECENT_CALLS)
    )
    """Those that it has run as, with the sizes and weak types that each is for."""

    @property
    def input_tensors(self) -> tuple[Tensor, ...]:
        """The types of the arrays in its inputs."""
        return self.tensors[self.literals.count(None) :]

    @cached_property
    def steps(self) -> list[int]:
        """The step of each slice."""
        indices = (node.index for node in all_nodes(self.body.nodes) if isinstance(node, Index))
        slices = (item for index in indices for item in index if isinstance(item, slice))
        return [1 if item.step is None else item.step for item in slices]

    @cached_property
    def key_count(self) -> int:
        """How many `g.key()` nodes it has."""
        return sum(isinstance(node, Key) for node in all_nodes(self.body.nodes))

    def __repr__(self) -> str:
        return f"RelativeGraph(key={self.key!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RelativeGraph) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle has no executables."""
        return RelativeGraph, tuple(getattr(self, each.name) for each in fields(self)[:-1])

    def to_json(self) -> str:
        """The form as JSON text. Its kernels must be importable; `cloudpickle` takes any form."""
        leaves = tuple(Traced(0) if s is None else Static(s) for s in self.skeleton.statics)
        content = {
            "x64": self.precision,
            "inputs": list(map(write_input, self.inputs)),
            "values": Writer("inputs", "table").template(Template(self.skeleton.treedef, leaves)),
            "tensors": self.tensors,
            "literals": self.literals,
            "nodes": list(map(write_node, self.body.nodes)),
            "results": list(map(Writer("outputs", "table").template, self.body.results)),
        }
        return dump("relative", content)

    @staticmethod
    def from_json(text: str | bytes) -> "RelativeGraph":
        """The form that `text` holds. Its key is worked out again, from the code imported now."""
        names = "x64", "inputs", "values", "tensors", "literals", "nodes", "results"
        x64, inputs, values, tensors, literals, nodes, results = load(text, "relative", *names)
        reader, declared = Reader(), tuple(map(read_input, inputs.items()))
        for id in (LITERALS, *(each.id for each in declared)):
            reader.declare(id, inputs)
        made = tuple(map(reader.node, nodes.items()))
        body = Body((), made, tuple(map(reader.template, results.items())))
        values.items(len(declared))
        template = read_template(values)
        statics = tuple(x.value if isinstance(x, Static) else None for x in template.leaves)
        dtypes = tuple(part.optional(_scalar_dtype) for part in literals.items())
        count = dtypes.count(None) + sum(leaf is None for leaf in statics)
        types = tuple(map(_tensor, tensors.items(count)))
        skeleton = Skeleton(template.treedef, statics)
        relative = RelativeGraph("", x64.of(bool), body, declared, skeleton, types, dtypes)
        with jax.enable_x64(relative.precision):
            blanks = [np.zeros(()) if d is None else np.dtype(d).type(0) for d in dtypes]
            try:
                lifted = Lifted(filled(body, blanks), [each.id for each in declared])
            except KernelExecutionFailed:
                raise literals.error("the nodes use other literals than these") from None
            return replace(relative, key=key_of(lifted, skeleton, types))


def _scalar_dtype(part: Part) -> str:
    if part.of(str) not in np.sctypeDict or not is_array(np.zeros((), part.data)):
        raise part.expected("a numeric dtype")
    return part.data


def _tensor(part: Part) -> Tensor:
    dtype, is_weak, dims = part.items(3)
    return Tensor(dtype.name(), is_weak.of(bool), tuple(dim.count() for dim in dims.items()))


def key_of(lifted: Lifted, skeleton: Skeleton, tensors: Sequence[Tensor]) -> str:
    """The key under which a region finds its executables."""
    dtypes = tuple((t.dtype, t.is_weak) for t in tensors)
    code, shapes = Structure(lifted).key(), tuple(t.dims for t in tensors)
    return Signature(code, jax.enable_x64.value, None, skeleton, dtypes, shapes).key()


def filled(body: Body, literals: Sequence[Any] | None, ranges: Sequence[slice] = ()) -> Body:
    """A lifted body with these literals, if any, and these slices, or else unbounded ones."""
    rest = iter(ranges)
    # Lifting takes an array that is there twice for one literal.
    seen: set[int] = set()
    distinct = []
    for value in literals or ():
        distinct.append(value.copy() if id(value) in seen and hasattr(value, "copy") else value)
        seen.add(id(value))

    def on_leaf(leaf: Leaf) -> Leaf:
        if isinstance(leaf, Use) and leaf.node == LITERALS:
            return Traced(leaf.project(distinct))
        return leaf

    def on_node(node: Node) -> Node:
        if not isinstance(node, Index):
            return node
        index = (
            next(rest, slice(None, None, item.step)) if isinstance(item, slice) else item
            for item in node.index
        )
        return replace(node, index=tuple(index))

    return rewrite(body, on_node, None if literals is None else on_leaf)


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
        """The bindings as JSON text, which `from_json` reads."""
        tables = vars(self).items()
        return dump("bindings", {name: Writer(name, "table").value(t) for name, t in tables})

    @classmethod
    def from_json(cls, text: str | bytes) -> "GraphBindings":
        """The bindings that `text` holds. Raises `GraphError`, naming the place, if malformed."""
        *lists, defaults = load(text, "bindings", *(each.name for each in fields(cls)))
        if not isinstance(given := read_value(defaults), dict):
            raise defaults.expected("a dict")
        tables: list[Any] = [list(map(read_value, part.items())) for part in lists]
        return cls(*tables, given)  # type: ignore[call-arg]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GraphBindings) and fingerprint(vars(self)) == fingerprint(
            vars(other)
        )
