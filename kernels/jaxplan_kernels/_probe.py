"""A derivative that is solved beside an ODE, so that the steps suit derivatives too.

A solution at rest shows no error, however long and unstable its steps are, but its derivatives are
then wrong. Reverse mode does not say in advance which of them it wants. So the probe is the
derivative along one fixed direction that moves the start and every parameter, each in proportion
to its size.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxplan_kernels._common import PyTree, frozen, positive, scattered, select

# The share of its size that an element keeps per step, so that it can pass through 0.
_MEMORY = 0.9
_FLOOR = 1e-2  # Of its first size, below which an element is no longer followed.
_ROUNDING = 4  # In units of the last place.
_NUDGE = 0.25  # Of the tolerance, so that it is about a unit in the last place or more.
_UNSEEN = 1e-3  # Of the tolerance. A smaller difference shows nothing about stiffness.


class Direction(NamedTuple):
    y: Any
    parameters: list[jax.Array]


class Probe(NamedTuple):
    y: Any
    slope: Any
    extent: Any  # The recent size of each element.


def direction(y0: PyTree, parameters: PyTree) -> Direction:
    leaves, structure = jax.tree.flatten(frozen(y0))
    moves = []
    for seed, x in enumerate(leaves + _floats(frozen(parameters))):
        size = jnp.where(jnp.isfinite(x), positive(abs(x)), 0)
        moves.append((size * jnp.asarray(scattered(x.shape, seed), size.dtype)).astype(x.dtype))
    return Direction(jax.tree.unflatten(structure, moves[: len(leaves)]), moves[len(leaves) :])


def start(direction: Direction) -> Probe:
    y = direction.y
    return Probe(y, jax.tree.map(jnp.zeros_like, y), jax.tree.map(abs, y))


def moved(probe: Probe, y: PyTree, slope: PyTree) -> Probe:
    return Probe(
        y, slope, jax.tree.map(lambda e, y: jnp.maximum(_MEMORY * e, abs(y)), probe.extent, y)
    )


def finite(probe: Probe, direction: Direction) -> Probe:
    """`probe`, or a new one if it has overflowed, or met a point with no derivative."""
    is_finite = jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(probe)]).all()
    return select(is_finite, probe, start(direction))


def weights(probe: Probe, direction: Direction, y: PyTree, rtol: Any, atol: Any) -> PyTree:
    """One over the tolerance of each element."""
    sizes = [abs(x).max(initial=0) for x in jax.tree.leaves((y, direction.y))]
    # The probe has no units, so `atol` counts as a share of the solution's size.
    share = jnp.minimum(atol / positive(jnp.array(sizes).max()), jnp.maximum(atol, 1e-6))
    tolerance = jnp.maximum(rtol, share)

    def weight(extent: jax.Array, first: jax.Array, y: jax.Array) -> jax.Array:
        rounding = _ROUNDING * jnp.finfo(y.dtype).eps * jnp.maximum(extent, abs(y))
        scale = tolerance * jnp.maximum(extent, _FLOOR * abs(first)) + rounding
        return 1 / positive(scale).astype(extent.dtype)

    return jax.tree.map(weight, probe.extent, direction.y, y)


def nudged(probe: Probe, weights: PyTree) -> Probe:
    """`probe`, moved by less than its tolerance, so that it never comes to rest itself."""
    leaves, structure = jax.tree.flatten(probe.y)
    moved = [
        y + jnp.asarray(_NUDGE * scattered(y.shape, seed), weight.dtype) / weight
        for seed, (y, weight) in enumerate(zip(leaves, jax.tree.leaves(weights), strict=True))
    ]
    return probe._replace(y=jax.tree.unflatten(structure, moved))


def norm(value: PyTree, weights: PyTree) -> jax.Array:
    """The root mean square of `value`, in tolerances; 0 if it is not finite."""
    squares = jax.tree.map(lambda x, weight: jnp.sum((abs(x) * weight) ** 2), value, weights)
    total = sum(jax.tree.leaves(squares))
    count = sum(leaf.size for leaf in jax.tree.leaves(value))
    return jnp.where(jnp.isfinite(total), jnp.sqrt(total / max(count, 1)), 0)


def stiffness(apart: PyTree, slopes_apart: PyTree, weights: PyTree) -> jax.Array:
    """The field's fastest rate, from two values of the probe at one time, and their slopes."""
    return norm(slopes_apart, weights) / (norm(apart, weights) + _UNSEEN)


def extend(
    field: Callable[[jax.Array, PyTree, PyTree], PyTree],
    parameters: PyTree,
    direction: Direction,
    t: jax.Array,
) -> Callable[[jax.Array, Any], Any]:
    """`field(t, y, parameters)`, as the field of a solution and its probe, at times like `t`."""
    leaves, structure = jax.tree.flatten(parameters)
    floats = _floats(parameters)
    moves = [move.astype(x.dtype) for move, x in zip(direction.parameters, floats, strict=True)]

    def by(push: Callable[..., Any], t: jax.Array, y: Any, change: Any) -> Any:
        def slope(y: Any, floats: list[jax.Array]) -> Any:
            rest = iter(floats)
            filled = [next(rest) if eqx.is_inexact_array(x) else x for x in leaves]
            return field(t, y, jax.tree.unflatten(structure, filled))

        return push(slope, (y, floats), (change, moves))

    def works(push: Callable[..., Any]) -> bool:
        # JAX notices that a `custom_vjp` has no forward mode only on batching or running it.
        batch = jax.tree.map(lambda x: x[None], direction.y)
        try:
            jax.eval_shape(jax.vmap(partial(by, push, t, direction.y)), batch)
        except (TypeError, ValueError, NotImplementedError):  # It has no one class for this.
            return False
        return True

    ways: list[Callable[..., Any]] = [jax.jvp, _jvp_by_reverse_mode, _jvp_in_state]
    push = next(filter(works, ways), _no_derivative)
    return lambda t, pair: by(push, t, *pair)


def _floats(tree: PyTree) -> list[jax.Array]:
    return [jnp.asarray(x) for x in jax.tree.leaves(tree) if eqx.is_inexact_array(x)]


def _jvp_by_reverse_mode(f: Callable[..., Any], point: Any, tangents: Any) -> Any:
    value, pull = jax.vjp(f, *point)
    return value, jax.vjp(pull, jax.tree.map(jnp.zeros_like, value))[1](tangents)[0]


def _jvp_in_state(f: Callable[..., Any], point: Any, tangents: Any) -> Any:
    """For a field that gives a parameter to something with no derivative, such as a callback."""
    return jax.jvp(lambda y: f(y, point[1]), point[:1], tangents[:1])


def _no_derivative(f: Callable[..., Any], point: Any, tangents: Any) -> Any:
    value = f(*point)
    return value, jax.tree.map(jnp.zeros_like, value)
