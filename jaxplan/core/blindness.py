"""Whether a flag is blind: whether a NaN was an operand of the last comparisons that made it.

`x < tolerance` is false for a NaN, so a loop that waits for it would wait for ever. The search goes
back from the flag through calls, `& | ~`, `any`, `all` and moves, and ends at each `< <= > >=`. It
does not go through `isnan` or a `where`, whose author has thought of NaN.
"""

import functools
import operator
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxplan.core.jaxprs import CALLS, as_written, bind, callee, read

_ORDERINGS = {"lt", "le", "gt", "ge"}
_JOINS = {"and", "or", "xor", "not"}
_REDUCTIONS = {"reduce_and", "reduce_or"}
_MOVES = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "concatenate", "stack"),
    *("unstack", "split", "copy", "stop_gradient", "convert_element_type"),
}
_PASSES_ON = _JOINS | _REDUCTIONS | _MOVES
_SEARCHED = _PASSES_ON.union(CALLS)


def with_blindness(jaxpr: Jaxpr, args: Sequence[Any], flag: int) -> tuple[list[Any], Any]:
    """A jaxpr's results for its consts and `args`, and whether result `flag` is blind.

    The second is None if that cannot happen.
    """
    outs, marks = _evaluate(jaxpr, args, [None] * len(args), [flag % len(jaxpr.outvars)])
    return outs, marks[flag]


def is_blind(fn: Any, *args: Any) -> Any:
    """Whether the flag that `fn(*args)` gives is blind, or None if that cannot happen."""
    closed = jax.make_jaxpr(fn)(*args)
    return with_blindness(closed.jaxpr, [*closed.consts, *jax.tree.leaves(args)], 0)[1]


def may_be_blind(jaxpr: Jaxpr, flag: int) -> bool:
    """Whether `with_blindness` would give more than None. It is told without tracing."""
    return bool(_markable(jaxpr, ()) & _flags([jaxpr.outvars[flag]]))


def _markable(jaxpr: Jaxpr, inputs: Collection[Var]) -> set[Var]:
    found = set(inputs)
    for eqn in jaxpr.eqns:
        name, outs = eqn.primitive.name, _flags(eqn.outvars)
        if _orders_floats(eqn) or (name in _PASSES_ON and found & _flags(eqn.invars)):
            found |= outs
        elif name in CALLS and outs:
            inner = callee(eqn)[0]
            given = [
                new
                for old, new in zip(eqn.invars, inner.invars, strict=True)
                if found & _flags([old])
            ]
            marked = _markable(inner, given) if name == "jit" or not inner.effects else set()
            pairs = zip(eqn.outvars, inner.outvars, strict=True)
            found |= {v for v, own in pairs if marked & _flags([own])}
    return found


def _orders_floats(eqn: Any) -> bool:
    is_ordering = eqn.primitive.name in _ORDERINGS
    return is_ordering and jnp.issubdtype(eqn.invars[0].aval.dtype, jnp.floating)


def _flags(atoms: Sequence[Any]) -> set[Var]:
    return {v for v in atoms if isinstance(v, Var) and getattr(v.aval, "dtype", None) == jnp.bool_}


def _evaluate(
    jaxpr: Jaxpr, args: Sequence[Any], given: Sequence[Any], wanted: Collection[int]
) -> tuple[list[Any], list[Any]]:
    """Beside each flag on the way to the `wanted` results goes a mark of its shape, or None."""
    on_path = _flags([jaxpr.outvars[i] for i in wanted])
    for eqn in reversed(jaxpr.eqns):
        if eqn.primitive.name in _SEARCHED and not on_path.isdisjoint(eqn.outvars):
            on_path |= _flags(eqn.invars)
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    values, marks = dict(zip(inputs, args, strict=True)), dict(zip(inputs, given, strict=True))

    def marks_of(atoms: Sequence[Any]) -> list[Any]:
        return [marks.get(v) if isinstance(v, Var) else None for v in atoms]

    for eqn in jaxpr.eqns:
        operands, places = (
            read(values, eqn.invars),
            [i for i, v in enumerate(eqn.outvars) if v in on_path],
        )
        with as_written(eqn):
            if places and eqn.primitive.name in CALLS:
                outs, found = _call(eqn, operands, marks_of(eqn.invars), places)
            else:
                outs = bind(eqn, operands)
                found = _marks(eqn, operands, marks_of(eqn.invars)) if places else ()
        values.update(zip(eqn.outvars, outs, strict=True))
        marks.update(zip(eqn.outvars, found, strict=False))
    return read(values, jaxpr.outvars), marks_of(jaxpr.outvars)


def _call(
    eqn: JaxprEqn, operands: Sequence[Any], given: Sequence[Any], wanted: Collection[int]
) -> Any:
    jaxpr, consts = callee(eqn)
    given = [*[None] * len(consts), *given]
    if eqn.primitive.name == "jit":
        return _evaluate(jaxpr, [*consts, *operands], given, wanted)
    # The call keeps its derivative rule, and a second evaluation that has none gives the marks.
    frozen = [*consts, *lax.stop_gradient(list(operands))]
    return bind(eqn, operands), () if jaxpr.effects else _evaluate(jaxpr, frozen, given, wanted)[1]


def _marks(eqn: Any, operands: Sequence[Any], given: Sequence[Any]) -> Sequence[Any]:
    name, shape = eqn.primitive.name, eqn.outvars[0].aval.shape
    if _orders_floats(eqn):
        given = [lax.ne(x, x) for x in operands]
    elif name not in _PASSES_ON or all(mark is None for mark in given):
        return ()
    if name in _REDUCTIONS:
        return [lax.reduce_or(given[0], eqn.params["axes"])]
    if name in _MOVES:
        pairs = zip(given, operands, strict=True)
        return bind(eqn, [jnp.zeros_like(x) if mark is None else mark for mark, x in pairs])
    marks = [jnp.broadcast_to(mark, shape) for mark in given if mark is not None]
    return [functools.reduce(operator.or_, marks)]
