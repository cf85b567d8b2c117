"""A graph with its plan, and with the regions that running it has lowered so far."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

from jaxplan.compiler import plan_graph
from jaxplan.compiler.effects import is_effect
from jaxplan.compiler.flow import find_flow
from jaxplan.compiler.partition import partition
from jaxplan.core.errors import GraphError
from jaxplan.core.lru import LRU
from jaxplan.core.settings import backend
from jaxplan.core.values import PyTree, normalise
from jaxplan.graph import nodes
from jaxplan.graph.builder import Graph, definition
from jaxplan.graph.kernels import KernelRegistry
from jaxplan.graph.semantics.bindings import Bindings, Bound, bind
from jaxplan.graph.template import Template, Use
from jaxplan.graph.walk import all_nodes, needs, rewrite
from jaxplan.lowering.code import GraphCode
from jaxplan.lowering.function import Arguments, Prepared, RegionFunction
from jaxplan.lowering.region import LoweredRegion
from jaxplan.plan import ExecutionPlan
from jaxplan.plan.base import with_flow
from jaxplan.plan.variants import Region, own_ids

T = TypeVar("T")
_CHILD_GRAPHS_KEPT = 32


class CompiledGraph:
    """What a `Program`, a sweep and a child run all execute.

    Args:
        plan: the plan to run, in place of the compiler's.
        source: the nodes to run, in place of those that `graph` has now.
    """

    def __init__(
        self,
        graph: Graph,
        registry: KernelRegistry | None = None,
        plan: ExecutionPlan | None = None,
        source: nodes.Definition | None = None,
    ) -> None:
        source = definition(graph) if source is None else source
        self._made_from = graph, registry, plan, source
        self.graph = graph
        self.registry = KernelRegistry.default() if registry is None else registry
        self._planned = planned = plan_graph(source, self.registry, plan)
        self.source, self.definition = planned.source, planned.definition
        self.plan = with_flow(planned.plan, partial(find_flow, planned))
        self.effectful, self.is_pure = planned.effectful, not planned.effectful
        self.code = GraphCode(self.definition)
        self._parts: dict[Hashable, Any] = {}
        self._children: LRU[Graph, CompiledGraph] = LRU(_CHILD_GRAPHS_KEPT)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a copy has no executables."""
        return CompiledGraph, self._made_from

    def with_nodes(self, change: Callable[[nodes.Node], nodes.Node]) -> "CompiledGraph":
        """A copy with `change` made to every node, and planned anew. The graph is left as it is."""
        source = replace(self.source, body=rewrite(self.source.body, change))
        return CompiledGraph(self.graph, self.registry, source=source)

    @cached_property
    def by_id(self) -> dict[str, nodes.Node]:
        """Those that run, at every depth, by id."""
        return {node.id: node for node in all_nodes(self.definition.body.nodes)}

    @cached_property
    def uses_seed(self) -> bool:
        return any(isinstance(node, nodes.Key | nodes.Step) for node in self.by_id.values())

    @cached_property
    def saves(self) -> list[str]:
        """The nodes that have `save_every`."""
        return [id for id, node in self.by_id.items() if getattr(node, "save_every", None)]

    def bind(self, bindings: Bindings) -> Bound:
        return bind(self.graph, self.source, bindings)

    def on_device(self, values: dict[str, PyTree]) -> dict[str, PyTree]:
        """The inputs' values as nodes take them. Those that are streamed stay on the host."""
        inputs = self.definition.inputs
        return values | {d.id: normalise(values[d.id]) for d in inputs if not d.host}

    def check_kernels(self) -> None:
        """Raise for the first name that the registry lacks."""
        for node in self.by_id.values():
            if isinstance(node, nodes.Call):
                self.registry.resolve(node.kernel, node.id)

    def check_pure(self) -> None:
        if not self.is_pure:
            effect = next(id for id, node in self.by_id.items() if is_effect(node))
            raise GraphError(
                f"program {self.definition.name!r} has the effect {effect!r}, so JAX cannot "
                "transform or lower it.",
                "Call it outside jit, grad and vmap. Inside the graph, g.map and "
                "g.value_and_grad do their work.",
                effect,
            )

    def part(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gives, made once: a region, or whatever else follows from the graph alone."""
        if key not in self._parts:
            self._parts.setdefault(key, make())
        return self._parts[key]

    def partitioned(self, saving: bool = False) -> ExecutionPlan:
        """The plan with its regions marked.

        With a store (`saving`), the shell also runs each pure branch or stream that has a
        `save_every` in it, since that could not be honoured inside a region.
        """
        if not (saving and self.saves):
            return self._planned.partitioned

        def with_saves() -> ExecutionPlan:
            around_saves = {
                id
                for id, node in self.by_id.items()
                if isinstance(node, nodes.Branch | nodes.Stream)
                and any(inner.id in self.saves for inner in all_nodes([node]))
            }
            return partition(self.definition.body, self.plan, self.effectful | around_saves)

        return self.part(partition, with_saves)

    def lowered(self, region: Region, body: nodes.Body, saving: bool) -> LoweredRegion:
        """One of the regions of `body` in the partitioned plan, for the shell to call."""

        def lower() -> LoweredRegion:
            inside = set(own_ids(region))
            members = [node for node in body.nodes if node.id in inside]
            gives = [Template.of(Use(id)) for id in region.gives or ()]
            results = body.results if region.gives is None else gives
            return LoweredRegion(members, results, region.plan, saving)

        return self.part((region, saving), lower)

    def prepare(
        self,
        bound: Bound,
        reports_caps: bool = False,
        named: bool = False,
        saved: tuple[str, ...] = (),
    ) -> tuple[Prepared, Arguments]:
        """Find or trace the executable of a pure graph's one region. See `RegionFunction`."""

        def whole() -> RegionFunction:
            self.check_pure()
            self.check_kernels()
            plan, inputs = self.partitioned(), [declared.id for declared in self.definition.inputs]
            plan = plan.plan if isinstance(plan, Region) else plan
            return RegionFunction(self.definition.body, plan, inputs, reports_caps, saved)

        function = self.part((RegionFunction, reports_caps, saved), whole)
        return function.prepare(list(bound.values.values()), bound.seed, named=named)

    def early_nodes(self) -> list[nodes.Node]:
        """The pure nodes that need no effect. Only their types are known before the run."""
        known = {declared.id for declared in self.definition.inputs if not declared.host}
        early = []
        for node in self.definition.body.nodes:
            if node.id not in self.effectful and all(use.node in known for use in needs(node)):
                early.append(node)
                known.add(node.id)
        return early

    def early_trace(self, bound: Bound) -> str:
        """A hash of what the early nodes trace to."""
        if not (early := self.early_nodes()):
            return ""
        region = LoweredRegion.for_outputs(early)
        try:
            with backend("auto"):  # The backend changes no meaning, so it is no part of an id.
                prepared, _ = region.prepare(self.on_device(bound.values), bound.seed)
        except Exception:  # The run will fail with it, when it gets there.
            return ""
        return prepared.executable.digest

    def child(self, graph: Graph) -> "CompiledGraph":
        """`graph` as it is now, compiled with this one's registry."""
        known = self._children.get(graph)
        if known is None or _size(known.source) != _size(definition(graph)):
            known = self._children.put(graph, CompiledGraph(graph, self.registry))
        return known

    @contextmanager
    def caching(self) -> Iterator[None]:
        """The time of a run that keeps its kernels' results, and those of its children's."""
        for compiled in self._with_children():
            compiled.code.cached_kernels.begin_run()
        try:
            yield
        finally:
            for compiled in self._with_children():
                compiled.code.cached_kernels.end_run()

    def _with_children(self) -> list["CompiledGraph"]:
        children = (child for _, child in self._children.items())
        return [self, *(each for child in children for each in child._with_children())]


def _size(source: nodes.Definition) -> tuple[int, ...]:
    """A graph can only grow, so this tells whether it has changed."""
    return len(source.inputs), len(source.body.nodes), len(source.outputs)
