"""One chunk through a stream's stages: effects in the shell, and the rest in regions."""

from itertools import groupby
from typing import Any

import jax

from jaxplan.compiler.effects import is_effect
from jaxplan.core.narrowing import is_wide, narrow
from jaxplan.core.values import PyTree, flatten, normalise
from jaxplan.graph.nodes import Call, Stream
from jaxplan.graph.semantics import rules
from jaxplan.graph.semantics.sources import is_host_stage
from jaxplan.lowering.host.chunks import PureStages
from jaxplan.lowering.tracing import unify
from jaxplan.shell.context import RunContext
from jaxplan.shell.steps.effects import run_kernel


class Stages(PureStages):
    def __init__(self, node: Stream, context: RunContext) -> None:
        inits = [
            context.hold(context.read_wide(init))
            if is_host_stage(node, i)
            else normalise(init.fill(context.values, _put))
            for i, init in enumerate(node.args[1:])
        ]
        super().__init__(context.compiled, node, context.values, inits)
        self._context = context
        self._is_effect = [is_effect(node.stage(i)) for i in range(len(node.kinds))]
        self.is_pure = not any(self._is_effect)

    def run(self, stages: range, number: int, chunk: PyTree) -> PyTree:
        """What `stages` give for the chunk of this number."""
        for has_effect, group in groupby(stages, self._is_effect.__getitem__):
            alike = list(group)
            if has_effect:
                for i in alike:
                    chunk = self._effect(i, number, chunk)
            else:
                chunk = self.run_part(range(alike[0], alike[-1] + 1), chunk)
        return chunk

    def _effect(self, i: int, number: int, chunk: PyTree) -> PyTree:
        node, stage, before = self._node, self._node.stage(i), self.states[i]
        assert isinstance(stage, Call)
        inner = self._context.at_pass(number).inside(node.bodies[i], before, chunk)
        inner.check()
        inner.values[stage.id] = run_kernel(stage, inner)
        after, out = rules.stage_result(node, i, inner.read_held(node.bodies[i].results[0]))
        leaves, treedef = flatten(after)
        types = unify.carry_types(stage, self._inits[i] if number == 0 else before, after)
        self.states[i] = treedef.unflatten(list(map(_as_state, leaves, types)))
        return out


def _put(literal: Any) -> jax.Array:
    """Unlike `to_jax`, this compiles nothing."""
    if not isinstance(literal, jax.Array):
        narrow(literal, what="a literal")
    return jax.device_put(literal)


def _as_state(leaf: Any, wanted: Any) -> Any:
    if not unify.is_type(wanted):
        return wanted
    is_kept = is_wide(leaf) and jax.typeof(leaf).dtype == wanted.dtype
    return leaf if is_kept else unify.cast(leaf, wanted)
