"""From a graph to a plan, in the passes that `pipeline.py` lists."""

from jaxplan.compiler.diagnostics import Diagnostic
from jaxplan.compiler.pipeline import PlannedGraph, plan_graph

__all__ = ["Diagnostic", "PlannedGraph", "plan_graph"]
