"""Fit the Lotka-Volterra model to yearly counts of hares and lynxes, from one random start.

    hare′ = (α − β·lynx)·hare        lynx′ = (δ·hare − γ)·lynx

Running this file prints the synthetic table that the config uses by default.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

import jaxplan as jp
from jaxplan_kernels import adaptive_runge_kutta, levenberg_marquardt

DIVERGED = 1e12
"""The loss of a start that cannot be solved, so that it still has a number in any table."""

SYNTHETIC_THETA = (0.7, 0.035, 0.6, 0.015, 55.0, 9.0)


def lotka_volterra(t: Array, log_counts: Array, rates: Array) -> Array:
    """The model in logarithms, where no step can make a population negative."""
    alpha, beta, gamma, delta = rates
    hare, lynx = jnp.exp(log_counts)
    return jnp.stack([alpha - beta * lynx, delta * hare - gamma])


def simulate(g: jp.Graph, log_theta: jp.Ref | np.ndarray, years: jp.Ref | np.ndarray) -> jp.Ref:
    """Log counts in each year. Wild parameters soon run out of steps, which a fit rejects."""
    rates, initial = g.call(jnp.exp, log_theta[:4]), log_theta[4:]
    return adaptive_runge_kutta(
        g, lotka_volterra, initial, years, rates, rtol=0.0, atol=1e-8, max_steps=200
    ).ys


def prepare(data: Array) -> tuple[Array, Array]:
    """Years since the first, and the counts, in time order."""
    data = data[jnp.argsort(data[:, 0])]
    return data[:, 0] - data[0, 0], data[:, 1:]


def random_start(key: Array, years: Array, counts: Array, spread: Array | float) -> Array:
    """Log parameters, scattered about the orders of magnitude that the table suggests.

    Each species' growth rate is linear in the other's count, so the ratio of their deviations
    estimates β and δ. Over a cycle, the mean counts are γ/δ hares and α/β lynxes.
    """
    growth = jnp.diff(jnp.log(counts), axis=0) / jnp.diff(years)[:, None]
    beta, delta = growth.std(axis=0, where=jnp.isfinite(growth)) / counts.std(axis=0)[::-1]
    hare, lynx = counts.mean(axis=0)
    guess = jnp.stack([beta * lynx, beta, delta * hare, delta, *counts[0]])
    return jnp.log(guess) + spread * jax.random.normal(key, guess.shape)


def unaliased(log_theta: Array, years: Array) -> Array:
    """The parameters, or NaN if their cycle is too fast for the table to show.

    Rates that add a whole cycle between one count and the next fit it exactly as well.
    """
    frequency = jnp.exp((log_theta[0] + log_theta[2]) / 2)  # Of small cycles: the root of αγ.
    gaps = jnp.diff(years)
    is_visible = frequency * gaps.min(where=gaps > 0, initial=jnp.inf) < jnp.pi
    return jnp.where(is_visible, log_theta, jnp.nan)


def build() -> jp.Graph:
    g = jp.Graph("predator_prey")
    data = g.input("data", shape=("rows", 3), dtype=float)  # year, hare, lynx
    spread = g.input("spread", shape=(), default=0.5)
    years, counts = g.call(prepare, data).unpack(2)
    observed = g.call(jnp.log, counts)

    def residuals(log_theta: jp.Ref) -> jp.Ref:
        return simulate(g, g.call(unaliased, log_theta, years), years) - observed

    start = g.call(random_start, g.key(), years, counts, spread)
    fit = levenberg_marquardt(g, residuals, start, rtol=1e-7, max_iterations=100)
    g.output(
        loss=g.call(jnp.nan_to_num, fit.loss, posinf=DIVERGED),
        theta=g.call(jnp.exp, fit.x),
        status=fit.status,  # jp.Status: 0 converged, 1 ran out of iterations, 2 diverged
        iterations=fit.iterations,
    )
    return g


def synthetic_table(
    theta: Sequence[float] = SYNTHETIC_THETA,
    years: ArrayLike = range(25),
    noise: float = 0.1,
    seed: int = 0,
) -> np.ndarray:
    """Rows of year, hare and lynx from known parameters, with log-normal noise."""
    years = np.asarray(years, float)
    g = jp.Graph("synthetic")
    g.output(log_counts=simulate(g, np.log(theta), years))
    with jax.enable_x64(True):
        log_counts = np.asarray(jp.compile(g)()["log_counts"])
    return np.column_stack([years, np.exp(np.random.default_rng(seed).normal(log_counts, noise))])


if __name__ == "__main__":
    print(f"# Synthetic: printed by experiments/predator_prey.py, from theta = {SYNTHETIC_THETA}")
    print("Year,Hare,Lynx")
    for year, hare, lynx in synthetic_table():
        print(f"{year:.0f},{hare:.2f},{lynx:.2f}")
