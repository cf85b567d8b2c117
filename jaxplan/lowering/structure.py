"""The key of a lifted body: equal for bodies that can share an executable."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxplan.core.identity import Hasher
from jaxplan.graph import nodes
from jaxplan.graph.kernels import Kernel
from jaxplan.graph.template import Leaf, Template, Use
from jaxplan.lowering.lifted import LITERALS, Lifted, is_scalar, is_weak, scalar_dtype


class Code(NamedTuple):
    digest: str
    arrays: int
    """How many of its literals are arrays."""
    weak: frozenset[tuple[int, str]]
    """The place and dtype of each Python number. The digest takes them for NumPy scalars."""


class Structure:
    """A body with its ids numbered and its numbers left out, as text that refers to objects."""

    def __init__(self, lifted: Lifted) -> None:
        self._numbers = {id: i for i, id in enumerate((LITERALS, *lifted.inputs))}
        self._objects: dict[Any, Any] = {}
        self._places: list[Any] = []
        self._literals = lifted.literals
        self._text = repr((len(lifted.inputs), self._body(lifted.body)))

    def key(self) -> Code:
        """It includes the kernels' code and captured values, as they are now."""
        hasher = Hasher()
        digests = {
            place: hasher(value.fn if isinstance(value, Kernel) else value)
            for place, value in self._objects.items()
        }
        objects = "".join(digests[place] for place in self._places)
        kinds = [scalar_dtype(x) if is_scalar(x) else "array" for x in self._literals]
        weak = frozenset((i, kinds[i]) for i, x in enumerate(self._literals) if is_weak(x))
        return Code(hasher(self._text, objects, " ".join(kinds)), kinds.count("array"), weak)

    def _number(self, id: str) -> int:
        return self._numbers.setdefault(id, len(self._numbers))

    def _refer(self, value: Any, place: Any = None) -> str:
        self._places.append(id(value) if place is None else place)
        self._objects.setdefault(self._places[-1], value)
        return "?"

    def _leaf(self, leaf: Leaf) -> Any:
        if isinstance(leaf, Use):
            return self._number(leaf.node), *map(tuple, leaf.path)
        return self._refer(leaf.value)

    def _templates(self, templates: Sequence[Template]) -> list[Any]:
        for template in templates:
            # Equal trees may hold static fields that are equal but distinct, such as 1 and 1.0.
            text = str(template.treedef)
            self._refer(template.treedef, None if "CustomNode" in text else text)
        return [[self._leaf(leaf) for leaf in template.leaves] for template in templates]

    def _setting(self, value: Any) -> Any:
        match value:
            case Kernel():
                # `fn` is read for each key: its variables may have been bound anew since.
                place = id(value._snapshot or value.written)
                return self._refer(value, place), value.differentiable
            case slice():
                return "slice", 1 if value.step is None else value.step
            case (nodes.Input(), *_):
                dims: dict[str, str] = {}
                shapes = [
                    d.shape
                    and [
                        dims.setdefault(n, f"d{len(dims)}") if isinstance(n, str) else n
                        for n in d.shape
                    ]
                    for d in value
                ]
                return shapes, [str(declared.dtype) for declared in value]
            case tuple():
                return [self._setting(item) for item in value]
        return value

    def _node(self, node: nodes.Node) -> Any:
        own = dataclasses.fields(node)[len(dataclasses.fields(nodes.Node)) :]
        return (
            type(node).__name__,
            [self._setting(getattr(node, field.name)) for field in own],
            self._templates(node.args),
            [self._body(body) for body in node.bodies],
            self._number(node.id),
        )

    def _body(self, body: nodes.Body) -> Any:
        params, inner = self._templates(body.params), [self._node(node) for node in body.nodes]
        return body.label, params, inner, self._templates(body.results)
