"""A loop and its pullback as JAX primitives, with their rules for `vmap` and differentiation.

Every rule gives a result in terms of these two primitives, on an iteration derived from the
first. So transformations compose in any order and to any depth, and lanes survive all of them.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters.partial_eval import JaxprTracer

from jaxplan.graph.rules import needs_cap
from jaxplan.xla import policy
from jaxplan.xla.cost import size_in_bytes
from jaxplan.xla.linear import LinearMap
from jaxplan.xla.loop import backward, forward
from jaxplan.xla.loop.blocks import pull_in_blocks, swap_results, swap_rows
from jaxplan.xla.loop.iteration import COUNT, FLAG, Iteration, unzip, zip_tangents
from jaxplan.xla.loop.refill import run_lanes
from jaxplan.xla.loop.tape import layout_of
from jaxplan.xla.primitive import define
from jaxplan.xla.staging import (
    Arrays,
    Mask,
    both,
    either,
    present,
    push_forward,
    scatter,
    select,
    spread,
    type_of,
    with_lanes,
)


def loop(it: Iteration, operands: Arrays, laned: Mask | None = None) -> list[Any]:
    """`(*carry, *history, passes, done)`. With `laned`, for each lane of those operands."""
    return loop_p.bind(*operands, it=it, laned=laned, taped=False)


def _run(*args: Any, it: Iteration, laned: Mask | None, taped: bool) -> Arrays:
    if laned is not None:
        return run_lanes(it, args, laned)
    return forward.run(it, it.split(args), layout_of(it) if taped else None)


def _result_types(*args: Any, it: Iteration, laned: Mask | None, taped: bool) -> Arrays:
    types = [*it.carry_types, *it.history_types, COUNT, FLAG]
    if laned is not None:
        return with_lanes(types, (True,) * len(types), select(args, laned)[0].shape[0])
    return types + jax.tree.leaves(layout_of(it).tape_types()) if taped else types


def _batch(
    args: Arrays, mask: Mask, size: int, *, it: Iteration, laned: Mask | None, taped: bool
) -> tuple[Arrays, Mask]:
    everything = (True,) * (it.n_results + 2)
    if laned is not None:
        return _more_lanes(it, args, laned, mask, size), everything
    flow, done_differs = it.batched(mask)
    if done_differs or any(both(it.watch, flow.results[: it.n_carry])):
        outs, batched = loop(it, args, mask), everything
    else:
        args = swap_rows(it, spread(args, mask, flow.operands, size), flow.operands)
        outs = swap_results(it, loop(it.in_lockstep(flow, size), args), flow.results)
        batched = (*flow.results, False, False)
    # A tape sized for one lane is wrong for many. The pullback makes its own, a block at a time.
    blank = _blank_tape(it, taped)
    return [*outs, *blank], (*batched, *[False] * len(blank))


def _more_lanes(it: Iteration, args: Arrays, inner: Mask, outer: Mask, size: int) -> Arrays:
    """Lanes of lanes become one queue, unless that would copy large shared operands."""
    x, has_outer = select(zip(args, outer, strict=True), inner)[0]
    count = x.shape[has_outer]
    copied = sum(
        size_in_bytes(x) * (size if a else count)
        for x, a, b in zip(args, inner, outer, strict=True)
        if a != b
    )
    if copied > policy.COPY_BYTES:
        return lax.map(
            lambda mine: loop(it, scatter(mine, outer, args), inner), select(args, outer)
        )

    def merge(x: Any, has_inner: bool, has_outer: bool) -> Any:
        if not (has_inner or has_outer):
            return x
        x = x if has_outer else x[None]
        x = x if has_inner else x[:, None]
        return jnp.broadcast_to(x, (size, count, *x.shape[2:])).reshape(size * count, *x.shape[2:])

    outs = loop(it, list(map(merge, args, inner, outer)), either(inner, outer))
    return [x.reshape(size, count, *x.shape[1:]) for x in outs]


def _push(
    operands: Arrays, tangents: Arrays, *, it: Iteration, laned: Mask | None, taped: bool = False
) -> tuple[Arrays, Arrays]:
    """Forward mode: one loop that carries tangents beside the values, and needs no cap."""
    given = present(tangents)
    flow = it.perturbed(given)
    masks = it.split(flow.operands)
    if laned is not None:
        pairs = zip(it.split(laned), masks, strict=True)
        laned = tuple(own for group, mask in pairs for own in (*group, *select(group, mask)))
    outs = loop(it.with_tangents(given), zip_tangents(operands, tangents, masks), laned)
    results, found = unzip(outs, it.groups(flow.results))
    rest = [*outs[-2:], *_blank_tape(it, taped)]
    return [*results, *rest], [*found, *[None] * len(rest)]


def _blank_tape(it: Iteration, taped: bool) -> Arrays:
    return jax.tree.leaves(layout_of(it).blank()) if taped else []


def _derivative(it: Iteration, wrt: Mask, laned: Mask | None) -> LinearMap:
    """From the operands' tangents to the results'. Its residuals: operands, passes, any tape."""
    n = it.n_operands

    def push(residuals: Arrays, tangents: Arrays) -> Arrays:
        return _push(residuals[:n], tangents, it=it, laned=laned)[1][: it.n_results]

    def pull(residuals: Arrays, cts: Arrays) -> Arrays:
        if not any(backward.reached_operands(it, wrt, present(cts))):
            return [None] * n
        if it.limit is None:
            raise needs_cap(it.name)
        if laned is None:
            return _pull(it, residuals, wrt, cts)
        return pull_in_blocks(_pull, it, residuals[:n], laned, residuals[n], wrt, cts)

    return LinearMap(push, pull, it.functions)


def _jvp(
    args: Arrays, tangents: Arrays, *, it: Iteration, laned: Mask | None, taped: bool
) -> tuple[Arrays, Arrays]:
    # Tangents are of this class when JAX is linearising. A wrong guess costs time, nothing else.
    is_reverse = any(isinstance(t, JaxprTracer) for t in tangents)
    n, wrt = it.n_results, present(tangents)
    primal = it if taped else it.as_differentiated(wrt)
    can_tape = laned is None and it.limit is not None and primal is it
    outs = loop_p.bind(*args, it=primal, laned=laned, taped=taped or (is_reverse and can_tape))
    results = it.perturbed(wrt).results
    residuals = (*args, outs[n], *outs[n + 2 :])
    found = _derivative(it, wrt, laned)(
        residuals, tangents, scatter(select(outs[:n], results), results)
    )
    outs = outs if taped else outs[: n + 2]
    return outs, [*found, *[None] * (len(outs) - n)]


loop_p = define("jaxplan_loop", _run, _result_types, _batch, _jvp, _push)


def _pull(it: Iteration, residuals: Arrays, wrt: Mask, cts: Arrays, axes: int = 0) -> list[Any]:
    """The operands' cotangents. Each of `cts` has `axes` leading axes, as in `jacrev`."""
    given = present(cts)
    reached = backward.reached_operands(it, wrt, given)
    if not any(reached):
        return [None] * len(reached)
    found = pull_p.bind(*residuals, *select(cts, given), it=it, wrt=wrt, given=given, axes=axes)
    return scatter(found, reached)


def _split_pull(args: Arrays, given: Mask) -> tuple[Arrays, Arrays]:
    """The residuals and the cotangents among a pullback's operands."""
    fixed = len(args) - sum(given)
    return args[:fixed], scatter(args[fixed:], given)


def _over_axes(fn: Any, axes: int) -> Any:
    for _ in range(axes):
        fn = jax.vmap(fn)
    return fn


def _run_pull(*args: Any, it: Iteration, wrt: Mask, given: Mask, axes: int) -> Arrays:
    residuals, cts = _split_pull(args, given)
    passes, *flat_tape = residuals[it.n_operands :]
    tape = layout_of(it).unflatten(flat_tape) if flat_tape else None
    operands = it.split(residuals)
    return _over_axes(lambda cts: backward.pull(it, operands, passes, tape, wrt, cts), axes)(cts)


def _pull_types(*args: Any, it: Iteration, wrt: Mask, given: Mask, axes: int) -> Arrays:
    reached = select(args[: it.n_operands], backward.reached_operands(it, wrt, given))
    return [type_of(x, (*args[-1].shape[:axes], *x.shape)) for x in reached]


def _batch_pull(
    args: Arrays, mask: Mask, size: int, *, it: Iteration, wrt: Mask, given: Mask, axes: int
) -> tuple[Arrays, Mask]:
    n, fixed = it.n_operands, len(args) - sum(given)
    args = spread(args, mask, (*[False] * fixed, *[True] * sum(given)), size)
    residuals, cts = _split_pull(args, given)
    reached = backward.reached_operands(it, wrt, given)
    if not any(mask[:fixed]):
        found = _pull(it, residuals, wrt, cts, axes + 1)
        return select(found, reached), (True,) * sum(reached)

    # Each lane has a cotangent of its own, even for an operand that lanes share.
    laned = either(mask[:n], reached)
    operands = spread(residuals[:n], mask[:n], laned, size)
    passes = residuals[n]

    def pull(cts: Arrays) -> Arrays:
        if mask[n] or not any(mask[:n]):
            counts = jnp.broadcast_to(passes, (size,))
            return select(pull_in_blocks(_pull, it, operands, laned, counts, wrt, cts), reached)
        flow, _ = it.counted().batched(laned)
        wide = swap_rows(it, spread(operands, laned, flow.operands, size), flow.operands)
        live = both(given, flow.results)
        cts = swap_results(it, scatter(select(cts, live), live), live)
        found = _pull(it.counted().in_lockstep(flow, size), (*wide, passes), reached, cts)
        return select(swap_rows(it, found, present(found)), reached)

    cts = jax.tree.map(lambda ct: jnp.moveaxis(ct, 0, axes), cts)
    return [jnp.moveaxis(x, axes, 0) for x in _over_axes(pull, axes)(cts)], (True,) * sum(reached)


def _curvature(it: Iteration, residuals: Arrays, direction: Arrays, wrt: Mask) -> Arrays:
    """How the cotangents of `wrt` change as the operands move in `direction`.

    `residuals` are the operands, the passes and the results' cotangents. The map is a Hessian, so
    it is its own transpose, and it equals the pullback of the loop that carries tangents.
    """
    n, moved = it.n_operands, present(direction)
    operands, passes, cts = residuals[:n], residuals[n], residuals[n + 1 :]
    if it.step.has_custom_vjp:
        # Such a rule has a derivative only after it has been transposed.
        reached = backward.reached_operands(it, wrt, present(cts))
        _, found = push_forward(
            lambda *xs: backward.pull(it, it.split(xs), passes, None, wrt, cts), operands, direction
        )
        return scatter(found, reached)
    flow = it.perturbed(moved)
    masks, groups = it.split(flow.operands), it.groups(flow.results)
    pairs = zip(it.split(wrt), masks, strict=True)
    joint_wrt = tuple(w for group, mask in pairs for w in (*group, *[False] * sum(mask)))
    joint_cts = [
        ct
        for group, mask in zip(it.groups(cts), groups, strict=True)
        for ct in (*[None] * len(mask), *select(group, mask))
    ]
    joint = (*zip_tangents(operands, direction, masks), passes)
    return unzip(_pull(it.with_tangents(moved), joint, joint_wrt, joint_cts), masks)[0]


def _jvp_pull(
    args: Arrays, tangents: Arrays, *, it: Iteration, wrt: Mask, given: Mask, axes: int
) -> tuple[Arrays, Arrays]:
    n = it.n_operands
    residuals, cts = _split_pull(args, given)
    direction, ct_tangents = tangents[:n], _split_pull(tangents, given)[1]
    moved, reached = present(direction), backward.reached_operands(it, wrt, given)

    def towards(target: Mask) -> Any:
        def apply(fixed: Arrays, vector: Arrays) -> Arrays:
            return _curvature(
                it, (*fixed[: n + 1], *scatter(fixed[n + 1 :], given)), vector, target
            )

        return apply

    curvature = LinearMap(towards(reached), towards(moved), it.functions)

    def tangent(pair: tuple[Arrays, Arrays]) -> Arrays:
        cts, ct_tangents = pair
        fixed = (*residuals[: n + 1], *select(cts, given))
        terms = (
            curvature(fixed, direction, scatter(select(residuals[:n], reached), reached)),
            _derivative(it, wrt, None).transposed(residuals, ct_tangents),
        )
        pairs = select(zip(*terms, strict=True), reached)
        return [b if a is None else a if b is None else a + b for a, b in pairs]

    outs = pull_p.bind(*args, it=it, wrt=wrt, given=given, axes=axes)
    return outs, _over_axes(tangent, axes)((cts, ct_tangents))


pull_p = define("jaxplan_pull", _run_pull, _pull_types, _batch_pull, _jvp_pull)
