"""Forward mode where it is certain that nobody will transpose the tangents.

A JVP rule has to keep values and tangents apart, in case JAX goes on to reverse mode; that runs a
loop twice. Where we apply forward mode ourselves, each of our primitives is swapped for a twin
whose rule computes both together.
"""

import copy
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from jaxplan.control.tracing.primitive import TWINS
from jaxplan.control.tracing.staging import (
    Arrays,
    Mask,
    Staged,
    memoised,
    present,
    push_forward,
    scatter,
    select,
)


def _swapped(fn: Staged, swaps: dict[Any, Any]) -> Staged:
    eqns = [
        e.replace(primitive=swaps[e.primitive]) if e.primitive in swaps else e
        for e in fn.jaxpr.eqns
    ]
    swapped = copy.copy(fn)
    swapped.jaxpr = fn.jaxpr.replace(eqns=eqns)
    return swapped


@memoised
def _joint(fn: Staged, given: Mask) -> tuple[Staged, Mask]:
    twin, found = _swapped(fn, TWINS), []

    def joint(*args: Any) -> Arrays:
        outs, tangents = push_forward(twin, args[: len(given)], scatter(args[len(given) :], given))
        found.append(present(tangents))
        return (*outs, *select(tangents, found[0]))

    staged = Staged(joint, (*fn.in_types, *select(fn.in_types, given)))
    # A twin that met no tangent is still there.
    return _swapped(staged, {twin: original for original, twin in TWINS.items()}), found[0]


def push_jointly(fn: Staged, args: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
    """`push_forward`, for tangents that will not be transposed."""
    given = present(tangents)
    joint, results = _joint(fn, given)
    outs = joint(*args, *select(tangents, given))
    return outs[: len(results)], scatter(outs[len(results) :], results)


def with_rule(fn: Any, push: Any) -> Any:
    """A flat `fn` whose JVP is `push(args, tangents)`, with None for a zero tangent."""

    def rule(args: Arrays, tangents: Arrays) -> Any:
        outs, found = push(args, [None if isinstance(t, SymbolicZero) else t for t in tangents])
        return list(outs), [
            SymbolicZero(jax.typeof(out).to_tangent_aval()) if t is None else t
            for out, t in zip(outs, found, strict=True)
        ]

    custom = jax.custom_jvp(lambda *args: list(fn(*args)))
    custom.defjvp(rule, symbolic_zeros=True)
    return custom
