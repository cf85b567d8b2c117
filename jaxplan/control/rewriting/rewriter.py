"""Evaluating a traced function with our loop and switch in place of JAX's, at every depth."""

import functools
from collections.abc import Callable, Set
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax.extend import core, linear_util

from jaxplan.control.lanes import Run
from jaxplan.control.rewriting import equinox
from jaxplan.control.rewriting.constructs import CONSTRUCTS, run_cond, run_scan, run_while
from jaxplan.control.rewriting.obstacles import left_to_jax, obstacle
from jaxplan.control.tracing.staging import Arrays, select
from jaxplan.core.jaxprs import as_written, bind, has_users_rule, read, weak_as, with_jaxprs
from jaxplan.core.values import PyTree, Skeleton, split

_CALLS = ("jit", "closed_call", "eval_jaxpr", "remat2", "custom_linear_solve")
_CUSTOM = ("custom_jvp_call", "custom_vjp_call")


@dataclass(frozen=True)
class Rewriter:
    """Evaluates jaxprs, with one of our primitives for each loop and branch that allows it."""

    loop: Run
    """Binds the loop primitive. It is an argument because that primitive's rules rewrite too."""
    name: str
    """What `explain` calls the function that a loop is in."""
    lanes_are_apart: bool = False
    """Whether lanes never see each other here, whatever the code asks for."""
    memo: dict[Any, Any] = field(default_factory=dict)
    """What is known of each jaxpr. One that is called from many places is rewritten once."""

    def call(self, thunk: Callable[[], PyTree], tangents: Arrays = ()) -> PyTree:
        """Trace `thunk` and evaluate it. `tangents` are among the values that it closes over."""
        skeletons: list[Skeleton] = []

        def arrays() -> Arrays:
            result = thunk()
            mask = [isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(result)]
            traced, skeleton = split(result, mask)
            skeletons.append(skeleton)
            return traced

        closed, known = jax.make_jaxpr(arrays)(), set(map(id, tangents))
        pairs = zip(closed.jaxpr.constvars, closed.consts, strict=True)
        return skeletons[0].fill(self.evaluate(closed, (), {v for v, x in pairs if id(x) in known}))

    def evaluate(self, function: Any, args: Arrays, tangents: Set[Any] = frozenset()) -> Arrays:
        """`tangents` are those of a custom JVP rule. Loops and branches on them stay JAX's own.

        Reverse mode has to take such a loop apart into its values and its tangents.
        """
        jaxpr, linear = getattr(function, "jaxpr", function), set(tangents)
        values = dict(zip(jaxpr.constvars, getattr(function, "consts", ()), strict=True))
        values |= zip(jaxpr.invars, args, strict=True)
        for eqn in jaxpr.eqns:
            operands = read(values, eqn.invars)
            is_linear = [isinstance(v, core.Var) and v in linear for v in eqn.invars]
            with as_written(eqn):
                if not self._changes(eqn):
                    outs = bind(eqn, operands)
                elif not any(is_linear) or eqn.primitive.name in equinox.FOR_ONE_LANE:
                    outs = self._replace(eqn, operands)
                elif eqn.primitive.name == "jit":
                    inner = eqn.params["jaxpr"]
                    outs = self.evaluate(
                        inner, operands, set(select(inner.jaxpr.invars, is_linear))
                    )
                else:
                    with left_to_jax("a custom JVP rule runs it on tangents"):
                        outs = bind(eqn, operands)
            values.update(zip(eqn.outvars, outs, strict=True))
            linear.update(eqn.outvars if any(is_linear) else ())
        return [jax.numpy.asarray(x) for x in read(values, jaxpr.outvars)]

    def _changes(self, eqn: core.JaxprEqn) -> bool:
        name = eqn.primitive.name
        if name in equinox.FOR_ONE_LANE:
            # `nonbatchable` asserts that lanes are in step, which they no longer are.
            return self.lanes_are_apart or name == "nonbatchable"
        # A rule may have a loop where its function has none. Libraries have too many to look.
        if name in CONSTRUCTS or name == "custom_vjp_call" or has_users_rule(eqn):
            return True
        if name not in (*_CALLS, *_CUSTOM) or equinox.is_error_check(eqn):
            return False
        return any(map(self._has_changes, core.jaxprs_in_params(eqn.params)))

    def _remembered(self, jaxpr: core.Jaxpr, what: str, find: Callable[[], Any]) -> Any:
        key = jaxpr, what, self.lanes_are_apart
        if key not in self.memo:
            self.memo[key] = find()
        return self.memo[key]

    def _has_changes(self, jaxpr: core.Jaxpr) -> bool:
        return self._remembered(jaxpr, "changes", lambda: any(map(self._changes, jaxpr.eqns)))

    def _replace(self, eqn: core.JaxprEqn, operands: Arrays) -> Arrays:
        name = eqn.primitive.name
        if name in equinox.FOR_ONE_LANE:
            return [equinox.FOR_ONE_LANE[name](*operands, **eqn.params)]
        if name in CONSTRUCTS:
            return self._construct(eqn, operands)
        if name not in _CUSTOM:
            return replace(self, name=eqn.params.get("name", self.name))._inside(eqn, operands)
        body = eqn.params["call_jaxpr"]
        if equinox.is_checkpointing(eqn):
            if (hindrance := obstacle(body.jaxpr.eqns[0], self.lanes_are_apart)) is None:
                return self.evaluate(body, operands)
            with left_to_jax(hindrance.reason):
                return bind(eqn, operands)
        params = eqn.primitive.get_bind_params(eqn.params)
        function, *rules = params["subfuns"]
        is_jvp = name == "custom_jvp_call"
        params["subfuns"] = self._lazily(function), *(self._lazily(x, is_jvp) for x in rules)
        return eqn.primitive.bind(*operands, **params)

    def _lazily(self, fn: linear_util.WrappedFun, is_jvp: bool = False) -> linear_util.WrappedFun:
        """A function or one of its derivative rules, rewritten if JAX ever calls it."""

        def call(*args: jax.Array) -> Any:
            tangents = args[len(args) // 2 :] if is_jvp else ()
            return self.call(functools.partial(fn.call_wrapped, *args), tangents)

        return linear_util.wrap_init(call, debug_info=fn.debug_info)

    def _construct(self, eqn: Any, operands: Arrays) -> Arrays:
        if not (eqn.outvars or eqn.effects):
            return []
        if hindrance := obstacle(eqn, self.lanes_are_apart):
            with left_to_jax(hindrance.reason):
                return (bind if hindrance.covers_inside else self._inside)(eqn, operands)
        kind, inside = eqn.primitive.name, replace(self, lanes_are_apart=True)
        arrays = [jax.numpy.asarray(x) for x in operands]
        if kind == "cond":
            outs = run_cond(eqn, arrays, inside.evaluate)
        else:
            run = run_while if kind == "while" else run_scan
            outs = run(eqn, arrays, inside.evaluate, self.loop, f"{kind} in {self.name}")
        return weak_as(outs[: len(eqn.outvars)], eqn.outvars)

    def _inside(self, eqn: core.JaxprEqn, operands: Arrays) -> Arrays:
        """The same equation, with the functions that it holds rewritten."""

        def change(function: Any) -> Any:
            jaxpr = getattr(function, "jaxpr", function)
            if not self._has_changes(jaxpr) or any(
                hasattr(v.aval, "inner_aval") for v in jaxpr.invars
            ):
                return function
            trace = jax.make_jaxpr(lambda *args: self.evaluate(function, args))
            closed = self._remembered(
                function, "new", lambda: trace(*(v.aval for v in jaxpr.invars))
            )
            return closed if hasattr(function, "consts") else closed.jaxpr

        return bind(with_jaxprs(eqn, change), operands)
