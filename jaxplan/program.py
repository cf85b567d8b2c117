"""`compile`, and the programs that it gives."""

import os
import threading
from collections.abc import Callable, Generator, Mapping
from typing import Any

import jax
import numpy as np

from jaxplan.compiler import Diagnostic
from jaxplan.core.errors import InvalidBindingNode
from jaxplan.graph import nodes
from jaxplan.graph.builder import Graph
from jaxplan.graph.kernels import KernelRegistry
from jaxplan.graph.semantics.bindings import Bindings, Bound
from jaxplan.lowering.region import Arguments, Prepared
from jaxplan.lowering.shortcuts import MAX_SHORTCUTS, Shortcut
from jaxplan.plan import ExecutionPlan
from jaxplan.shell import ChildExecutor
from jaxplan.shell import run as shell
from jaxplan.shell.context import Event
from jaxplan.shell.script import CompiledGraph
from jaxplan.shell.streams.output import stream
from jaxplan.store import Store


def compile(graph: Graph, registry: KernelRegistry | None = None) -> "Program":
    """Plan `graph`. XLA compiles it when it is first called, and again for each new shape."""
    return Program(graph, registry)


class Program:
    """A compiled graph. If it is pure, it is an ordinary JAX function of its inputs."""

    def __init__(self, graph: Graph, registry: KernelRegistry | None = None) -> None:
        self.__setstate__(CompiledGraph(graph, registry))

    def __getstate__(self) -> CompiledGraph:
        """A pickle or a copy has no executables."""
        return self._script

    def __setstate__(self, script: CompiledGraph) -> None:
        self._script, self._compiled = script, script.compiled
        self._names = [declared.name for declared in self.definition.inputs]
        self._shortcuts: tuple[Shortcut, ...] = ()
        self.__name__ = script.graph.name

    @property
    def plan(self) -> ExecutionPlan:
        return self._compiled.plan

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        """Warnings of dead nodes, blocked gradients and large captured constants."""
        return self._compiled.diagnostics

    @property
    def is_pure(self) -> bool:
        return self._compiled.is_pure

    @property
    def definition(self) -> nodes.Definition:
        """The nodes that it runs."""
        return self._compiled.definition

    def __fingerprint__(self) -> nodes.Definition:
        return self.definition

    def __repr__(self) -> str:
        outputs = list(self.definition.outputs)
        return f"Program({self.__name__!r}, inputs={self._names}, outputs={outputs})"

    def __call__(self, /, *args: Any, **inputs: Any) -> dict[str, Any]:
        """The outputs by name. Positional arguments are inputs, in the order declared."""
        given = dict(zip(self._names, args, strict=False), **inputs) if args else inputs
        if not args or len(given) == len(args) + len(inputs):
            for shortcut in self._shortcuts:
                if (outputs := shortcut.run(given)) is not None:
                    return outputs
        bound = self.check(self._bindings(args, inputs))
        if self._compiled.effectful:
            return shell.call(self._script, bound)
        region = self._script.region(reports_caps=False)
        prepared, arguments = region.prepare(list(bound.values.values()), bound.seed)
        if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(bound)):
            named = dict(zip(self._names, bound.values.values(), strict=True))
            named |= {} if arguments.seed is None else {"seed": bound.seed}
            shortcut = Shortcut(given, named, prepared, self.definition.outputs)
            if shortcut.is_possible:
                self._shortcuts = (shortcut, *self._shortcuts[: MAX_SHORTCUTS - 1])
        results = prepared.checked(*prepared.run(arguments))
        return dict(zip(self.definition.outputs, results, strict=True))

    def run(
        self,
        inputs: Bindings = (),
        store: str | os.PathLike[str] | Store | None = None,
        run_id: str | None = None,
        *,
        answers: Mapping[str, Any] | None = None,
        on_event: Callable[[Event], object] | None = None,
        child_executor: ChildExecutor | None = None,
        allow_code_change: bool = False,
        cancel: threading.Event | None = None,
    ) -> shell.Run:
        """Run to the end, to a question, or until stopped. With a store, the same call resumes.

        Args:
            store: a folder for the journal, checkpoints and cached results.
            run_id: names the run in the store. The default is a hash of the inputs and the code.
            answers: replies to an earlier call's `pending` questions, by id.
            on_event: called with each event as it happens, one at a time, from any thread.
            child_executor: runs the batches of `Spawn` and of effectful maps. Inline by default.
            allow_code_change: resume even if the code is not what the run was started with.
            cancel: setting it stops the run, as Ctrl-C does.
        """
        options = shell.Options(store, run_id, answers, on_event, child_executor, allow_code_change)
        return shell.run(self._script, self.check(inputs), options, cancel)

    def stream(self, /, *args: Any, **inputs: Any) -> Generator[Any, None, None]:
        """The chunks of the output of the graph's stream, each as soon as it is ready."""
        return stream(self._script, self.check(self._bindings(args, inputs)))

    def lower(self, /, *args: Any, **inputs: Any) -> jax.stages.Lowered:
        """The program's one computation. It has no callbacks: faults are among its results.

        A `jax.ShapeDtypeStruct` may stand for an array.
        """
        args, inputs = jax.tree.map(_example, (args, inputs))
        prepared, arguments = self._prepare(self._bindings(args, inputs), named=True)
        return prepared.executable.function.lower(prepared.data, *arguments)

    def check(self, bindings: Bindings) -> Bound:
        """Raise what is wrong with `bindings`, without running anything."""
        return self._script.bind(bindings)

    def _bindings(self, args: tuple[Any, ...], inputs: Mapping[str, Any]) -> Bindings:
        names = self._names
        if len(args) > len(names):
            raise InvalidBindingNode(
                f"graph {self.__name__!r} has the inputs {names}, but got {len(args)} values.",
                "Pass inputs by name.",
            )
        if len(args) == 1 and not inputs and self._is_dict_of_inputs(args[0]):
            raise InvalidBindingNode(
                f"graph {self.__name__!r} takes its inputs as keywords, but got a dict of them.",
                "Write program(**inputs), or program.run(inputs).",
            )
        return [*zip(names, args, strict=False), *inputs.items()]

    def _is_dict_of_inputs(self, value: Any) -> bool:
        """Only an input with a shape is sure not to be a dict."""
        first = self.definition.inputs[0]
        return first.shape is not None and isinstance(value, dict) and first.name in value

    def _prepare(
        self, bindings: Bindings, named: bool = False, reports_caps: bool = False
    ) -> tuple[Prepared, Arguments]:
        values, seed = self.check(bindings)
        if not self.is_pure:
            raise shell.not_transformable(self._script)
        return self._script.region(reports_caps).prepare(list(values.values()), seed, named=named)


def _example(leaf: Any) -> Any:
    is_type = isinstance(leaf, jax.ShapeDtypeStruct)
    return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape) if is_type else leaf
