"""Defining a JAX primitive whose meaning is an ordinary traced function."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxplan.core.errors import GraphError
from jaxplan.xla.staging import Arrays, aval_of, lanes_first

Jvp = Callable[..., tuple[Arrays, Arrays]]

TWINS: dict[Primitive, Primitive] = {}
"""For each primitive with a `joint_jvp`, one that has that as its JVP rule."""


def define(
    name: str,
    expand: Callable[..., Arrays],
    out_types: Callable[..., Arrays],
    batch: Callable[..., tuple[Arrays, Any]],
    jvp: Jvp | None = None,
    joint_jvp: Jvp | None = None,
    lower: Callable[..., Any] | None = None,
) -> Primitive:
    """A primitive with many results. Every rule gets the primitive's parameters as keywords.

    Args:
        expand: `(*args) -> outs`, run when the primitive is lowered, after all transformations.
        out_types: `(*types) -> types`.
        batch: `(args, mask, size) -> (outs, mask)`, with lanes on axis 0 where the masks say.
        jvp: `(args, tangents) -> (outs, tangents)`, with None for a zero tangent.
        joint_jvp: the same, for tangents that will not be transposed.
        lower: a lowering rule, if it is not to be `expand`.
    """
    primitive = _declare(name, out_types)
    primitive.def_impl(expand)
    mlir.register_lowering(primitive, lower or mlir.lower_fun(expand, multiple_results=True))

    def batch_rule(axis: Any, args: Arrays, dims: Any, **params: Any) -> Any:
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
    if joint_jvp is not None:
        TWINS[primitive] = _declare(f"{name}_twin", out_types)
        _set_jvp(TWINS[primitive], joint_jvp)
    return primitive


def _declare(name: str, out_types: Callable[..., Arrays]) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(
        lambda *args, **params: (list(map(aval_of, out_types(*args, **params))), _effects(params))
    )
    return primitive


def _effects(params: dict[str, Any]) -> frozenset[Any]:
    """Those of the functions that a primitive's parameters hold."""
    held = (fn for param in params.values() for fn in getattr(param, "functions", ()))
    return frozenset().union(*(fn.effects for fn in held))


def _set_jvp(primitive: Primitive, jvp: Jvp) -> None:
    def rule(args: Arrays, tangents: Arrays, **params: Any) -> Any:
        outs, found = jvp(list(args), without_zeros(tangents), **params)
        return list(outs), [
            ad.Zero(jax.typeof(out).to_tangent_aval()) if t is None else t
            for out, t in zip(outs, found, strict=True)
        ]

    ad.primitive_jvps[primitive] = rule


def without_zeros(tangents: Arrays) -> list[Any]:
    return [None if isinstance(t, ad.Zero) else t for t in tangents]
