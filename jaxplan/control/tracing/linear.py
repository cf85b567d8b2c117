"""A linear map whose transpose is given, not derived.

This is how a loop or a branch has both modes of differentiation: its JVP rule applies such a map
to the tangents. Forward mode evaluates the map, and reverse mode transposes it. Neither direction
is traced until it is needed, so a kernel with only a `custom_vjp` still works in reverse mode.
(`jax.custom_derivatives.linear_call` has the idea, but no symbolic zeros.)
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax.interpreters import ad

from jaxplan.control.tracing.primitive import define, without_zeros
from jaxplan.control.tracing.staging import (
    Arrays,
    Mask,
    Staged,
    lane_axes,
    or_zeros,
    present,
    push_forward,
    scatter,
    select,
    type_of,
    with_lanes,
)

Direction = Callable[[Arrays, Arrays], Arrays]
"""`(residuals, vector) -> vector`. It closes over no tracer. None stands for zero, in and out."""


@dataclass(frozen=True, eq=False)
class LinearMap:
    forward: Direction
    backward: Direction
    functions: tuple[Staged, ...]
    """What the map runs, for estimating its cost."""

    def __call__(self, residuals: Arrays, vector: Arrays, out_types: Arrays) -> list[Any]:
        """Apply the map. An entry of `out_types` is None where the result is known to be zero."""
        is_nonzero, wanted = present(vector), present(out_types)
        if not (any(is_nonzero) and any(wanted)):
            return [None] * len(wanted)
        types = tuple(map(type_of, select(out_types, wanted)))

        def forward(residuals: Arrays, xs: Arrays) -> Arrays:
            return or_zeros(select(self.forward(residuals, scatter(xs, is_nonzero)), wanted), types)

        def backward(residuals: Arrays, cts: Arrays) -> Arrays:
            return select(self.backward(residuals, scatter(cts, wanted)), is_nonzero)

        dense = LinearMap(forward, backward, self.functions)
        args = (*residuals, *select(vector, is_nonzero))
        return scatter(linear_p.bind(*args, map=dense, fixed=len(residuals), types=types), wanted)

    def transposed(self, residuals: Arrays, cts: Arrays) -> list[Any]:
        """Apply the transpose, as a map that can itself be transposed."""
        types = jax.eval_shape(self.backward, residuals, cts)
        return LinearMap(self.backward, self.forward, self.functions)(residuals, cts, types)

    def __repr__(self) -> str:
        return "<linear map>"


def _expand(*args: jax.Array, map: LinearMap, fixed: int, types: Arrays) -> Arrays:
    return map.forward(args[:fixed], args[fixed:])


def _jvp(args: Arrays, tangents: Arrays, **params: Any) -> tuple[Arrays, Arrays]:
    return push_forward(lambda *xs: _expand(*xs, **params), args, tangents)


def _transpose(cts: Arrays, *args: jax.Array, map: LinearMap, fixed: int, **_: Any) -> Arrays:
    in_cts = map.transposed(list(args[:fixed]), without_zeros(cts))
    pairs = zip(args[fixed:], in_cts, strict=True)
    return [None] * fixed + [ct if ad.is_undefined_primal(x) else None for x, ct in pairs]


def _batch(
    args: Arrays, mask: Mask, size: int, *, map: LinearMap, fixed: int, types: Arrays
) -> tuple[Arrays, Mask]:
    axes = list(lane_axes(mask))

    def forward(residuals: Arrays, xs: Arrays) -> Arrays:
        run = jax.vmap(map.forward, (axes[:fixed], axes[fixed:]), axis_size=size)
        return run(list(residuals), or_zeros(xs, in_types))

    def backward(residuals: Arrays, cts: Arrays) -> Arrays:
        in_cts = jax.vmap(map.backward, (axes[:fixed], 0), axis_size=size)(list(residuals), cts)
        pairs = zip(in_cts, mask[fixed:], strict=True)
        return [ct if ct is None or has_lanes else ct.sum(0) for ct, has_lanes in pairs]

    in_types = [type_of(x) for x in args[fixed:]]
    everything = (True,) * len(types)
    batched = LinearMap(forward, backward, map.functions)
    return batched(args[:fixed], args[fixed:], with_lanes(types, everything, size)), everything


linear_p = define("jaxplan_linear", _expand, lambda *_, types, **__: types, _batch, _jvp)
ad.primitive_transposes[linear_p] = _transpose
