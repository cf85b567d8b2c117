"""Helpers that tests in several folders share."""

import jax
import numpy as np

import jaxplan as jp


def program_and_oracle(build, *names):
    """`build(g, *inputs) -> ref` as two functions of the inputs: compiled, and by the reference."""
    g = jp.Graph()
    g.output(y=build(g, *(g.input(name) for name in names)))
    program = jp.compile(g)
    return (
        lambda *args, **seed: program(*args, **seed)["y"],
        lambda *args, **seed: jp.Executor().execute(g, dict(zip(names, args, strict=True), **seed))[
            "y"
        ],
    )


def compiled(build, *names):
    return program_and_oracle(build, *names)[0]


def assert_close(found, expected, rtol=1e-9, atol=1e-11):
    """The same structure, shapes and dtypes, and the same values to rounding."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, rtol=rtol, atol=atol)


def by_lane(fn, *batches):
    """`jax.vmap(fn)` done with a Python loop."""
    rows = [fn(*row) for row in zip(*batches, strict=True)]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *rows)


def difference(fn, x, direction, step=1e-6):
    """The central finite difference of `fn` at the pytree `x`."""

    def at(sign):
        return fn(jax.tree.map(lambda x, d: x + sign * step * d, x, direction))

    return jax.tree.map(lambda a, b: (a - b) / (2 * step), at(1), at(-1))
