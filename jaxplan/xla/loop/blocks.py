"""Reverse mode on lanes.

By now every lane's number of passes is known. So lanes are sorted by it and reversed a block at a
time: the lanes of a block end together, and only one block needs a tape.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplan.xla import policy
from jaxplan.xla.loop.backward import reached_operands
from jaxplan.xla.loop.iteration import Iteration, Operands
from jaxplan.xla.staging import (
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

Pull = Callable[[Iteration, Arrays, Mask, Arrays], Arrays]
"""`(iteration, (*operands, passes), wrt, cotangents) -> cotangents`, for one lane."""


def _swap_from(start: int, items: Arrays, mask: Mask) -> list[Any]:
    swapped = [i for i in range(start, len(mask)) if mask[i]]
    return [jnp.swapaxes(x, 0, 1) if i in swapped else x for i, x in enumerate(items)]


def swap_rows(it: Iteration, operands: Arrays, laned: Mask) -> list[Any]:
    """Move the rows' lanes inside the axis of passes, or back out."""
    return _swap_from(it.n_consts + it.n_carry, operands, laned)


def swap_results(it: Iteration, results: Arrays, laned: Mask) -> list[Any]:
    """Move the history's lanes inside the axis of passes, or back out."""
    return _swap_from(it.n_carry, results, laned)


def pull_in_blocks(
    pull: Pull, it: Iteration, operands: Arrays, laned: Mask, passes: Any, wrt: Mask, cts: Arrays
) -> list[Any]:
    """The operands' cotangents: by lane for those that are `laned`, and summed for the rest."""
    size, reached = len(passes), reached_operands(it, wrt, present(cts))
    own = both(reached, laned)
    shared = both(reached, [not m for m in laned])
    if size == 0 or not any(reached):
        return scatter(map(zeros, select(operands, reached)), reached)
    width = policy.block_width(it.step, it.apart(laned), size)

    def add(totals: Arrays, found: Arrays) -> tuple[Arrays, Arrays]:
        found = or_zeros(select(found, shared), totals), select(found, own)
        return [a + b for a, b in zip(totals, found[0], strict=True)], found[1]

    def one_lane(totals: Arrays, lane: Any) -> tuple[Arrays, Arrays]:
        mine, count, cts = lane
        return add(totals, pull(it, (*scatter(mine, laned, operands), count), wrt, cts))

    def one_block(totals: Arrays, block: Any) -> tuple[Arrays, Arrays]:
        lanes, is_real = block
        mine = scatter([take_lanes(x, lanes) for x in select(operands, laned)], laned, operands)
        block_cts = [
            None if ct is None else where_lanes(is_real, take_lanes(ct, lanes), 0) for ct in cts
        ]
        found = _pull_masked(pull, it, mine, laned, take_lanes(passes, lanes), reached, block_cts)
        return add(totals, found)

    totals: Arrays = [zeros(x) for x in select(operands, shared)]
    if width == 1:
        totals, stacked = lax.scan(one_lane, totals, (select(operands, laned), passes, cts))
    else:
        # The padding repeats the shortest lane, with a zero cotangent.
        order, padding = jnp.argsort(passes), -size % width
        places = np.arange(-padding, size).reshape(-1, width)
        totals, stacked = lax.scan(one_block, totals, (order[np.maximum(places, 0)], places >= 0))
        place = jnp.zeros_like(order).at[order].set(jnp.arange(size, dtype=order.dtype) + padding)
        stacked = [take_lanes(x.reshape(places.size, *x.shape[2:]), place) for x in stacked]
    return scatter(stacked, own, scatter(totals, shared))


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
