"""Each workload as a jaxplan program, and as the hand-written JAX that it has to beat."""

from collections.abc import Callable
from typing import Any

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import lax

import jaxplan as jp
from experiments.benchmarks.workloads import Array, Iteration, Nested

CAP = 16_384
Function = Callable[..., Any]


def _loop(g: jp.Graph, it: Iteration, params: Callable[[Any], Any], cap: int) -> jp.Ref:
    def body(carry: Any) -> jp.Next:
        carry = g.call(it.step, carry, params(carry))
        return jp.Next(carry, until=g.call(it.done, carry))

    return g.loop(body, it.init, max_iterations=cap).carry


def ours(work: Iteration | Nested, cap: int = CAP) -> Function:
    g = jp.Graph()
    p = g.input("p")
    if isinstance(work, Nested):

        def solve_inner(carry: Any) -> Any:
            return p, _loop(g, work.inner, lambda _: work.inner_params(carry, p), cap)

        g.output(final=_loop(g, work.outer, solve_inner, cap))
    else:
        g.output(final=_loop(g, work, lambda _: p, cap))
    program = jp.compile(g)
    return lambda p: program(p=p)["final"]


def _while(it: Iteration, params: Callable[[Any], Any]) -> Any:
    def step(carry: Any) -> Any:
        return it.step(carry, params(carry))

    return lax.while_loop(lambda c: ~it.done(c), step, step(it.init))


def by_hand(work: Iteration | Nested) -> Function:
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


def gradient(solve: Function) -> Function:
    return jax.grad(lambda p: solve(p)[1].sum())


def batches(work: Iteration | Nested) -> dict[str, Function]:
    one = by_hand(work)
    return {
        "jaxplan": jax.vmap(ours(work)),
        "vmap": jax.vmap(one),
        "lax.map": lambda ps: lax.map(one, ps),
    }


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
