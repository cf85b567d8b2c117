"""Write a JAX experiment once, as a graph; run it compiled, batched and resumable."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that the command line can answer without importing JAX.
_EXPORTS = {
    "control.explain": ("explain",),
    "control.plain.accelerate": ("accelerate", "while_loop"),
    "core.settings": ("backend",),
    "core.errors": (
        "BindingToNonInputNode",
        "BranchError",
        "ChildFailure",
        "ConfigError",
        "ExecutorCrash",
        "HandoffError",
        "ReplayError",
        "DuplicateBinding",
        "ExecutionError",
        "GraphError",
        "InputShapeMismatch",
        "InvalidBindingNode",
        "JaxplanError",
        "KernelExecutionFailed",
        "KernelNotFound",
        "LoopError",
        "LoopWarning",
        "MissingInput",
        "PlanError",
        "StoreError",
    ),
    "core.requests": ("Child", "Effect", "Goto", "Reduction", "Spawn", "Suspend"),
    "gradcheck": ("check_gradients",),
    "graph.stages": ("Barrier", "Evolving", "FixedState"),
    "lowering.relative": ("GraphBindings", "relativize", "run_relative"),
    "shell": (
        "BatchedExecutor",
        "ChildBatch",
        "ChildCompletion",
        "ChildExecutor",
        "InlineExecutor",
        "Run",
        "ThreadExecutor",
        "effect_id",
    ),
    "lowering.cache": ("cache_info",),
    "core.status": ("Status",),
    "graph.builder": ("Graph",),
    "graph.kernels": ("KernelRegistry", "kernel"),
    "graph.ref": ("Ref",),
    "graph.results": ("Next",),
    "program": ("Program", "compile"),
    "reference": ("Executor",),
    "sweep.results.load": ("load",),
    "sweep.api": ("run_config",),
}
_SUBMODULES = ("plan", "testing")
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted([*_HOMES, *_SUBMODULES])

if TYPE_CHECKING:
    from jaxplan import plan as plan
    from jaxplan import testing as testing
    from jaxplan.control.explain import explain as explain
    from jaxplan.control.plain.accelerate import accelerate as accelerate
    from jaxplan.control.plain.accelerate import while_loop as while_loop
    from jaxplan.core.errors import *  # noqa: F403
    from jaxplan.core.requests import Child as Child
    from jaxplan.core.requests import Effect as Effect
    from jaxplan.core.requests import Goto as Goto
    from jaxplan.core.requests import Reduction as Reduction
    from jaxplan.core.requests import Spawn as Spawn
    from jaxplan.core.requests import Suspend as Suspend
    from jaxplan.core.settings import backend as backend
    from jaxplan.core.status import Status as Status
    from jaxplan.gradcheck import check_gradients as check_gradients
    from jaxplan.graph.builder import Graph as Graph
    from jaxplan.graph.kernels import KernelRegistry as KernelRegistry
    from jaxplan.graph.kernels import kernel as kernel
    from jaxplan.graph.ref import Ref as Ref
    from jaxplan.graph.results import Next as Next
    from jaxplan.graph.stages import Barrier as Barrier
    from jaxplan.graph.stages import Evolving as Evolving
    from jaxplan.graph.stages import FixedState as FixedState
    from jaxplan.lowering.cache import cache_info as cache_info
    from jaxplan.lowering.relative import GraphBindings as GraphBindings
    from jaxplan.lowering.relative import relativize as relativize
    from jaxplan.lowering.relative import run_relative as run_relative
    from jaxplan.program import Program as Program
    from jaxplan.program import compile as compile
    from jaxplan.reference import Executor as Executor
    from jaxplan.shell import BatchedExecutor as BatchedExecutor
    from jaxplan.shell import ChildBatch as ChildBatch
    from jaxplan.shell import ChildCompletion as ChildCompletion
    from jaxplan.shell import ChildExecutor as ChildExecutor
    from jaxplan.shell import InlineExecutor as InlineExecutor
    from jaxplan.shell import Run as Run
    from jaxplan.shell import ThreadExecutor as ThreadExecutor
    from jaxplan.shell import effect_id as effect_id
    from jaxplan.sweep.api import run_config as run_config
    from jaxplan.sweep.results.load import load as load
else:

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return import_module(f"jaxplan.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'jaxplan' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"jaxplan.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
