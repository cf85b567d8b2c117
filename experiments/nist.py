"""Fit the model that a file in NIST's nonlinear regression format states, from a start in it."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax import Array
from strd import evaluate, read_regression

import jaxplan as jp
from jaxplan_kernels import levenberg_marquardt


def build(problem: str | Path) -> jp.Graph:
    formula, starts, values = read_regression(problem)
    names = list(starts)

    def residuals(theta: Array, values: dict[str, Array]) -> Array:
        return evaluate(formula, values | dict(zip(names, jnp.unstack(theta), strict=True)))

    g = jp.Graph("nist")
    first, second = np.transpose(list(starts.values()))
    start = g.input("start", shape=(), dtype=int)  # An input, so that both starts share a compile.
    arms = {"start 1": lambda both: both[0], "start 2": lambda both: both[1]}
    theta = g.branch(start - 1, arms, (first, second), id="start_less_one")
    fit = levenberg_marquardt(g, lambda theta: g.call(residuals, theta, values), theta)
    g.output(theta=fit.x, loss=fit.loss, status=fit.status, iterations=fit.iterations)
    return g
