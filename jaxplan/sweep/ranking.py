"""Which of two results is the better."""

import math
from collections.abc import Sequence

import numpy as np

from jaxplan.core.errors import ConfigError
from jaxplan.core.values import describe
from jaxplan.store import Codec
from jaxplan.store.results import Outcome


def score(codec: Codec, outcome: Outcome, name: str) -> float:
    """The output `name`, or NaN if the trial did not complete with it."""
    if outcome.status != "completed":
        return math.nan
    try:
        value = codec.decode_item(outcome.outputs, name)
    except KeyError:  # It is of an earlier run.
        return math.nan
    is_real = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufV"
    if not isinstance(value, int | float) and not (is_real and value.size == 1):
        raise ConfigError(
            f"the objective {name!r} is {describe(value)}, but it must be one real number.",
            "Name a scalar output. The trials are stored, and will not run again.",
        )
    return float(np.asarray(value).item())


def badness(value: float, sign: int) -> float:
    """Lower is better. `sign` is -1 for a value to maximize. NaN is the worst."""
    return math.inf if math.isnan(value) else sign * value


def over_seeds(values: Sequence[float], how: str) -> float:
    """One badness for those of a point's seeds."""
    if how == "best":
        return min(values)
    return math.inf if math.inf in values else sum(values) / len(values)
