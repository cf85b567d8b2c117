"""Keeping XLA from recomputing the values that a stencil reads.

XLA's CPU fusion copies a cheap producer into each of its consumers. Where every stage of a body
reads shifted slices of the stage before, the copies compound, and do not vectorise. In such a
body, values that are used more than once are therefore written to memory. The shifted copies are
the exception: XLA vectorises a concatenation only within the one kernel that reads it.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

from jaxplan.control.tracing.cost import size_of
from jaxplan.control.tracing.staging import Arrays, Flat, Staged, memoised
from jaxplan.control.xla import policy
from jaxplan.core.jaxprs import as_written, bind, read
from jaxplan.core.values import is_inexact

_SMALLEST = 32
"""Elements, below which a value is cheaper to recompute than to store."""
_OVERLAP = 1.5
"""How many times its own size must be sliced out of a value for that to be a stencil."""
_VIEWS = ("broadcast_in_dim", "slice", "split", "reshape", "squeeze")
_barrier = jax.jit(lax.optimization_barrier)
Rule = Callable[[core.JaxprEqn, Arrays, jax.Array], jax.Array]
"""`(equation, operands, result) ->` an equal result that runs faster."""


def without_recomputation(fn: Flat, step: Staged) -> Flat:
    """`fn`, which is a pass of `step` or its pullback, as it runs fastest."""
    if not (policy.on_cpu() and _is_stencil(step)):
        return fn

    def stored(*args: jax.Array) -> Arrays:
        flat = _inlined(jax.make_jaxpr(fn)(*args))
        eqns = flat.jaxpr.eqns
        uses = Counter(v for eqn in eqns for v in _variables(eqn))
        sliced = {v for eqn in eqns if eqn.primitive.name == "slice" for v in _variables(eqn)}
        rules: dict[core.Var, Rule] = {}
        for eqn in (eqn for eqn in eqns if eqn.primitive.name not in _VIEWS):
            for v in (v for v in eqn.outvars if uses[v] > 1 and size_of(v) >= _SMALLEST):
                is_copy = eqn.primitive.name == "concatenate" and v not in sliced
                rules[v] = _overlaid if is_copy and is_inexact(v.aval) else _stored
        return _replay(flat, args, rules, {})

    return stored


def _stored(eqn: core.JaxprEqn, operands: Arrays, out: jax.Array) -> jax.Array:
    # On JAX 0.10, XLA removes a barrier before it fuses, but it does keep a call.
    with set_xla_metadata(inlineable="false"):
        return _barrier(out)


def _overlaid(eqn: core.JaxprEqn, parts: Arrays, out: jax.Array) -> jax.Array:
    """A concatenation as a choice among padded parts, which any number of kernels can fuse."""
    axis, start = eqn.params["dimension"], 0
    place = lax.broadcasted_iota(np.int32, out.shape, axis)
    for part in parts:
        end = start + part.shape[axis]
        widths = [(start, n - end, 0) if i == axis else (0, 0, 0) for i, n in enumerate(out.shape)]
        padded = lax.pad(part, np.zeros((), out.dtype), widths)
        out, start = lax.select(place >= start, padded, out) if start else padded, end
    return out


@memoised
def _is_stencil(step: Staged) -> bool:
    """Whether it computes a value and then takes overlapping slices of it."""
    if not step.uses("slice"):
        return False
    jaxpr = _inlined(jax.make_jaxpr(step)(*step.in_types)).jaxpr
    made = {v for eqn in jaxpr.eqns for v in eqn.outvars if size_of(v) >= _SMALLEST}
    taken: Counter[core.Var] = Counter()
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "slice":
            taken.update(dict.fromkeys(_variables(eqn) & made, size_of(eqn.outvars[0])))
    return any(count > _OVERLAP * size_of(v) for v, count in taken.items())


def _variables(eqn: core.JaxprEqn) -> set[core.Var]:
    return {v for v in eqn.invars if isinstance(v, core.Var)}


def _inlined(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    return jax.make_jaxpr(lambda *args: _replay(closed, args, {}, {}))(*closed.in_avals)


def _replay(
    closed: core.ClosedJaxpr, args: Arrays, rules: Mapping[core.Var, Rule], seen: dict[Any, Any]
) -> Arrays:
    """Evaluate a jaxpr with its `jit`s inlined, and with each shifted copy made once.

    `seen` has the copies so far, with their operands, so that no other value gets those ids.
    """
    jaxpr = closed.jaxpr
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*closed.consts, *args), strict=True))

    def evaluate(eqn: core.JaxprEqn, operands: Arrays) -> Arrays:
        if eqn.primitive.name == "jit":
            return _replay(eqn.params["jaxpr"], operands, {}, seen)
        if eqn.primitive.name in ("slice", "concatenate"):
            key = eqn.primitive, *eqn.params.values(), *map(id, operands)
            if key not in seen:
                seen[key] = eqn.primitive.bind(*operands, **eqn.params), operands
            return seen[key][:1]
        return bind(eqn, operands)

    for eqn in jaxpr.eqns:
        with as_written(eqn):
            operands = read(values, eqn.invars)
            for var, out in zip(eqn.outvars, evaluate(eqn, operands), strict=True):
                values[var] = rules[var](eqn, operands, out) if var in rules else out
    return read(values, jaxpr.outvars)
