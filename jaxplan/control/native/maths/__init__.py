"""Functions of numbers, written once in the basic operations, for every target."""

from collections.abc import Callable
from typing import Any

from jaxplan.control.native.maths import (
    arithmetic,
    complex_algebra,
    complex_elementary,
    error_functions,
    exponentials,
    gamma,
    logarithms,
    powers,
    trigonometry,
)
from jaxplan.control.native.maths.arithmetic import hypot

__all__ = ["COMPLEX", "REAL", "hypot"]

REAL: dict[str, Callable[..., Any]] = {
    "exp": exponentials.exp,
    "exp2": exponentials.exp2,
    "expm1": exponentials.expm1,
    "logistic": exponentials.logistic,
    "sinh": exponentials.sinh,
    "cosh": exponentials.cosh,
    "tanh": exponentials.tanh,
    "log": logarithms.log,
    "log2": logarithms.log2,
    "log1p": logarithms.log1p,
    "asinh": logarithms.asinh,
    "acosh": logarithms.acosh,
    "atanh": logarithms.atanh,
    "pow": powers.power,
    "rsqrt": powers.rsqrt,
    "cbrt": powers.cbrt,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": trigonometry.tan,
    "asin": trigonometry.asin,
    "acos": trigonometry.acos,
    "atan": trigonometry.atan,
    "atan2": trigonometry.atan2,
    "erf": error_functions.erf,
    "erfc": error_functions.erfc,
    "erf_inv": error_functions.erf_inv,
    "lgamma": gamma.lgamma,
    "digamma": gamma.digamma,
    "trigamma": gamma.trigamma,
    "rem": arithmetic.rem,
    "nextafter": arithmetic.nextafter,
    "one_minus_square": arithmetic.one_minus_square,
}
"""By the name of a JAX primitive: its function of float32 or float64 values."""
COMPLEX: dict[str, Callable[..., Any]] = {
    "div": complex_algebra.divide,
    "abs": complex_algebra.modulus,
    "sign": complex_algebra.sign,
    "sqrt": complex_algebra.root,
    "rsqrt": complex_algebra.reciprocal_root,
    "one_minus_square": complex_algebra.one_minus_square,
    "exp": complex_elementary.exp,
    "exp2": complex_elementary.exp2,
    "expm1": complex_elementary.expm1,
    "logistic": complex_elementary.logistic,
    "log": complex_elementary.log,
    "log2": complex_elementary.log2,
    "log1p": complex_elementary.log1p,
    "pow": complex_elementary.power,
    "sin": complex_elementary.sin,
    "cos": complex_elementary.cos,
    "tan": complex_elementary.tan,
    "sinh": complex_elementary.sinh,
    "cosh": complex_elementary.cosh,
    "tanh": complex_elementary.tanh,
    "asin": complex_elementary.asin,
    "acos": complex_elementary.acos,
    "atan": complex_elementary.atan,
    "asinh": complex_elementary.asinh,
    "acosh": complex_elementary.acosh,
    "atanh": complex_elementary.atanh,
}
"""The same, for `Complex` operands."""
