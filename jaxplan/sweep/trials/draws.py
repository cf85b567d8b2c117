"""Numbers from a config's distributions, many at a time."""

import math
import random
from statistics import NormalDist

import numpy as np

from jaxplan.sweep.config.schema import Distribution


def stream(seed: str) -> np.random.RandomState:
    """The numbers of `random.Random(seed)`, as arrays. NumPy never changes this generator."""
    *words, position = random.Random(seed).getstate()[1]
    generator = np.random.RandomState(0)
    generator.set_state(("MT19937", np.array(words, np.uint32), position, 0, 0.0))
    return generator


def draw(distribution: Distribution, generator: np.random.RandomState, count: int) -> np.ndarray:
    """`count` numbers, as float64 or int64. A larger count gives the same ones first."""
    if distribution.is_normal:
        return _from_scores(distribution, generator.standard_normal(count))
    return _from_shares(distribution, generator.random_sample(count))


def quantile(distribution: Distribution, share: float) -> float:
    """The number that has this share of the distribution below it."""
    if distribution.is_normal:
        return _from_scores(distribution, np.array([NormalDist().inv_cdf(share)])).tolist()[0]
    return _from_shares(distribution, np.array([share])).tolist()[0]


def _from_scores(distribution: Distribution, scores: np.ndarray) -> np.ndarray:
    mean, deviation = distribution.numbers
    positions = mean + deviation * scores
    return _exp(positions) if distribution.is_log else positions


def _from_shares(distribution: Distribution, shares: np.ndarray) -> np.ndarray:
    low, high = distribution.numbers
    ends = low, high + distribution.is_integer
    start, stop = map(math.log, ends) if distribution.is_log else ends
    positions = float(start) + shares * float(stop - start)
    numbers = np.clip(_exp(positions) if distribution.is_log else positions, low, high)
    return np.floor(numbers).astype(np.int64) if distribution.is_integer else numbers


def _exp(powers: np.ndarray) -> np.ndarray:
    """The last bit of `np.exp` depends on the processor, and a trial's id must not."""
    return np.fromiter(map(math.exp, powers.data), np.float64, len(powers))
