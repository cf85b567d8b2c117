"""Recognising Equinox's loops and error checks, which Diffrax, Optimistix and Lineax are built on.

Under `vmap`, Equinox's loop runs until every lane is done. Its own primitives keep the lanes in
step, and mask those that have finished. For one lane they have plain meanings, and so the loop can
be given lanes of ours. Nothing of Equinox is imported: equations are known by their names.
"""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from jaxplan.control.tracing.staging import equations

_LIBRARIES = {"equinox", "diffrax", "optimistix", "lineax"}
ACROSS_LANES: dict[str, Callable[..., Any]] = {
    "unvmap_any": jnp.any,
    "unvmap_all": jnp.all,
    "unvmap_max": jnp.max,
}
FOR_ONE_LANE: dict[str, Callable[..., Any]] = {
    **ACROSS_LANES,
    "select_if_vmap": lambda is_running, new, old: new,
    "nonbatchable": lambda x, **_: x,
}
"""By primitive: what it computes where there is no `vmap`."""
ASSERTIONS = ("nondifferentiable_backward", "nontraceable")
"""Identities that only object to being transformed."""
COMPOSITES = ("maybe_set", "linear_solve", "vprim")
"""Primitives with derivative rules of their own, whose `impl` is a function that JAX can trace."""


def _is_named(eqn: core.JaxprEqn, *names: str) -> bool:
    return eqn.primitive.name in names


def is_loop(eqn: core.JaxprEqn) -> bool:
    """Whether an equation is an `equinox.internal.while_loop` of any kind, or its pullback."""
    return _is_named(eqn, "while", "scan") and any(
        _is_named(inner, "select_if_vmap")
        or (_is_named(inner, "nonbatchable") and "internal.while_loop" in inner.params["msg"])
        for inner in _inside(eqn, lambda inner: _is_named(inner, "jit", "remat2"))
    )


def is_checkpointing(eqn: core.JaxprEqn) -> bool:
    """Whether this is the `custom_vjp` that gives Equinox's loop its reverse mode, and no more."""
    if not _is_named(eqn, "custom_vjp_call"):
        return False
    inner = eqn.params["call_jaxpr"].jaxpr.eqns
    return (
        len(inner) == 1
        and is_loop(inner[0])
        and str(inner[0].source_info.name_stack).endswith("checkpointed-no-vjp")
    )


def raising_callback(eqn: core.JaxprEqn) -> Any:
    """If this is the `cond` in `equinox.error_if`, the equation of the callback that raises.

    Its one operand is the number of a message. The first arm passes the checked values on.
    """
    if not _is_named(eqn, "cond") or len(arms := eqn.params["branches"]) != 2:
        return None
    quiet, loud = (arm.jaxpr for arm in arms)
    calls = [inner for inner in loud.eqns if _is_named(inner, "pure_callback")]
    function = calls and getattr(calls[0].params["callback"], "callback_func", None)
    is_equinoxs = getattr(function, "__module__", "").startswith("equinox.")
    has_one_operand = is_equinoxs and len(calls[0].invars) == 1
    return calls[0] if has_one_operand and not (quiet.eqns or loud.effects) else None


def is_error_check(eqn: core.JaxprEqn) -> bool:
    """Whether this is a whole call of `equinox.error_if` that raises."""
    return (
        _is_named(eqn, "jit")
        and eqn.params["name"].startswith("branched_error_if")
        and any(raising_callback(inner) for inner in equations(eqn.params["jaxpr"].jaxpr))
    )


def _inside(eqn: core.JaxprEqn, enters: Callable[[Any], bool]) -> Iterator[Any]:
    for jaxpr in core.jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            yield inner
            yield from _inside(inner, enters) if enters(inner) else ()


def reads_across_lanes(eqn: core.JaxprEqn, is_in_library: bool = False) -> bool:
    """Whether a result may depend on other lanes, through an `unvmap` function.

    The libraries call those only to save work, and give each lane its own result regardless.
    """
    if _is_named(eqn, *ACROSS_LANES):
        caller = _caller(eqn)
        return _LIBRARIES.isdisjoint(caller.parts[-4:-1]) if caller else not is_in_library
    is_in_library = is_in_library or is_loop(eqn) or is_error_check(eqn)
    return any(reads_across_lanes(x, is_in_library) for x in _inside(eqn, lambda _: False))


def _caller(eqn: core.JaxprEqn) -> Path | None:
    """The file that called a primitive's function. JAX does not note it within derivative rules."""
    pairs = itertools.pairwise(getattr(eqn.source_info.traceback, "frames", ()))
    callers = [after for frame, after in pairs if frame.function_name == eqn.primitive.name]
    return Path(callers[-1].file_name) if callers else None


def reports_on_batch(eqn: core.JaxprEqn) -> bool:
    """Whether a body calls back with an extreme of the batch, as Diffrax's progress meters do."""
    names = {x.primitive.name for x in _inside(eqn, lambda inner: not is_error_check(inner))}
    return "unvmap_max" in names and bool(eqn.effects or "pure_callback" in names)
