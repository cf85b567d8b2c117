"""The compiler's passes, in order. Each takes time linear in the size of the graph."""

from dataclasses import dataclass
from functools import cached_property

from jaxplan.compiler.edited import adopt_settings, check_plan
from jaxplan.compiler.effects import find_effects, resolve_kernels
from jaxplan.compiler.emit import emit_plan
from jaxplan.compiler.fuse import fuse_calls
from jaxplan.compiler.partition import partition
from jaxplan.compiler.prune import drop_dead_nodes
from jaxplan.compiler.statuses import settle_caps
from jaxplan.graph.kernels import KernelRegistry
from jaxplan.graph.nodes import Definition
from jaxplan.plan import ExecutionPlan


@dataclass(frozen=True, eq=False, repr=False)
class PlannedGraph:
    source: Definition
    """The graph as it was written, with the settings of the plan that was given, if one was."""
    definition: Definition
    """The graph without its dead nodes, and with registered names resolved."""
    plan: ExecutionPlan
    effectful: frozenset[str]
    """The ids of the nodes that are an effect, or contain one."""

    @cached_property
    def partitioned(self) -> ExecutionPlan:
        """The plan with its regions marked. Programs, the shell and pictures all follow this."""
        return partition(self.definition.body, self.plan, self.effectful)


def plan_graph(
    source: Definition, registry: KernelRegistry | None = None, plan: ExecutionPlan | None = None
) -> PlannedGraph:
    """Make a plan for `source`, or else check `plan` against it."""
    named: frozenset[str] = frozenset()
    if plan is not None:
        source, named = adopt_settings(source, plan)
    resolved = resolve_kernels(source, registry)
    effectful = find_effects(resolved)
    live = settle_caps(drop_dead_nodes(resolved, effectful | named), effectful)
    if plan is None:
        plan = emit_plan(live.body, fuse_calls(live.body, effectful))
    else:
        check_plan(live.body, plan, effectful)
    return PlannedGraph(source, live, plan, effectful)
