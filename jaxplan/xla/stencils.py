"""Keeping XLA from recomputing the values that a stencil reads.

XLA's CPU fusion copies a cheap producer into each of its consumers. Where every stage of a body
reads shifted slices of the stage before, the copies compound, and do not vectorise. In such a
body, values that are used more than once are therefore written to memory.
"""

from collections import Counter
from collections.abc import Container
from typing import Any

import jax
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Literal, Var

from jaxplan.xla import policy
from jaxplan.xla.staging import Arrays, Flat, Staged, memoised

_SMALLEST = 32
"""Elements, below which a value is cheaper to recompute than to store."""
_VIEWS = ("broadcast_in_dim", "slice", "split", "reshape", "squeeze")


def without_recomputation(fn: Flat, step: Staged) -> Flat:
    """`fn`, which is a pass of `step` or its pullback, as it runs fastest."""
    if not (policy.on_cpu() and _is_stencil(step)):
        return fn

    def stored(*args: Any) -> Arrays:
        flat = _inlined(jax.make_jaxpr(fn)(*args))
        uses = Counter(v for eqn in flat.jaxpr.eqns for v in _variables(eqn))
        made = (
            v for eqn in flat.jaxpr.eqns if eqn.primitive.name not in _VIEWS for v in eqn.outvars
        )
        return _replay(flat, args, {v for v in made if uses[v] > 1 and _size(v) >= _SMALLEST})

    return stored


@memoised
def _is_stencil(step: Staged) -> bool:
    """Whether it computes a value and then takes overlapping slices of it."""
    if not step.uses("slice"):
        return False
    jaxpr = _inlined(jax.make_jaxpr(step)(*step.in_types)).jaxpr
    made = {v for eqn in jaxpr.eqns for v in eqn.outvars if _size(v) >= _SMALLEST}
    taken: Counter[Var] = Counter()
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "slice":
            taken.update(dict.fromkeys(_variables(eqn) & made, _size(eqn.outvars[0])))
    return any(count > 1.5 * _size(v) for v, count in taken.items())


def _size(var: Any) -> int:
    return getattr(var.aval, "size", 0)


def _variables(eqn: Any) -> set[Var]:
    return {v for v in eqn.invars if isinstance(v, Var)}


def _inlined(closed: Any) -> Any:
    return jax.make_jaxpr(lambda *args: _replay(closed, args))(*closed.in_avals)


def _replay(closed: Any, args: Arrays, stored: Container[Var] = ()) -> Arrays:
    """Evaluate a jaxpr with its `jit`s inlined, and a barrier after each of `stored`."""
    jaxpr = closed.jaxpr
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*closed.consts, *args), strict=True))

    def read(atoms: Arrays) -> Arrays:
        return [v.val if isinstance(v, Literal) else values[v] for v in atoms]

    for eqn in jaxpr.eqns:
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        with (
            source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
            eqn.ctx.manager,
        ):
            if eqn.primitive.name == "jit":
                outs = _replay(eqn.params["jaxpr"], read(eqn.invars))
            else:
                outs = eqn.primitive.bind(
                    *read(eqn.invars), **eqn.primitive.get_bind_params(eqn.params)
                )
                outs = outs if eqn.primitive.multiple_results else [outs]
            for var, out in zip(eqn.outvars, outs, strict=True):
                values[var] = lax.optimization_barrier(out) if var in stored else out
    return read(jaxpr.outvars)
