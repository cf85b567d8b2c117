"""Evaluating a graph with Python control flow."""

from collections.abc import Callable, Sequence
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
from jaxplan.core.values import narrow_wide, normalise, split, to_jax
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
from jaxplan.graph.results import LoopResult
from jaxplan.graph.semantics import operations, rules
from jaxplan.graph.semantics.bindings import Bindings, Bound, bind
from jaxplan.graph.semantics.derivatives import differentiate
from jaxplan.graph.semantics.sources import is_host_stage, read_source
from jaxplan.graph.template import Template
from jaxplan.graph.walk import ancestors
from jaxplan.reference import streams
from jaxplan.reference.carry import reconcile
from jaxplan.reference.implicit import with_implicit_gradient, with_nan_gradient
from jaxplan.reference.rows import pad, row, stack, zero_row
from jaxplan.reference.steps import as_effect, completed, run_step


class Executor:
    """Runs a graph one node at a time, earliest-made first, with nothing compiled or dropped.

    Kernels see concrete arrays, so `print` and breakpoints work in them. So do `jax.grad` and
    `jax.jvp` around `execute`.
    """

    def __init__(self, registry: KernelRegistry | None = None) -> None:
        self.registry = KernelRegistry.default() if registry is None else registry

    def execute(self, graph: Graph, bindings: Bindings = ()) -> dict[str, Any]:
        """The graph's outputs. `bindings` is a mapping, or a list of `(name or ref, value)`."""
        written = resolve_kernels(definition(graph), self.registry)
        return _execute(self.registry, written, bind(graph, written, bindings), 0)


def _execute(
    registry: KernelRegistry, written: Definition, bound: Bound, depth: int
) -> dict[str, Any]:
    effectful = find_effects(written)
    written = settle_caps(written, effectful)
    values = bound.values | {
        d.id: normalise(bound.values[d.id]) for d in written.inputs if not d.host
    }
    frame = _Frame(registry, effectful, written.inputs, bound.seed, values, depth)
    outputs = zip(written.outputs, frame.run(written.body), strict=True)
    return {name: normalise(value, f"output {name!r}", name) for name, value in outputs}


class _Place(NamedTuple):
    node: Loop | Map
    number: int

    def __str__(self) -> str:
        unit = "pass" if isinstance(self.node, Loop) else "row"
        return f" in {unit} {self.number} of {self.node.id!r}"


@dataclass(frozen=True)
class _Frame:
    """Where evaluation stands. Ids are unique, so one dict holds the values of every scope."""

    registry: KernelRegistry
    effectful: frozenset[str]
    inputs: tuple[Input, ...]
    seed: Any
    values: dict[str, Any]
    depth: int
    """The number of children that this is in."""
    position: tuple[_Place, ...] = ()
    types_only: bool = False
    """Values are abstract: a loop or a map takes one turn, and a branch its first arm."""
    on_host: bool = True
    """No pure node encloses this, so 64-bit values pass between pieces of host code unchanged."""

    def at(self, node: Loop | Map, number: int) -> "_Frame":
        return replace(self, position=(*self.position, _Place(node, number)))

    @property
    def place(self) -> str:
        return ",".join(map(str, reversed(self.position)))

    def run(self, body: Body, *operands: Any) -> list[Any]:
        for param, operand in zip(body.params, operands, strict=True):
            self.values.update(param.match(operand))
        for node in body.nodes:
            frame = self if node.id in self.effectful else replace(self, on_host=False)
            if isinstance(node, Stream):
                self.values[node.id] = frame.stream(node)
            else:
                self.values[node.id] = frame.evaluate(node, frame.arguments(node))
        return [self.held(result) for result in body.results]

    def arguments(self, node: Node) -> list[Any]:
        if isinstance(node, Step) or (
            isinstance(node, Call) and self.registry.resolve(node.kernel, node.id).host
        ):
            return [arg.fill_wide(self.values) for arg in node.args]
        if node.bodies:
            # A ref may give a Python number (`x.ndim`), which is data wherever no kernel takes it.
            return [self.held(arg) for arg in node.args]
        args = [arg.fill(self.values, to_jax) for arg in node.args]
        return narrow_wide(args, f"an argument of node {node.id!r}", node.id)

    def held(self, template: Template) -> Any:
        """A value on its way into or out of a body."""
        if self.on_host:
            return keep_wide(template.fill(self.values, to_jax_unless_wide))
        return normalise(template.fill(self.values, to_jax))

    def evaluate(self, node: Node, args: Sequence[Any]) -> Any:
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

    def index(self, node: Index, operand: Any, arrays: Sequence[Any]) -> Any:
        result = operations.take(node, operand, arrays, node.index)
        for is_outside, entry, size in operations.outside(operand, arrays, node.index):
            if not isinstance(is_outside, jax.core.Tracer) and is_outside:
                raise rules.outside_axis(node.id, int(entry), size, self.place)
        return result

    def call(self, node: Call, args: Any, kwargs: Any) -> Any:
        kernel = self.registry.resolve(node.kernel, node.id)
        if not kernel.host:
            return operations.call_kernel(node.id, kernel, args, kwargs)
        with operations.blame(node.id, f"kernel {kernel.name!r}"), as_effect():
            args, kwargs = to_host(operations.stop_gradient((args, kwargs)))
            return keep_wide(completed(kernel.fn(*args, **kwargs)), "its result")

    def step(self, node: Step, args: Any) -> Any:
        result = run_step(node, args, partial(self.admit, node.id))
        with operations.blame(node.id, "what its step returned"):
            value = keep_wide(result.value if isinstance(result, Goto) else result)
        if isinstance(result, Goto):
            labels = [str(body.label) for body in node.bodies]
            (value,) = self.run(node.bodies[handoff_number(node.id, labels, result)], value)
        return value

    def admit(self, step: str, child: Child, turn: int, index: int, ordinal: int) -> Any:
        check_depth(step, self.depth)
        graph, registry = child.graph, self.registry
        if script := getattr(graph, "_script", None):
            graph, registry = script.graph, script.registry
        written = resolve_kernels(script.source if script else definition(graph), registry)
        position = (*(place.number for place in self.position), turn, index)
        seed = child_seeds(self.seed, step, position)(ordinal)
        bound = bind(graph, written, {"seed": seed} | child.inputs)
        return written.outputs, partial(_execute, registry, written, bound, self.depth + 1)

    def stream(self, node: Stream) -> Any:
        if node.host:
            chunks = list(read_source(node, self.inputs, self.values))
        else:
            chunks = streams.cut(node, normalise(node.args[0].fill(self.values, to_jax)))
        states = [
            self.held(init) if is_host_stage(node, i) else normalise(self.held(init))
            for i, init in enumerate(node.args[1:])
        ]
        is_pure = self.effectful.isdisjoint(body.nodes[0].id for body in node.bodies)
        return streams.stream(node, chunks, states, self.run, is_pure)

    def branch(self, node: Branch, selector: Any, operand: Any) -> Any:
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

    def map(self, node: Map, xs: Any) -> Any:
        count = rules.row_count(node.id, xs, "xs")
        if count == 0 or self.types_only:
            if node.id in self.effectful:
                return _untyped_rows(node.body.results[0])
            result = self.zeros(node, lambda frame: frame.run(node.body, zero_row(xs))[0])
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

    def loop(self, node: Loop, init: Any, over: Any) -> LoopResult:
        limit = rules.pass_limit(node, over)
        if limit == 0 or self.types_only:
            return self.loop_without_passes(node, init, over, limit)
        carry, passes, fired, records = init, 0, False, []
        while not fired and passes != limit:
            last = self.at(node, passes)
            _, carry, until, record, *verdict = last.take_pass(node, carry, row(over, passes))
            if passes % node.record_every == 0:
                records.append(record)
            passes += 1
            fired = node.has_until and bool(until)
            if node.has_until and passes % NAN_CHECK_EVERY == 0:
                has_turned = rules.has_turned_nan(init, carry)
                if limit is None and (has_turned or last.is_blind(node)):
                    break
                if has_turned and last.is_blind(node):
                    break
        has_nan = rules.has_turned_nan(init, carry) or last.is_blind(node)
        status, why = rules.ending(node, fired, has_nan, *verdict)
        history = stack(node.id, records)
        if node.gradient == "implicit" and node.id not in self.effectful:
            start = None if node.may_not_finish else init
            carry = with_implicit_gradient(lambda x: last.take_pass(node, x, None)[1], carry, start)
            carry, history = with_nan_gradient(carry) if why else carry, with_nan_gradient(history)
        return self.finish(node, carry, passes, history, limit, status, why)

    def is_blind(self, node: Loop) -> bool:
        """Whether the `until` of the pass that was just taken came from comparing a NaN."""

        def gives_flags(inner: Node) -> bool:
            leaves = split(self.values[inner.id])[0]
            is_plain = isinstance(inner, Call | Index | Map) and inner.id not in self.effectful
            return is_plain and any(x.dtype == bool for x in leaves)

        until = node.body.results[1]
        body = Body((), tuple(ancestors(node.body, until, gives_flags)), (until,))
        if not (node.has_until and body.nodes):
            return False
        frame = replace(self, values=dict(self.values))
        try:
            return bool(is_blind(lambda: frame.run(body)[0]))
        except (KernelExecutionFailed, jax.errors.JAXTypeError):  # It needs concrete values.
            return False

    def take_pass(self, node: Loop, carry: Any, given: Any) -> tuple[Any, ...]:
        """The carry before and after one pass, in the types that the body gives, and the rest."""
        in_shell = node.id in self.effectful
        while True:
            after, until, record, *verdict = self.run(node.body, carry, given)
            if node.has_until:
                rules.check_until(node, until)
            if node.has_verdict:
                rules.check_verdict(node, *verdict)
            carry, after, retyped = reconcile(node, carry, after, may_reshape=in_shell)
            # A compiled loop has one type from its first pass on, so that pass is taken again.
            if in_shell or not retyped:
                return carry, after, until, record, *verdict

    def loop_without_passes(
        self, node: Loop, carry: Any, over: Any, limit: int | None
    ) -> LoopResult:
        ended = rules.ending(node, self.types_only, False)
        if node.id in self.effectful:
            return self.finish(node, carry, 0, _untyped_rows(node.body.results[2]), limit, *ended)
        typed, _, _, record, *_ = self.zeros(
            node, lambda frame: frame.take_pass(node, carry, zero_row(over))
        )
        carry, _, _ = reconcile(node, carry, typed, may_reshape=False)
        return self.finish(node, carry, 0, pad(stack(node.id, [record]), 0), limit, *ended)

    def finish(
        self,
        node: Loop,
        carry: Any,
        passes: int,
        records: Any,
        limit: int | None,
        status: Any,
        why: Any,
    ) -> LoopResult:
        history = mask = None
        if node.has_record and limit is not None:
            length = rules.history_length(node, limit)
            history = pad(records, length)
            mask = jnp.asarray(np.arange(length) < rules.history_length(node, passes))
        if why and node.on_cap == "raise":
            raise rules.unfinished(node.id, int(why), passes, self.place)
        if why and node.on_cap == "nan":
            carry, history = rules.spoilt((carry, history), True)
        if why:
            rules.warn_of([Unfinished(node.id, warns=node.on_cap == "warn")])
        return LoopResult(carry, jnp.int32(passes), jnp.int32(status), history, mask)

    def zeros(self, node: Loop | Map, fn: Callable[["_Frame"], Any]) -> Any:
        """Zeros of the types that `fn` gives, in a turn of `node` that is never taken."""
        frame = replace(self.at(node, 0), types_only=True)
        found = eqx.filter_eval_shape(lambda: fn(frame))
        return jax.tree.map(
            lambda x: jnp.zeros(x.shape, x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else x,
            found,
        )


def _untyped_rows(result: Template) -> Any:
    """No rows of a result whose type only an effect could tell."""
    return result.treedef.unflatten([jnp.zeros(0) for _ in result.leaves])
