"""JAX's `while`, `scan` and `cond` equations, as our loop and switch with the same meaning."""

import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxplan.control.arms import Arms
from jaxplan.control.iteration import COUNT, FLAG, Iteration
from jaxplan.control.lanes import Run
from jaxplan.control.rewriting import equinox
from jaxplan.control.switch import switch
from jaxplan.control.tracing.staging import Arrays, Staged, type_of
from jaxplan.core.jaxprs import scan_counts
from jaxplan.core.values import is_inexact

CONSTRUCTS = ("while", "scan", "cond")
_RECORDS = "result[1]"

Evaluate = Callable[[Any, Arrays], Arrays]
"""`(closed jaxpr, arguments) -> results`, with the loops and branches in it replaced."""


def run_while(
    eqn: core.JaxprEqn, operands: Arrays, evaluate: Evaluate, loop: Run, name: str
) -> Arrays:
    first, second = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    n_consts = first + second

    def test(consts: Arrays, carry: Arrays) -> Any:
        return jnp.asarray(evaluate(eqn.params["cond_jaxpr"], (*consts[:first], *carry))[0])

    def step(_: Any, *args: jax.Array) -> Arrays:
        consts, before = args[:n_consts], args[n_consts:-1]
        after = evaluate(eqn.params["body_jaxpr"], (*consts[first:], *before))
        if not goes_on.shape:
            return (*after, ~test(consts, after))
        # A `vmap` that was applied before we saw the loop has left a flag for each row.
        flags = test(consts, before)
        after = [
            lax.select(lax.broadcast_in_dim(flags, old.shape, range(flags.ndim)), new, old)
            for new, old in zip(after, before, strict=True)
        ]
        return (*after, ~test(consts, after).any())

    goes_on = test(operands, operands[n_consts:])
    body = Staged(step, (FLAG, *(type_of(v.aval) for v in eqn.invars), COUNT))
    n_carry = len(eqn.outvars)
    iteration = Iteration(name, body, 1 + n_consts, n_carry, limit=None, stops=True, has_gate=True)
    end = iteration.outputs(loop(iteration, (goes_on.any(), *operands)))
    return (
        end.carry if equinox.is_loop(eqn) else [_unless_cut_short(x, end.done) for x in end.carry]
    )


@jax.jit
def _unless_cut_short(x: jax.Array, done: jax.Array) -> Any:
    """Passes are counted in 31 bits. A loop that uses them up gives nothing plausible."""
    if jax.dtypes.issubdtype(x.dtype, jnp.integer):
        limits = jnp.iinfo(x.dtype)
        return lax.select(done, x, jnp.full_like(x, limits.min or limits.max))
    return lax.select(done, x, jnp.full_like(x, jnp.nan)) if is_inexact(x) else x


def run_scan(
    eqn: core.JaxprEqn, operands: Arrays, evaluate: Evaluate, loop: Run, name: str
) -> Arrays:
    body, (n_consts, n_carry) = eqn.params["jaxpr"], scan_counts(eqn.params)
    first_row = n_consts + n_carry

    def in_order(stacks: Arrays) -> Arrays:
        return [lax.rev(x, (0,)) for x in stacks] if eqn.params["reverse"] else stacks

    types = (*map(type_of, body.in_avals), COUNT)
    step = Staged(lambda *args: (*evaluate(body, args[:-1]), False), types)
    length, paths = eqn.params["length"], _record_paths(body.jaxpr)
    iteration = Iteration(name, step, n_consts, n_carry, length, stops=False, record_paths=paths)
    carry, stacks = iteration.groups(
        loop(iteration, (*operands[:first_row], *in_order(operands[first_row:])))
    )
    return [*carry, *in_order(stacks)]


def _record_paths(body: core.Jaxpr) -> tuple[str, ...]:
    """Such as `loss.0`, for the result of a `scan`'s body that JAX calls `result[1]['loss'][0]`."""
    if not isinstance(results := body.debug_info.result_paths, tuple):
        return ()
    paths = (path for path in results if path.startswith(_RECORDS))
    return tuple(".".join(re.findall(r"[^][.']+", path.removeprefix(_RECORDS))) for path in paths)


def run_cond(eqn: core.JaxprEqn, operands: Arrays, evaluate: Evaluate) -> Arrays:
    def staged(arm: Any) -> Staged:
        return Staged(lambda *args: evaluate(arm, args), list(map(type_of, arm.in_avals)))

    # `lax.switch` has clamped the index.
    return switch(Arms(tuple(map(staged, eqn.params["branches"]))), operands[0], operands[1:])
