"""Running a JAX function inside a native kernel."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.control.iteration import COUNT, Iteration
from jaxplan.control.loop import loop
from jaxplan.control.tracing.staging import Staged, type_of, zeros
from tests.support.backends import running_as


def as_loop(fn, backend="native"):
    """`fn`, as the body of a loop of one pass. Under "native", it raises if it cannot fuse."""

    def run(*args):
        leaves, structure = jax.tree.flatten(args)
        leaves = list(map(jnp.asarray, leaves))
        outs, results = jax.tree.flatten(jax.eval_shape(fn, *structure.unflatten(leaves)))

        def step(*flat):
            return (*jax.tree.leaves(fn(*structure.unflatten(flat[: len(leaves)]))), np.False_)

        staged = Staged(step, [*map(type_of, leaves), *map(type_of, outs), COUNT])
        it = Iteration("body", staged, len(leaves), len(outs), 1, False, backend=backend)
        return results.unflatten(loop(it, [*leaves, *map(zeros, outs)])[: len(outs)])

    return run


def in_kernel(fn, *args):
    """`fn(*args)`, computed by a kernel for one lane."""
    with running_as("native"):
        return jax.jit(as_loop(fn))(*args)


def in_lanes(fn, *args):
    """`jax.vmap(fn)(*args)`, computed by a kernel."""
    with running_as("native"):
        return jax.jit(jax.vmap(as_loop(fn)))(*args)
