"""A region as the shell calls it: on the values that the nodes before it have given."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxplan.compiler.emit import in_order_made
from jaxplan.core.values import PyTree, narrow_wide
from jaxplan.graph import nodes
from jaxplan.graph.template import Leaf, Template, Use
from jaxplan.graph.walk import free_uses, rewrite
from jaxplan.lowering.function import Arguments, Prepared, RegionFunction
from jaxplan.plan import ExecutionPlan


class LoweredRegion:
    """The pure nodes `members`, as a function of the values around them that gives `results`.

    Args:
        plan: their order. By default, the order in which they were made.
        saving: whether the run has a store, so that loops with `save_every` run in segments.
    """

    def __init__(
        self,
        members: Sequence[nodes.Node],
        results: Sequence[Template],
        plan: ExecutionPlan | None = None,
        saving: bool = False,
    ) -> None:
        self._body = nodes.Body((), tuple(members), tuple(results))
        self._plan = in_order_made(members) if plan is None else plan
        self._uses = list(dict.fromkeys(free_uses(self._body)))
        self.saved, self.unsaved = saved_loops(members) if saving else ([], {})
        self._functions: dict[tuple[int, ...], tuple[RegionFunction, list[int]]] = {}

    @classmethod
    def for_outputs(cls, members: Sequence[nodes.Node]) -> "LoweredRegion":
        """The region whose results are the values of all its members."""
        return cls(members, [Template.of(Use(node.id)) for node in members])

    def prepare(
        self,
        values: Mapping[str, PyTree],
        seed: Any,
        position: Sequence[int] = (),
        named: bool = False,
    ) -> tuple[Prepared, Arguments]:
        """Find or trace its executable.

        It takes only the parts of `values` that it uses, so a changing label beside them is free.
        `named` is as in `RegionFunction.prepare`.
        """
        parts = [_descend(values[use.node], use) for use in self._uses]
        depths = tuple(depth for _, depth in parts)
        if depths not in self._functions:
            self._functions.setdefault(depths, self._function(depths))
        function, places = self._functions[depths]
        taken = ((parts[i][0], self._uses[i].node) for i in places)
        inputs = [narrow_wide(part, f"the value of node {id!r}", id) for part, id in taken]
        return function.prepare(inputs, seed, list(map(np.int32, position)), named)

    def _function(self, depths: tuple[int, ...]) -> tuple[RegionFunction, list[int]]:
        """The function whose inputs are the uses, followed so deep; and which uses those are."""
        inputs: dict[str, int] = {}
        renamed: dict[Leaf, Leaf] = {}
        for place, (use, depth) in enumerate(zip(self._uses, depths, strict=True)):
            id = f"({Use(use.node, use.path[:depth])})" if depth else use.node
            inputs.setdefault(id, place)
            renamed[use] = Use(id, use.path[depth:])
        body = rewrite(self._body, on_leaf=lambda leaf: renamed.get(leaf, leaf))
        function = RegionFunction(body, self._plan, list(inputs), True, self.saved)
        return function, list(inputs.values())


def saved_loops(members: Iterable[nodes.Node]) -> tuple[list[str], dict[str, str]]:
    """Among pure nodes: the loops whose `save_every` can be honoured, and why others cannot."""
    saved: list[str] = []
    unsaved: dict[str, str] = {}

    def visit(node: nodes.Node, obstacle: nodes.Node | None) -> None:
        kind = type(node).__name__.lower()
        if getattr(node, "save_every", None) is not None:
            if obstacle is None and isinstance(node, nodes.Loop):
                saved.append(node.id)
            else:
                cause = "it" if obstacle is None else f"{obstacle.id!r}, which it is inside,"
                unsaved[node.id] = (
                    f"save_every of {kind} {node.id!r} is not honoured, so it has no checkpoints: "
                    f"{cause} runs on the device as a whole."
                )
        for inner in (inner for body in node.bodies for inner in body.nodes):
            visit(inner, obstacle or (None if isinstance(node, nodes.Map) else node))

    for node in members:
        visit(node, None)
    return saved, unsaved


def _descend(value: Any, use: Use) -> tuple[Any, int]:
    """Follow `use` for as long as that only picks from containers. Also: how many steps that is."""
    for depth, (kind, key) in enumerate(use.path):
        if isinstance(value, dict) and kind != "unpack" and key in value:
            value = value[key]
        elif isinstance(value, list | tuple) and kind == "unpack" and len(value) == key:
            continue
        elif isinstance(value, list | tuple) and kind == "item" and key in range(len(value)):
            value = value[key]  # type: ignore[call-overload]
        elif isinstance(value, tuple) and kind == "field" and key in getattr(value, "_fields", ()):
            value = getattr(value, str(key))
        else:
            return value, depth
    return value, len(use.path)
