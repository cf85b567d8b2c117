"""The posterior of the Lotka-Volterra model, by chains of Hamiltonian Monte Carlo on lanes.

The parameters are α, β, γ, δ, hare₀, lynx₀, σ_hare and σ_lynx, and the noise is log-normal. The
priors are those of posteriordb's model of the Hudson's Bay Company's pelts, counted in thousands.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.stats import norm
from predator_prey import lotka_volterra, prepare, random_start

import jaxplan as jp
from jaxplan_kernels import Chain, hamiltonian_monte_carlo, runge_kutta

CANDIDATES = 64
"""A chain starts at the likeliest of this many points, since poor local modes can trap it."""


def log_posterior(log_theta: Array, log_counts: Array, observed: Array) -> Array:
    """The density of the parameters' logarithms, up to a constant."""
    log_rates, log_initial, log_sigma = jnp.split(log_theta, [4, 6])
    typical, spread = jnp.array([1, 0.05, 1, 0.05]), jnp.array([0.5, 0.05, 0.5, 0.05])
    terms = (
        norm.logpdf(jnp.exp(log_rates), typical, spread) + log_rates,  # With the Jacobian of exp.
        norm.logpdf(log_initial, jnp.log(10), 1),
        norm.logpdf(log_sigma, -1, 1),
        norm.logpdf(jnp.log(observed), log_counts, jnp.exp(log_sigma)),
    )
    rates, initial, sigma, data = (term.sum() for term in terms)
    return rates + initial + sigma + data


def candidates(key: Array, years: Array, counts: Array) -> Array:
    keys = jax.random.split(key, CANDIDATES)
    starts = jax.vmap(lambda key: random_start(key, years, counts, 0.2))(keys)
    return jnp.pad(starts, ((0, 0), (0, 2)), constant_values=-1.0)


def likeliest(points: Array, densities: Array) -> Array:
    return points[jnp.nanargmax(densities)]


def summarise(log_draws: Array) -> tuple[Array, Array, Array, Array]:
    """Pooled means and deviations, and Gelman and Rubin's R-hat over the halves of the chains."""
    draws = jnp.exp(log_draws)
    half = draws.shape[1] // 2
    halves = jnp.concatenate([draws[:, :half], draws[:, -half:]])
    within, between = (
        halves.var(axis=1, ddof=1).mean(axis=0),
        halves.mean(axis=1).var(axis=0, ddof=1),
    )
    r_hat = jnp.sqrt((half - 1) / half + between / within)
    return draws, draws.mean(axis=(0, 1)), draws.std(axis=(0, 1)), r_hat


def build(chains: int = 4, draws: int = 1000, warmup: int = 500) -> jp.Graph:
    g = jp.Graph("posterior")
    data = g.input("data", shape=("rows", 3), dtype=float)  # year, hare, lynx
    years, counts = g.call(prepare, data).unpack(2)

    def log_density(log_theta: jp.Ref) -> jp.Ref:
        rates = g.call(jnp.exp, log_theta[:4])
        log_counts = runge_kutta(g, lotka_volterra, log_theta[4:6], years, rates, steps=4).ys
        return g.call(log_posterior, log_theta, log_counts, counts)

    def chain(_: jp.Ref) -> Chain:
        points = g.call(candidates, g.key(), years, counts)
        with g.tentative():  # A candidate whose solution blows up is only passed over.
            densities = g.map(log_density, points)
        start = g.call(likeliest, points, densities)
        return hamiltonian_monte_carlo(
            g, log_density, start, draws=draws, warmup=warmup, dense=True
        )

    found = g.map(chain, jnp.arange(chains))
    theta, mean, std, r_hat = g.call(summarise, found.draws).unpack(4)
    g.output(mean=mean, std=std, r_hat=r_hat, theta=theta)
    g.output(acceptance=found.acceptance, divergences=found.divergences)
    return g
