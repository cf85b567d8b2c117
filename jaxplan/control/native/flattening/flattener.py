"""A jaxpr as one flat list of the steps that a kernel has rules for.

Calls are inlined, primitives that have a rewrite are replaced by it, repeated and unused steps are
dropped, and a product that feeds only a sum is joined to it.
"""

import functools
from collections.abc import Container, Hashable, Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxplan.control.calls import LoopCall
from jaxplan.control.native.flattening.normal_form import Name, NormalForm, Operation, needed
from jaxplan.control.native.flattening.short_loops import written_out
from jaxplan.control.native.ir.pairs import part_type
from jaxplan.control.native.ir.values import Unfusable, current
from jaxplan.control.native.rewrites import REWRITES
from jaxplan.control.rewriting import equinox
from jaxplan.control.tracing.primitive import EXPANSIONS, Target, expanding_for, expansion
from jaxplan.control.tracing.staging import key_words, or_zeros, pull_back, select, type_of, zeros
from jaxplan.core.host import is_key

_CALLS = {
    **dict.fromkeys(("jit", "remat2", "checkpoint"), "jaxpr"),
    **dict.fromkeys(("call", "closed_call", "eval_jaxpr"), "call_jaxpr"),
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
    "custom_vmap_call": "call",
}
_IDENTITIES = {
    *("copy", "copy_p", "stop_gradient", "device_put", "optimization_barrier"),
    *("name", "pvary", "stage", "sharding_constraint"),
    *equinox.ASSERTIONS,
}
_IN_KERNEL = Target("kernel")
_WRITTEN_OUT = 150
"""Times the size of a small array: the elements that a loop that is written out may compute."""


def normal_form(function: Any, ruled: Container[str]) -> NormalForm:
    """The normal form of a jaxpr, or of anything that has one, in the primitives `ruled`."""
    flattener, jaxpr = _Flattener(ruled), getattr(function, "jaxpr", function)
    if jaxpr.effects:
        raise Unfusable("its body has an effect, such as printing or a callback")
    inputs = [_name(v.aval) for v in jaxpr.invars]
    outputs = flattener.inline(function, inputs)
    steps = needed(flattener.steps, outputs)
    for step in steps:
        if step.primitive not in ruled:
            raise Unfusable(f"its body uses {step.primitive}, which kernels lack")
        for name in (*step.operands, *step.results):
            part_type(name.dtype)  # It refuses the types that kernels lack.
    return NormalForm.of(inputs, steps, outputs)


def _name(aval: Any) -> Name:
    if not hasattr(aval, "dtype") or not all(isinstance(n, int) for n in aval.shape):
        raise Unfusable(f"kernels have no values of type {aval}")
    return Name(aval.shape, aval.dtype)


class _Flattener:
    def __init__(self, ruled: Container[str]) -> None:
        self.ruled = ruled
        self.steps: list[Operation] = []
        self.seen: dict[Hashable, Any] = {}

    def constant(self, value: Any, aval: Any) -> Name:
        name = _name(aval)
        with jax.ensure_compile_time_eval():
            name.constant = np.asarray(key_words(value), None if is_key(value) else aval.dtype)
        return self.seen.setdefault((name.shape, name.dtype, name.constant.tobytes()), name)

    def inline(self, function: Any, args: Sequence[Name]) -> list[Name]:
        jaxpr = getattr(function, "jaxpr", function)
        consts = zip(jaxpr.constvars, getattr(function, "consts", ()), strict=True)
        names = {v: self.constant(value, v.aval) for v, value in consts}
        names |= dict(zip(jaxpr.invars, args, strict=True))

        def read(atom: Any) -> Name:
            is_literal = isinstance(atom, core.Literal)
            return self.constant(atom.val, atom.aval) if is_literal else names[atom]

        for eqn in jaxpr.eqns:
            results = self.equation(eqn, list(map(read, eqn.invars)))
            names.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def equation(self, eqn: core.JaxprEqn, args: list[Name]) -> Sequence[Name]:
        name, params = eqn.primitive.name, eqn.params
        if name in _IDENTITIES:
            return args
        if name in _CALLS:
            return self.inline(params[_CALLS[name]], args)
        if name == "custom_linear_solve":
            counts = params["const_lengths"]
            first = counts.matvec + counts.vecmat
            operands = [*args[first : first + counts.solve], *args[sum(counts) :]]
            return self.inline(params["jaxprs"].solve, operands)
        if None in (platforms := params.get("branches_platforms") or ()):
            # The same code serves every target, so it takes the arm that needs no platform.
            return self.inline(params["branches"][platforms.index(None)], args[1:])
        if call := equinox.raising_callback(eqn):
            quiet, loud = params["branches"]
            message = self.inline(_giving(loud, call.invars), args[1:])
            name, params = "alarm", {"callback": call.params["callback"]}
            args = [args[0], *message, *self.inline(quiet, args[1:])]
            self.steps.append(
                step := Operation(name, args, [_name(v.aval) for v in eqn.outvars], params)
            )
            return step.results
        with eqn.ctx.manager:  # It has the settings that random bits depend on.
            replacement = self.replacement(eqn)
        if replacement is not None:
            return self.inline(replacement, args)
        if name in ("jaxplan_loop", "jaxplan_pull") and (short := self.short_loop(eqn, args)):
            return self.inline(short, args)
        if name == "jaxplan_pull":  # A kernel writes its own tape.
            residuals, cts = params["call"].split(args)
            args = [*residuals.without_tape(), *filter(None, cts)]
        step = Operation(name, args, [_name(v.aval) for v in eqn.outvars], params)
        with suppress(TypeError):  # Parameters need not be hashable.
            earlier = self.seen.setdefault((name, *args, *params.items()), step)
            if earlier is not step:
                return earlier.results
        self.steps.append(step)
        for result in step.results:
            result.step = step
        return step.results

    def short_loop(self, eqn: core.JaxprEqn, args: Sequence[Name]) -> Any:
        """A closed jaxpr with no loop for one of our loops or its pullback, if that is short."""
        call = eqn.params["call"]
        iteration, budget = call.iteration, _WRITTEN_OUT * current().unrolled
        run = written_out(iteration, args, lambda: normal_form(iteration.step, self.ruled), budget)
        if run is None:
            return None

        def results(*args: Any) -> Sequence[Any]:
            if isinstance(call, LoopCall):
                blank_tape = (zeros(v.aval) for v in iteration.outputs(eqn.outvars).tape)
                return [*run(*args), *blank_tape]
            residuals, cts = call.split(args)
            operand_cts = pull_back(run, residuals.operands, call.reached, (*cts, None, None))
            return or_zeros(select(operand_cts, call.reached), [v.aval for v in eqn.outvars])

        return jax.make_jaxpr(results)(*(type_of(v.aval) for v in eqn.invars))

    def replacement(self, eqn: Any) -> Any:
        """A closed jaxpr of simpler primitives for an equation, if it needs one and has one."""
        name, params = eqn.primitive.name, eqn.params
        if name in self.ruled and not _is_beyond_its_rule(eqn):
            return None
        types = tuple(jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in eqn.invars)
        if eqn.primitive in EXPANSIONS:
            return expansion(eqn.primitive, types, params, _IN_KERNEL)
        if name in REWRITES:
            key = name, types, repr(params), jax.threefry_partitionable.value
            if key not in self.seen:
                self.seen[key] = jax.make_jaxpr(functools.partial(REWRITES[name], **params))(*types)
            return self.seen[key]
        if name in equinox.FOR_ONE_LANE or name in equinox.COMPOSITES:
            meaning = equinox.FOR_ONE_LANE.get(name, eqn.primitive.impl)
            return jax.make_jaxpr(functools.partial(meaning, **params))(*types)
        if name == "call_hi_primitive":
            with expanding_for(_IN_KERNEL):
                return jax.make_jaxpr(functools.partial(eqn.primitive.to_lojax, **params))(*types)
        return None


def _giving(closed: core.ClosedJaxpr, atoms: Sequence[Any]) -> Any:
    """A closed jaxpr with other results."""
    jaxpr = closed.jaxpr
    names = jaxpr.debug_info._replace(result_paths=None)
    return closed.replace(jaxpr=jaxpr.replace(outvars=list(atoms), debug_info=names))


def _is_beyond_its_rule(eqn: Any) -> bool:
    if eqn.primitive.name == "bitcast_convert_type":
        return eqn.invars[0].aval.shape != eqn.outvars[0].aval.shape
    if eqn.primitive.name in ("jaxplan_loop", "jaxplan_pull"):
        call = eqn.params["call"]
        return call.is_batched is not None or getattr(call, "axes", 0) > 0
    return False
