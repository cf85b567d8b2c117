"""Running a loop on lanes that share their `until`, so that only a NaN can set one apart."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplan.xla.loop import forward
from jaxplan.xla.loop.blocks import swap_results, swap_rows
from jaxplan.xla.loop.iteration import Iteration
from jaxplan.xla.staging import Arrays, Mask, select, spread, where_lanes, zeros


class Finals(NamedTuple):
    passes: Any
    carry: Arrays
    is_broken: Any


def run_in_lockstep(it: Iteration, flat: Arrays, laned: Mask, size: int) -> list[Any]:
    """`forward.run` for each lane, with no masks. A lane with a NaN runs on, and is ignored."""
    flow, _ = it.batched(laned)
    wide = it.in_lockstep(flow, size)
    operands = it.split(swap_rows(it, spread(flat, laned, flow.operands, size), flow.operands))

    def by_lane(results: Arrays, mask: Mask) -> list[Any]:
        return spread(results, mask, (True,) * len(mask), size)

    def run_until_nan(pair: tuple[forward.State, Finals]) -> tuple[forward.State, Finals]:
        state, old = pair
        state = forward.advance(wide, operands, state, it.most_passes, None)
        carry = by_lane(state.carry, flow.results[: it.n_carry])
        return state._replace(has_nan=None), Finals(
            jnp.where(old.is_broken, old.passes, state.passes),
            [where_lanes(old.is_broken, *pair) for pair in zip(old.carry, carry, strict=True)],
            old.is_broken | forward.has_nan(select(carry, it.watch), lanes=1),
        )

    def goes_on(pair: tuple[forward.State, Finals]) -> Any:
        state, finals = pair
        return (state.passes < it.most_passes) & ~state.done & ~finals.is_broken.all()

    history = [zeros(t) for t in wide.history_types]
    start = forward.State(np.int32(0), list(operands.carry), history, np.False_)
    blank = [zeros(t, size) for t in it.carry_types]
    finals = Finals(jnp.zeros(size, np.int32), blank, jnp.zeros(size, bool))
    end, finals = lax.while_loop(goes_on, run_until_nan, (start, finals))

    results = by_lane(swap_results(it, (*end.carry, *end.history), flow.results), flow.results)

    def without_extra_passes(history: Any) -> Any:
        taken = np.arange(history.shape[1]) * it.record_every < finals.passes[:, None]
        taken = taken.reshape(taken.shape + (1,) * (history.ndim - 2))
        return jnp.where(taken, history, jnp.zeros_like(history))

    history = [without_extra_passes(h) for h in results[it.n_carry :]]
    return [*finals.carry, *history, finals.passes, finals.is_broken | end.done]
