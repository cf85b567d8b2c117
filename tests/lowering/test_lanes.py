"""A graph's loops under `vmap` and `g.map`. How lanes are laid out is tested in `tests/control`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan as jp
from tests.support import assert_close, by_lane, compiled

pytestmark = pytest.mark.usefixtures("x64", "each_backend")


def test_a_finished_lane_never_takes_a_pass_that_would_hang_or_fault():
    def spin_unless_positive(n):
        return jax.lax.while_loop(lambda n: n <= 0, lambda n: n * 1, n)

    def build(g, n):
        def body(n):
            n = g.branch(n > 0, {"true": lambda n: g.call(spin_unless_positive, n)}, n)
            return jp.Next(g.call(spin_unless_positive, n) - 1, until=n <= 1)

        return g.loop(body, n).iterations

    counts = np.int32([1, 40, 3] * 20)
    assert_close(jax.vmap(compiled(build, "n"))(counts), counts)


def test_a_nan_stops_its_own_lane_at_the_same_pass_as_it_does_alone():
    def build(g, fuse, passes):
        def body(carry):
            fuse, i = g.call(lambda x: jnp.where(x > 0, x - 1, jnp.nan), carry[0]), carry[1] + 1
            return jp.Next((fuse, i), until=i >= passes, record=i)

        return g.loop(body, (fuse, 0), max_iterations=80)

    f, rng = compiled(build, "fuse", "passes"), np.random.default_rng(0)
    fuses, passes = rng.uniform(0, 100, size=700), rng.integers(5, 90, size=700)
    assert_close(jax.vmap(f)(fuses, passes), by_lane(f, fuses, passes))


@pytest.mark.parametrize("size", [0, 4])
def test_a_mapped_loop_on_lanes_gives_the_closed_form_and_its_gradient(size):
    def build(g, xs, rate):
        return g.map(lambda x: g.loop(lambda x: jp.Next(x * rate, until=x < 1), x, 40).carry, xs)

    xs, rates = np.array([3.0, 50.0, 7.0, 900.0]), np.array([0.3, 0.6, 0.7, 0.5])[:size]
    factors = rates[:, None] ** (np.ceil(-np.log(xs) / np.log(rates[:, None])) + 1)
    values, pullback = jax.vjp(
        lambda xs: jax.vmap(compiled(build, "xs", "rate"), (None, 0))(xs, rates), xs
    )
    assert_close(values, xs * factors)
    assert_close(pullback(np.ones_like(factors))[0], factors.sum(0))


def test_a_kernel_in_a_loop_may_not_use_the_axis_of_a_vmap_around_the_program():
    def build(g, x):
        return g.loop(lambda x: g.call(lambda x: jax.lax.pmean(x, "b"), x), x, 1).carry

    with pytest.raises(jp.GraphError, match="vmap axis 'b'"):
        jax.vmap(compiled(build, "x"), axis_name="b")(jnp.arange(4.0))
