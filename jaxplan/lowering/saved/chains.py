"""Many quick loops in a row, such as a Python loop of epochs makes, saved a chain at a time.

To cut at each would cost two compiles for each. Instead a chain of equations becomes a loop of
one pass, whose carry is all that the chain gives. A resumed run finds that loop finished.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxplan.control.iteration import COUNT, Iteration
from jaxplan.control.rewriting.obstacles import fixed_obstacle
from jaxplan.control.tracing.staging import Arrays, Staged, type_of, zeros
from jaxplan.core.jaxprs import as_written, bind, read, variables, weak_as
from jaxplan.lowering.saved.loop import saved_loop_p

CHAIN_SECONDS = 0.6
"""What a chain should take by `cost_of`, which may be too low severalfold."""


def in_chains(
    closed: Any, seconds: Sequence[float], save: Callable[[Iteration, Arrays], Arrays]
) -> Any:
    """The closed jaxpr, with `save` applied to each chain. It is as it was if it is quick.

    Args:
        seconds: for each equation, its time if it is a loop that was not cut. One that takes over
            `CHAIN_SECONDS` cannot be saved, and is in no chain.
    """
    jaxpr, is_long = closed.jaxpr, sum(seconds) > 2 * CHAIN_SECONDS
    if not (is_long and (chains := dict(_chains(jaxpr.eqns, seconds)))):
        return closed
    last_uses = {v: i for i, eqn in enumerate(jaxpr.eqns) for v in variables(eqn.invars)}
    last_uses |= dict.fromkeys(variables(jaxpr.outvars), len(jaxpr.eqns))

    def function(*args: Any) -> Arrays:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args], strict=True))
        start = 0
        while start < len(jaxpr.eqns):
            eqns = jaxpr.eqns[start : (stop := chains.get(start, start + 1))]
            gives = [v for eqn in eqns for v in eqn.outvars if last_uses.get(v, 0) >= stop]
            if start in chains and gives:
                values.update(zip(gives, _saved(eqns, values, gives, save), strict=True))
            else:
                _evaluate(eqns, values)
            start = stop
        return read(values, jaxpr.outvars)

    return jax.make_jaxpr(function)(*closed.in_avals)


def _chains(eqns: Sequence[Any], seconds: Sequence[float]) -> Iterator[tuple[int, int]]:
    """Where each starts and stops. What is left over before a saved loop is too quick to matter."""
    start, total = 0, 0.0
    for place, (eqn, taken) in enumerate(zip(eqns, seconds, strict=True)):
        if eqn.primitive is saved_loop_p or taken > CHAIN_SECONDS or fixed_obstacle(eqn):
            total = 0.0
        elif taken:
            start, total = start if total else place, total + taken
            if total >= CHAIN_SECONDS:
                yield start, place + 1
                total = 0.0


def _saved(
    eqns: Sequence[Any], values: dict[Any, Any], gives: list[Any], save: Callable[..., Arrays]
) -> Arrays:
    takes = list(dict.fromkeys(v for e in eqns for v in variables(e.invars) if v in values))

    def step(*args: Any) -> Arrays:
        own = _evaluate(eqns, dict(zip(takes, args, strict=False)))
        return [*read(own, gives), False]

    types = [type_of(v.aval) for v in (*takes, *gives)]
    staged = Staged(step, (*types, COUNT))
    iteration = Iteration("chained loops", staged, len(takes), len(gives), 1, stops=False)
    operands = [*map(jnp.asarray, read(values, takes)), *map(zeros, types[len(takes) :])]
    return weak_as(save(iteration, operands)[: len(gives)], gives)


def _evaluate(eqns: Sequence[Any], values: dict[Any, Any]) -> dict[Any, Any]:
    for eqn in eqns:
        with as_written(eqn):
            values.update(zip(eqn.outvars, bind(eqn, read(values, eqn.invars)), strict=True))
    return values
