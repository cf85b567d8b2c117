"""The mean and deviation of a series in NIST's univariate format, a chunk at a time."""

from pathlib import Path

from strd import read_columns

import jaxplan as jp
from jaxplan_kernels import streaming_moments


def build(series: str | Path, chunk_size: int) -> jp.Graph:
    g = jp.Graph("moments")
    moments = streaming_moments(g, read_columns(series)["y"], chunk_size)
    g.output(count=moments.count, mean=moments.mean, std=moments.std)
    return g
