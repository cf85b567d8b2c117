"""The loop primitive with no graph around it, and a naive oracle with the same signature.

Both take `step(*consts, *carry, *row, index) -> (*carry, *records, done)`. With `watch`, a NaN in
the first leaf of the carry stops the loop. With a `gate` that is false, it takes no pass.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.control.iteration import COUNT, Iteration, LoopOutputs
from jaxplan.control.loop import loop
from jaxplan.control.nans import Watch
from jaxplan.control.tracing.staging import Staged, type_of


def iterate(step, consts, carry, rows=(), limit=None, every=1, watch=False, gate=None, by=loop):
    extras = [] if gate is None else [gate]
    extras += [jnp.zeros(jnp.shape(carry[0]), bool)] if watch else []
    operands = list(map(jnp.asarray, (*extras, *consts, *carry, *rows)))
    n_consts, n_fixed = len(extras) + len(consts), len(operands) - len(rows)
    types = [type_of(x, x.shape[i >= n_fixed :]) for i, x in enumerate(operands)]
    iteration = Iteration(
        name="test",
        step=Staged(lambda *args: step(*args[len(extras) :]), (*types, COUNT)),
        n_consts=n_consts,
        n_carry=len(carry),
        limit=limit,
        stops=True,
        watch=Watch(((n_consts, len(extras) - 1),), None, False) if watch else None,
        record_every=every,
        has_gate=gate is not None,
    )
    return iteration.outputs(by(iteration, operands))


def iterate_in_python(step, consts, carry, rows=(), limit=None, every=1, watch=False, gate=None):
    n, carry = len(carry), list(carry)
    records = step(*consts, *carry, *(x[0] for x in rows), 0)[n:-1]
    history = [np.zeros_like(x, shape=(len(range(0, limit, every)), *np.shape(x))) for x in records]
    passes, done = 0, gate is not None and not gate
    while not done and passes != limit:
        *outs, done = step(*consts, *carry, *(x[passes] for x in rows), passes)
        carry = outs[:n]
        if passes % every == 0:
            for stack, record in zip(history, outs[n:], strict=True):
                stack[passes // every] = record
        passes += 1
        if watch and passes % 16 == 0 and np.isnan(carry[0]).any():
            break
    return LoopOutputs(list(map(np.asarray, carry)), history, np.int32(passes), np.bool_(done), [])


def in_python(fn, axes):
    """`jax.vmap(fn, axes)` as a Python loop, for axes that are 0 or None."""

    def run(*args):
        pairs = list(zip(args, axes, strict=True))
        (size,) = {len(x) for x, axis in pairs if axis == 0}
        lanes = [fn(*(x if axis is None else x[i] for x, axis in pairs)) for i in range(size)]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *lanes)

    return run


def squaring(cap, square=lambda x: x * x):
    """A function that squares until it reaches 100. It is x**8 near 2, and x**4 near 4."""

    def step(x, _):
        x = square(x)
        return x, x >= 100

    return lambda x: iterate(step, [], [x], limit=cap).carry[0]


def forward(fn):
    """`jax.grad`, by forward mode."""
    return lambda x: jax.jvp(fn, (x,), (jnp.ones_like(x),))[1]


def directional_slopes(loss, point, direction):
    """The derivative of `loss` along a direction: by forward mode, and by reverse mode."""
    pairs = zip(jax.grad(loss)(point), direction, strict=True)
    return [jax.jvp(loss, (point,), (direction,))[1], sum(jnp.vdot(*pair) for pair in pairs)]
