"""Reverse mode on lanes.

By now every lane's number of passes is known. So lanes are sorted by it and reversed a block at a
time: the lanes of a block end together, and only one block needs a tape.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplan.control.iteration import Iteration, Operands, Residuals
from jaxplan.control.lanes import Pull, swap_results, swap_rows, take_own
from jaxplan.control.tracing.staging import (
    Arrays,
    Mask,
    both,
    or_zeros,
    present,
    scatter,
    select,
    spread,
    take_lanes,
    where_lanes,
    zeros,
)


def pull_in_blocks(
    pull: Pull,
    iteration: Iteration,
    residuals: Residuals,
    is_batched: Mask,
    wrt: Mask,
    cts: Arrays,
    width: int,
) -> list[Any]:
    """The operands' cotangents: by lane for those that have lanes, and summed for the rest."""
    operands, passes, _ = residuals
    size, reached = len(passes), iteration.reached_operands(wrt, present(cts))
    own = both(reached, is_batched)
    shared = both(reached, [not m for m in is_batched])

    def one_block(totals: Arrays, block: Arrays) -> tuple[Arrays, Arrays]:
        lanes, is_real = block
        if iteration.has_gate:  # A lane with no pass has none that is safe to take again.
            has_passes = take_lanes(passes, lanes) > 0
            lanes, is_real = jnp.where(has_passes, lanes, lanes[-1]), is_real & has_passes
        mine = take_own(operands, is_batched, lanes)
        block_cts = [
            None if ct is None else where_lanes(is_real, take_lanes(ct, lanes), 0) for ct in cts
        ]
        operand_cts = _pull_masked(
            pull, iteration, mine, is_batched, take_lanes(passes, lanes), reached, block_cts
        )
        terms = or_zeros(select(operand_cts, shared), totals)
        return [a + b for a, b in zip(totals, terms, strict=True)], select(operand_cts, own)

    totals: Arrays = [zeros(x) for x in select(operands, shared)]
    # The padding repeats the shortest lane, with a zero cotangent.
    order, padding = jnp.argsort(passes), -size % width
    places = np.arange(-padding, size).reshape(-1, width)
    totals, stacked = lax.scan(one_block, totals, (order[np.maximum(places, 0)], places >= 0))
    place = jnp.zeros_like(order).at[order].set(jnp.arange(size, dtype=order.dtype) + padding)
    stacked = [take_lanes(x.reshape(places.size, *x.shape[2:]), place) for x in stacked]
    operand_cts = scatter(stacked, own, scatter(totals, shared))
    if iteration.has_gate:  # Such a lane's carry is its result.
        for i, ct in enumerate(iteration.groups(cts)[0], iteration.n_consts):
            if ct is not None and reached[i]:
                direct = where_lanes(passes == 0, ct, 0)
                operand_cts[i] += direct if is_batched[i] else direct.sum(0)
    return operand_cts


def _pull_masked(
    pull: Pull,
    iteration: Iteration,
    operands: Arrays,
    is_batched: Mask,
    passes: jax.Array,
    wrt: Mask,
    cts: Arrays,
) -> list[Any]:
    """The pullback of one block, through `Iteration.masked`."""
    masks, width = iteration.split(is_batched), len(passes)
    consts, carry, rows = iteration.split(swap_rows(iteration, operands, is_batched))
    carry = spread(carry, tuple(masks.carry), (True,) * iteration.n_carry, width)
    extra = lax.stop_gradient([*carry, *[x[0] for x in rows], passes])
    wanted = iteration.split(wrt)
    masked = iteration.masked(is_batched, width)
    operand_cts = pull(
        masked,
        Residuals((*consts, *extra, *carry, *rows), passes.max()),
        (*wanted.consts, *[False] * len(extra), *wanted.carry, *wanted.rows),
        swap_results(iteration, cts, present(cts)),
    )
    const_cts, carry_cts, row_cts = masked.split(operand_cts)
    pairs = zip(carry_cts, masks.carry, strict=True)
    carry_cts = [ct if ct is None or own else ct.sum(0) for ct, own in pairs]
    flat = Operands(const_cts[: iteration.n_consts], carry_cts, row_cts).flat()
    return swap_rows(iteration, flat, both(is_batched, present(flat)))
