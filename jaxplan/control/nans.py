"""The signs of a NaN that stop a loop, and looking for them in the forms that XLA runs fastest."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.control.tracing.staging import Arrays
from jaxplan.core.values import is_inexact

Flag = TypeVar("Flag", bound=Any)
"""A bool of either backend: an array, or a value in a native kernel."""

_FEW = 4
"""Elements of a leaf that are quicker to check for NaN one by one."""
_PARTS = 16
"""The slices of a long vector that are added to each other before they are summed."""
_MANY = 16_384
"""Elements, from which a product is quicker than adding `_PARTS` parts."""


class Watch(NamedTuple):
    """Where a loop looks after every 16th pass. Places are those of its operands."""

    leaves: tuple[tuple[int, int], ...]
    """Leaves of the carry, each with a const that marks the elements that started as NaN."""
    blind: int | None
    """A flag in the carry: the last pass compared a NaN to tell whether it was done."""
    needs_both: bool
    """Whether it takes both signs to stop the loop. If not, either does."""

    @property
    def places(self) -> list[int]:
        flag = [] if self.blind is None else [self.blind]
        return [place for pair in self.leaves for place in pair] + flag

    def moved(self, to: Callable[[int], int]) -> "Watch":
        leaves = tuple((to(leaf), to(marks)) for leaf, marks in self.leaves)
        return Watch(leaves, None if self.blind is None else to(self.blind), self.needs_both)

    def signs(self, operands: Arrays, lanes: int = 0) -> tuple[Any, Any]:
        """Whether a number has turned NaN, and the flag, for each lane of the carry."""
        fresh = [jnp.where(operands[marks], 0, operands[leaf]) for leaf, marks in self.leaves]
        is_blind = np.False_ if self.blind is None else operands[self.blind]
        return has_nan(fresh, lanes), is_blind if lanes else is_blind.any()

    def stops(self, has_turned: Flag, is_blind: Flag) -> Flag:
        return has_turned & is_blind if self.needs_both else has_turned | is_blind


def is_alarming(watch: Watch | None, operands: Arrays, lanes: int = 0) -> Any:
    """Whether a loop with these consts and this carry has to stop."""
    return np.False_ if watch is None else watch.stops(*watch.signs(operands, lanes))


def has_nan(leaves: Arrays, lanes: int = 0) -> jax.Array:
    """Whether any leaf holds a NaN, for each lane of the first `lanes` axes."""
    any_nan: Any = np.False_
    for leaf in filter(is_inexact, leaves):
        if (count := math.prod(leaf.shape[lanes:])) <= _FEW:
            # With no reduction, this fuses into what uses it.
            flat = leaf.reshape(*leaf.shape[:lanes], count)
            any_nan = functools.reduce(
                operator.or_, (jnp.isnan(flat[..., i]) for i in range(count)), any_nan
            )
            continue
        # Faster than `isnan(leaf).any()`. A `max` can drop a NaN, and inf - inf would make one.
        x = abs(leaf.real) + abs(leaf.imag) if jnp.iscomplexobj(leaf) else leaf
        any_nan = any_nan | jnp.isnan(
            abs(x).sum(range(lanes, x.ndim)) if lanes else _norm(x.ravel())
        )
    return any_nan


def _norm(x: jax.Array) -> jax.Array:
    """A sum of magnitudes. XLA vectorises a product, or the adding of parts, but not a long sum."""
    length = len(x) // _PARTS
    if length < _PARTS // 2:
        return abs(x).sum()
    if len(x) >= _MANY:
        return x @ x
    parts = [abs(x[i * length : (i + 1) * length]) for i in range(_PARTS)]
    return sum(parts[1:], parts[0]).sum() + abs(x[_PARTS * length :]).sum()
