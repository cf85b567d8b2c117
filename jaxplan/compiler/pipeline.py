"""The compiler's passes, in order. Each takes time linear in the size of the graph."""

from dataclasses import dataclass, field
from functools import cached_property, partial

from jaxplan.compiler.diagnostics import Diagnostic, diagnose
from jaxplan.compiler.effects import find_effects, resolve_kernels
from jaxplan.compiler.emit import emit_plan
from jaxplan.compiler.flow import find_flow
from jaxplan.compiler.fuse import fuse_calls
from jaxplan.compiler.prune import drop_dead_nodes
from jaxplan.compiler.statuses import settle_caps
from jaxplan.graph.kernels import KernelRegistry
from jaxplan.graph.nodes import Definition
from jaxplan.plan import ExecutionPlan
from jaxplan.plan.diagram.flow import with_flow


@dataclass(frozen=True, eq=False)
class Compiled:
    definition: Definition
    """The graph without its dead nodes, and with registered names resolved."""
    plan: ExecutionPlan
    effectful: frozenset[str]
    """The ids of the nodes that are an effect, or contain one."""
    source: Definition = field(repr=False)
    """The graph as it was written."""

    @property
    def is_pure(self) -> bool:
        return not self.effectful

    @cached_property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        return diagnose(self.source, self.definition)


def compile_graph(definition: Definition, registry: KernelRegistry | None = None) -> Compiled:
    resolved = resolve_kernels(definition, registry)
    effectful = find_effects(resolved)
    live = settle_caps(drop_dead_nodes(resolved, effectful), effectful)
    units = fuse_calls(live, effectful)
    plan = emit_plan(live, units).simplify()
    plan = with_flow(plan, partial(find_flow, live, effectful))
    return Compiled(live, plan, effectful, definition)
