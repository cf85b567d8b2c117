"""Functions of numbers, written once in the basic operations, for every target."""

from collections.abc import Callable
from typing import Any

from jaxplan.control.native.maths import exponentials, logarithms, powers, trigonometry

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
}
"""By the name of a JAX primitive: its function of float32 or float64 values."""
COMPLEX: dict[str, Callable[..., Any]] = {}
"""The same, for `Complex` operands."""
