"""A graph split into its form, which keys executables, and its names and numbers."""

from jaxplan.relative.bindings import GraphBindings
from jaxplan.relative.form import RelativeGraph
from jaxplan.relative.run import prepare, run_relative
from jaxplan.relative.split import relativize, relativize_body

__all__ = [
    "GraphBindings",
    "RelativeGraph",
    "prepare",
    "relativize",
    "relativize_body",
    "run_relative",
]
