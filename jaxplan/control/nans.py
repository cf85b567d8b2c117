"""Looking for NaN in arrays, in the forms that XLA runs fastest."""

import functools
import math
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxplan.control.tracing.staging import Arrays
from jaxplan.core.values import is_inexact

_FEW = 4
"""Elements of a leaf that are quicker to check for NaN one by one."""
_PARTS = 16
_MANY = 16_384
"""Elements, from which a product is quicker than adding `_PARTS` parts."""


def has_nan(leaves: Arrays, lanes: int = 0) -> Any:
    """Whether any leaf holds a NaN, for each lane of the first `lanes` axes."""
    found: Any = np.False_
    for leaf in filter(is_inexact, leaves):
        if (count := math.prod(leaf.shape[lanes:])) <= _FEW:
            # With no reduction, this fuses into what uses it.
            flat = leaf.reshape(*leaf.shape[:lanes], count)
            found = functools.reduce(
                operator.or_, (jnp.isnan(flat[..., i]) for i in range(count)), found
            )
            continue
        # Faster than `isnan(leaf).any()`. A `max` can drop a NaN, and inf - inf would make one.
        x = abs(leaf.real) + abs(leaf.imag) if jnp.iscomplexobj(leaf) else leaf
        found = found | jnp.isnan(abs(x).sum(range(lanes, x.ndim)) if lanes else _norm(x.ravel()))
    return found


def _norm(x: Any) -> Any:
    """A sum of magnitudes. XLA vectorises a product, or the adding of parts, but not a long sum."""
    length = len(x) // _PARTS
    if length < _PARTS // 2:
        return abs(x).sum()
    if len(x) >= _MANY:
        return x @ x
    parts = [abs(x[i * length : (i + 1) * length]) for i in range(_PARTS)]
    return sum(parts[1:], parts[0]).sum() + abs(x[_PARTS * length :]).sum()
