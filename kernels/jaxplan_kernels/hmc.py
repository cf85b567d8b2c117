"""Hamiltonian Monte Carlo, with its step size and metric adapted during a warm-up."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxplan as jp
from jaxplan_kernels._common import PyTree, check_counts, product, ravel, select, unravel

_DIVERGENCE = 1000.0  # An error in energy beyond this ends a trajectory.
# Dual averaging, with the constants of Hoffman and Gelman (2014).
_GAMMA, _DELAY, _DECAY = 0.05, 10.0, 0.75


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Chain:
    """The refs that `hamiltonian_monte_carlo` returns. The warm-up is left out of them."""

    draws: jp.Ref
    """Structured like the start, with a row for each draw. NaN if the start had no density."""
    acceptance: jp.Ref
    """The mean probability with which proposals were accepted."""
    divergences: jp.Ref
    """How many trajectories blew up, or left the density's support."""
    step_size: jp.Ref
    """The size of the leapfrog steps that made the draws."""


class _Point(NamedTuple):
    x: jax.Array
    log_density: jax.Array
    slope: jax.Array


class _Tuning(NamedTuple):
    size: jax.Array  # Of a leapfrog step.
    passes: jax.Array
    shortfall: jax.Array  # The running mean of the target acceptance less the actual.
    centre: jax.Array  # The log size that tuning is drawn towards.
    average: jax.Array  # Of the log sizes tried.


class _Window(NamedTuple):
    draws: jax.Array
    mean: jax.Array
    scatter: jax.Array


class _State(NamedTuple):
    point: _Point
    metric: jax.Array  # A square root of the covariance: a vector if diagonal.
    tuning: _Tuning
    window: _Window


class _Path(NamedTuple):
    point: _Point
    momentum: jax.Array  # In coordinates where the metric is the identity.
    error: jax.Array  # In energy, since the start.
    left: jax.Array  # Steps to go.


class _Phase(NamedTuple):
    """What a pass does besides moving."""

    starts: Any  # It only evaluates the start, so that the density is built in one place.
    tunes: Any
    collects: Any
    closes: Any  # It ends a window, and so sets the metric.
    settles: Any  # It ends the warm-up.


def hamiltonian_monte_carlo(
    g: jp.Graph,
    log_density: Callable[[PyTree], PyTree],
    x0: PyTree,
    *,
    draws: int = 1000,
    warmup: int = 1000,
    dense: bool = False,
    step_size: float | jp.Ref = 0.1,
    length: float | jp.Ref = np.pi,
    target_acceptance: float | jp.Ref = 0.8,
    max_steps: int = 256,
    save_every: int | None = None,
    id: str | None = None,
) -> Chain:
    """Draw one chain from the density `exp(log_density(x))`, by Hamiltonian Monte Carlo.

    For several chains, use `Graph.map` or a sweep's seeds. There is no U-turn rule: for NUTS, use
    BlackJAX. Do not differentiate the draws, since a derivative cannot see the decision to accept.

    Args:
        g: the graph to add the sampler to.
        log_density: a function over refs, from a value like `x0` to a scalar. It may hold loops and
            solvers, and is differentiated in reverse mode. NaN, minus infinity and a loop that ends
            unfinished mark points outside the support.
        x0: the start, as a pytree of real arrays.
        draws: the number of draws to keep.
        warmup: the number of passes before those. They tune the step size by the dual averaging of
            Hoffman and Gelman (2014) and, if there are 40 or more, the metric in doubling windows.
        dense: whether the metric is the whole covariance, or only the variances.
        step_size: where tuning starts. With no warm-up, it is the size that is used.
        length: each trajectory lasts a uniformly random time up to this, in units where the draws
            have unit variance. With π, draws from a Gaussian are uncorrelated.
        target_acceptance: what tuning aims for. The final size is usually accepted more often.
        max_steps: the most leapfrog steps in a trajectory.
        save_every, id: as in `Graph.loop`, for the loop over draws.

    Returns:
        A `Chain`.

    Example:
        >>> from jaxplan_kernels import hamiltonian_monte_carlo
        >>> g = jp.Graph("normal")
        >>> g.output(x=hamiltonian_monte_carlo(g, lambda x: -((x - 5) ** 2) / 2, 0.0).draws)
        >>> round(float(jp.compile(g)()["x"].mean()))
        5
    """
    check_counts(id or "hamiltonian_monte_carlo", 1, draws=draws, max_steps=max_steps)
    check_counts(id or "hamiltonian_monte_carlo", 0, warmup=warmup)

    def flat_density(flat: jp.Ref) -> jp.Ref:
        with g.tentative():
            return log_density(g.call(unravel, flat, x0))

    def hamiltonian_monte_carlo(state: jp.Ref, phase: _Phase) -> jp.Next:
        key = g.key(id=id and f"{id}.key")
        path, threshold = g.call(_launch, state, phase, key, length, max_steps).unpack(2)

        def leapfrog(path: jp.Ref) -> jp.Next:
            x = g.call(_drift, state, path)
            value, slope = g.value_and_grad(flat_density, x).unpack(2)
            path, stop = g.call(_kick, state, path, x, value, slope).unpack(2)
            return jp.Next(path, until=stop)

        path = g.loop(leapfrog, path, max_steps, on_cap="ignore", id=id and f"{id}.leapfrog").carry
        state, record = g.call(_land, state, phase, path, threshold).unpack(2)
        state = g.call(_adapt, state, phase, record["acceptance"], target_acceptance)
        return jp.Next(state, record=record)

    start, phases = g.call(_start_chain, x0, step_size, dense), _schedule(warmup, draws)
    loop = g.loop(hamiltonian_monte_carlo, start, over=phases, save_every=save_every, id=id)
    kept, acceptance, divergences = g.call(_summarise_chain, loop.history, x0, draws).unpack(3)
    return Chain(kept, acceptance, divergences, loop.carry.tuning.size)


def _schedule(warmup: int, draws: int) -> _Phase:
    """A warm-up like Stan's: doubling windows for the metric, between spells for the step size."""
    index = np.arange(-1, warmup + draws)
    first, last = min(75, warmup * 15 // 100), warmup - max(warmup // 10, min(50, warmup // 4))
    ends, end, width = [last], first, 25
    while end + 3 * width <= last:
        end, width = end + width, 2 * width
        ends.append(end)
    tunes = (index >= 0) & (index < warmup)
    collects = (index >= first) & (index < last) & (warmup >= 40)
    closes = collects & np.isin(index + 1, ends)
    return _Phase(index < 0, tunes, collects, closes, tunes & (index == warmup - 1))


def _start_chain(x0: PyTree, step_size: Any, dense: bool) -> _State:
    x = ravel(x0)
    zeros, zero = jnp.zeros_like(x), jnp.zeros((), x.dtype)
    metric = jnp.diag(zeros + 1) if dense else zeros + 1
    tuning = _start_tuning(jnp.asarray(step_size, x.dtype))
    return _State(_Point(x, zero, zeros), metric, tuning, _Window(zero, zeros, 0 * metric))


def _start_tuning(size: jax.Array) -> _Tuning:
    zero = jnp.zeros_like(size)
    return _Tuning(size, zero, zero, jnp.log(10 * size), jnp.log(size))


def _launch(
    state: _State, phase: _Phase, key: jax.Array, length: Any, max_steps: int
) -> tuple[_Path, jax.Array]:
    """A new trajectory, and the probability that its end has to beat."""
    x, (for_momentum, for_choices) = state.point.x, jax.random.split(key)
    momentum = jax.random.normal(for_momentum, x.shape, x.dtype)
    fraction, threshold = jax.random.uniform(for_choices, (2,), x.dtype)
    steps = jnp.ceil(fraction * jnp.fmin(length / state.tuning.size, max_steps)).astype(jnp.int32)
    momentum, steps = select(phase.starts, (0, 1), (momentum, steps))
    return _Path(state.point, momentum, jnp.zeros((), x.dtype), steps), threshold


def _drift(state: _State, path: _Path) -> jax.Array:
    """The position after a leapfrog step, where the density is evaluated next."""
    momentum = path.momentum + _half_kick(state, path.point)
    return path.point.x + state.tuning.size * _times(state.metric, momentum)


def _kick(
    state: _State, path: _Path, x: jax.Array, value: jax.Array, slope: jax.Array
) -> tuple[_Path, jax.Array]:
    """Finish a leapfrog step with the slope at `x`, and say whether the trajectory ends there."""
    point = _Point(x, value.astype(x.dtype), slope)
    momentum = path.momentum + _half_kick(state, path.point) + _half_kick(state, point)
    kinetic = jnp.sum(momentum**2 - path.momentum**2) / 2
    error = path.error + kinetic - (point.log_density - path.point.log_density)
    return _Path(point, momentum, error, path.left - 1), (path.left <= 1) | _has_diverged(error)


def _land(
    state: _State, phase: _Phase, path: _Path, threshold: jax.Array
) -> tuple[_State, dict[str, jax.Array]]:
    """Accept or reject the trajectory's end."""
    diverged = _has_diverged(path.error)
    acceptance = jnp.where(diverged, 0, jnp.minimum(jnp.exp(-path.error), 1))
    point = select(phase.starts | (threshold < acceptance), path.point, state.point)
    is_valid = jnp.isfinite(point.log_density) & jnp.isfinite(point.slope).all()
    record = {
        "x": jnp.where(is_valid, point.x, jnp.nan),
        "acceptance": acceptance,
        "diverged": diverged,
    }
    return state._replace(point=point), record


def _adapt(state: _State, phase: _Phase, acceptance: jax.Array, target: Any) -> _State:
    """Tune the step size, and add the draw to the window's moments by Welford's update."""
    tuning = select(phase.tunes, _tune(state.tuning, target - acceptance), state.tuning)
    tuning = select(phase.closes | phase.settles, _start_tuning(jnp.exp(tuning.average)), tuning)

    (count, mean, scatter), x = state.window, state.point.x
    gap = x - mean
    squares = jnp.outer(gap, gap) if scatter.ndim == 2 else gap**2
    window = _Window(count + 1, mean + gap / (count + 1), scatter + squares * count / (count + 1))
    window = select(phase.collects, window, state.window)
    metric = jax.lax.cond(phase.closes, _fit_metric, lambda _, old: old, window, state.metric)
    window = select(phase.closes, jax.tree.map(jnp.zeros_like, window), window)
    return _State(state.point, metric, tuning, window)


def _tune(tuning: _Tuning, miss: jax.Array) -> _Tuning:
    """One step of dual averaging: section 3.2.1 of Hoffman and Gelman (2014)."""
    passes = tuning.passes + 1
    shortfall = tuning.shortfall + (miss.astype(passes.dtype) - tuning.shortfall) / (
        passes + _DELAY
    )
    log_size = tuning.centre - jnp.sqrt(passes) / _GAMMA * shortfall
    average = tuning.average + passes**-_DECAY * (log_size - tuning.average)
    return _Tuning(jnp.exp(log_size), passes, shortfall, tuning.centre, average)


def _fit_metric(window: _Window, old: jax.Array) -> jax.Array:
    """The window's spread, with its correlations shrunk; `old` if the chain never moved."""
    covariance = window.scatter / (window.draws - 1)
    if covariance.ndim == 1:
        return jnp.where((covariance > 0).all(), jnp.sqrt(covariance), old)
    diagonal = jnp.diag(jnp.diag(covariance))
    root = jnp.linalg.cholesky(
        (window.draws * covariance + len(old) * diagonal) / (window.draws + len(old))
    )
    return jnp.where(jnp.isfinite(root).all(), root, old)


def _summarise_chain(history: dict[str, jax.Array], x0: PyTree, draws: int) -> Any:
    kept = jax.tree.map(lambda rows: rows[-draws:], history)
    return (
        jax.vmap(unravel, (0, None))(kept["x"], x0),
        kept["acceptance"].mean(),
        kept["diverged"].sum(),
    )


def _half_kick(state: _State, point: _Point) -> jax.Array:
    return state.tuning.size / 2 * _times(state.metric.T, point.slope)


def _times(metric: jax.Array, vector: jax.Array) -> jax.Array:
    return product(metric, vector) if metric.ndim == 2 else metric * vector


def _has_diverged(error: jax.Array) -> jax.Array:
    return ~jnp.isfinite(error) | (error > _DIVERGENCE)
