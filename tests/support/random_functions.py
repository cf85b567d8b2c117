"""Seeded plain JAX functions of nested control flow, from a vector and a number to a vector."""

import random

import jax
import jax.numpy as jnp
from jax import lax

KINDS = (
    "while",
    "while",
    "scan",
    "fori",
    "cond",
    "switch",
    "jit",
    "checkpoint",
    "jvp",
    "joint",
    "vjp",
)


def random_function(seed, depth=3, kinds=KINDS):
    """The function, and the kinds of construct in it."""
    rng, used = random.Random(seed), set()

    def make(depth):
        if depth == 0:
            a, b = rng.uniform(-1, 1), rng.uniform(-1, 1)
            return lambda x, p: jnp.sin(a * x + p) + b * jnp.roll(x, 1) * jnp.cos(p)
        used.add(kind := rng.choice(kinds))
        return _BUILDERS[kind](rng, make(depth - 1), make(rng.randrange(depth) // 2))

    return make(depth), used


def _while(rng, inner, after):
    scale = rng.choice([2, 9])

    def fn(x, p):
        # It takes no pass where p is negative.
        carry = lax.while_loop(
            lambda c: c[0] < scale * p, lambda c: (c[0] + 1, inner(c[1], p) / 2), (0, x)
        )
        return after(carry[1], p) + carry[0] / 8

    return fn


def _scan(rng, inner, after):
    options = {"reverse": rng.random() < 0.5, "unroll": rng.choice([1, 2, True])}
    length = rng.choice([0, 1, 3, 3])

    def fn(x, p):
        def step(x, row):
            return inner(x, p) / 2 + row, x * row

        last, seen = lax.scan(step, x, jnp.arange(length) * p, **options)
        return after(last, p) + jnp.arange(1.0, length + 1) @ seen / 4

    return fn


def _fori(rng, inner, after):
    return lambda x, p: lax.fori_loop(1, 3, lambda i, x: inner(x, p) / i, after(x, p))


def _cond(rng, inner, after):
    return lambda x, p: lax.cond(x[0] > p, inner, after, x, p)


def _switch(rng, inner, after):
    def fn(x, p):
        index = jnp.floor(4 * p).astype(int)  # It leaves the arms on both sides.
        return lax.switch(index, [after, inner, lambda x, p: -x], x, p)

    return fn


def _jvp(rng, inner, after):
    """Neither rule is the true derivative, so bypassing one shows."""
    fn = jax.custom_jvp(inner)
    fn.defjvp(lambda args, ts: (fn(*args), after(*args) * ts[0] + 3 * ts[1]))
    return fn


def _joint(rng, inner, after):
    """A rule whose loops and branches compute values and tangents together."""
    fn = jax.custom_jvp(inner)
    fn.defjvp(lambda args, ts: jax.jvp(inner, args, (2 * ts[0], ts[1])))
    return fn


def _vjp(rng, inner, after):
    fn = jax.custom_vjp(inner)
    fn.defvjp(lambda *args: (inner(*args), args), lambda args, ct: (after(*args) * ct, ct.sum()))
    return fn


_BUILDERS = {
    "while": _while,
    "scan": _scan,
    "fori": _fori,
    "cond": _cond,
    "switch": _switch,
    "jit": lambda rng, inner, after: jax.jit(lambda x, p: after(inner(x, p), p)),
    "checkpoint": lambda rng, inner, after: jax.checkpoint(lambda x, p: after(inner(x, p), p)),
    "jvp": _jvp,
    "joint": _joint,
    "vjp": _vjp,
}
