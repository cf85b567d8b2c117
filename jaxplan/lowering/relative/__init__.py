"""A graph split into its form, which keys executables, and its names and numbers."""

from jaxplan.lowering.relative.form import GraphBindings, RelativeGraph
from jaxplan.lowering.relative.run import prepare, run_relative
from jaxplan.lowering.relative.split import relativize, relativize_body

__all__ = [
    "GraphBindings",
    "RelativeGraph",
    "prepare",
    "relativize",
    "relativize_body",
    "run_relative",
]
