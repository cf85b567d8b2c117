"""Whether a sequence is within a tolerance of its limit.

A short step does not show it: steps that shrink by 0.9999 have 10,000 times as far to go. Nor does
the ratio of two steps, which rounding spoils. So each element is watched over windows of passes.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxplan_kernels._common import PyTree, frozen, positive

_SHORTEST = 4  # A window is this long, or a quarter of the passes before it.
# A slow drift shows only once the faster parts of a step have died away, so steps must fall this
# far below the tolerance.
_MARGIN = 1e-3


class _Track(NamedTuple):
    """What each element of one array has done."""

    anchor: jax.Array  # Its value as the window opened.
    reach: jax.Array  # Its greatest distance from there.
    path: jax.Array  # The length of its steps since.
    pace: jax.Array  # The mean length of a step in the window before.
    creep: jax.Array  # The sum of all its steps of one unit in the last place.
    peak: jax.Array  # Its greatest size.


class Window(NamedTuple):
    tracks: list[_Track]
    opened: jax.Array  # After this many passes.
    age: jax.Array


def start(x: PyTree) -> Window:
    def track(x: jax.Array) -> _Track:
        zeros = jnp.zeros_like(x.real)
        return _Track(x, zeros, zeros, zeros, jnp.zeros_like(x), abs(x))

    return Window(list(map(track, jax.tree.leaves(frozen(x)))), jnp.int32(0), jnp.int32(0))


def watch(
    window: Window, old: PyTree, new: PyTree, rtol: Any, atol: Any
) -> tuple[Window, jax.Array]:
    """The window after a step from `old` to `new`, and whether `new` is within the tolerance."""
    old, new, rtol, atol = frozen((old, new, rtol, atol))
    pairs = jax.tree.leaves(jax.tree.map(_Step, old, new), lambda x: isinstance(x, _Step))
    tracks = [_follow(*each) for each in zip(window.tracks, pairs, strict=True)]
    largest = jnp.array([track.peak.max(initial=0) for track in tracks]).max()
    age, span = window.age + 1, jnp.maximum(_SHORTEST, window.opened // 4)

    near, still, resolved = [], [], []
    for track, step in zip(tracks, pairs, strict=True):
        eps = jnp.finfo(step.new.dtype).eps
        # With no `atol`, a limit of 0 is met at a size that is nothing beside the element's past.
        absolute = eps**2 * track.peak if atol is None else atol
        tolerance = absolute + (eps**0.75 if rtol is None else rtol) * abs(step.new)
        noise = eps**0.75 * largest if atol is None else 0
        near.append(_is_near(track, step, age, tolerance, noise).all())
        still.append((abs(step.new - step.old) <= 0).all())
        # Steps round to nothing about half as far from the limit as they have crept.
        resolved.append(
            (abs(track.creep) / 2 <= jnp.maximum(tolerance, 4 * eps * abs(step.new))).all()
        )
    is_near = jnp.array(near).all() & (age >= jnp.maximum(_SHORTEST, span // 2))
    stop = (is_near | jnp.array(still).all()) & jnp.array(resolved).all()

    closes = age >= span
    tracks = [
        _reopen(track, step.new, age, closes) for track, step in zip(tracks, pairs, strict=True)
    ]
    return Window(tracks, window.opened + closes * age, jnp.where(closes, 0, age)), stop


class _Step(NamedTuple):
    old: jax.Array
    new: jax.Array


def _follow(track: _Track, step: _Step) -> _Track:
    if step.new.shape != step.old.shape:
        raise ValueError(f"the update turned shape {step.old.shape} into {step.new.shape}")
    new = step.new.astype(step.old.dtype)
    move = new - step.old
    return track._replace(
        reach=jnp.maximum(track.reach, abs(new - track.anchor)),
        path=track.path + abs(move),
        creep=track.creep + jnp.where(abs(move) <= jnp.finfo(new.dtype).eps * abs(new), move, 0),
        peak=jnp.maximum(track.peak, abs(new)),
    )


def _is_near(
    track: _Track, step: _Step, age: jax.Array, tolerance: jax.Array, noise: Any
) -> jax.Array:
    """For each element, whether its steps have a small sum left, or go back and forth in place."""
    size, pace = abs(step.new - step.old), track.path / age.astype(track.path.dtype)
    slowing = jnp.where(track.pace > 0, pace / positive(track.pace), 0)
    ratio = jnp.maximum(slowing, (size / positive(pace)) ** 2)  # Of the next window's path to this.
    # The sum of a geometric series, with room for one that converges more slowly.
    converges = (size <= _MARGIN * tolerance) & (4 * track.path * ratio <= tolerance * (1 - ratio))

    creeping = jnp.finfo(size.dtype).eps * abs(step.new) * age.astype(size.dtype)
    hovers = track.reach <= jnp.maximum(track.path / 3, creeping / 4)
    # Steps that no longer shrink may be the rounding of larger elements.
    return converges | (hovers & (track.reach <= tolerance + jnp.where(slowing > 0.8, noise, 0)))


def _reopen(track: _Track, x: jax.Array, age: jax.Array, closes: jax.Array) -> _Track:
    return track._replace(
        anchor=jnp.where(closes, x.astype(track.anchor.dtype), track.anchor),
        reach=jnp.where(closes, 0, track.reach),
        path=jnp.where(closes, 0, track.path),
        pace=jnp.where(closes, track.path / age.astype(track.path.dtype), track.pace),
    )
