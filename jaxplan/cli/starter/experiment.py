"""Fit signal = amplitude · exp(−rate · time) to a table, by gradient descent. It is plain JAX."""

import jax
import jax.numpy as jnp


def misfit(theta: jax.Array, data: jax.Array) -> jax.Array:
    (amplitude, rate), (time, signal) = theta, data.T
    return jnp.mean((amplitude * jnp.exp(-rate * time) - signal) ** 2)


def fit(key: jax.Array, data: jax.Array, step_size: float, steps: int) -> dict[str, jax.Array]:
    """`key` follows the trial's seed, and the other arguments come from the config.

    Trials that differ in floats or arrays share one compile. Each value of an integer has its own.
    """

    def descend(theta: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        loss, slope = jax.value_and_grad(misfit)(theta, data)
        return theta - step_size * slope, loss

    start = jax.random.uniform(key, (2,))
    theta, history = jax.lax.scan(descend, start, length=steps)
    return {"loss": misfit(theta, data), "theta": theta, "history": history}
