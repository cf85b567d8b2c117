"""Evaluating a jaxpr one equation at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from jaxplan.core.identity.libraries import is_library_file
from jaxplan.core.values import weaken

CALLS = ("jit", "closed_call", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call")
"""The primitives whose value is that of their `callee`."""
_RULES = {"custom_jvp_call": "jvp_jaxpr_fun", "custom_vjp_call": "bwd"}
"""The parameter that holds each primitive's rule."""
_OWN_FOLDER = Path(__file__).parents[1]


def read(values: Mapping[Any, Any], atoms: Sequence[Any]) -> list[Any]:
    """The value of each of a jaxpr's variables and literals."""
    return [v.val if isinstance(v, Literal) else values[v] for v in atoms]


def variables(atoms: Sequence[Any]) -> Iterator[Var]:
    """Those that are not literals."""
    return (v for v in atoms if isinstance(v, Var))


def needed_for(jaxpr: Jaxpr, results: Sequence[Any]) -> set[Var]:
    """The variables that some of a jaxpr's results, or its effects, depend on."""
    needed = set(variables(results))
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or not needed.isdisjoint(eqn.outvars):
            needed.update(variables(eqn.invars))
    return needed


def weak_as(values: Sequence[Any], atoms: Sequence[Any]) -> list[Any]:
    """The values, each weakly typed if the variable that it stands for is."""
    return [weaken(x) if v.aval.weak_type else x for x, v in zip(values, atoms, strict=True)]


def callee(eqn: JaxprEqn) -> tuple[Any, Sequence[Any]]:
    """The jaxpr that one of `CALLS` runs, and its consts."""
    inner = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
    return getattr(inner, "jaxpr", inner), getattr(inner, "consts", ())


@contextmanager
def as_written(eqn: JaxprEqn) -> Iterator[None]:
    """A context with the names, the traceback and the settings that `eqn` was traced with."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        yield


def bind(eqn: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """The results of an equation on `operands`, as a sequence even if there is one."""
    outs = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return outs if eqn.primitive.multiple_results else [outs]


def with_jaxprs(eqn: JaxprEqn, change: Callable[[Any], Any]) -> JaxprEqn:
    """An equation with `change` applied to each jaxpr, closed or open, among its parameters."""

    def changed(param: Any) -> Any:
        if isinstance(param, Jaxpr | ClosedJaxpr):
            return change(param)
        if isinstance(param, tuple) and any(isinstance(x, Jaxpr | ClosedJaxpr) for x in param):
            return getattr(param, "_make", tuple)(map(changed, param))
        return param

    return eqn.replace(params={key: changed(param) for key, param in eqn.params.items()})


def has_users_rule(eqn: JaxprEqn) -> bool:
    """Whether an equation has a custom derivative rule that is not from an installed library."""
    if eqn.primitive.name not in _RULES:
        return False
    file = eqn.params[_RULES[eqn.primitive.name]].debug_info.func_filename
    return bool(file) and not is_library_file(file) and not Path(file).is_relative_to(_OWN_FOLDER)


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a `scan`'s operands are consts, and how many are its carry."""
    if "ft_in" in params:  # Since JAX 0.12.
        consts, carry, _ = params["ft_in"].unpack()
        return len(consts), len(carry)
    return params["num_consts"], params["num_carry"]
