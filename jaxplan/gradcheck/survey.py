"""Checking each kernel alone, on the arguments that it really gets."""

from collections.abc import Iterator, Mapping
from enum import Enum, auto
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.core.values import is_float
from jaxplan.gradcheck.compare import compare
from jaxplan.gradcheck.differences import DifferenceState
from jaxplan.gradcheck.samples import Sample, Samples, Traits
from jaxplan.gradcheck.vectors import Function, Space, float_leaves, float_names, random_weights
from jaxplan.graph.kernels import Kernel
from jaxplan.graph.nodes import Call, Definition, Grad
from jaxplan.graph.walk import all_nodes


class Kind(Enum):
    """What is amiss with a kernel."""

    WRONG = auto()
    SUSPECT = auto()
    """Wrong in a way that later nodes may put right: by a `stop_gradient`, or not finite."""
    LOW_PRECISION = auto()
    """It computes in fewer than 64 bits, whatever it is given."""
    UNDEFINED = auto()
    """Its value is not finite."""
    STOPPED = auto()
    """No result has a derivative, though one varies."""
    PARTLY_STOPPED = auto()
    """Some results have a derivative, but one that varies has none."""
    BLOCKED = auto()
    """As `STOPPED`, but declared with `differentiable=False`."""
    KINK = auto()
    """Its differences settle on no slope."""


class Finding(NamedTuple):
    kind: Kind
    node: str
    detail: str = ""


def inside_grads(definition: Definition) -> set[str]:
    """The ids of the derivative nodes, and of every node inside one."""
    grads = (node for node in all_nodes(definition.body.nodes) if isinstance(node, Grad))
    return {node.id for node in all_nodes(grads)}


def survey(
    definition: Definition, samples: Mapping[str, Samples], thorough: bool
) -> Iterator[Finding]:
    """What is amiss with each node in `samples`, earliest-made first.

    Unless `thorough`, kernels with only JAX's own rules are checked on their first and last call.
    """
    twice = inside_grads(definition)
    for node in all_nodes(definition.body.nodes):
        if not (isinstance(node, Call) and isinstance(node.kernel, Kernel) and node.id in samples):
            continue
        calls = samples[node.id].spaced + samples[node.id].last
        traits = Traits.of(calls[-1])
        if traits.narrows and node.kernel.differentiable:
            yield Finding(Kind.LOW_PRECISION, node.id, traits.narrows)
            continue
        if not (thorough or traits.has_rule or traits.stops):
            calls = calls[:1] + calls[1:][-1:]
        calls = [call for _, call in samples[node.id].worst.values()] + calls
        kinds: set[Kind] = set()
        for call in calls:
            for kind, detail in _examine(call, traits, node.id in twice, kinds):
                kind = kind if node.kernel.differentiable else Kind.BLOCKED
                kinds.add(kind)
                yield Finding(kind, node.id, detail)
            if kinds & {Kind.WRONG, Kind.SUSPECT, Kind.BLOCKED}:
                break


def _examine(
    call: Sample, traits: Traits, twice: bool, known: set[Kind]
) -> Iterator[tuple[Kind, str]]:
    arguments = call.skeleton.fill(call.arrays)
    names = float_names(arguments[0], "args") + float_names(arguments[1], "kwargs")
    is_active = [flag for flag, x in zip(call.active, call.arrays, strict=True) if is_float(x)]
    inputs = Space(list(compress(call.arrays, call.active)), list(compress(names, is_active)))
    result = call.fn(call.arrays, call.skeleton)
    results = float_names(result, "result")

    def keeping(mask: list[bool]) -> Function:
        def fn(point: list[Any]) -> list[Any]:
            return list(compress(float_leaves(call.apply(point)), mask))

        outputs = Space(list(compress(float_leaves(result), mask)), list(compress(results, mask)))
        return Function(fn, inputs, outputs)

    if not inputs.vector.size:
        return
    live, stopped = keeping(call.live), keeping([not flag for flag in call.live])
    if not np.isfinite(live.outputs.vector).all():
        yield Kind.UNDEFINED, ""
    elif live.outputs.vector.size:
        found = compare(live, zoom=True)
        if found.state < DifferenceState.UNCLEAR and twice and (traits.has_rule or traits.stops):
            found = compare(_gradient(live)) if "reverse" in found.errors else found
        if found.state == DifferenceState.WRONG:
            yield Kind.SUSPECT if traits.stops or not found.is_finite else Kind.WRONG, found.worst
        elif found.state == DifferenceState.UNCLEAR and found.errors:
            yield Kind.KINK, found.worst
    kind = Kind.PARTLY_STOPPED if any(call.live) else Kind.STOPPED
    if stopped.outputs.vector.size and kind not in known:
        found = compare(stopped)
        if found.state == DifferenceState.WRONG:
            yield kind, found.worst
        elif found.state == DifferenceState.UNCLEAR and kind == Kind.STOPPED:
            yield Kind.KINK, found.worst


def _gradient(function: Function) -> Function:
    """The gradient of a random sum of the outputs, whose derivative is a second derivative."""
    outputs = function.outputs
    weights = outputs.unpack(random_weights(np.random.default_rng(2), len(outputs.vector)))

    def fn(point: list[Any]) -> list[Any]:
        return jax.vjp(function.fn, point)[1](list(map(jnp.asarray, weights)))[0]

    names = [f"the gradient in {name}" for name in function.inputs.names]
    return Function(fn, function.inputs, Space(fn(list(function.inputs.leaves)), names))
