"""Evaluating a traced function with our loop and switch in place of JAX's, at every depth."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax.extend import core, linear_util

from jaxplan.control.plain import equinox
from jaxplan.control.plain.constructs import CONSTRUCTS
from jaxplan.control.plain.obstacles import obstacle
from jaxplan.control.tracing.staging import Arrays
from jaxplan.core.fingerprint.libraries import is_library_file
from jaxplan.core.jaxprs import as_written, bind, read, with_jaxprs
from jaxplan.core.values import Skeleton, split, weaken

_CALLS = ("jit", "closed_call", "eval_jaxpr", "remat2", "custom_linear_solve")
_CUSTOM = ("custom_jvp_call", "custom_vjp_call")


def rewritten(thunk: Callable[[], Any], name: str, lanes_are_apart: bool = False) -> Any:
    """What `thunk()` gives, computed with our primitives. It may close over tracers.

    Args:
        name: what `explain` calls the function that a loop is in, unless a `jit` is nearer.
        lanes_are_apart: whether lanes never see each other here, whatever the code asks for.
    """
    return _Rewriter(name, lanes_are_apart).call(thunk)


@dataclass(frozen=True)
class _Rewriter:
    name: str
    lanes_are_apart: bool
    memo: dict[Any, Any] = field(default_factory=dict)
    """What is known of each jaxpr. One that is called from many places is rewritten once."""

    def call(self, thunk: Callable[[], Any]) -> Any:
        skeletons: list[Skeleton] = []

        def arrays() -> Arrays:
            result = thunk()
            mask = [isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(result)]
            traced, skeleton = split(result, mask)
            skeletons.append(skeleton)
            return traced

        closed = jax.make_jaxpr(arrays)()
        return skeletons[0].fill(self.evaluate(closed, ()))

    def evaluate(self, function: Any, args: Arrays) -> Arrays:
        jaxpr = getattr(function, "jaxpr", function)
        values = dict(zip(jaxpr.constvars, getattr(function, "consts", ()), strict=True))
        values |= zip(jaxpr.invars, args, strict=True)
        for eqn in jaxpr.eqns:
            operands = read(values, eqn.invars)
            with as_written(eqn):
                outs = self._replace(eqn, operands) if self._changes(eqn) else bind(eqn, operands)
            values.update(zip(eqn.outvars, outs, strict=True))
        return [jax.numpy.asarray(x) for x in read(values, jaxpr.outvars)]

    def _changes(self, eqn: Any) -> bool:
        name = eqn.primitive.name
        if name in equinox.FOR_ONE_LANE:
            # `nonbatchable` asserts that lanes are in step, which they no longer are.
            return self.lanes_are_apart or name == "nonbatchable"
        if name in CONSTRUCTS or name == "custom_vjp_call" or _has_users_jvp(eqn):
            return True
        if name not in (*_CALLS, *_CUSTOM) or equinox.is_error_check(eqn):
            return False
        return any(map(self._has_changes, core.jaxprs_in_params(eqn.params)))

    def _remembered(self, jaxpr: Any, what: str, find: Callable[[], Any]) -> Any:
        key = jaxpr, what, self.lanes_are_apart
        if key not in self.memo:
            self.memo[key] = find()
        return self.memo[key]

    def _has_changes(self, jaxpr: Any) -> bool:
        return self._remembered(jaxpr, "changes", lambda: any(map(self._changes, jaxpr.eqns)))

    def _replace(self, eqn: Any, operands: Arrays) -> Arrays:
        name = eqn.primitive.name
        if name in equinox.FOR_ONE_LANE:
            return [equinox.FOR_ONE_LANE[name](*operands, **eqn.params)]
        if name in CONSTRUCTS:
            return self._construct(eqn, operands)
        if name not in _CUSTOM:
            return replace(self, name=eqn.params.get("name", self.name))._inside(eqn, operands)
        body = eqn.params["call_jaxpr"]
        if equinox.is_checkpointing(eqn):
            is_taken = obstacle(body.jaxpr.eqns[0]) is None
            return self.evaluate(body, operands) if is_taken else bind(eqn, operands)
        params = eqn.primitive.get_bind_params(eqn.params)
        params["subfuns"] = tuple(map(self._rule, params["subfuns"]))
        return eqn.primitive.bind(*operands, **params)

    def _rule(self, rule: linear_util.WrappedFun) -> linear_util.WrappedFun:
        """A function or one of its derivative rules, rewritten if JAX ever calls it."""
        return linear_util.wrap_init(
            lambda *args: self.call(functools.partial(rule.call_wrapped, *args)),
            debug_info=rule.debug_info,
        )

    def _construct(self, eqn: Any, operands: Arrays) -> Arrays:
        if not (eqn.outvars or eqn.effects):
            return []
        if found := obstacle(eqn, self.lanes_are_apart):
            return (bind if found.covers_inside else self._inside)(eqn, operands)
        kind, inside = eqn.primitive.name, replace(self, lanes_are_apart=True)
        arrays = [jax.numpy.asarray(x) for x in operands]
        outs = CONSTRUCTS[kind](eqn, arrays, inside.evaluate, f"{kind} in {self.name}")
        return [weaken(x) if v.aval.weak_type else x for x, v in zip(outs, eqn.outvars)]  # noqa: B905

    def _inside(self, eqn: Any, operands: Arrays) -> Arrays:
        """The same equation, with the functions that it holds rewritten."""

        def change(function: Any) -> Any:
            jaxpr = getattr(function, "jaxpr", function)
            if not self._has_changes(jaxpr) or any(hasattr(v.aval, "inner_aval") for v in jaxpr.invars):
                return function
            trace = jax.make_jaxpr(lambda *args: self.evaluate(function, args))
            closed = self._remembered(function, "new", lambda: trace(*(v.aval for v in jaxpr.invars)))
            return closed if hasattr(function, "consts") else closed.jaxpr

        return bind(with_jaxprs(eqn, change), operands)


def _has_users_jvp(eqn: Any) -> bool:
    """A user's rule may have a loop where its function has none. Libraries' rules are many."""
    if eqn.primitive.name != "custom_jvp_call":
        return False
    file = eqn.params["jvp_jaxpr_fun"].debug_info.func_filename
    return bool(file) and not is_library_file(file)
