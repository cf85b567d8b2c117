"""`compile`, and the programs that it gives."""

import os
import threading
from collections.abc import Callable, Generator, Mapping
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxplan.compiler.diagnostics import Diagnostic, diagnose
from jaxplan.core.errors import InvalidBindingNode
from jaxplan.core.values import PyTree
from jaxplan.graph import nodes
from jaxplan.graph.builder import Graph
from jaxplan.graph.kernels import KernelRegistry
from jaxplan.graph.semantics.bindings import Bindings, Bound
from jaxplan.lowering.compiled import CompiledGraph
from jaxplan.lowering.shortcuts import MAX_SHORTCUTS, Shortcut
from jaxplan.plan import ExecutionPlan
from jaxplan.shell import ChildExecutor
from jaxplan.shell import run as shell
from jaxplan.shell.context import Event
from jaxplan.shell.streams.output import stream
from jaxplan.shell.walk import walk
from jaxplan.store import Store


def compile(
    graph: Graph, registry: KernelRegistry | None = None, *, plan: ExecutionPlan | None = None
) -> "Program":
    """Turn a graph into a program. XLA compiles it at its first call, and for each new shape.

    Args:
        graph: what to compute. Nodes that are added to it later are no part of the program.
        registry: the kernels that nodes call by name. The default is `KernelRegistry.default()`.
        plan: a plan to run in place of the compiler's, such as one that was edited or read from
            JSON. It gives the order, caps, stop signals, chunk sizes and placements.

    Raises:
        PlanError: if `plan` omits a needed node, names an unknown one, runs a node before its
            inputs, or does not fit the graph in another way.
        GraphError: if the graph differentiates an effect.

    Example:
        >>> import dataclasses
        >>> g = jp.Graph()
        >>> g.output(y=g.loop(lambda v: v / 2, g.input("x"), max_iterations=3).carry)
        >>> program = jp.compile(g)
        >>> float(program(x=8.0)["y"])
        1.0
        >>> one_pass = dataclasses.replace(program.plan, max_iterations=1)
        >>> float(jp.compile(g, plan=one_pass)(x=8.0)["y"])
        4.0
    """
    return Program(graph, registry, plan=plan)


class Program:
    """A compiled graph, as `jp.compile` gives it. Call it with its inputs to get its outputs.

    A program with no effect is an ordinary JAX function, which `jit`, `vmap` and `grad` take.
    It can be pickled if its kernels can, and threads may share it.

    Example:
        >>> g = jp.Graph()
        >>> g.output(y=g.call(jnp.sin, g.input("x")))
        >>> program = jp.compile(g)
        >>> float(jax.grad(lambda x: program(x=x)["y"])(0.0))
        1.0
    """

    def __init__(
        self,
        graph: Graph,
        registry: KernelRegistry | None = None,
        *,
        plan: ExecutionPlan | None = None,
    ) -> None:
        self.__setstate__(CompiledGraph(graph, registry, plan))

    def __getstate__(self) -> CompiledGraph:
        return self.compiled

    def __setstate__(self, compiled: CompiledGraph) -> None:
        self.compiled = compiled
        self._names = [declared.name for declared in self.definition.inputs]
        self._shortcuts: tuple[Shortcut, ...] = ()
        self.__name__ = compiled.graph.name

    @property
    def plan(self) -> ExecutionPlan:
        """The plan that it runs. Its picture shows the regions that are compiled."""
        return self.compiled.plan

    @cached_property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        """Warnings of dead nodes, blocked gradients and large captured constants."""
        return diagnose(self.compiled.source, self.definition)

    @property
    def is_pure(self) -> bool:
        """Whether it has no effect: no step, host or cached kernel, host stream or remote node."""
        return self.compiled.is_pure

    @property
    def definition(self) -> nodes.Definition:
        """The nodes that it runs, as inert data."""
        return self.compiled.definition

    def __fingerprint__(self) -> nodes.Definition:
        return self.definition

    def __repr__(self) -> str:
        outputs = list(self.definition.outputs)
        return f"Program({self.__name__!r}, inputs={self._names}, outputs={outputs})"

    def __call__(self, /, *args: PyTree, **inputs: PyTree) -> dict[str, PyTree]:
        """The outputs by name. Positional arguments are inputs, in the order declared.

        `seed=` takes an integer or a key, for `g.key()`. Its default is 0.
        """
        inputs_by_name = dict(zip(self._names, args, strict=False), **inputs) if args else inputs
        if not args or len(inputs_by_name) == len(args) + len(inputs):
            for shortcut in self._shortcuts:
                if (outputs := shortcut.run(inputs_by_name)) is not None:
                    return outputs
        bound = self.check(self._bindings(args, inputs))
        if not self.is_pure:
            return shell.call(self.compiled, bound)
        prepared, arguments = self.compiled.prepare(bound)
        if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(bound)):
            named = dict(zip(self._names, bound.values.values(), strict=True))
            named |= {} if arguments.seed is None else {"seed": bound.seed}
            shortcut = Shortcut(inputs_by_name, named, prepared, self.definition.outputs)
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
            inputs: the inputs' values by name or by ref, and perhaps `seed`.
            store: a folder for the journal, checkpoints and cached results.
            run_id: names the run in the store. The default is a hash of the inputs and the code.
            answers: replies to an earlier call's `pending` questions, by id.
            on_event: called with each event as it happens, one at a time, from any thread.
            child_executor: runs the batches of `Spawn` and of effectful maps. Inline by default.
            allow_code_change: resume even if the code is not what the run was started with.
            cancel: setting it stops the run, as Ctrl-C does.

        Raises:
            ReplayError: if the stored run was started with other inputs or code.
            StoreError: if the store cannot be used.

        Example:
            >>> def ask(x):
            ...     return x * (yield jp.Suspend("By how much?"))
            >>> g = jp.Graph()
            >>> g.output(y=g.step(ask, g.input("x")))
            >>> program = jp.compile(g)
            >>> [question] = program.run({"x": 2}, store="kept").pending
            >>> int(program.run({"x": 2}, store="kept", answers={question.id: 3}).outputs["y"])
            6
        """
        options = shell.Options(store, run_id, answers, on_event, child_executor, allow_code_change)
        return shell.run(self.compiled, self.check(inputs), options, cancel)

    def stream(self, /, *args: PyTree, **inputs: PyTree) -> Generator[PyTree, None, None]:
        """The chunks of the output of the graph's stream, each as soon as it is ready."""
        return stream(walk, self.compiled, self.check(self._bindings(args, inputs)))

    def lower(self, /, *args: PyTree, **inputs: PyTree) -> jax.stages.Lowered:
        """A pure program's one computation, as JAX's `Lowered`.

        It has no callbacks: faults are among its results.
        A `jax.ShapeDtypeStruct` may stand for an array.
        """
        args, inputs = jax.tree.map(_example, (args, inputs))
        prepared, arguments = self.compiled.prepare(
            self.check(self._bindings(args, inputs)), named=True
        )
        return prepared.executable.function.lower(prepared.data, *arguments)

    def check(self, bindings: Bindings) -> Bound:
        """Raise what is wrong with `bindings`, without running anything."""
        return self.compiled.bind(bindings)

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


def _example(leaf: Any) -> Any:
    is_type = isinstance(leaf, jax.ShapeDtypeStruct)
    return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape) if is_type else leaf
