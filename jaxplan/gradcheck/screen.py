"""A quick check of one call of a kernel, cheap enough to make on every call.

It gives no verdict. It only finds the calls that deserve a full comparison.
"""

from collections.abc import Callable
from itertools import compress
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.gradcheck.directions import random_weights
from jaxplan.gradcheck.samples import Sample
from jaxplan.gradcheck.vectors import float_leaves

_STEPS = (1e-3, 1e-5, 1e-7)

_Scalar = Callable[[jax.Array], jax.Array]


class Screen:
    """For calls of one kernel that have the same active arrays as `first`."""

    def __init__(self, first: Sample) -> None:
        self._ways = [way for way in (jax.grad, jax.jacfwd) if _works(first, way)][:1]
        if self._ways:
            self._ways += [w for w in (jax.grad, jax.jacfwd) if _works(first, *self._ways, w)][:1]

    def mismatches(self, call: Sample) -> list[float]:
        """The relative errors of its first and second derivatives, of those that it has."""
        return np.asarray(_mismatches(call, tuple(self._ways))).tolist()


def _works(call: Sample, *ways: Any) -> bool:
    try:
        eqx.filter_eval_shape(_mismatches, call, ways)
    except Exception:  # JAX has no one class for a missing derivative.
        return False
    return True


@eqx.filter_jit
def _mismatches(call: Sample, ways: tuple[Any, ...]) -> jax.Array:
    fn, found = _along_a_line(call), []
    for way in ways:
        found.append(_mismatch(fn, slope := way(fn)))
        fn = slope
    return jnp.array(found)


def _along_a_line(call: Sample) -> _Scalar:
    """A random sum of the results, as each argument moves in proportion to its size."""

    def weights(x: Any, seed: int) -> np.ndarray:
        return random_weights(np.random.default_rng(seed), x.size).reshape(x.shape)

    def fn(distance: jax.Array) -> jax.Array:
        moves = (weights(x, seed) * jnp.where(x == 0, 1, x) for seed, x in enumerate(call.point))
        point = [
            (x + distance * move).astype(x.dtype) for x, move in zip(call.point, moves, strict=True)
        ]
        results = compress(float_leaves(call.apply(point)), call.live)
        terms = (weights(y, seed) * (y.real + y.imag) for seed, y in enumerate(results))
        return sum((term.sum() for term in terms), jnp.zeros(()))

    return fn


def _mismatch(fn: _Scalar, slope: _Scalar) -> jax.Array:
    """The relative error of `slope(0)`, beyond what a kink or rounding explains."""
    steps, claim = jnp.array(_STEPS), slope(jnp.zeros(()))
    values = jax.lax.map(fn, jnp.concatenate([jnp.zeros(1), steps, -steps]))
    ahead, behind = jnp.split((values[1:] - values[0]) / jnp.concatenate([steps, -steps]), 2)
    doubt = abs(ahead - behind) / 2 + 4 * jnp.finfo(steps.dtype).eps * abs(values[0]) / steps
    gaps = abs((ahead + behind) / 2 - claim)
    errors = (gaps - doubt) / jnp.maximum(abs(claim), abs(ahead + behind) / 2)
    return errors[jnp.nanargmin(doubt)]
