"""`compile`, and the programs that it gives."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxplan.compiler import Diagnostic, compile_graph
from jaxplan.core.errors import InvalidBindingNode, JaxplanError
from jaxplan.core.values import split
from jaxplan.graph import nodes
from jaxplan.graph.bindings import Bindings, Bound, bind
from jaxplan.graph.builder import Graph, definition
from jaxplan.graph.kernels import KernelRegistry
from jaxplan.graph.walk import all_nodes
from jaxplan.plan import ExecutionPlan
from jaxplan.xla.region import Arguments, Prepared, Region
from jaxplan.xla.report import Fault


def compile(graph: Graph, registry: KernelRegistry | None = None) -> "Program":
    """Plan `graph`. XLA compiles it when it is first called, and again for each new shape."""
    return Program(graph, registry)


class Program:
    """A compiled graph. If it is pure, it is an ordinary JAX function of its inputs."""

    def __init__(self, graph: Graph, registry: KernelRegistry | None = None) -> None:
        self._graph = graph
        self._source = definition(graph)
        self._registry = KernelRegistry.default() if registry is None else registry
        self._compiled = compile_graph(self._source, self._registry)
        self._regions: dict[bool, Region] = {}
        self.__name__ = graph.name

    @property
    def plan(self) -> ExecutionPlan:
        return self._compiled.plan

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        """Warnings of dead nodes, blocked gradients and large captured constants."""
        return self._compiled.diagnostics

    @property
    def is_pure(self) -> bool:
        return self._compiled.is_pure

    @property
    def definition(self) -> nodes.Definition:
        """The nodes that it runs."""
        return self._compiled.definition

    def __fingerprint__(self) -> nodes.Definition:
        return self.definition

    def __repr__(self) -> str:
        inputs = [declared.name for declared in self.definition.inputs]
        return (
            f"Program({self.__name__!r}, inputs={inputs}, outputs={list(self.definition.outputs)})"
        )

    def __call__(self, /, *args: Any, **inputs: Any) -> dict[str, Any]:
        """The outputs by name. Positional arguments are inputs, in the order declared."""
        prepared, arguments = self._prepare(self._bindings(args, inputs))
        results = prepared.checked(*prepared.run(arguments))
        return dict(zip(self.definition.outputs, results, strict=True))

    def lower(self, /, *args: Any, **inputs: Any) -> jax.stages.Lowered:
        """The program's one computation. It has no callbacks: faults are among its results."""
        prepared, arguments = self._prepare(self._bindings(args, inputs), named=True)
        return prepared.executable.function.lower(prepared.data, *arguments)

    def check(self, bindings: Bindings) -> Bound:
        """Raise what is wrong with `bindings`, without running anything."""
        return bind(self._graph, self._source, bindings)

    def _bindings(self, args: tuple[Any, ...], inputs: Mapping[str, Any]) -> Bindings:
        names = [declared.name for declared in self.definition.inputs]
        if len(args) > len(names):
            raise InvalidBindingNode(
                f"graph {self.__name__!r} has the inputs {names}, but got {len(args)} values.",
                "Pass inputs by name.",
            )
        return [*zip(names, args, strict=False), *inputs.items()]

    def _prepare(
        self, bindings: Bindings, named: bool = False, reports_caps: bool = False
    ) -> tuple[Prepared, Arguments]:
        values, seed = self.check(bindings)
        if reports_caps not in self._regions:
            for node in all_nodes(self.definition.body.nodes):
                if isinstance(node, nodes.Call):
                    self._registry.resolve(node.kernel, node.id)
            self._regions[reports_caps] = Region(self.definition.body, list(values), reports_caps)
        return self._regions[reports_caps].prepare(list(values.values()), seed, named=named)


class BatchResult(NamedTuple):
    outputs: dict[str, Any]
    """NumPy arrays, with a row for each lane."""
    errors: dict[int, JaxplanError]
    capped: dict[int, tuple[str, ...]]
    """For the lanes that have any, the `on_cap="warn"` loops that reached their cap."""


class Batch:
    """A pure program on a fixed number of lanes, compiled now. A lane's fault is its own."""

    def __init__(
        self, program: Program, shared: Mapping[str, Any], lanes: Mapping[str, Any]
    ) -> None:
        shared_data, shared_skeleton = split(dict(shared))
        lane_data, lane_skeleton = split(dict(lanes))

        def one_lane(shared_data: Any, lane_data: Any) -> Any:
            bindings = [
                *shared_skeleton.fill(shared_data).items(),
                *lane_skeleton.fill(lane_data).items(),
            ]
            self._prepared, arguments = program._prepare(bindings, reports_caps=True)
            return self._prepared.run(arguments)

        size = len(lane_data[0]) if lane_data else 1
        batched = jax.jit(jax.vmap(one_lane, (None, 0), axis_size=size))
        self._outputs = program.definition.outputs
        self._shared = jax.device_put(shared_data)
        self._x64 = jax.enable_x64.value
        self._compiled = batched.lower(self._shared, lane_data).compile()

    def __call__(self, lanes: Mapping[str, Any]) -> BatchResult:
        with jax.enable_x64(self._x64):
            outs, report = self._compiled(self._shared, split(dict(lanes))[0])
            results = self._prepared.executable.results.fill([_to_host(x) for x in outs])
        errors: dict[int, JaxplanError] = {}
        if report.fault is not None:
            faults = np.asarray(report.fault)
            for lane in np.flatnonzero(faults[:, 0]).tolist():
                errors[lane] = self._prepared.explain(Fault(*faults[lane].tolist()))
        capped: dict[int, tuple[str, ...]] = {}
        for site, flags in report.capped.items():
            for lane in np.flatnonzero(flags).tolist():
                capped[lane] = (*capped.get(lane, ()), self._prepared.region.node_at(site).id)
        return BatchResult(dict(zip(self._outputs, results, strict=True)), errors, capped)


def _to_host(x: jax.Array) -> Any:
    return x if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else np.asarray(x)
