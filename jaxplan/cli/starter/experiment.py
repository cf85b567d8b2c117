"""Fit signal = amplitude · exp(−rate · time) to a table, by gradient descent."""

import jax
import jax.numpy as jnp

import jaxplan as jp


def misfit(theta: jax.Array, data: jax.Array) -> jax.Array:
    """A kernel: any JAX function."""
    (amplitude, rate), (time, signal) = theta, data.T
    return jnp.mean((amplitude * jnp.exp(-rate * time) - signal) ** 2)


def build(steps: int = 200) -> jp.Graph:
    """Each value of an argument makes its own graph. Trials that differ in inputs share one."""
    g = jp.Graph("decay")
    data = g.input("data", shape=("rows", 2))
    step_size = g.input("step_size", shape=())
    start = g.call(jax.random.uniform, g.key(), (2,), id="start")  # It follows the trial's seed.

    def descend(theta: jp.Ref) -> jp.Next:
        loss, slope = g.value_and_grad(lambda theta: g.call(misfit, theta, data), theta)
        return jp.Next(theta - step_size * slope, record=loss)

    fit = g.loop(descend, start, max_iterations=steps, id="descent")
    g.output(loss=g.call(misfit, fit.carry, data), theta=fit.carry, history=fit.history)
    return g
