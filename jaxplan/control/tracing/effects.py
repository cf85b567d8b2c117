"""Taking the prints and callbacks out of a function that is run again for a derivative."""

import copy
from typing import Any

from jax.extend import core

from jaxplan.control.tracing.staging import Staged, memoised
from jaxplan.core.errors import GraphError
from jaxplan.core.jaxprs import with_jaxprs

_CALLBACKS = ("debug_callback", "debug_print", "io_callback")


@memoised
def quiet(fn: Staged) -> Staged:
    """`fn` with no effect. Those in its custom derivative rules belong to the derivative."""
    if not fn.effects:
        return fn
    quieted = copy.copy(fn)
    del quieted._memo  # type: ignore[attr-defined]
    quieted.jaxpr = _quiet(fn.jaxpr)
    return quieted


def _quiet(function: Any) -> Any:
    jaxpr, eqns = getattr(function, "jaxpr", function), []
    for eqn in jaxpr.eqns:
        if eqn.primitive.name not in _CALLBACKS:
            eqns.append(_quiet_inside(eqn) if eqn.effects else eqn)
        elif any(not isinstance(v, core.DropVar) for v in eqn.outvars):
            raise GraphError(
                "a loop or a branch that takes values from io_callback has no derivative, since "
                "finding one would call it again.",
                "Use jax.pure_callback, or fetch the values outside.",
            )
    quieted = jaxpr.replace(eqns=eqns, effects=set().union(*(eqn.effects for eqn in eqns)))
    return quieted if function is jaxpr else function.replace(jaxpr=quieted)


def _quiet_inside(eqn: core.JaxprEqn) -> Any:
    eqn = with_jaxprs(eqn, _quiet)
    params = {key: x.quiet() if hasattr(x, "quiet") else x for key, x in eqn.params.items()}
    ours = [fn for x in params.values() for fn in getattr(x, "functions", ())]
    if not (inner := [*ours, *core.jaxprs_in_params(params)]):
        return eqn
    kinds = {type(effect) for fn in inner for effect in fn.effects}
    return eqn.replace(params=params, effects={x for x in eqn.effects if type(x) in kinds})
