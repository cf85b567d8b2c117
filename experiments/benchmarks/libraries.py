"""The races of `jp.accelerate`: other people's loops, unchanged and with their default settings."""

from collections.abc import Callable, Iterator
from typing import Any

import blackjax
import diffrax as dx
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as ox
from jax import Array, lax

import jaxplan as jp
from experiments.benchmarks import contenders as c
from experiments.benchmarks.timing import Race, agreeing, called, race

Ensemble = tuple[Callable[[Array], Any], Array]
"""A function of one lane, and the lanes' parameters."""


def _ode(
    field: Callable[[Array, Array], Array],
    start: list[float],
    end: float,
    tolerance: float,
    solver: Any = None,
    **options: Any,
) -> Callable[[Array], Array]:
    def solve(p: Array) -> Array:
        term, y0 = dx.ODETerm(lambda t, y, p: field(y, p)), jnp.array(start)
        options["stepsize_controller"] = dx.PIDController(tolerance, tolerance)
        return dx.diffeqsolve(term, solver or dx.Tsit5(), 0.0, end, 1e-3, y0, p, **options).ys

    return solve


def diffrax_lorenz() -> Ensemble:
    def field(y: Array, rho: Array) -> Array:
        return jnp.stack(
            [10 * (y[1] - y[0]), y[0] * (rho - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]]
        )

    return _ode(field, [1.0, 0, 0], 1.0, 1e-8, max_steps=c.CAP), jnp.linspace(0, 21, 4096)


def diffrax_van_der_pol() -> Ensemble:
    def field(y: Array, mu: Array) -> Array:
        return jnp.stack([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]])

    mus = np.random.default_rng(0).permutation(np.geomspace(0.1, 100, 512))
    return _ode(field, [2.0, 0], 20.0, 1e-6, max_steps=c.CAP), jnp.asarray(mus)


def diffrax_stiff() -> Ensemble:
    """Robertson's reactions."""

    def field(y: Array, k: Array) -> Array:
        slow, back, fast = 0.04 * y[0], 1e4 * y[1] * y[2], k * y[1] ** 2
        return jnp.stack([back - slow, slow - back - fast, fast])

    return _ode(field, [1.0, 0, 0], 100.0, 1e-8, dx.Kvaerno5()), jnp.linspace(1e7, 5e7, 256)


def diffrax_save_at() -> Ensemble:
    def field(y: Array, rate: Array) -> Array:
        return jnp.stack([rate * y[0] - y[0] * y[1], y[0] * y[1] - y[1]])

    times = dx.SaveAt(ts=jnp.linspace(0, 20, 100))
    return _ode(field, [1.0, 0.5], 20.0, 1e-6, dx.Dopri5(), saveat=times), jnp.linspace(
        0.5, 3, 1024
    )


def diffrax_sde() -> Ensemble:
    def solve(seed: Array) -> Array:
        path = dx.VirtualBrownianTree(0.0, 1.0, 1e-3, (), jax.random.key(seed))
        drift, noise = dx.ODETerm(lambda t, y, _: -y), dx.ControlTerm(lambda t, y, _: 0.3 * y, path)
        return dx.diffeqsolve(dx.MultiTerm(drift, noise), dx.Euler(), 0.0, 1.0, 0.01, 1.0).ys

    return solve, jnp.arange(1024)


def optimistix_fit() -> Ensemble:
    times = jnp.linspace(0, 4, 20)

    def fit(rate: Array) -> Array:
        seen = 2 * jnp.exp(-rate * times) + 0.5 + 0.01 * jnp.sin(37 * times)

        def residuals(p: Array, _: None) -> Array:
            return p[0] * jnp.exp(-p[1] * times) + p[2] - seen

        return ox.least_squares(residuals, ox.LevenbergMarquardt(1e-8, 1e-8), jnp.ones(3)).value

    return fit, jnp.linspace(0.3, 3, 2048)


def gillespie() -> Ensemble:
    def step(state: Any) -> Any:
        t, well, ill, key = state
        key, wait, choice = jax.random.split(key, 3)
        catch, recover = 0.003 * well * ill, 1.0 * ill
        t += jax.random.exponential(wait) / (catch + recover)
        caught = jax.random.uniform(choice) * (catch + recover) < catch
        return t, *lax.cond(caught, lambda: (well - 1, ill + 1), lambda: (well, ill - 1)), key

    def epidemic(seed: Array) -> Any:
        return lax.while_loop(lambda s: s[2] > 0, step, (0.0, 499, 1, jax.random.key(seed)))[:2]

    return epidemic, jnp.arange(2048)


def nuts() -> Ensemble:
    """Five draws, before rounding has had time to part two runs of a chain."""

    def funnel(x: Array) -> Array:
        return -(x[0] ** 2) / 18 - jnp.sum(x[1:] ** 2) * jnp.exp(-x[0]) / 2 - 2 * x[0]

    sampler = blackjax.nuts(funnel, 0.1, jnp.ones(5))

    def chain(seed: Array) -> Array:
        keys, start = jax.random.split(jax.random.key(seed), 5), sampler.init(jnp.ones(5))
        return lax.scan(lambda s, key: (sampler.step(key, s)[0], None), start, keys)[0].position

    return chain, jnp.arange(512)


def libraries() -> Iterator[Race]:
    odes = diffrax_lorenz, diffrax_van_der_pol, diffrax_stiff, diffrax_save_at
    for make in (*odes, diffrax_sde, optimistix_fit, gillespie, nuts):
        one, params = make()
        # Where an explicit solver meets stiffness, rounding moves its steps.
        check = agreeing(1e-5 if make is diffrax_van_der_pol else 1e-6)
        yield race(make.__name__, c.over_lanes(jp.accelerate(one), one), params, check=check)


def library_gradients() -> Iterator[Race]:
    def slopes(solve: Callable[[Array], Array]) -> Callable[[Array], Array]:
        return jax.vmap(jax.grad(lambda p: jnp.sin(solve(p)).sum() * p))

    for make in (diffrax_lorenz, diffrax_stiff, diffrax_save_at):
        one, params = make()
        functions = {"jaxplan": slopes(jp.accelerate(one)), "vmap of grad": slopes(one)}
        yield race(make.__name__, functions, params)


def accelerate_overheads() -> Iterator[Race]:
    """Functions that have nothing to gain."""
    network = eqx.nn.MLP(64, 64, 256, 2, jnp.tanh, key=jax.random.key(0))
    rows = jax.random.normal(jax.random.key(1), (64, 64))

    def no_loop(x: Array) -> Array:
        return jax.vmap(network)(x).sum()

    def recurrent(x: Array) -> Array:
        return lax.scan(lambda x, _: (jax.vmap(network)(x) + x, None), x, length=20)[0].sum()

    def settling(x: Array) -> Array:
        def step(state: Any) -> Any:
            return state[0] + 1, jax.vmap(network)(state[1]) + state[1] / 2

        return lax.while_loop(lambda state: state[0] < 20, step, (0, x))[1]

    def neural_ode(x: Array) -> Array:
        def solve(scale: Array) -> Array:
            return _ode(lambda y, s: s * network(y), [1.0] * 64, 5.0, 1e-6)(scale).sum()

        return solve(x[0])

    cases: dict[str, tuple[Any, Any]] = {
        "the gradient of a network": (no_loop, jax.grad),
        "the gradient of a large scan": (recurrent, jax.grad),
        "a large while_loop": (settling, lambda fn: fn),
        "gradients of neural ODEs": (neural_ode, lambda fn: jax.vmap(jax.grad(fn))),
    }
    for name, (fn, transform) in cases.items():
        yield race(name, {"jaxplan": transform(jp.accelerate(fn)), "plain": transform(fn)}, rows)

    def small(model: Any, x: Array, scale: float) -> Array:
        return scale * model(x)

    fast, jitted = jp.accelerate(small), eqx.filter_jit(small)
    model, x = eqx.nn.MLP(2, 2, 4, 2, key=jax.random.key(0)), jnp.ones(2)
    calls = {"jaxplan": lambda: fast(model, x, 2.0), "filter_jit": lambda: jitted(model, x, 2.0)}
    yield called("a small call with a module", calls, repeats=1000)
