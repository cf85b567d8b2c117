"""A compiled graph, with what running it has made and may use again."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeGuard

from jaxplan.compiler import compile_graph
from jaxplan.compiler.effects import is_effect
from jaxplan.core.identity import Hasher, fingerprint
from jaxplan.core.identity.data import by_code, by_content, digest
from jaxplan.core.values import normalise
from jaxplan.graph import nodes
from jaxplan.graph.builder import Graph, definition
from jaxplan.graph.kernels import KernelRegistry
from jaxplan.graph.semantics.bindings import Bindings, Bound, bind
from jaxplan.graph.template import Leaf, Static
from jaxplan.graph.walk import all_nodes, ancestors, rewrite
from jaxplan.lowering.region import MAX_REMEMBERED, Region
from jaxplan.shell.kernel_digests import KernelDigests
from jaxplan.shell.schedule import Schedule, Scheduler
from jaxplan.shell.stretch import Stretch


class CompiledGraph:
    def __init__(
        self,
        graph: Graph,
        registry: KernelRegistry | None = None,
        source: nodes.Definition | None = None,
    ) -> None:
        """`source` is an earlier snapshot of `graph`, to run in place of what it is now."""
        self.graph, self._given_registry = graph, registry
        self.registry = KernelRegistry.default() if registry is None else registry
        self.source = definition(graph) if source is None else source
        self.compiled = compile_graph(self.source, self.registry)
        self.definition = self.compiled.definition
        self._plans = {self.definition.body: self.compiled.plan}
        self._schedules: dict[tuple[nodes.Body, bool], Schedule | Stretch] = {}
        self.kernel_digests = KernelDigests()
        self._regions: dict[bool, Region] = {}
        self._children: dict[Graph, CompiledGraph] = {}
        self._alone: dict[str, Stretch] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledGraph, (self.graph, self._given_registry, self.source)

    def bind(self, bindings: Bindings) -> Bound:
        return bind(self.graph, self.source, bindings)

    def child(self, graph: Graph) -> "CompiledGraph":
        """`graph` as it is now, compiled with this one's registry."""
        known, now = self._children.get(graph), definition(graph)
        if known is None or _size(known.source) != _size(now):
            if len(self._children) >= MAX_REMEMBERED:
                self._children.clear()
            known = self._children[graph] = CompiledGraph(graph, self.registry)
        return known

    def on_device(self, values: dict[str, Any]) -> dict[str, Any]:
        """The inputs' values as nodes take them. Those that are streamed stay on the host."""
        inputs = self.definition.inputs
        return values | {d.id: normalise(values[d.id]) for d in inputs if not d.host}

    def region(self, reports_caps: bool) -> Region:
        """All of a pure graph."""
        if reports_caps not in self._regions:
            self.check_kernels()
            inputs = [declared.id for declared in self.definition.inputs]
            self._regions[reports_caps] = Region(self.definition.body, inputs, reports_caps)
        return self._regions[reports_caps]

    def first_effect(self) -> str:
        return next(node.id for node in self._nodes if is_effect(node))

    def check_kernels(self) -> None:
        for node in self._nodes:
            if isinstance(node, nodes.Call):
                self.registry.resolve(node.kernel, node.id)

    @cached_property
    def _nodes(self) -> list[nodes.Node]:
        return list(all_nodes(self.definition.body.nodes))

    @cached_property
    def uses_seed(self) -> bool:
        return any(isinstance(node, nodes.Key | nodes.Step) for node in self._nodes)

    @cached_property
    def saves(self) -> list[str]:
        """The nodes that have `save_every`."""
        return [node.id for node in self._nodes if _saves(node)]

    @cached_property
    def code(self) -> str:
        """A hash of the graph, without the data that its steps and effects capture."""
        hasher = Hasher("code")

        def plain(leaf: Leaf) -> Leaf:
            return Static(digest(leaf.value, by_code)) if isinstance(leaf, Static) else leaf

        def blind(node: Any) -> Any:
            if not _is_python(node):
                return node
            name = "fn" if isinstance(node, nodes.Step) else "kernel"
            changes = {"args": tuple(arg.replace(plain) for arg in node.args)}
            return replace(node, **changes, **{name: hasher(getattr(node, name))})  # type: ignore[arg-type]

        ids = [declared.id for declared in self.definition.inputs]
        body = rewrite(self.definition.body, blind)
        return fingerprint(ids, body, self.definition.outputs, captured="read")

    @cached_property
    def constants(self) -> str:
        """A hash of the settings that `code` leaves out: what steps and effects capture or take."""
        effects = [node for node in self._nodes if _is_python(node)]
        functions = [node.fn if isinstance(node, nodes.Step) else node.kernel for node in effects]
        leaves = (leaf for node in effects for arg in node.args for leaf in arg.leaves)
        statics = digest([leaf.value for leaf in leaves if isinstance(leaf, Static)], by_content)
        return Hasher("constants", opaque_by_type=True)(functions, statics)

    @contextmanager
    def caching(self) -> Iterator[None]:
        """The time of a run that keeps its kernels' results, and those of its children's."""
        for script in self._family():
            script.kernel_digests.begin_run()
        try:
            yield
        finally:
            for script in self._family():
                script.kernel_digests.end_run()

    def _family(self) -> list["CompiledGraph"]:
        return [self, *(s for child in list(self._children.values()) for s in child._family())]

    def alone(self, node: nodes.Call) -> Stretch:
        """A cached kernel's call as a region."""
        if node.id not in self._alone:
            self._alone[node.id] = Stretch.giving([node], [node.id], False)
        return self._alone[node.id]

    def until_of(self, node: nodes.Loop) -> Stretch:
        """The pure nodes that make a loop's `until`, after the last of its effects."""
        if node.id not in self._alone:
            until, effectful = node.body.results[1], self.compiled.effectful
            members = ancestors(node.body, until, lambda inner: inner.id not in effectful)
            self._alone[node.id] = Stretch(members, [until], False)
        return self._alone[node.id]

    def schedule(self, body: nodes.Body, saving: bool) -> Schedule | Stretch:
        """One stretch that gives the body's results, if the shell has nothing to do in it."""
        if (found := self._schedules.get((body, saving))) is None:
            found = self._schedules.setdefault((body, saving), self._schedule(body, saving))
        return found

    def _schedule(self, body: nodes.Body, saving: bool) -> Schedule | Stretch:
        walked = {node.id for node in body.nodes if self._is_walked(node, saving)}
        if not walked:
            return Stretch(body.nodes, body.results, saving) if body.nodes else []
        if body not in self._plans:  # A stream's stage, or a part that a stream has to run first.
            part = replace(self.definition, body=body)
            self._plans[body] = compile_graph(part, self.registry).plan
        scheduler = Scheduler(body, walked, saving)
        schedule = scheduler.schedule(self._plans[body])
        self._plans |= scheduler.inner_plans
        return schedule

    def _is_walked(self, node: nodes.Node, saving: bool) -> bool:
        """The shell also takes a pure branch or stream, if that lets it honour a `save_every`."""
        if node.id in self.compiled.effectful:
            return True
        can_walk = saving and isinstance(node, nodes.Branch | nodes.Stream)
        return can_walk and any(map(_saves, all_nodes([node])))


def _is_python(node: nodes.Node) -> TypeGuard[nodes.Step | nodes.Call]:
    return isinstance(node, nodes.Step | nodes.Call) and is_effect(node)


def _size(source: nodes.Definition) -> tuple[int, ...]:
    """A graph can only grow."""
    return len(source.inputs), len(source.body.nodes), len(source.outputs)


def _saves(node: nodes.Node) -> bool:
    return getattr(node, "save_every", None) is not None
