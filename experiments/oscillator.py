"""A damped oscillator in Diffrax, as it would be written without jaxplan."""

import diffrax
import jax
import jax.numpy as jnp


def field(t: jax.Array, y: jax.Array, args: tuple[float, float]) -> jax.Array:
    (position, velocity), (stiffness, damping) = y, args
    return jnp.array([velocity, -stiffness * position - damping * velocity])


def simulate(
    stiffness: float, damping: float, start: jax.Array, duration: float
) -> dict[str, jax.Array]:
    """Solve x'' + damping · x' + stiffness · x = 0, from `start`, which is (x, x')."""
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        diffrax.Tsit5(),
        t0=0.0,
        t1=duration,
        dt0=None,
        y0=start,
        args=(stiffness, damping),
        stepsize_controller=diffrax.PIDController(rtol=1e-8, atol=1e-10),
    )
    position, velocity = solution.ys[-1]
    return {
        "position": position,
        "energy": (stiffness * position**2 + velocity**2) / 2,
        "steps": solution.stats["num_steps"],
    }
