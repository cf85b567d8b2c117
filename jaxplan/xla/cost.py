"""Rough costs of traced functions, for choosing how to run them."""

import math
from typing import Any


def size_in_bytes(value: Any) -> int:
    return math.prod(value.shape) * value.dtype.itemsize
