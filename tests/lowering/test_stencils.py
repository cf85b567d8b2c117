import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan as jp
from tests.support import assert_close, by_lane, difference, program_and_oracle


def diffuse(y):
    return jnp.roll(y, 1) + jnp.roll(y, -1) - 2 * y


def advect(y):
    """It reads each shifted copy twice."""
    return diffuse(y) - y * (jnp.roll(y, -1) - jnp.roll(y, 1)) / 2


def advect_rows(y):
    y = y.reshape(4, 16)
    shifted = jnp.concatenate([y[:, :0], y[:, 2:], -y[:, 1:2], y[:, :1]], axis=1)
    return (shifted * jnp.cos(shifted) - jnp.roll(y, 1, axis=0)).ravel()


@pytest.mark.parametrize(
    ("field", "is_stencil"),
    [(diffuse, True), (advect, True), (advect_rows, True), (jnp.sin, False)],
)
def test_only_a_stencil_has_its_values_stored_and_the_results_are_the_same(
    in_xla, x64, field, is_stencil
):
    def midpoint(y, h):
        return y + h * field(y + h / 2 * field(y))

    def build(g, h):
        def body(carry):
            return jp.Next((g.call(midpoint, carry[0], h), carry[1] + h), until=carry[1] > 1)

        return (g.loop(body, (np.linspace(0, 1, 64), 0.0), 50).carry[0] ** 2).sum()

    run, oracle = program_and_oracle(build, "h")
    sizes = np.array([0.3, 0.11, 0.21, 0.15])
    slope = jax.jit(jax.grad(run)).lower(0.3)
    assert ("optimization_barrier" in slope.as_text()) == is_stencil
    assert_close(slope.compile()(0.3), difference(oracle, 0.3, 1.0), rtol=1e-6)
    assert_close(jax.vmap(run)(sizes), by_lane(oracle, sizes))
