"""Defining a JAX primitive whose meaning is an ordinary traced function."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive, no_effects
from jax.interpreters import ad, batching, mlir

from jaxplan.xla.staging import Arrays, aval_of, lanes_first


def define(
    name: str,
    expand: Callable[..., Arrays],
    out_types: Callable[..., Arrays],
    batch: Callable[..., tuple[Arrays, Any]],
    jvp: Callable[..., tuple[Arrays, Arrays]] | None = None,
    effects: Callable[..., Any] = lambda **_: no_effects,
    lower: Callable[..., Any] | None = None,
) -> Primitive:
    """A primitive with many results. Every rule gets the primitive's parameters as keywords.

    Args:
        expand: `(*args) -> outs`, run when the primitive is lowered, after all transformations.
        out_types: `(*types) -> types`.
        batch: `(args, mask, size) -> (outs, mask)`, with lanes on axis 0 where the masks say.
        jvp: `(args, tangents) -> (outs, tangents)`, with None for a zero tangent.
        lower: a lowering rule, if it is not to be `expand`.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(expand)
    primitive.def_effectful_abstract_eval(
        lambda *args, **params: (list(map(aval_of, out_types(*args, **params))), effects(**params))
    )
    mlir.register_lowering(primitive, lower or mlir.lower_fun(expand, multiple_results=True))

    def batch_rule(axis: Any, args: Arrays, dims: Any, **params: Any) -> Any:
        args, mask = lanes_first(args, dims)
        if not any(mask):
            outs = primitive.bind(*args, **params)
            return outs, [None] * len(outs)
        results, batched = batch(args, mask, axis.size, **params)
        return list(results), [0 if b else None for b in batched]

    batching.fancy_primitive_batchers[primitive] = batch_rule

    if jvp is not None:

        def jvp_rule(args: Arrays, tangents: Arrays, **params: Any) -> Any:
            outs, found = jvp(list(args), without_zeros(tangents), **params)
            return list(outs), [
                ad.Zero(jax.typeof(out).to_tangent_aval()) if t is None else t
                for out, t in zip(outs, found, strict=True)
            ]

        ad.primitive_jvps[primitive] = jvp_rule
    return primitive


def without_zeros(tangents: Arrays) -> list[Any]:
    return [None if isinstance(t, ad.Zero) else t for t in tangents]
