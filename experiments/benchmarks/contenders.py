"""Each workload as a jaxplan program, and as the hand-written JAX that it has to beat."""

from collections.abc import Callable
from typing import Any

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import lax

import jaxplan as jp
from experiments.benchmarks.workloads import Array, Filter, Iteration, Nested

CAP = 16_384
Function = Callable[..., Any]


def _loop(g: jp.Graph, it: Iteration, params: Callable[[Any], Any], cap: int) -> jp.Ref:
    def body(carry: Any) -> jp.Next:
        carry = g.call(it.step, carry, params(carry))
        return jp.Next(carry, until=g.call(it.done, carry))

    return g.loop(body, it.init, max_iterations=cap).carry


def ours(work: Iteration | Nested | Filter, cap: int = CAP) -> Function:
    g = jp.Graph()
    p = g.input("p")
    if isinstance(work, Nested):

        def solve_inner(carry: Any) -> Any:
            return p, _loop(g, work.inner, lambda _: work.inner_params(carry, p), cap)

        g.output(final=_loop(g, work.outer, solve_inner, cap))
    elif isinstance(work, Filter):

        def update(carry: Any, row: Any) -> jp.Next:
            carry, record = g.call(work.step, carry, row, p).unpack(2)
            return jp.Next(carry, record=record)

        loop = g.loop(update, work.init, over=work.rows)
        g.output(final=(loop.carry, loop.history))
    else:
        g.output(final=_loop(g, work, lambda _: p, cap))
    program = jp.compile(g)
    return lambda p: program(p=p)["final"]


def _while(it: Iteration, params: Callable[[Any], Any]) -> Any:
    def step(carry: Any) -> Any:
        return it.step(carry, params(carry))

    return lax.while_loop(lambda c: ~it.done(c), step, step(it.init))


def by_hand(work: Iteration | Nested | Filter) -> Function:
    if isinstance(work, Filter):
        return lambda p: lax.scan(lambda carry, row: work.step(carry, row, p), work.init, work.rows)
    if isinstance(work, Iteration):
        return lambda p: _while(work, lambda _: p)
    return lambda p: _while(
        work.outer, lambda carry: (p, _while(work.inner, lambda _: work.inner_params(carry, p)))
    )


def by_equinox(it: Iteration) -> Function:
    return lambda p: eqxi.while_loop(
        lambda c: ~it.done(c),
        lambda c: it.step(c, p),
        jax.tree.map(jnp.asarray, it.init),
        max_steps=CAP,
        kind="checkpointed",
    )


def total(solve: Function, state: int = 1) -> Function:
    """The sum of this item of the final carry, or of its only one."""
    return lambda p: (final := solve(p))[state if len(final) > 1 else 0].sum()


def gradient(solve: Function, state: int = 1) -> Function:
    return jax.grad(total(solve, state))


def over_lanes(program: Function, rival: Function) -> dict[str, Function]:
    return {
        "jaxplan": jax.vmap(program),
        "vmap": jax.vmap(rival),
        "lax.map": lambda ps: lax.map(rival, ps),
    }


def batches(work: Iteration | Nested | Filter) -> dict[str, Function]:
    return over_lanes(ours(work), by_hand(work))


def branches(arms: list[Function]) -> dict[str, Function]:
    """Leaves out `vmap(lax.switch)`, which needs gigabytes here."""
    g = jp.Graph()
    labelled = {str(i): lambda row, arm=arm: g.call(arm, row) for i, arm in enumerate(arms)}
    g.output(row=g.branch(g.input("choice"), labelled, g.input("row")))
    program = jp.compile(g)

    def all_arms(choice: Array, rows: Array) -> Array:
        which = jnp.broadcast_to(choice[:, None], rows.shape)
        return lax.select_n(which, *[jax.vmap(arm)(rows) for arm in arms])

    def by_row(choice: Array, rows: Array) -> Array:
        return lax.map(lambda pair: lax.switch(pair[0], arms, pair[1]), (choice, rows))

    return {
        "jaxplan": jax.vmap(lambda choice, row: program(choice=choice, row=row)["row"]),
        "all arms": all_arms,
        "lax.map": by_row,
    }
