"""Types, checks and small JAX functions that the solvers share."""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, Literal, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

import jaxplan as jp

OnCap = Literal["warn", "raise", "ignore", "nan"] | None
PyTree: TypeAlias = Any
"""Nested containers of arrays, or of refs while a graph is built."""


def inexact(tree: PyTree) -> PyTree:
    """`tree` with strongly typed floating-point leaves, so that a carry keeps its type."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x, float)), tree)


def select(flag: jax.Array, chosen: PyTree, otherwise: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), chosen, otherwise)


def ravel(tree: PyTree) -> jax.Array:
    vector = ravel_pytree(inexact(tree))[0]
    if jnp.iscomplexobj(vector) or not vector.size:
        raise ValueError(
            f"expected one real number or more, but got {vector.size} of dtype {vector.dtype}"
        )
    return vector


def unravel(flat: jax.Array, like: PyTree) -> PyTree:
    return ravel_pytree(inexact(like))[1](flat)


def linearise(
    g: jp.Graph, residuals: Callable[[PyTree], PyTree], flat: jp.Ref, like: PyTree
) -> Any:
    """The Jacobian and the vector of `residuals`, at the pytree that `flat` stands for.

    The point is only a trial, so a loop in `residuals` that ends unfinished gives NaN.
    """

    def flat_residuals(flat: jp.Ref) -> tuple[jp.Ref, jp.Ref]:
        vector = g.call(ravel, residuals(g.call(unravel, flat, like)))
        return vector, vector

    with g.tentative():
        return g.jacobian(flat_residuals, flat, has_aux=True).unpack(2)


def product(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b` in full precision. A GPU's default rounds more coarsely than any tolerance here."""
    return jnp.matmul(a, b, precision="highest")


def positive(x: jax.Array) -> jax.Array:
    """`x` with 1 in place of 0, to divide by."""
    return jnp.where(x > 0, x, 1)


def length(x: jax.Array) -> jax.Array:
    """The Euclidean norm along the first axis, with no square that overflows or vanishes."""
    largest = abs(x).max(axis=0)
    return largest * jnp.sqrt(jnp.sum((x / positive(largest)) ** 2, axis=0))


def scattered(shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    """Fixed numbers of either sign, between 1/2 and 1 in size, with no pattern to cancel."""
    draws = np.random.default_rng(seed).uniform(-0.5, 0.5, shape)
    return draws + np.copysign(0.5, draws)


def verdict(*, nan: Any = False, capped: Any = False) -> jax.Array:
    """The status for `jp.Next`: the first of these that holds, or `DONE`."""
    codes = jnp.where(nan, jp.Status.NAN, jnp.where(capped, jp.Status.CAPPED, jp.Status.DONE))
    return codes.astype(jnp.int32)


def frozen(tree: PyTree) -> PyTree:
    """`tree` with no derivative. Its leaves need not be arrays."""
    return jax.tree.map(lambda x: lax.stop_gradient(x) if eqx.is_inexact_array(x) else x, tree)


def masked(flag: jax.Array, tree: PyTree) -> PyTree:
    """`tree`, with its derivative only where `flag` holds. Its leaves need not be arrays."""

    def mask(x: Any) -> Any:
        # A constant stays one, since a user's function may need its value.
        may_vary = isinstance(x, jax.core.Tracer) and eqx.is_inexact_array(x)
        return _masked(x, flag) if may_vary else x

    return jax.tree.map(mask, tree)


@jax.custom_jvp
def _masked(x: jax.Array, flag: jax.Array) -> jax.Array:
    return x


@_masked.defjvp
def _masked_jvp(primals: Any, tangents: Any) -> Any:
    return _masked(*primals), jnp.where(primals[1], tangents[0], 0)


@jax.custom_jvp
def with_derivative(value: PyTree, source: PyTree) -> PyTree:
    """`value`, with the derivative of `source`.

    A loop with `gradient="implicit"` differentiates one pass from its final carry. A solver whose
    pass gives its next point the derivative of `x - P f(x)` thus has the derivative of the root of
    `f`, for any constant invertible `P` and however it chose that point.
    """
    return value


@with_derivative.defjvp
def _with_derivative_jvp(primals: Any, tangents: Any) -> Any:
    return with_derivative(*primals), tangents[1]


def check_counts(node: str, least: int, **counts: Any) -> None:
    for name, value in counts.items():
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
            raise jp.GraphError(
                f"{node!r} has {name}={value!r}, but expected an integer of at least {least}.",
                "Pass a Python integer.",
                node,
            )


def check_tolerances(node: str, **tolerances: Any) -> None:
    for name, value in tolerances.items():
        if isinstance(value, str) or (isinstance(value, Real) and not float(value) >= 0):
            raise jp.GraphError(
                f"{node!r} has {name}={value!r}, but expected a number of at least 0.",
                "Pass a small tolerance, such as 1e-6.",
                node,
            )
