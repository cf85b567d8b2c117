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
    tolerance: float = 1e-6
    """How far rounding may part two ways of running it."""
    checked: int | None = None
    """How many leaves of the carry are the answer, if not all."""


def _shuffled(values: np.ndarray) -> Array:
    return jnp.asarray(np.random.default_rng(0).permutation(values))


def _rk4_step(field: Callable[[Array, Array], Array], y: Array, p: Array, h: float) -> Array:
    k1 = field(y, p)
    k2 = field(y + h / 2 * k1, p)
    k3 = field(y + h / 2 * k2, p)
    k4 = field(y + h * k3, p)
    return y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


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
    # Where it is stiff, rounding moves the steps, so runs agree only to the solver's tolerance.
    return Iteration(start, step, lambda c: c[0] >= 20.0, mus, tolerance=1e-4, checked=2)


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


def lorenz() -> Iteration:
    """The ensemble of DiffEqGPU's paper, by RK4: float32, and 1,000 passes in every lane."""

    def field(y: Array, rho: Array) -> Array:
        return jnp.stack(
            [10 * (y[1] - y[0]), y[0] * (rho - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]]
        )

    def step(carry: Any, rho: Array) -> Any:
        return carry[0] + 1, _rk4_step(field, carry[1], rho, 0.001)

    start = jnp.int32(0), jnp.array([1, 0, 0], jnp.float32)
    rhos = jnp.linspace(0, 21, 2048, dtype=jnp.float32)
    return Iteration(start, step, lambda c: c[0] >= 1000, rhos, tolerance=1e-4)


def pendulum() -> Iteration:
    """Two driven pendulums, until one flips."""

    def field(y: Array, drive: Array) -> Array:
        first = jnp.sin(y[1] - y[0]) - 2 * jnp.sin(y[0])
        return jnp.stack([y[2], y[3], first, drive * jnp.cos(y[0]) - jnp.sin(y[1]) - 0.05 * y[3]])

    def step(carry: Any, drive: Array) -> Any:
        return carry[0] + 0.01, _rk4_step(field, carry[1], drive, 0.01)

    def done(carry: Any) -> Array:
        return (carry[0] >= 20) | (abs(carry[1][1]) > 3)

    drives = _shuffled(np.geomspace(0.5, 30, 1024))
    return Iteration((jnp.zeros(()), jnp.zeros(4)), step, done, drives)


def newton() -> Iteration:
    """Three coupled cubics by Newton's method: a 3×3 solve in each of a few passes."""

    def residual(x: Array, load: Array) -> Array:
        return x**3 + 2 * x - jnp.roll(x, 1) - load * jnp.array([1.0, 2.0, 3.0])

    def step(carry: Any, load: Array) -> Any:
        x = carry[1]
        change = jnp.linalg.solve(jax.jacfwd(residual)(x, load), residual(x, load))
        return jnp.abs(change).max(), x - change

    loads = _shuffled(np.geomspace(0.01, 10, 16_384))
    return Iteration((1.0, jnp.ones(3)), step, lambda c: c[0] < 1e-9, loads)


def first_passage() -> Iteration:
    """An SDE: when a particle on a spring, kicked at random, leaves the unit disc.

    The normal draws are Box and Muller's, so that a scalar rival can do the same arithmetic.
    """

    def step(carry: Any, seed: Array, h: float = 0.005) -> Any:
        count, x = carry
        u = jax.random.uniform(jax.random.fold_in(jax.random.key(seed), count), (2,))
        length, angle = jnp.sqrt(-2 * h * jnp.log(1 - u[0])), 2 * jnp.pi * u[1]
        return count + 1, (1 - h) * x + length * jnp.stack([jnp.cos(angle), jnp.sin(angle)])

    seeds = jnp.arange(2048, dtype=jnp.int32)
    return Iteration((jnp.int32(0), jnp.zeros(2)), step, lambda c: c[1] @ c[1] > 1, seeds)


def collatz() -> Iteration:
    """Integers only: how long 3n + 1 takes to reach 1, and how high it gets."""

    def step(carry: Any, first: Array) -> Any:
        count, n, peak = carry
        n = jnp.where(count == 0, first, n)
        n = jnp.where(n & 1 == 1, 3 * n + 1, n >> 1)
        return count + 1, n, jnp.maximum(peak, n)

    start = (jnp.int64(0),) * 3
    return Iteration(start, step, lambda c: c[1] == 1, _shuffled(np.arange(16_384) + 1_000_000))


class Filter(NamedTuple):
    """`step(carry, row, p) -> (carry, record)` for each of `rows`, which the lanes share."""

    init: Any
    step: Callable[[Any, Array, Array], tuple[Any, Array]]
    rows: Array
    params: Array
    tolerance: float = 1e-6
    checked: int | None = None


def kalman() -> Filter:
    """A local linear trend. Each lane has its own process noise, and records the level."""

    def step(carry: Any, observed: Array, noise: Array) -> tuple[Any, Array]:
        misfit, mean, covariance = carry
        drift = jnp.array([[1.0, 1.0], [0.0, 1.0]])
        mean, covariance = drift @ mean, drift @ covariance @ drift.T + noise * jnp.eye(2)
        surprise, variance = observed - mean[0], covariance[0, 0] + 1
        gain = covariance[:, 0] / variance
        mean, covariance = mean + gain * surprise, covariance - jnp.outer(gain, covariance[0])
        return (misfit + surprise**2 / variance + jnp.log(variance), mean, covariance), mean[0]

    rng = np.random.default_rng(0)
    series = jnp.asarray(rng.normal(0, 0.1, 256).cumsum().cumsum() + rng.normal(size=256))
    start = jnp.zeros(()), jnp.zeros(2), jnp.eye(2)
    return Filter(start, step, series, _shuffled(np.geomspace(1e-4, 1, 2048)))


SMALL = (van_der_pol, escape_time, lorenz, pendulum)
"""Ensembles of small ODEs and maps."""
OTHER_SHAPES = (newton, first_passage, collatz, kalman)
"""Ensembles as small, with linear algebra, random numbers, integers, and rows and records."""


def with_lanes(it: Iteration, count: int) -> Array:
    """`count` parameters, drawn from the workload's own, so that a lane costs the same."""
    return jnp.asarray(np.random.default_rng(0).choice(np.asarray(it.params), count))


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
    def step(carry: Any, p: Array) -> Any:
        return carry[0] + 0.01, _rk4_step(field, carry[1], p, 0.01)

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


def kuramoto() -> Iteration:
    """Twelve coupled oscillators: a small carry, with an outer product in the body."""

    def field(y: Array, p: Array) -> Array:
        return p + jnp.sin(y[None] - y[:, None] + 0.5).mean(1)

    return _rk4(field, jnp.linspace(0, 3, 12), jnp.linspace(-1, 1, 12))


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
