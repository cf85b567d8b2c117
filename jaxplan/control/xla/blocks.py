"""Reverse mode on lanes.

By now every lane's number of passes is known. So lanes are sorted by it and reversed a block at a
time: the lanes of a block end together, and only one block needs a tape.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplan.control.iteration import Iteration, Operands
from jaxplan.control.lanes import Pull, swap_results, swap_rows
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
    it: Iteration,
    operands: Arrays,
    laned: Mask,
    passes: Any,
    wrt: Mask,
    cts: Arrays,
    width: int,
) -> list[Any]:
    """The operands' cotangents: by lane for those that are `laned`, and summed for the rest."""
    size, reached = len(passes), it.reached_operands(wrt, present(cts))
    own = both(reached, laned)
    shared = both(reached, [not m for m in laned])

    def one_block(totals: Arrays, block: Any) -> tuple[Arrays, Arrays]:
        lanes, is_real = block
        if it.has_gate:  # A lane with no pass has none that is safe to take again.
            has_passes = take_lanes(passes, lanes) > 0
            lanes, is_real = jnp.where(has_passes, lanes, lanes[-1]), is_real & has_passes
        mine = scatter([take_lanes(x, lanes) for x in select(operands, laned)], laned, operands)
        block_cts = [
            None if ct is None else where_lanes(is_real, take_lanes(ct, lanes), 0) for ct in cts
        ]
        found = _pull_masked(pull, it, mine, laned, take_lanes(passes, lanes), reached, block_cts)
        terms = or_zeros(select(found, shared), totals)
        return [a + b for a, b in zip(totals, terms, strict=True)], select(found, own)

    totals: Arrays = [zeros(x) for x in select(operands, shared)]
    # The padding repeats the shortest lane, with a zero cotangent.
    order, padding = jnp.argsort(passes), -size % width
    places = np.arange(-padding, size).reshape(-1, width)
    totals, stacked = lax.scan(one_block, totals, (order[np.maximum(places, 0)], places >= 0))
    place = jnp.zeros_like(order).at[order].set(jnp.arange(size, dtype=order.dtype) + padding)
    stacked = [take_lanes(x.reshape(places.size, *x.shape[2:]), place) for x in stacked]
    found = scatter(stacked, own, scatter(totals, shared))
    if it.has_gate:  # Such a lane's carry is its result.
        for i, ct in enumerate(it.groups(cts)[0], it.n_consts):
            if ct is not None and reached[i]:
                direct = where_lanes(passes == 0, ct, 0)
                found[i] += direct if laned[i] else direct.sum(0)
    return found


def _pull_masked(
    pull: Pull, it: Iteration, operands: Arrays, laned: Mask, passes: Any, wrt: Mask, cts: Arrays
) -> list[Any]:
    """The pullback of one block, through `Iteration.masked`."""
    masks, width = it.split(laned), len(passes)
    consts, carry, rows = it.split(swap_rows(it, operands, laned))
    carry = spread(carry, tuple(masks.carry), (True,) * it.n_carry, width)
    extra = lax.stop_gradient([*carry, *[x[0] for x in rows], passes])
    wanted = it.split(wrt)
    masked = it.masked(laned, width)
    found = pull(
        masked,
        (*consts, *extra, *carry, *rows, passes.max()),
        (*wanted.consts, *[False] * len(extra), *wanted.carry, *wanted.rows),
        swap_results(it, cts, present(cts)),
    )
    const_cts, carry_cts, row_cts = masked.split(found)
    pairs = zip(carry_cts, masks.carry, strict=True)
    carry_cts = [ct if ct is None or own else ct.sum(0) for ct, own in pairs]
    flat = Operands(const_cts[: it.n_consts], carry_cts, row_cts).flat()
    return swap_rows(it, flat, both(laned, present(flat)))
