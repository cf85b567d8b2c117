"""Values that a stencil reads are stored, which changes the speed and nothing else."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import assert_close, by_lane, difference
from tests.support.loops import iterate, iterate_in_python

pytestmark = pytest.mark.usefixtures("x64", "unoptimised", "in_xla")


def diffuse(xp, y):
    return xp.roll(y, 1) + xp.roll(y, -1) - 2 * y


def advect(xp, y):
    """It reads each shifted copy twice."""
    return diffuse(xp, y) - y * (xp.roll(y, -1) - xp.roll(y, 1)) / 2


def advect_rows(xp, y):
    y = y.reshape(4, 16)
    shifted = xp.concatenate([y[:, :0], y[:, 2:], -y[:, 1:2], y[:, :1]], axis=1)
    return (shifted * xp.cos(shifted) - xp.roll(y, 1, axis=0)).ravel()


def pointwise(xp, y):
    return xp.sin(y)


@pytest.mark.parametrize("field", [diffuse, advect, advect_rows, pointwise])
def test_only_a_stencil_has_its_values_stored_and_the_results_are_the_same(field):
    def energy(run, xp, h):
        def midpoint(h, y, time, _):
            return y + h * field(xp, y + h / 2 * field(xp, y)), time + h, time > 1

        return (run(midpoint, [h], [np.linspace(0, 1, 64), 0.0], limit=50).carry[0] ** 2).sum()

    ours = functools.partial(energy, iterate, jnp)
    oracle = functools.partial(energy, iterate_in_python, np)
    sizes = np.array([0.3, 0.11, 0.21, 0.15])
    slope = jax.jit(jax.grad(ours)).lower(0.3)
    assert ("optimization_barrier" in slope.as_text()) == (field is not pointwise)
    assert_close(slope.compile()(0.3), difference(oracle, 0.3, 1.0), rtol=1e-6)
    assert_close(jax.jit(jax.vmap(ours))(sizes), by_lane(oracle, sizes))
