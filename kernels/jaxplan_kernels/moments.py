"""Means and variances in one pass, without the cancellation of summed squares."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxplan as jp
from jaxplan_kernels._common import PyTree, frozen


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Moments:
    """The refs that `streaming_moments` returns. All but `count` have the shape of a row."""

    count: jp.Ref
    """The number of rows: an int64 with 64-bit types on, and else a uint32."""
    mean: jp.Ref
    """The mean of the rows. It is NaN if there are none."""
    variance: jp.Ref
    """The sample variance, with n - 1 as its denominator. It is NaN for fewer than two rows."""
    std: jp.Ref
    """The square root of `variance`."""


class _Totals(NamedTuple):
    rows: jax.Array  # The count's low and high words, each a uint32.
    origin: jax.Array  # Near the mean, so that the rest keep their digits.
    offset: jax.Array  # From the origin to the mean.
    squares: jax.Array  # Summed, of the distances from the mean.
    lost: jax.Array  # What that sum has rounded away (Kahan, 1965).


def streaming_moments(
    g: jp.Graph,
    source: PyTree,
    chunk_size: int,
    shape: Sequence[int] = (),
    *,
    save_every: int | None = None,
    id: str | None = None,
) -> Moments:
    """Find the mean and variance of a stream's rows, in one pass.

    Chunks are merged as in Chan, Golub and LeVeque (1979), about a moving origin, so a large common
    offset costs no digits.

    Args:
        g: the graph to add the stream to.
        source: a real array, or a `host=True` input that gives its rows.
        chunk_size: the number of rows to read at a time.
        shape: the shape of one row.
        save_every, id: as in `Graph.stream`.

    Returns:
        A `Moments`.

    Raises:
        BranchError: when the graph runs without 64-bit types, if it uses a count of over 2³² − 1
            rows. The mean and variance still hold for so many.

    Example:
        >>> from jaxplan_kernels import streaming_moments
        >>> g = jp.Graph("moments")
        >>> g.output(variance=streaming_moments(g, 1e6 + np.arange(5.0), chunk_size=2).variance)
        >>> print(f"{jp.compile(g)()['variance']:.2f}")
        2.50
    """
    stage = jp.Evolving(_add_chunk, g.call(_no_rows, tuple(shape)))
    stream = g.stream(source, [stage], chunk_size, save_every=save_every, id=id)
    count, overflow, mean, variance = g.call(_summarise, stream.states[0]).unpack(4)
    arms = {"a count below 2**32; for more rows, use precision: float64": lambda count: count}
    count = g.branch(overflow, arms, count, id=id and f"{id}.count")
    return Moments(count, mean, variance, g.call(jnp.sqrt, variance))


def _no_rows(shape: tuple[int, ...]) -> _Totals:
    return _Totals(jnp.zeros(2, jnp.uint32), *[jnp.zeros(shape)] * 4)


def _add_chunk(totals: _Totals, chunk: jax.Array) -> tuple[_Totals, None]:
    """Merge the chunk's own moments into the totals (Chan, Golub and LeVeque, 1979)."""
    if chunk.shape[1:] != totals.origin.shape or jnp.iscomplexobj(chunk):
        raise ValueError(
            f"rows are {chunk.dtype}{list(chunk.shape[1:])}, but expected real ones of the shape "
            f"given, shape={totals.origin.shape}"
        )
    chunk, size = chunk.astype(totals.origin.dtype), len(chunk)
    rows = _count(totals, chunk.dtype)
    # The origin follows the mean, and the offset keeps what that move rounds away.
    origin = frozen(jnp.where(rows == 0, chunk.mean(axis=0), totals.origin + totals.offset))
    offset = jnp.where(rows == 0, 0, totals.offset - (origin - totals.origin))
    centred = chunk - origin
    mean = centred.mean(axis=0)
    gap, share = mean - offset, float(size) / (rows + float(size))
    added = jnp.sum((centred - mean) ** 2, axis=0) + gap**2 * share * rows + totals.lost
    squares = totals.squares + added
    lost = frozen(jnp.where(jnp.isfinite(squares), added - (squares - totals.squares), 0))
    low = totals.rows[0] + jnp.uint32(size % 2**32)
    high = totals.rows[1] + jnp.uint32(size // 2**32) + (low < totals.rows[0])
    return _Totals(jnp.stack([low, high]), origin, offset + gap * share, squares, lost), None


def _count(totals: _Totals, dtype: Any) -> jax.Array:
    low, high = totals.rows.astype(dtype)
    return high * 2**16 * 2**16 + low


def _summarise(totals: _Totals) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """The count, 1 if that overflows its type, the mean and the variance."""
    rows = _count(totals, totals.origin.dtype)
    mean = jnp.where(rows > 0, totals.origin + totals.offset, jnp.nan)
    variance = totals.squares / jnp.maximum(rows - 1, 0)
    if jnp.result_type(int) == jnp.int64:
        return _count(totals, jnp.int64), jnp.int32(0), mean, variance
    return totals.rows[0], (totals.rows[1] > 0).astype(jnp.int32), mean, variance
