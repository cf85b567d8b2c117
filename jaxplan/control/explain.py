"""Telling users how each of their loops will run, and why."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.extend import core

from jaxplan.control import backends
from jaxplan.control.calls import PullCall
from jaxplan.control.iteration import Iteration
from jaxplan.control.loop import loop_p, pull_p
from jaxplan.control.rewriting.obstacles import reason_on
from jaxplan.control.tracing.primitive import (
    EXPANSIONS,
    Target,
    default_target,
    expansion,
    without_dead_code,
)
from jaxplan.control.tracing.staging import (
    Arrays,
    Mask,
    Staged,
    equations,
    scatter,
    select,
    type_of,
)
from jaxplan.core.values import PyTree, flatten, split

_PLAIN_LOOPS = {"while": "lax.while_loop", "scan": "lax.scan"}
_NOT_ENTERED = ("shard_map", "custom_vmap_call")
_NOT_REACHED = "it is JAX's own loop, which jp.accelerate has not reached"


class LoopReport(NamedTuple):
    """How one loop will run, and why."""

    name: str
    backend: str
    """`"native"` or `"xla"`."""
    reason: str


class Explanation(list[LoopReport]):
    """A list with a record for each loop, which prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "There are no loops."
        rows = [("loop", "backend", "reason"), *self]
        width = max(len(row[0]) for row in rows)
        return "\n".join(f"{name:{width}}  {backend:7}  {reason}" for name, backend, reason in rows)


def explain(fn: Callable[..., PyTree], *args: PyTree, **kwargs: PyTree) -> Explanation:
    """Say whether each loop of a function will run as a native kernel or in XLA, and why.

    The function is traced, and not run. The answer is for JAX's default device, and for the
    `jp.backend` that is in force. A loop's pullback counts with the loop, so explain the function
    that you will call, with its `vmap` and `grad` around it.

    Args:
        fn: a compiled graph, or any JAX function, such as `jax.vmap` or `jax.grad` of one.
        *args, **kwargs: what it would be called with. Arrays and numbers are traced, and a
            `jax.ShapeDtypeStruct` may stand for an array.

    Returns:
        A list with a record for each outermost loop, and for each loop inside one that goes to
        XLA. A record has `name`, `backend` (`"native"` or `"xla"`) and `reason`. The list prints
        as a table. A loop that `jp.accelerate` has not reached is listed too, as XLA's.

    Raises:
        Exception: whatever `fn` raises when it is traced with such arguments.

    Example:
        >>> def halved(x):
        ...     return jax.lax.while_loop(lambda x: x > 1, lambda x: x / 2, x)
        >>> jp.explain(halved, 3.0)
        loop            backend  reason
        lax.while_loop  xla      it is JAX's own loop, which jp.accelerate has not reached
        >>> with jp.backend("xla"):
        ...     (loop,) = jp.explain(jax.vmap(jp.accelerate(halved)), jnp.ones(8))
        >>> loop.name, loop.backend, loop.reason
        ('while in halved', 'xla', 'kernels are turned off')
    """
    leaves, structure = flatten((args, kwargs))
    is_traced = tuple(isinstance(x, jax.ShapeDtypeStruct) or bool(split(x)[0]) for x in leaves)

    def traced(*arrays: jax.Array) -> Arrays:
        positional, named = structure.unflatten(scatter(arrays, is_traced, leaves))
        return split(fn(*positional, **named))[0]

    closed = jax.make_jaxpr(traced)(*select(leaves, is_traced))
    forms: dict[Any, list[tuple[bool, LoopReport]]] = {}
    for origin, is_pull, report in _loops(closed, default_target()):
        forms.setdefault(origin, []).append((is_pull, report))
    return Explanation(map(_merged, forms.values()))


def _merged(entries: list[tuple[bool, LoopReport]]) -> LoopReport:
    """One record for all the forms of a loop. It is native only if each of them is."""
    has_pullback = any(is_pull for is_pull, _ in entries)
    for is_pull, report in entries:
        if report.backend == "xla":
            is_partial = is_pull and entries[0][1].backend == "native"
            prefix = "its passes are a kernel, but in reverse mode " * is_partial
            return report._replace(reason=prefix + report.reason)
    report = entries[0][1]
    return report._replace(reason=report.reason + "; one more for its pullback" * has_pullback)


def _loops(
    function: Any, where: Target, is_live: bool = False, around: str | None = None
) -> Iterator[tuple[Any, bool, LoopReport]]:
    """Each form of each loop: what it came from, whether it is a pullback, and its record.

    `around` says why the equation that holds the function was left to JAX, if it was.
    """
    jaxpr = getattr(function, "jaxpr", function) if is_live else without_dead_code(function)[0]
    for eqn in jaxpr.eqns:
        types = [type_of(v.aval) for v in eqn.invars if hasattr(v.aval, "shape")]
        if eqn.primitive in (loop_p, pull_p):
            call = eqn.params["call"]
            iteration, is_pull = call.iteration, isinstance(call, PullCall)
            choice = backends.choose(call, types, where._replace(used=eqn.params.get("used")))
            if isinstance(choice, str):
                yield iteration.origin, is_pull, LoopReport(iteration.name, "xla", choice)
                flow = is_pull and iteration.reached(call.wrt, call.has_cotangent)
                body = iteration.reversed_pass(flow) if flow else iteration.step
                yield from _loops(_as_batched(body, iteration, call.is_batched), where)
            else:
                description = _described(iteration, choice, call.is_batched)
                yield iteration.origin, is_pull, LoopReport(iteration.name, "native", description)
        elif eqn.primitive.name == "jaxplan_linear":
            yield from _loops(expansion(eqn.primitive, types, eqn.params, where), where)
        elif eqn.primitive in EXPANSIONS:
            for param in eqn.params.values():
                for inner in getattr(param, "functions", ()):
                    yield from _loops(inner, where)
        else:
            reason = reason_on(eqn) or around
            if name := _PLAIN_LOOPS.get(eqn.primitive.name):
                report = LoopReport(name, "xla", reason or _NOT_REACHED)
                yield id(eqn), False, report
                reason = reason and "it lies in a loop that stays as it was written"
            elif eqn.primitive.name in _NOT_ENTERED:
                reason = f"it lies in a {eqn.primitive.name}, which jp.accelerate does not enter"
            for inner in core.jaxprs_in_params(eqn.params):
                yield from _loops(inner, where, True, reason)


def _as_batched(
    body: Staged, iteration: Iteration, is_batched: Mask | None
) -> Staged | core.ClosedJaxpr:
    """A pass as XLA runs it. If the loop has lanes, so have the loops in it."""
    if is_batched is None:
        return body
    axes = [0 if own else None for own in iteration.apart(is_batched[: iteration.n_operands])]
    axes += [0] * (len(body.in_types) - len(axes))
    types = [
        t if axis is None else type_of(t, (2, *t.shape))
        for t, axis in zip(body.in_types, axes, strict=True)
    ]
    return jax.make_jaxpr(jax.vmap(body, tuple(axes)))(*types)


def _described(iteration: Iteration, choice: backends.Native, is_batched: Mask | None) -> str:
    kernel = choice.kernel
    text = f"one kernel of {kernel.work:,} operations"
    if is_batched is not None:
        text += (
            f", {kernel.width} lanes at a time" if kernel.has_lanes else ", a thread for each lane"
        )
    calls = (
        eqn.params["call"] for eqn in equations(iteration.step.jaxpr) if eqn.primitive is loop_p
    )
    inner = dict.fromkeys(call.iteration.name for call in calls)
    return text + (f", with {', '.join(inner)} inside" if inner else "")
