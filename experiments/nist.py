"""Fit the model that a file in NIST's nonlinear regression format states, from a start in it."""

import jax.numpy as jnp
import numpy as np
from strd import evaluate, read_regression

import jaxplan as jp
from jaxplan_kernels import levenberg_marquardt


def build(problem, start):
    if start not in (1, 2):
        raise ValueError(f"start is {start!r}, but a file has the starts 1 and 2")
    formula, starts, values = read_regression(problem)
    names = list(starts)

    def residuals(theta, values):
        return evaluate(formula, values | dict(zip(names, jnp.unstack(theta), strict=True)))

    g = jp.Graph("nist")
    theta = np.array([pair[int(start) - 1] for pair in starts.values()])
    fit = levenberg_marquardt(g, lambda theta: g.call(residuals, theta, values), theta)
    g.output(theta=fit.x, loss=fit.loss, status=fit.status, iterations=fit.iterations)
    return g
