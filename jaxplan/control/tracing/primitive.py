"""Defining a JAX primitive whose meaning is an ordinary traced function."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
from jax.experimental import checkify
from jax.extend import core
from jax.extend.backend import get_backend
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jaxplan.control.tracing.staging import (
    Arrays,
    Mask,
    aval_of,
    lanes_first,
    pull_back,
    scatter,
    select,
    zeros,
)
from jaxplan.core.errors import GraphError

Jvp = Callable[..., tuple[Arrays, Arrays]]

TWINS: dict[Primitive, Primitive] = {}
"""For each primitive with a `joint_jvp`, one that has that as its JVP rule."""
EXPANSIONS: dict[Primitive, Callable[..., Arrays]] = {}
_CHECKIFY_RULES = getattr(inspect.getmodule(checkify.checkify), "error_checks", {})
"""JAX has no public way to add a rule. With none, it would skip a loop's checks in silence."""


class Target(NamedTuple):
    """What primitives are being expanded for."""

    platform: str
    """`"cpu"`, `"cuda"`, `"other"`, or `"kernel"` for a part of a native kernel's body."""
    is_export: bool = False
    used: Mask | None = None
    """The results of this primitive that anything reads, if that is known."""
    is_foreign: bool = False
    """Whether this process cannot run the result, which then cannot call back into it."""
    is_checked: bool = False
    """Whether it is for `checkify`, which would object to the indices of lanes in step."""
    devices: int = 1
    """How many XLA splits the computation over. Inside a `shard_map` there is one."""


_target: ContextVar[Target | None] = ContextVar("target", default=None)
target = _target.get
"""The `Target`, or None if a primitive is run at once, as it is under `jax.disable_jit`."""


def default_target() -> Target:
    """The target of a `jit` that is called here."""
    backend = get_backend()
    is_cuda = backend.platform == "gpu" and "cuda" in backend.platform_version.lower()
    return Target("cuda" if is_cuda else backend.platform)


@contextmanager
def expanding_for(target: Target | None) -> Iterator[None]:
    token = _target.set(target)
    try:
        yield
    finally:
        _target.reset(token)


def define(
    name: str,
    expand: Callable[..., Arrays],
    out_types: Callable[..., Arrays],
    batch: Callable[..., tuple[Arrays, Any]],
    jvp: Jvp | None = None,
    joint_jvp: Jvp | None = None,
    impl: Callable[..., Arrays] | None = None,
) -> Primitive:
    """A primitive with many results. Every rule gets the primitive's parameters as keywords.

    Args:
        expand: `(*args) -> outs`, run when the primitive is lowered, after all transformations.
            It may ask for the `target`.
        out_types: `(*types) -> types`.
        batch: `(args, mask, size) -> (outs, mask)`, with lanes on axis 0 where the masks say.
        jvp: `(args, tangents) -> (outs, tangents)`, with None for a zero tangent.
        joint_jvp: the same, for tangents that will not be transposed.
        impl: what runs on concrete arrays, if it is not to be `expand`.
    """
    primitive = _declare(name, out_types)
    EXPANSIONS[primitive] = expand

    def run_now(*args: Any, used: Any = None, **params: Any) -> Arrays:
        # To find a NaN, JAX runs a `jit` again one primitive at a time, which would end up here.
        is_debugging = jax.config.jax_disable_jit or jax.debug_nans.value or jax.debug_infs.value
        if impl is None and not is_debugging:
            return jax.jit(functools.partial(primitive.bind, **params))(*args)
        with expanding_for(None):
            return (impl or expand)(*args, **params)

    primitive.def_impl(run_now)
    if impl is None:
        _CHECKIFY_RULES[primitive] = functools.partial(_checkified, expand)
    for platform in ("cpu", "cuda", None):
        rule = functools.partial(_lower, primitive, platform or "other")
        mlir.register_lowering(primitive, rule, platform=platform)
    pe.dce_rules[primitive] = _note_used

    def batch_rule(axis: Any, args: Arrays, dims: Any, used: Any = None, **params: Any) -> Any:
        if any(getattr(effect, "name", None) == axis.name for effect in _effects(params)):
            raise GraphError(
                f"a kernel in a loop or an arm uses the vmap axis {axis.name!r}, but lanes there "
                "do not run in step.",
                "Put the vmap inside the kernel, or the reduction outside the loop or branch.",
            )
        args, mask = lanes_first(args, dims)
        if not any(mask):
            outs = primitive.bind(*args, **params)
            return outs, [None] * len(outs)
        results, batched = batch(args, mask, axis.size, **params)
        return list(results), [0 if b else None for b in batched]

    batching.fancy_primitive_batchers[primitive] = batch_rule

    if jvp is not None:
        _set_jvp(primitive, jvp)
        ad.primitive_transposes[primitive] = functools.partial(_transpose, primitive)
    if joint_jvp is not None:
        TWINS[primitive] = _declare(f"{name}_twin", out_types)
        _set_jvp(TWINS[primitive], joint_jvp)
    return primitive


def _checkified(
    expand: Callable[..., Arrays], *checkify_args: Any, **params: Any
) -> tuple[Any, Arrays]:
    """`checkify` looks into the form that has only JAX's own primitives."""
    has_context = not isinstance(checkify_args[0], checkify.Error)  # Since JAX 0.12.
    error, enabled, *args = checkify_args[has_context:]
    params.pop("used", None)

    def run() -> Arrays:
        checkify.check_error(error)
        with expanding_for(Target("other", is_checked=True)):
            return list(expand(*args, **params))

    return checkify.checkify(run, enabled | checkify.user_checks)()


def _note_used(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """XLA cannot drop a kernel's unread results, so the primitive is told which those are.

    The note holds for this equation alone. Every transformation leaves it behind.
    """
    eqn = rest[-1]  # Newer JAX puts the live operands before it.
    if not (any(used) or eqn.effects):
        return [False] * len(eqn.invars), None
    return [True] * len(eqn.invars), eqn.replace(params={**eqn.params, "used": tuple(used)})


def without_dead_code(closed: core.ClosedJaxpr, used: Mask | None = None) -> tuple[Any, Arrays]:
    """A closed jaxpr as a jaxpr of all its operands that gives the `used` results, and consts."""
    jaxpr, consts = closed.jaxpr, closed.consts
    wanted = [True] * len(jaxpr.outvars) if used is None else list(used)
    jaxpr, kept, _ = pe.dce_jaxpr_consts(jaxpr, wanted, instantiate=True)
    return jaxpr, select(consts, kept)


def expansion(primitive: Primitive, types: Arrays, params: dict[str, Any], target: Target) -> Any:
    """The closed jaxpr that a primitive stands for."""
    params = dict(params)
    with (
        expanding_for(target._replace(used=params.pop("used", None))),
        # A user's strict settings are for their own code, which has been traced already.
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        return jax.make_jaxpr(lambda *args: list(EXPANSIONS[primitive](*args, **params)))(*types)


def _lower(primitive: Primitive, platform: str, ctx: Any, *args: Any, **params: Any) -> Any:
    module = ctx.module_context
    is_export = module.lowering_parameters.for_export
    is_foreign = is_export or not module.get_backend(True)
    devices = getattr(module.axis_context, "num_devices", 1)
    where = Target(platform, is_export, is_foreign=is_foreign, devices=devices)
    used = params.get("used") or (True,) * len(ctx.avals_out)

    def run(*args: Any) -> Arrays:
        jaxpr, consts = without_dead_code(expansion(primitive, args, params, where), used)
        outs = scatter(jax.core.eval_jaxpr(jaxpr, consts, *args), used)
        pairs = zip(outs, ctx.avals_out, strict=True)
        return [jax.numpy.zeros(t.shape, t.dtype) if x is None else x for x, t in pairs]

    return mlir.lower_fun(run, multiple_results=True)(ctx, *args)


def _declare(name: str, out_types: Callable[..., Arrays]) -> Primitive:
    def abstract(*args: Any, used: Any = None, **params: Any) -> Any:
        return list(map(aval_of, out_types(*args, **params))), _effects(params)

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(abstract)
    return primitive


def _effects(params: dict[str, Any]) -> frozenset[Any]:
    """The effects of the functions that a primitive's parameters hold."""
    held = (fn for param in params.values() for fn in getattr(param, "functions", ()))
    return frozenset().union(*(fn.effects for fn in held))


def _set_jvp(primitive: Primitive, jvp: Jvp) -> None:
    def rule(args: Arrays, tangents: Arrays, used: Any = None, **params: Any) -> Any:
        outs, out_tangents = jvp(list(args), without_zeros(tangents), **params)
        return list(outs), [
            ad.Zero(jax.typeof(out).to_tangent_aval()) if t is None else t
            for out, t in zip(outs, out_tangents, strict=True)
        ]

    ad.primitive_jvps[primitive] = rule


def _transpose(primitive: Primitive, cts: Arrays, *args: Any, **params: Any) -> Arrays:
    """Where a primitive is used as a linear map, its transpose is its pullback at zero."""
    wrt = tuple(map(ad.is_undefined_primal, args))
    point = scatter((zeros(x.aval) for x in select(args, wrt)), wrt, args)
    return pull_back(functools.partial(primitive.bind, **params), point, wrt, without_zeros(cts))


def without_zeros(tangents: Arrays) -> list[Any]:
    return [None if isinstance(t, ad.Zero) else t for t in tangents]
