"""Runs what cannot be compiled: effects, children, and the constructs around them."""

from jaxplan.core.requests import effect_id
from jaxplan.shell.children.batch import ChildBatch, ChildCompletion, ChildExecutor
from jaxplan.shell.children.executors import BatchedExecutor, InlineExecutor, ThreadExecutor
from jaxplan.shell.run import Run

__all__ = [
    "BatchedExecutor",
    "ChildBatch",
    "ChildCompletion",
    "ChildExecutor",
    "InlineExecutor",
    "Run",
    "ThreadExecutor",
    "effect_id",
]
