"""Primitives that kernels lack, written as JAX functions of those that they have."""

from collections.abc import Callable
from typing import Any

from jaxplan.control.native.rewrites import (
    axes,
    bits,
    elimination,
    householder,
    random,
    samplers,
    sorting,
    windows,
)

REWRITES: dict[str, Callable[..., Any]] = {
    "lu": elimination.lu,
    "lu_pivots_to_permutation": elimination.lu_pivots_to_permutation,
    "cholesky": elimination.cholesky,
    "triangular_solve": elimination.triangular_solve,
    "tridiagonal_solve": elimination.tridiagonal_solve,
    "qr": householder.qr,
    "geqrf": householder.geqrf,
    "householder_product": householder.householder_product,
    "ormqr": householder.ormqr,
    "random_seed": random.seed,
    "random_split": random.split,
    "random_fold_in": random.fold_in,
    "random_bits": random.bits,
    "random_clone": lambda keys: keys,
    "random_gamma": samplers.gamma,
    "random_poisson": samplers.poisson,
    "sort": sorting.sort,
    "top_k": sorting.top_k,
    "conv_general_dilated": windows.convolve,
    "reduce_window_sum": windows.window_sum,
    "reduce_window_max": windows.window_max,
    "reduce_window_min": windows.window_min,
    "bitcast_convert_type": bits.bitcast,
    "reduce_precision": bits.reduce_precision,
    "mulhi": bits.mulhi,
    "tile": axes.tile,
    "cumlogsumexp": axes.cumlogsumexp,
}
"""By the name of a JAX primitive: a function of its operands and parameters, with its results.

One raises `Unfusable` for parameters that it does not cover. The one for `bitcast_convert_type`
serves only types of unequal sizes.
"""
