"""`jax.jit` with a second way in, for flat arguments. Pytrees add half to a small call's time."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from jaxplan.core.values import flatten


class FlatJit:
    """`fn`, traced now, for arguments of the structure of `args`.

    JAX traces again when its settings change. If by then `fn` is no longer `unchanged()`, because
    a value that it captures was edited, the first trace is replayed instead.
    """

    def __init__(self, fn: Callable[..., Any], unchanged: Callable[[], bool], *args: Any) -> None:
        leaves, in_tree = flatten(args)
        out_trees: list[Any] = []
        traces: list[Any] = []

        def region(*leaves: Any) -> list[Any]:
            if traces and not unchanged():
                return jaxpr_as_fun(traces[0])(*leaves)
            outs, out_tree = flatten(fn(*in_tree.unflatten(leaves)))
            out_trees.append(out_tree)
            return outs

        self.flat = jax.jit(region)
        traces.append(self.flat.trace(*leaves).jaxpr)
        self.jaxpr = traces[0].jaxpr
        self.out_tree = out_trees[0]

    def __call__(self, *args: Any) -> Any:
        return self.out_tree.unflatten(self.flat(*jax.tree.leaves(args)))

    def lower(self, *args: Any) -> jax.stages.Lowered:
        return self.flat.lower(*jax.tree.leaves(args))
