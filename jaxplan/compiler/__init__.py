"""From a graph to a plan."""

from jaxplan.compiler.diagnostics import Diagnostic
from jaxplan.compiler.pipeline import Compiled, compile_graph

__all__ = ["Compiled", "Diagnostic", "compile_graph"]
