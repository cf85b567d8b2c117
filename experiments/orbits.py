"""Three standard tests of ODE solvers: two orbits by a jaxplan loop, and a stiff one by Diffrax.

The Pleiades and Robertson problems are as in the Test Set for IVP Solvers (University of Bari).
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxplan as jp
from jaxplan_kernels import adaptive_runge_kutta


def pleiades(t: Array, state: Array, masses: Array) -> Array:
    """Seven stars in a plane. The state is all x, all y, and then their rates."""
    position, velocity = state.reshape(2, 2, -1)
    apart = position[:, None, :] - position[:, :, None]
    squared = jnp.sum(apart**2, axis=0) + jnp.eye(len(masses))  # A star does not pull itself.
    return jnp.stack([velocity, jnp.sum(masses * apart * squared**-1.5, axis=-1)]).ravel()


def arenstorf(t: Array, state: Array, mu: Array) -> Array:
    """A satellite of the Earth and a Moon of mass `mu`, in the frame that turns with them."""
    position, (u, v) = state[:2], state[2:]
    earth, moon = position + jnp.array([mu, 0]), position - jnp.array([1 - mu, 0])
    pull = (1 - mu) * earth / (earth @ earth) ** 1.5 + mu * moon / (moon @ moon) ** 1.5
    return jnp.concatenate([state[2:], position + 2 * jnp.array([v, -u]) - pull])


def robertson(t: Array, state: Array, rates: tuple[Array, ...]) -> Array:
    """Three reactions, whose rates span nine orders of magnitude."""
    (a, b, c), (k1, k2, k3) = state, rates
    da, dc = k3 * b * c - k1 * a, k2 * b**2
    return jnp.stack([da, -da - dc, dc])


STARS: list[list[float]] = [
    [3, 3, -1, -3, 2, -2, 2],
    [3, -3, 2, 0, 0, -4, 4],
    [0, 0, 0, 0, 0, 1.75, -1.5],
    [0, 0, 0, -1.25, 1, 0, 0],
]
# The field, its arguments, the first state and the last time.
SYSTEMS: dict[str, tuple[Callable[..., Array], Any, np.ndarray, float]] = {
    "pleiades": (pleiades, np.arange(1.0, 8.0), np.ravel(STARS), 3.0),
    "arenstorf": (
        arenstorf,
        0.012277471,
        np.array([0.994, 0, 0, -2.0015851063790825]),
        17.065216560157963,
    ),
    "robertson": (robertson, (0.04, 3e7, 1e4), np.array([1.0, 0, 0]), 1e11),
}


def solve_stiff(
    field: Callable[..., Array], y0: Array, end: Array, args: Any, tolerance: Any
) -> tuple[Array, Array]:
    """A kernel is any JAX function, and so may be a whole Diffrax solve."""
    import diffrax  # The other systems run without it.

    # The second species falls to 1e-13, so the absolute tolerance has to be far smaller.
    control = diffrax.PIDController(rtol=tolerance, atol=1e-10 * tolerance)
    term, solver = diffrax.ODETerm(field), diffrax.Kvaerno5()
    solution = diffrax.diffeqsolve(
        term, solver, 0.0, end, None, y0, args, stepsize_controller=control, max_steps=100_000
    )
    return solution.ys[-1], solution.stats["num_steps"]


def build(system: str) -> jp.Graph:
    if system not in SYSTEMS:
        raise ValueError(f"system is {system!r}, but expected one of {', '.join(SYSTEMS)}")
    field, args, y0, end = SYSTEMS[system]
    g = jp.Graph(system)
    is_stiff = field is robertson
    tolerance = g.input("tolerance", shape=(), dtype=float, default=1e-8 if is_stiff else 1e-12)
    if is_stiff:
        y1, steps = g.call(solve_stiff, field, y0, end, args, tolerance).unpack(2)
    else:
        solution = adaptive_runge_kutta(
            g, field, y0, [0.0, end], args, rtol=tolerance, atol=tolerance
        )
        y1, steps = solution.ys[-1], solution.steps
    g.output(y1=y1, steps=steps)
    return g
