"""Refusing a table that float32 would spoil, such as one of Unix times."""

from collections.abc import Iterable, Iterator

import numpy as np

from jaxplan.core.errors import ConfigError
from jaxplan.tables.formats import Table

_OF_RANGE = 1e-3
"""Rounding may move a value by this share of its column's range: a pixel of a plot."""
_OF_STEP = 0.1
"""Along an axis, whose neighbours get subtracted, also by this share of the mean step."""
_BLOCK = 2**17
"""How many values are in memory at once, since an `.npy` file may be larger than memory."""


def check_precision(tables: Iterable[Table]) -> None:
    """Raise a `ConfigError` if rounding to float32 is large beside the range of a column."""
    for table in {id(table): table for table in tables}.values():
        arrays = table.value if isinstance(table.value, dict) else {"": table.value}
        for key, array in arrays.items():
            if array.dtype.kind != "f" or array.itemsize <= 4 or not array.size:
                continue
            for index, low, high, error in _lossy_columns(np.atleast_1d(array)):
                label = f"column {index + 1}" if array.ndim == 2 else "the array"
                label = table.labels[index] if table.labels else label
                label += f" under {key!r}" if key else ""
                raise _refusal(f"{table.path}: {label}", low, high, error)


def check_listed(values: np.ndarray, what: str) -> None:
    """`check_precision` for numbers that a config lists. `what` is their place and name."""
    for _, low, high, error in (
        _lossy_columns(values) if values.dtype == float and values.size else ()
    ):
        raise _refusal(what, low, high, error)


def _refusal(what: str, low: float, high: float, error: float) -> ConfigError:
    return ConfigError(
        f"{what} runs from {low:.15g} to {high:.15g}, and float32 would change its values by up "
        f"to {error:.3g}.",
        "Add precision: float64 to the config, or shift or scale the values.",
    )


def _lossy_columns(array: np.ndarray) -> Iterator[tuple[int, float, float, float]]:
    """The index, bounds and largest error of each column that float32 would spoil."""
    width = array.shape[1] if array.ndim == 2 else 1
    low, high, last = np.full((3, width), np.nan)
    error, steps = np.zeros((2, width))
    rises, falls, has_fractions = np.zeros((3, width), bool)
    rows = max(_BLOCK * len(array) // array.size, 1)
    with np.errstate(over="ignore", invalid="ignore"):
        for start in range(0, len(array), rows):
            block = np.reshape(array[start : start + rows], (-1, width))
            block = np.where(np.isfinite(block), block, np.nan)
            low = np.fmin(low, np.fmin.reduce(block))
            high = np.fmax(high, np.fmax.reduce(block))
            error = np.fmax(error, np.fmax.reduce(np.abs(block.astype(np.float32) - block)))
            change, last = np.diff(block, axis=0, prepend=last[None]), block[-1]
            steps += (np.abs(change) > 0).sum(axis=0)
            rises |= (change > 0).any(axis=0)
            falls |= (change < 0).any(axis=0)
            has_fractions |= (np.abs(block - np.round(block)) > 0).any(axis=0)
        spread = high - low
        # A column that is constant, to float64's own rounding, has no differences to lose.
        varies = spread > 4 * np.spacing(np.fmax(np.abs(low), np.abs(high)))
        is_axis = ~(rises & falls & has_fractions)
        is_large = (error > _OF_RANGE * spread) | (is_axis & (error * steps > _OF_STEP * spread))
    for index in np.flatnonzero(np.isinf(error) | (varies & is_large)):
        yield int(index), low[index], high[index], error[index]
