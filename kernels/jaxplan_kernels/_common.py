"""What the builders share."""

from numbers import Real
from typing import Any, Literal

import jax
import jax.numpy as jnp

import jaxplan as jp

OnCap = Literal["warn", "raise", "ignore"]


def inexact(tree: Any) -> Any:
    """`tree` with strongly typed floating-point leaves, so that a carry keeps its type."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x, float)), tree)


def select(flag: jax.Array, chosen: Any, otherwise: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), chosen, otherwise)


def check_tolerances(node: str, **tolerances: Any) -> None:
    for name, value in tolerances.items():
        if isinstance(value, str) or (isinstance(value, Real) and not float(value) >= 0):
            raise jp.GraphError(
                f"{node!r} has {name}={value!r}, but expected a number of at least 0.",
                "Pass a small tolerance, such as 1e-6.",
                node,
            )
