"""In what order a graph runs. A plan is frozen data: it holds node ids, and nothing to call."""

from jaxplan.plan.base import ExecutionPlan, PlanSummary
from jaxplan.plan.fields import BodyTerminal, Exhaust, Tag, WhenSignaled, WorkerId
from jaxplan.plan.variants import (
    Branch,
    Composite,
    Empty,
    Execute,
    Grad,
    Loop,
    Map,
    Parallel,
    Remote,
    Sequence,
    Step,
    Stream,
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
