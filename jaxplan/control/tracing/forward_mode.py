"""Forward mode where it is certain that nobody will transpose the tangents.

A JVP rule has to keep values and tangents apart, in case JAX goes on to reverse mode; that runs a
loop twice. Where we apply forward mode ourselves, each of our primitives is swapped for a twin
whose rule computes both together.
"""

import copy
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive

from jaxplan.control.tracing.primitive import TWINS, Jvp
from jaxplan.control.tracing.staging import (
    Arrays,
    Flat,
    Mask,
    Staged,
    memoised,
    present,
    push_forward,
    scatter,
    select,
)


def _swapped(fn: Staged, swaps: dict[Primitive, Primitive]) -> Staged:
    eqns = [
        e.replace(primitive=swaps[e.primitive]) if e.primitive in swaps else e
        for e in fn.jaxpr.eqns
    ]
    swapped = copy.copy(fn)
    swapped.jaxpr = fn.jaxpr.replace(eqns=eqns)
    return swapped


@memoised
def _joint(fn: Staged, has_tangent: Mask) -> tuple[Staged, Mask]:
    twin, perturbed = _swapped(fn, TWINS), []

    def joint(*args: jax.Array) -> Arrays:
        outs, tangents = push_forward(
            twin, args[: len(has_tangent)], scatter(args[len(has_tangent) :], has_tangent)
        )
        perturbed.append(present(tangents))
        return (*outs, *select(tangents, perturbed[0]))

    staged = Staged(joint, (*fn.in_types, *select(fn.in_types, has_tangent)))
    # A twin that met no tangent is still there.
    return _swapped(staged, {twin: original for original, twin in TWINS.items()}), perturbed[0]


def push_jointly(fn: Staged, args: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
    """`push_forward`, for tangents that will not be transposed."""
    has_tangent = present(tangents)
    joint, results = _joint(fn, has_tangent)
    outs = joint(*args, *select(tangents, has_tangent))
    return outs[: len(results)], scatter(outs[len(results) :], results)


def with_rule(fn: Flat, push: Jvp) -> Flat:
    """A flat `fn` whose JVP is `push(args, tangents)`, with None for a zero tangent."""

    def rule(args: Arrays, tangents: Arrays) -> Any:
        outs, out_tangents = push(
            args, [None if isinstance(t, SymbolicZero) else t for t in tangents]
        )
        return list(outs), [
            SymbolicZero(jax.typeof(out).to_tangent_aval()) if t is None else t
            for out, t in zip(outs, out_tangents, strict=True)
        ]

    custom = jax.custom_jvp(lambda *args: list(fn(*args)))
    custom.defjvp(rule, symbolic_zeros=True)
    return custom
