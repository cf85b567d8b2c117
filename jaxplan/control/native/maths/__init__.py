"""Functions of numbers, written once in the basic operations, for every target."""

from collections.abc import Callable
from typing import Any

REAL: dict[str, Callable[..., Any]] = {}
"""By the name of a JAX primitive: its function of float32 or float64 values."""
COMPLEX: dict[str, Callable[..., Any]] = {}
"""The same, for `Complex` operands."""
