"""What jaxplan is timed on. Make them with 64-bit precision on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Array = jax.Array


class Iteration(NamedTuple):
    """Start at `init`, apply `step(carry, p)`, stop once `done(carry)`."""

    init: Any
    step: Callable[[Any, Any], Any]
    done: Callable[[Any], Array]
    params: Array


def _shuffled(values: np.ndarray) -> Array:
    return jnp.asarray(np.random.default_rng(0).permutation(values))


# Ragged batches: a lane for each of `params`, with very different pass counts.


def van_der_pol() -> Iteration:
    def field(y: Array, mu: Array) -> Array:
        return jnp.stack([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]])

    def step(carry: Any, mu: Array) -> Any:
        t, y, h = carry
        h = jnp.minimum(h, 20.0 - t)
        k1 = field(y, mu)
        k2 = field(y + h / 2 * k1, mu)
        k3 = field(y + 0.75 * h * k2, mu)
        new = y + h * (2 * k1 + 3 * k2 + 4 * k3) / 9
        error = h * (-5 * k1 / 72 + k2 / 12 + k3 / 9 - field(new, mu) / 8)
        ratio = jnp.sqrt(jnp.mean((error / (1e-4 + 1e-4 * jnp.abs(y))) ** 2))
        accept = ratio <= 1
        h_next = h * jnp.clip(0.9 * ratio ** (-1 / 3), 0.2, 5)
        return jnp.where(accept, t + h, t), jnp.where(accept, new, y), h_next

    start, mus = (0.0, jnp.array([2.0, 0.0]), 1e-3), _shuffled(np.geomspace(0.1, 300, 1024))
    return Iteration(start, step, lambda c: c[0] >= 20.0, mus)


def logistic() -> Iteration:
    rng = np.random.default_rng(0)
    x = jnp.asarray(rng.normal(size=(512, 64)) * np.geomspace(1, 0.03, 64))
    y = jnp.sign(x @ rng.normal(size=64))

    def loss(w: Array, ridge: Array) -> Array:
        return jnp.mean(jax.nn.softplus(-y * (x @ w))) + ridge / 2 * w @ w

    def step(carry: Any, ridge: Array) -> Any:
        slope = jax.grad(loss)(carry[0], ridge)
        return carry[0] - slope / (0.3 + ridge), jnp.linalg.norm(slope)

    ridges = jnp.asarray(rng.permutation(np.geomspace(1e-3, 10, 256)))
    return Iteration((jnp.zeros(64), 1.0), step, lambda c: c[1] <= 1e-6, ridges)


def contraction() -> Iteration:
    rng = np.random.default_rng(0)
    rotation = jnp.asarray(np.linalg.qr(rng.normal(size=(256, 256)))[0])
    bias = jnp.asarray(rng.normal(size=256) * 0.01)

    def step(carry: Any, rate: Array) -> Any:
        z = jnp.clip(rate * (rotation @ carry[0]) + bias, -10, 10)
        return z, jnp.linalg.norm(z - carry[0])

    rates = jnp.asarray(rng.permutation(1 - np.geomspace(0.005, 0.9, 512)))
    return Iteration((jnp.zeros(256), 1.0), step, lambda c: c[1] <= 1e-8, rates)


def escape_time() -> Iteration:
    """A tiny scalar body: x² + c, just outside the Mandelbrot set."""
    cs = 0.25 + _shuffled(np.geomspace(1e-6, 1, 16_384))
    return Iteration((0.0,), lambda carry, c: (carry[0] ** 2 + c,), lambda carry: carry[0] > 2, cs)


def square_roots() -> Iteration:
    """A tiny body for 4 to 10 passes, which is too few for a refill to pay."""

    def step(carry: Any, a: Array) -> Any:
        return (carry[0] + a / carry[0]) / 2, jnp.abs(carry[0] - a / carry[0])

    return Iteration(
        (1.0, 1.0), step, lambda c: c[1] < 1e-9, _shuffled(np.linspace(1, 1e3, 65_536))
    )


class Nested(NamedTuple):
    """Each pass of the outer iteration runs the inner one, on parameters from its own carry."""

    outer: Iteration
    """Its step takes `(p, the inner iteration's final carry)`."""
    inner: Iteration
    inner_params: Callable[[Any, Any], Any]


def implicit_euler() -> Nested:
    """Nested ragged loops: steps of y′ = cos t − y³, each solved by damped iteration."""

    def relax(carry: Any, problem: Any) -> Any:
        t, y, h = problem
        z = carry[0] + 0.3 * (y + h * (jnp.cos(t) - carry[0] ** 3) - carry[0])
        return z, jnp.abs(z - carry[0])

    def step(carry: Any, given: Any) -> Any:
        h, (y, _) = given
        return carry[0] + h, y

    sizes = _shuffled(np.geomspace(0.01, 1, 1024))
    return Nested(
        Iteration((0.0, 1.0), step, lambda c: c[0] >= 5.0, sizes),
        Iteration((0.0, 1.0), relax, lambda c: c[1] < 1e-10, sizes),
        lambda carry, h: (*carry, h),
    )


# Loop gradients: d sum(final state) / d params, over 1,001 passes.


def _rk4(field: Callable[[Array, Array], Array], y0: Array, params: Array) -> Iteration:
    def step(carry: Any, p: Array, h: float = 0.01) -> Any:
        t, y = carry
        k1 = field(y, p)
        k2 = field(y + h / 2 * k1, p)
        k3 = field(y + h / 2 * k2, p)
        k4 = field(y + h * k3, p)
        return t + h, y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

    return Iteration((jnp.zeros(()), y0), step, lambda c: c[0] >= 10.0, params)


def predator_prey() -> Iteration:
    def field(y: Array, p: Array) -> Array:
        return jnp.stack([y[0] * (p[0] - p[1] * y[1]), y[1] * (p[3] * y[0] - p[2])])

    return _rk4(field, jnp.ones(2), jnp.array([1.5, 1.0, 3.0, 1.0]))


def neural_ode() -> Iteration:
    weights = jnp.asarray(np.random.default_rng(0).normal(size=(64, 64)) / 8)
    return _rk4(lambda y, w: jnp.tanh(w @ y) - y, jnp.ones(64), weights)


def reaction_diffusion() -> Iteration:
    def field(y: Array, p: Array) -> Array:
        return p * (jnp.roll(y, 1) + jnp.roll(y, -1) - 2 * y) + y * (1 - y)

    return _rk4(field, jnp.linspace(0, 1, 4096), jnp.ones(4096))


def pointwise_growth() -> Iteration:
    """As wide as `reaction_diffusion`, but with no stencil."""
    return _rk4(lambda y, p: p * y * (1 - y), jnp.linspace(0, 1, 4096), jnp.ones(4096))


# Batches with equal pass counts.


def same_clock() -> Iteration:
    """The lanes share their `done`, so `vmap` needs no masks."""
    it = predator_prey()
    return it._replace(params=it.params * np.random.default_rng(0).uniform(0.9, 1.1, (1024, 4)))


def same_oscillator() -> Iteration:
    return van_der_pol()._replace(params=jnp.full(1024, 5.0))


def same_contraction() -> Iteration:
    return contraction()._replace(params=jnp.full(512, 0.8))


def same_escape() -> Iteration:
    return escape_time()._replace(params=jnp.full(4096, 0.2501))


def experts(skewed: bool) -> tuple[list[Callable[[Array], Array]], Array, Array]:
    """A batched branch: each row goes through one of eight small networks."""
    rng = np.random.default_rng(0)

    def network() -> Callable[[Array], Array]:
        up = jnp.asarray(rng.normal(size=(128, 256)) / 11, jnp.float32)
        down = jnp.asarray(rng.normal(size=(256, 128)) / 16, jnp.float32)
        return lambda x: jnp.tanh(x @ up) @ down

    rows = jnp.asarray(rng.normal(size=(8192, 128)), jnp.float32)
    arms = [network() for _ in range(8)]
    choice = rng.choice(8, 8192, p=[0.86] + [0.02] * 7) if skewed else rng.integers(0, 8, 8192)
    return arms, jnp.asarray(choice, jnp.int32), rows
