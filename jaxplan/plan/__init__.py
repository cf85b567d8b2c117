"""In what order a graph runs. A plan is frozen data: it holds node ids, and nothing to call."""

from jaxplan.plan.base import ExecutionPlan, PlanSummary
from jaxplan.plan.variants import (
    BodyTerminal,
    Branch,
    Composite,
    Empty,
    Execute,
    Exhaust,
    Grad,
    Loop,
    Map,
    Parallel,
    Remote,
    Sequence,
    Step,
    Stream,
    Tag,
    WhenSignaled,
    WorkerId,
)

__all__ = [
    "BodyTerminal",
    "Branch",
    "Composite",
    "Empty",
    "Execute",
    "ExecutionPlan",
    "Exhaust",
    "Grad",
    "Loop",
    "Map",
    "Parallel",
    "PlanSummary",
    "Remote",
    "Sequence",
    "Step",
    "Stream",
    "Tag",
    "WhenSignaled",
    "WorkerId",
]
