"""Evaluating a graph with Python control flow."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.compiler.effects import find_effects, resolve_kernels
from jaxplan.compiler.statuses import settle_caps
from jaxplan.core.blindness import is_blind
from jaxplan.core.errors import ChildFailure, HandoffError, KernelExecutionFailed
from jaxplan.core.host import child_seeds, keep_wide, to_host, to_jax_unless_wide
from jaxplan.core.keys import derive_key, salt
from jaxplan.core.requests import Child, Goto, check_depth, child_failed, handoff_number
from jaxplan.core.status import NAN_CHECK_EVERY, Unfinished
from jaxplan.core.values import PyTree, narrow_wide, normalise, split, to_jax
from jaxplan.graph.builder import Graph, definition
from jaxplan.graph.kernels import KernelRegistry
from jaxplan.graph.nodes import (
    Bind,
    Body,
    Branch,
    Call,
    Definition,
    Grad,
    Index,
    Input,
    Key,
    Loop,
    Map,
    Node,
    Remote,
    Step,
    Stream,
)
from jaxplan.graph.results import LoopResult, StreamResult
from jaxplan.graph.semantics import operations, rules
from jaxplan.graph.semantics.bindings import Bindings, Bound, bind
from jaxplan.graph.semantics.derivatives import differentiate
from jaxplan.graph.semantics.sources import is_host_stage, read_source
from jaxplan.graph.template import Template
from jaxplan.graph.walk import ancestors
from jaxplan.reference import streams
from jaxplan.reference.implicit import with_implicit_gradient, with_nan_gradient
from jaxplan.reference.steps import Admitted, as_effect, completed, run_step
from jaxplan.reference.values import pad, reconcile, row, stack, zero_row, zeros


class Executor:
    """The reference executor, which runs a graph one node at a time, with nothing compiled.

    It evaluates every node, needed or not, earliest-made first, with Python control flow. Kernels
    see concrete arrays, so `print` and breakpoints work in them, and `jax.grad` and `jax.jvp` work
    around it. It never looks at an arm that is not taken, so it does not check that a branch's arms
    agree in type. A step's requests run one at a time, with no journal and no timeouts.

    Args:
        registry: where kernels that are given by name are found. The default has the built-in ones.

    Example:
        >>> g = jp.Graph()
        >>> g.output(y=g.loop(lambda x: 2 * x, g.input("x"), max_iterations=3).carry)
        >>> print(jp.Executor().execute(g, {"x": 1.0})["y"])
        8.0
    """

    def __init__(self, registry: KernelRegistry | None = None) -> None:
        self.registry = KernelRegistry.default() if registry is None else registry

    def execute(self, graph: Graph, bindings: Bindings = ()) -> dict[str, Any]:
        """Run a graph, and give its outputs by name.

        The bindings are checked before any work, as a compiled program checks them: first for
        duplicates, then one by one, and last for missing inputs.

        Args:
            graph: the graph to run.
            bindings: its inputs and `seed`, as a mapping or a list of `(name or ref, value)` pairs.

        Raises:
            DuplicateBinding: one input has two values.
            InvalidBindingNode: a name or ref is not in the graph.
            BindingToNonInputNode: a name or ref is a node that the graph computes.
            InputShapeMismatch: a value has the wrong shape, or does not fit its input's dtype.
            MissingInput: an input with no default has no value, even if nothing uses it.
            KernelNotFound: a kernel's name is not in the registry.
            KernelExecutionFailed: a kernel raised the exception that is its `__cause__`.
        """
        source = resolve_kernels(definition(graph), self.registry)
        return _execute(self.registry, source, bind(graph, source, bindings), 0)


def execute_definition(source: Definition, inputs: Mapping[str, PyTree]) -> dict[str, PyTree]:
    """Run nodes that no graph holds, such as a rewritten copy of a program's."""
    bound = bind(Graph(source.name), source, inputs)
    return _execute(KernelRegistry.default(), source, bound, 0)


def _execute(
    registry: KernelRegistry, source: Definition, bound: Bound, depth: int
) -> dict[str, Any]:
    effectful = find_effects(source)
    source = settle_caps(source, effectful)
    values = bound.values | {
        d.id: normalise(bound.values[d.id]) for d in source.inputs if not d.host
    }
    evaluator = _Evaluator(registry, effectful, source.inputs, bound.seed, values, depth)
    outputs = zip(source.outputs, evaluator.run(source.body), strict=True)
    return {name: normalise(value, f"output {name!r}", name) for name, value in outputs}


class _Turn(NamedTuple):
    """One pass of a loop, or one row of a map. It prints as a part of an error's message."""

    node: Loop | Map
    number: int

    def __str__(self) -> str:
        unit = "pass" if isinstance(self.node, Loop) else "row"
        return f" in {unit} {self.number} of {self.node.id!r}"


class _Pass(NamedTuple):
    """What one pass of a loop did. The carries are in the types that the body gives."""

    before: PyTree
    after: PyTree
    until: Any
    record: PyTree
    verdict: list[jax.Array]
    """The status that the body gave, in a list that is empty if it gives none."""


@dataclass(frozen=True)
class _Evaluator:
    """Where evaluation stands. Ids are unique, so one dict holds the values of every scope."""

    registry: KernelRegistry
    effectful: frozenset[str]
    inputs: tuple[Input, ...]
    seed: Any
    values: dict[str, Any]
    depth: int
    """The number of children that this is in."""
    position: tuple[_Turn, ...] = ()
    types_only: bool = False
    """Values are abstract: a loop or a map takes one turn, and a branch its first arm."""
    on_host: bool = True
    """No pure node encloses this, so 64-bit values pass between pieces of host code unchanged."""

    def at(self, node: Loop | Map, number: int) -> "_Evaluator":
        return replace(self, position=(*self.position, _Turn(node, number)))

    @property
    def place(self) -> str:
        return ",".join(map(str, reversed(self.position)))

    def run(self, body: Body, *operands: Any) -> list[Any]:
        for param, operand in zip(body.params, operands, strict=True):
            self.values.update(param.match(operand))
        for node in body.nodes:
            evaluator = self if node.id in self.effectful else replace(self, on_host=False)
            if isinstance(node, Stream):
                self.values[node.id] = evaluator.stream(node)
            else:
                self.values[node.id] = evaluator.evaluate(node, evaluator.arguments(node))
        return [self.carried(result) for result in body.results]

    def arguments(self, node: Node) -> list[Any]:
        if isinstance(node, Step) or (
            isinstance(node, Call) and self.registry.resolve(node.kernel, node.id).host
        ):
            return [arg.fill_wide(self.values) for arg in node.args]
        if node.bodies:
            # A ref may give a Python number (`x.ndim`), which is data wherever no kernel takes it.
            return [self.carried(arg) for arg in node.args]
        args = [arg.fill(self.values, to_jax) for arg in node.args]
        return narrow_wide(args, f"an argument of node {node.id!r}", node.id)

    def carried(self, template: Template) -> PyTree:
        """A value on its way into or out of a body."""
        if self.on_host:
            return keep_wide(template.fill(self.values, to_jax_unless_wide))
        return normalise(template.fill(self.values, to_jax))

    def evaluate(self, node: Node, args: Sequence[Any]) -> PyTree:
        match node:
            case Call():
                return self.call(node, *args)
            case Index():
                return self.index(node, *args)
            case Bind():
                return operations.check_inputs(node, *args)
            case Key():
                seed = self.seed if args[0] is None else args[0]
                return derive_key(seed, salt(node.id), [place.number for place in self.position])
            case Grad():
                return differentiate(node, lambda x: (self.run(node.body, x)[0], None), *args)[0]
            case Branch():
                return self.branch(node, *args)
            case Map():
                return self.map(node, *args)
            case Loop():
                return self.loop(node, *args)
            case Step():
                return self.step(node, *args)
            case Remote():
                return normalise(self.run(node.body, *normalise(args))[0])
        raise NotImplementedError(type(node))

    def index(self, node: Index, operand: PyTree, arrays: Sequence[Any]) -> PyTree:
        result = operations.take(node, operand, arrays, node.index)
        for is_outside, entry, size in operations.outside(operand, arrays, node.index):
            if not isinstance(is_outside, jax.core.Tracer) and is_outside:
                raise rules.outside_axis(node.id, int(entry), size, self.place)
        return result

    def call(self, node: Call, args: Any, kwargs: Any) -> PyTree:
        kernel = self.registry.resolve(node.kernel, node.id)
        if not kernel.host:
            return operations.call_kernel(node.id, kernel, args, kwargs)
        with operations.blame(node.id, f"kernel {kernel.name!r}"), as_effect():
            args, kwargs = to_host(operations.stop_gradient((args, kwargs)))
            return keep_wide(completed(kernel.fn(*args, **kwargs)), "its result")

    def step(self, node: Step, args: Any) -> PyTree:
        result = run_step(node, args, partial(self.admit, node.id))
        with operations.blame(node.id, "what its step returned"):
            value = keep_wide(result.value if isinstance(result, Goto) else result)
        if isinstance(result, Goto):
            labels = [str(body.label) for body in node.bodies]
            (value,) = self.run(node.bodies[handoff_number(node.id, labels, result)], value)
        return value

    def admit(self, step: str, child: Child, turn: int, index: int, ordinal: int) -> Admitted:
        """Check a child's inputs, and give the names of its outputs with what computes them."""
        check_depth(step, self.depth)
        graph, registry = child.graph, self.registry
        if compiled := getattr(graph, "compiled", None):  # It is a `Program`.
            graph, registry = compiled.graph, compiled.registry
        source = resolve_kernels(compiled.source if compiled else definition(graph), registry)
        position = (*(place.number for place in self.position), turn, index)
        seed = child_seeds(self.seed, step, position)(ordinal)
        bound = bind(graph, source, {"seed": seed} | child.inputs)
        return Admitted(source.outputs, partial(_execute, registry, source, bound, self.depth + 1))

    def stream(self, node: Stream) -> StreamResult:
        if node.host:
            chunks = list(read_source(node, self.inputs, self.values))
        else:
            chunks = streams.cut(node, normalise(node.args[0].fill(self.values, to_jax)))
        states = [
            self.carried(init) if is_host_stage(node, i) else normalise(self.carried(init))
            for i, init in enumerate(node.args[1:])
        ]
        is_pure = self.effectful.isdisjoint(body.nodes[0].id for body in node.bodies)
        return streams.stream(node, chunks, states, self.run, is_pure)

    def branch(self, node: Branch, selector: Any, operand: PyTree) -> PyTree:
        rules.check_selector(node, selector := normalise(selector))
        arm = node.bodies[0] if self.types_only else self.choose(node, selector)
        return self.run(arm, operand)[0]

    def choose(self, node: Branch, selector: Any) -> Body:
        arms: dict[int | str, Body] = dict(zip(node.labels, node.bodies, strict=True))
        arms.update(enumerate(arm for arm in node.bodies if arm.label != "default"))
        if not isinstance(selector, str):
            selector = str(bool(selector)).lower() if selector.dtype == bool else int(selector)
        if selector not in arms and "default" not in arms:
            raise rules.no_arm(node.id, node.labels, selector, self.place)
        return arms[selector if selector in arms else "default"]

    def map(self, node: Map, xs: PyTree) -> PyTree:
        count = rules.row_count(node.id, xs, "xs")
        if count == 0 or self.types_only:
            if node.id in self.effectful:
                return _untyped_rows(node.body.results[0])
            result = self.zeros(node, lambda evaluator: evaluator.run(node.body, zero_row(xs))[0])
            return pad(stack(node.id, [result]), count)
        rows: list[Any] = []
        try:
            for i in range(count):
                rows += self.at(node, i).run(node.body, row(xs, i))
        except (ChildFailure, HandoffError, KernelExecutionFailed) as error:
            if node.id in self.effectful:  # Its rows are children.
                raise child_failed(node.id, len(rows), error) from error
            raise
        return stack(node.id, rows)

    def loop(self, node: Loop, init: PyTree, over: PyTree) -> LoopResult:
        limit = rules.pass_limit(node, over)
        if limit == 0 or self.types_only:
            return self.loop_without_passes(node, init, over, limit)
        carry, passes, fired, records = init, 0, False, []
        while not fired and passes != limit:
            last = self.at(node, passes)
            _, carry, until, record, verdict = last.take_pass(node, carry, row(over, passes))
            if passes % node.record_every == 0:
                records.append(record)
            passes += 1
            fired = node.has_until and bool(until)
            if node.has_until and passes % NAN_CHECK_EVERY == 0:
                has_turned = rules.has_turned_nan(init, carry)
                if limit is None and (has_turned or last.compared_nan(node)):
                    break  # With no cap, either sign of NaN stops it, so that it cannot hang.
                if has_turned and last.compared_nan(node):
                    break
        has_nan = rules.has_turned_nan(init, carry) or last.compared_nan(node)
        status, unfinished = rules.ending(node, fired, has_nan, *verdict)
        history = stack(node.id, records)
        if node.gradient == "implicit" and node.id not in self.effectful:
            start = None if node.may_not_finish else init
            carry = with_implicit_gradient(
                lambda x: last.take_pass(node, x, None).after, carry, start
            )
            carry, history = (
                with_nan_gradient(carry) if unfinished else carry,
                with_nan_gradient(history),
            )
        return self.finish(node, carry, passes, history, limit, status, unfinished)

    def compared_nan(self, node: Loop) -> bool:
        """Whether the `until` of the pass that was just taken came from comparing a NaN."""

        def gives_flags(inner: Node) -> bool:
            leaves = split(self.values[inner.id])[0]
            is_plain = isinstance(inner, Call | Index | Map) and inner.id not in self.effectful
            return is_plain and any(x.dtype == bool for x in leaves)

        until = node.body.results[1]
        body = Body((), tuple(ancestors(node.body, until, gives_flags)), (until,))
        if not (node.has_until and body.nodes):
            return False
        evaluator = replace(self, values=dict(self.values))
        try:
            return bool(is_blind(lambda: evaluator.run(body)[0]))
        except (KernelExecutionFailed, jax.errors.JAXTypeError):  # It needs concrete values.
            return False

    def take_pass(self, node: Loop, carry: PyTree, over_row: PyTree) -> _Pass:
        """Run the body once, or again if it changed the type of the carry."""
        in_shell = node.id in self.effectful
        while True:
            after, until, record, *verdict = self.run(node.body, carry, over_row)
            if node.has_until:
                rules.check_until(node, until)
            if node.has_verdict:
                rules.check_verdict(node, *verdict)
            carry, after, retyped = reconcile(node, carry, after, may_reshape=in_shell)
            # A compiled loop has one type from its first pass on, so that pass is taken again.
            if in_shell or not retyped:
                return _Pass(carry, after, until, record, verdict)

    def loop_without_passes(
        self, node: Loop, carry: PyTree, over: PyTree, limit: int | None
    ) -> LoopResult:
        ended = rules.ending(node, self.types_only, False)
        if node.id in self.effectful:
            return self.finish(node, carry, 0, _untyped_rows(node.body.results[2]), limit, *ended)
        typed = self.zeros(node, lambda evaluator: evaluator.take_pass(node, carry, zero_row(over)))
        carry, _, _ = reconcile(node, carry, typed.before, may_reshape=False)
        return self.finish(node, carry, 0, pad(stack(node.id, [typed.record]), 0), limit, *ended)

    def finish(
        self,
        node: Loop,
        carry: PyTree,
        passes: int,
        records: PyTree,
        limit: int | None,
        status: Any,
        unfinished: Any,
    ) -> LoopResult:
        """A loop's result, after doing what its `on_cap` says if it is unfinished."""
        history = mask = None
        if node.has_record and limit is not None:
            length = rules.history_length(node, limit)
            history = pad(records, length)
            mask = jnp.asarray(np.arange(length) < rules.history_length(node, passes))
        if unfinished and node.on_cap == "raise":
            raise rules.unfinished(node.id, int(unfinished), passes, self.place)
        if unfinished and node.on_cap == "nan":
            carry, history = rules.spoilt((carry, history), True)
        if unfinished:
            rules.warn_of([Unfinished(node.id, warns=node.on_cap == "warn")])
        return LoopResult(carry, jnp.int32(passes), jnp.int32(status), history, mask)

    def zeros(self, node: Loop | Map, fn: Callable[["_Evaluator"], Any]) -> PyTree:
        """Zeros of the types that `fn` gives, in a turn of `node` that is never taken."""
        evaluator = replace(self.at(node, 0), types_only=True)
        return zeros(eqx.filter_eval_shape(lambda: fn(evaluator)))


def _untyped_rows(result: Template) -> PyTree:
    """No rows of a result whose type only an effect could tell."""
    return result.treedef.unflatten([jnp.zeros(0) for _ in result.leaves])
