"""Means and variances in one pass, without the cancellation of summed squares."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxplan as jp
from jaxplan_kernels._common import frozen


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Moments:
    """What `streaming_moments` gives, as refs. All but `count` have the shape of a row."""

    count: jp.Ref
    mean: jp.Ref
    variance: jp.Ref
    """The sample variance, with n - 1 as its denominator. It is NaN for fewer than two rows."""
    std: jp.Ref


class _Totals(NamedTuple):
    rows: jax.Array
    origin: jax.Array  # Near the mean, so that the rest keep their digits.
    offset: jax.Array  # From the origin to the mean.
    squares: jax.Array  # Summed, of the distances from the mean.


def streaming_moments(
    g: jp.Graph,
    source: Any,
    chunk_size: int,
    shape: Sequence[int] = (),
    *,
    save_every: int | None = None,
    id: str | None = None,
) -> Moments:
    """The mean and variance of the rows of `source`, each of which is a real array of `shape`.

    `source`, `chunk_size`, `save_every` and `id` are as in `g.stream`.
    """
    stage = jp.Evolving(_add_chunk, g.call(_no_rows, tuple(shape)))
    stream = g.stream(source, [stage], chunk_size, save_every=save_every, id=id)
    count, mean, variance = g.call(_summarise, stream.states[0]).unpack(3)
    return Moments(count, mean, variance, g.call(jnp.sqrt, variance))


def _no_rows(shape: tuple[int, ...]) -> _Totals:
    return _Totals(jnp.zeros((), int), *[jnp.zeros(shape)] * 3)


def _add_chunk(totals: _Totals, chunk: jax.Array) -> tuple[_Totals, None]:
    """Merge the chunk's own moments into the totals (Chan, Golub and LeVeque, 1979)."""
    if chunk.shape[1:] != totals.origin.shape or jnp.iscomplexobj(chunk):
        raise ValueError(
            f"rows are {chunk.dtype}{list(chunk.shape[1:])}, but expected real ones of the shape "
            f"given, shape={totals.origin.shape}"
        )
    chunk, size = chunk.astype(totals.origin.dtype), len(chunk)
    # The origin follows the mean, and the offset keeps what that move rounds away.
    origin = frozen(jnp.where(totals.rows == 0, chunk.mean(axis=0), totals.origin + totals.offset))
    offset = jnp.where(totals.rows == 0, 0, totals.offset - (origin - totals.origin))
    centred = chunk - origin
    mean = centred.mean(axis=0)
    gap, share = mean - offset, size / (totals.rows + size)
    squares = jnp.sum((centred - mean) ** 2, axis=0) + gap**2 * share * totals.rows
    return _Totals(totals.rows + size, origin, offset + gap * share, totals.squares + squares), None


def _summarise(totals: _Totals) -> tuple[jax.Array, jax.Array, jax.Array]:
    mean = jnp.where(totals.rows > 0, totals.origin + totals.offset, jnp.nan)
    return totals.rows, mean, totals.squares / jnp.maximum(totals.rows - 1, 0)
