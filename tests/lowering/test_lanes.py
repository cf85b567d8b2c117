import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan as jp
from tests.support import assert_close, by_lane, compiled, difference, program_and_oracle

pytestmark = pytest.mark.usefixtures("x64", "each_backend")


def decay(g, x, rate):
    def body(x):
        return jp.Next(x * rate, until=x * rate < 1, record=x)

    loop = g.loop(body, x, max_iterations=40)
    return loop.carry + loop.history.sum()


@pytest.mark.parametrize("size", [0, 1, 2, 1001])
def test_any_number_of_lanes_gives_the_closed_form_and_its_gradient(size):
    f, powers = compiled(decay, "x", "rate"), np.arange(size) % 30
    xs = 1.5 * 2.0**powers
    slopes = 2 - 0.5 ** (powers + 1)
    assert_close(jax.vmap(f, (0, None))(xs, 0.5), xs * slopes)
    assert_close(jax.grad(lambda xs: jax.vmap(f, (0, None))(xs, 0.5).sum())(xs), slopes)


@pytest.mark.parametrize("width", [1, 300_000])
def test_lanes_of_lanes_match_single_runs_in_values_and_gradients(width):
    f = compiled(lambda g, x, rates: decay(g, x, g.call(jnp.mean, rates)), "x", "rates")
    xs, rates = np.array([3.0, 50.0, 7.0, 900.0]), np.array([[0.3], [0.6], [0.7]]) * np.ones(width)

    def build(g, xs, rates):
        def row(x):
            return g.loop(
                lambda x: jp.Next(x * g.call(lambda x, r: r[0] + 0 * x, x, rates), until=x < 1),
                x,
                40,
            ).carry

        return g.map(row, xs)

    mapped = jax.vmap(compiled(build, "xs", "rates"), (None, 0))
    expected = by_lane(lambda r: compiled(build, "xs", "rates")(xs, r[:1]), rates)
    assert_close(mapped(xs, rates), expected)
    assert_close(jax.grad(lambda xs: mapped(xs, rates).sum())(xs), expected.sum(0) / xs)
    nested = jax.vmap(jax.vmap(f, (None, 0)), (0, None))
    assert_close(nested(xs, rates), by_lane(lambda x: by_lane(lambda r: f(x, r), rates), xs))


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


def test_ragged_loops_within_ragged_loops_match_single_runs_and_differences():
    def build(g, x, rate):
        def outer(carry):
            x, total = carry
            return jp.Next((x - 9, total + decay(g, x, rate)), until=x < 12)

        return g.loop(outer, (x, 0.0), max_iterations=50).carry[1]

    f = compiled(build, "x", "rate")
    xs = np.random.default_rng(0).uniform(4, 100, size=40)

    def total(rate):
        return jax.vmap(f, (0, None))(xs, rate).sum()

    assert_close(jax.vmap(f, (0, None))(xs, 0.7), by_lane(lambda x: f(x, 0.7), xs))
    assert_close(jax.grad(total)(0.7), difference(total, 0.7, 1.0, step=1e-8), rtol=1e-6)


@pytest.mark.parametrize("shares_until", [False, True])
def test_a_nan_stops_its_own_lane_at_the_same_pass_as_it_does_alone(shares_until):
    def build(g, fuse, passes):
        def body(carry):
            fuse, i = g.call(lambda x: jnp.where(x > 0, x - 1, jnp.nan), carry[0]), carry[1] + 1
            return jp.Next((fuse, i), until=i >= (70 if shares_until else passes), record=i)

        return g.loop(body, (fuse, 0), max_iterations=80)

    f, rng = compiled(build, "fuse", "passes"), np.random.default_rng(0)
    fuses, passes = rng.uniform(0, 100, size=700), rng.integers(5, 90, size=700)
    assert_close(jax.vmap(f)(fuses, passes), by_lane(f, fuses, passes))


@pytest.mark.parametrize(
    "collective", [lambda x: jax.lax.pmean(x, "b"), lambda x: x + jax.lax.axis_index("b")]
)
def test_a_kernel_in_a_loop_may_use_the_axis_of_its_own_vmap_only(collective):
    def looped(kernel):
        return compiled(lambda g, x: g.loop(lambda x: g.call(kernel, x), x, 1).carry, "x")

    own, xs = jax.vmap(collective, axis_name="b"), jnp.arange(4.0)
    assert jax.vmap(looped(own), axis_name="b")(xs[None]).tolist() == [own(xs).tolist()]
    with pytest.raises(jp.GraphError, match="vmap axis 'b'"):
        jax.vmap(looped(collective), axis_name="b")(xs)


WEIGHTS = np.random.default_rng(0).normal(size=(32, 32)) / 6
LARGE_BODIES = {
    "a transform": lambda x: jnp.fft.irfft(0.9 * jnp.fft.rfft(x)),
    "a product with shared weights": lambda x: jnp.tanh(x @ WEIGHTS),
    "a reduction": lambda x: jnp.sin(x - x.mean(0)),
}


@pytest.mark.parametrize("body", LARGE_BODIES)
@pytest.mark.parametrize("is_ragged", [False, True])
def test_large_lanes_agree_with_the_reference_however_they_are_laid_out(x64, body, is_ragged):
    def build(g, x):
        def step(carry):
            time = carry[0] + (x[0, 0] if is_ragged else 0.3)
            return jp.Next((time, g.call(LARGE_BODIES[body], carry[1])), until=time > 1)

        return g.loop(step, (0.0, x), 20).carry

    run, oracle = program_and_oracle(build, "x")
    xs = np.random.default_rng(1).uniform(0.1, 0.6, (18, 16, 32))
    assert_close(jax.vmap(run)(xs), by_lane(oracle, xs))
