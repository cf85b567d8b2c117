"""`jax.jit` with a second way in, for flat arguments. Pytrees add half to a small call's time."""

from collections.abc import Callable
from typing import Any

import jax

from jaxplan.core.values import flatten


class FlatJit:
    """`fn`, traced now, for arguments of the structure of `args`."""

    def __init__(self, fn: Callable[..., Any], *args: Any) -> None:
        leaves, in_tree = flatten(args)
        out_trees = []

        def region(*leaves: Any) -> list[Any]:
            outs, out_tree = flatten(fn(*in_tree.unflatten(leaves)))
            out_trees.append(out_tree)
            return outs

        self.flat = jax.jit(region)
        self.jaxpr = self.flat.trace(*leaves).jaxpr.jaxpr
        self.out_tree = out_trees[0]

    def __call__(self, *args: Any) -> Any:
        return self.out_tree.unflatten(self.flat(*jax.tree.leaves(args)))

    def lower(self, *args: Any) -> jax.stages.Lowered:
        return self.flat.lower(*jax.tree.leaves(args))
