"""Unchanged Diffrax, Optimistix and BlackJAX code gives its own results, on the backend named."""

import functools

import blackjax
import diffrax as dx
import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as ox
import pytest
from jax import lax

import jaxplan as jp
from tests.support import assert_close, by_lane, compiled

pytestmark = pytest.mark.usefixtures("x64")
START, RATES = np.array([1.0, 0.5]), np.array([0.6, 1.0, 1.7])
ADAPTIVE, FIXED = dx.PIDController(1e-5, 1e-5), dx.ConstantStepSize()
PREY = dx.ODETerm(lambda t, y, a: jnp.stack([a * y[0] - y[0] * y[1], y[0] * y[1] - y[1]]))


def solve(a, solver, term=PREY, control=ADAPTIVE, end=2.0, **options):
    y0 = jnp.asarray(START)
    return dx.diffeqsolve(
        term, solver, 0.0, end, 0.05, y0, a, stepsize_controller=control, **options
    )


def explicit_at_times(a):
    return solve(a, dx.Dopri5(), saveat=dx.SaveAt(t0=True, ts=jnp.linspace(0.1, 2, 40))).ys


def implicit(a):
    return solve(a, dx.Kvaerno3()).ys


def stochastic_at_steps(a):
    path = dx.VirtualBrownianTree(0.0, 2.0, 1e-2, (), jax.random.key(0))
    terms = dx.MultiTerm(PREY, dx.ControlTerm(lambda t, y, a: a * y / 10, path))
    return solve(a, dx.Euler(), terms, FIXED, saveat=dx.SaveAt(steps=True), max_steps=50).ys[:40]


def event(a):
    crossing = dx.Event(lambda t, y, args, **_: y[0] - 1.5, ox.Newton(1e-8, 1e-8))
    return solve(a, dx.Euler(), control=FIXED, event=crossing).ts


def direct_adjoint_dense(a):
    options = {"adjoint": dx.DirectAdjoint(), "saveat": dx.SaveAt(dense=True), "max_steps": 64}
    return solve(a, dx.Euler(), control=FIXED, **options).evaluate(0.72)


def backsolve_adjoint(a):
    """Its gradient is off by the error of a step, which a true derivative of the steps is not."""
    return solve(a, dx.Euler(), control=FIXED, adjoint=dx.BacksolveAdjoint()).ys


def implicit_adjoint(a):
    options = {"event": dx.Event(dx.steady_state_event()), "adjoint": dx.ImplicitAdjoint()}
    return solve(a, dx.Heun(), dx.ODETerm(lambda t, y, a: a - y), end=jnp.inf, **options).ys


def root_find(a):
    return ox.root_find(lambda x, a: x**3 - a, ox.Newton(1e-9, 1e-9), START, a).value


def minimise(a):
    def loss(x, a):
        return ((x - a) ** 2).sum() + x[0] ** 4

    return ox.minimise(loss, ox.BFGS(1e-9, 1e-9), START, a).value


def least_squares(a):
    def residuals(x, a):
        return jnp.stack([x[0] ** 2 - a, x[1] - a, x[0] * x[1] / 10])

    return ox.least_squares(residuals, ox.LevenbergMarquardt(1e-9, 1e-9), START, a).value


def fixed_point(a):
    solver, adjoint = ox.FixedPointIteration(1e-9, 1e-9), ox.RecursiveCheckpointAdjoint()
    return ox.fixed_point(
        lambda x, a: jnp.cos(x) / (1 + a), solver, START, a, adjoint=adjoint
    ).value


def total_of(fn):
    return lambda a: jnp.sin(fn(a)).sum()


@functools.cache
def plain_value_and_gradient(fn):
    return by_lane(jax.jit(jax.value_and_grad(total_of(fn))), RATES)


@pytest.mark.parametrize(
    ("fn", "backend"),
    [
        *((fn, "native") for fn in (explicit_at_times, implicit, stochastic_at_steps, event)),
        *((fn, "native") for fn in (direct_adjoint_dense, backsolve_adjoint, implicit_adjoint)),
        *((fn, "native") for fn in (root_find, minimise, least_squares, fixed_point)),
        (stochastic_at_steps, "xla"),
    ],
    ids=lambda x: getattr(x, "__name__", x),
)
def test_a_solve_has_its_plain_value_and_gradient(fn, backend):
    with jp.backend("xla" if backend == "xla" else "auto"):
        fast = jax.jit(jax.vmap(jax.value_and_grad(jp.accelerate(total_of(fn)))))
        assert {loop.backend for loop in jp.explain(fast, RATES)} == {backend}
        found = fast(RATES)
    assert_close(found, plain_value_and_gradient(fn), rtol=1e-7)


def test_a_graphs_kernel_is_accelerated_and_a_failed_solve_still_raises():
    def last(a):
        return solve(a, dx.Heun(), control=dx.PIDController(1e-2, 1e-2), max_steps=40).ys

    program = jax.vmap(compiled(lambda g, a: g.call(last, a), "a"))
    assert [loop.backend for loop in jp.explain(program, RATES)] == ["native"]
    assert_close(program(RATES), by_lane(jax.jit(last), RATES))
    with pytest.raises(eqx.EquinoxRuntimeError, match="maximum number of solver steps"):
        jax.vmap(jp.accelerate(last))(np.array([1.0, 500.0, 1.0]))


def test_nuts_draws_what_it_draws_in_plain_jax():
    sampler = blackjax.nuts(lambda x: -(x**2).sum() / 2, 0.3, jnp.ones(2), max_num_doublings=4)

    def draw(seed):
        return sampler.step(jax.random.key(seed), sampler.init(START))[0].position

    fast, seeds = jax.vmap(jp.accelerate(draw)), np.arange(9)
    assert [loop.backend for loop in jp.explain(fast, seeds)] == ["native"]
    assert_close(fast(seeds), by_lane(jax.jit(draw), seeds))


def halve(x, kind="checkpointed", then=lambda x: x):
    return eqxi.while_loop(lambda x: x > 1, lambda x: then(x) / 2, x, max_steps=4, kind=kind)


@pytest.mark.parametrize("kind", ["lax", "checkpointed", "bounded"])
def test_equinoxs_loops_keep_their_caps_and_gain_both_modes(kind):
    xs, fast = np.array([0.5, 3.0, 64.0]), jp.accelerate(lambda x: halve(x, kind))
    assert jax.vmap(fast)(xs).tolist() == [0.5, 0.75, 4]
    assert jax.vmap(jax.grad(fast))(xs).tolist() == [1, 1 / 4, 1 / 16]
    assert jax.vmap(jax.jacfwd(fast))(xs).tolist() == [1, 1 / 4, 1 / 16]


def test_transformations_inside_accelerate_keep_equinoxs_meaning():
    xs = np.array([[0.5, 3.0], [64.0, 1.5]])
    found = jax.vmap(jp.accelerate(jax.vmap(jax.value_and_grad(halve))))(xs)
    assert np.array(found).tolist() == [[[0.5, 0.75], [4, 0.75]], [[1, 1 / 4], [1 / 16, 1 / 2]]]


def test_a_users_rule_around_equinoxs_loop_is_not_taken_for_equinoxs_own():
    for kind in "lax", "checkpointed":
        fn = jax.custom_vjp(lambda x: halve(x, kind))  # noqa: B023
        fn.defvjp(lambda x: (x, None), lambda _, ct: (7 * ct,))
        assert jax.grad(jp.accelerate(fn))(3.0) == 7


def test_what_is_not_recognised_keeps_its_meaning_and_explain_says_why():
    def together(x):
        return lax.while_loop(lambda x: eqxi.unvmap_any(x > 1), lambda x: x / 2, x)

    def together_in_equinoxs(x):
        return eqxi.while_loop(lambda x: eqxi.unvmap_any(x > 1), lambda x: x / 2, x, kind="lax")

    def metered(x):
        def report(x):
            jax.debug.callback(seen.append, eqxi.unvmap_max(x.astype(int)))
            return x

        return halve(x, then=report)

    def large(x):
        return halve(x, then=lambda x: jnp.full(20_000, x).max() * jnp.ones(20_000).cumsum()[0])

    xs, seen = np.array([1.0, 4.0]), []
    reasons = {together: "across lanes", metered: "whole batch", large: "XLA does"}
    for fn, reason in (reasons | {together_in_equinoxs: "across lanes"}).items():
        fast = jax.vmap(jp.accelerate(fn))
        (loop,) = jp.explain(fast, xs)
        assert loop.backend == "xla"
        assert reason in loop.reason
        assert fast(xs).tolist() == ([0.25, 1] if reason == "across lanes" else [1, 1])
    assert seen == [4, 2]
