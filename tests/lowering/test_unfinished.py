"""A loop that has not finished is an error unless its status is used, on every path."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan as jp
from tests.support import compiled, program_and_oracle

pytestmark = pytest.mark.usefixtures("x64")


@jp.kernel(host=True)
def on_host(x):
    return x


def ways(build):
    """`build(g, x, effect)` as functions of `x`. Its loop puts its carry through `effect`."""

    def on(backend):
        run = compiled(lambda g, x: build(g, x, lambda y: y), "x")

        def call(x):
            with jp.backend(backend):
                return run(x)

        return call

    def as_lane(run):
        return lambda x: jax.tree.map(lambda y: y[1], jax.vmap(run)(jnp.stack([x, x])))

    return {
        "native": on("auto"),
        "xla": on("xla"),
        "native lanes": as_lane(on("auto")),
        "xla lanes": as_lane(on("xla")),
        "shell": compiled(lambda g, x: build(g, x, lambda y: g.call(on_host, y)), "x"),
        "reference": program_and_oracle(lambda g, x: build(g, x, lambda y: y), "x")[1],
    }


def root(g, a, effect=lambda y: y, cap=10, **options):
    def newton(x):
        y = effect((x + a / x) / 2)
        return jp.Next(y, until=abs(y - x) < 1e-9 * y)

    return g.loop(newton, a, cap, id="root", **options)


def test_a_capped_loop_raises_on_every_path():
    for run in ways(lambda g, a, effect: root(g, a, effect).carry).values():
        assert run(jnp.asarray(4.0)) == 2
        with pytest.raises(jp.LoopError, match="'root' reached its cap of 10 passes"):
            run(jnp.asarray(1e10))


def test_it_raises_under_each_transformation_and_counts_lanes_and_rows():
    run = compiled(lambda g, a: root(g, a).carry, "a")
    for transform in (jax.grad, jax.jit, lambda f: jax.jit(jax.grad(f))):
        with pytest.raises((jp.LoopError, jax.errors.JaxRuntimeError), match="its cap of 10"):
            jax.block_until_ready(transform(run)(1e10))
    values = np.array([4.0, 1e10, 9.0, 1e12])
    with pytest.raises(jp.LoopError, match=r"\(in lane 1\), in 2 of 4 lanes"):
        jax.vmap(run)(values)
    with pytest.raises(jp.LoopError, match="in 2 of the 4 rows"):
        compiled(lambda g, xs: g.map(lambda a: root(g, a).carry, xs), "xs")(values)
    assert np.isnan(jax.export.export(jax.jit(run))(1.0).call(1e10))


def test_under_jit_it_names_the_first_lane_and_keeps_no_fault_for_each():
    run = jax.vmap(compiled(lambda g, a: root(g, a).carry, "a"))
    values = np.array([[4.0, 9.0, 1.0], [2.0, 1e10, 1e12]])
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"10 passes.*\(1, 1\)\), in 2 of 6 lanes"):
        jax.jit(jax.vmap(run))(values).block_until_ready()
    many = jax.jit(run).lower(jax.ShapeDtypeStruct((1_000_000,), float)).compile()
    assert many.memory_analysis().temp_size_in_bytes < 12_000_000


def test_a_derivative_that_is_always_zero_still_raises():
    run = compiled(lambda g, x: g.loop(lambda x: jp.Next(x + 1, until=x > 99), x, 5).carry, "x")
    assert jax.jit(jax.hessian(run))(98.0) == 0
    with pytest.raises(jax.errors.JaxRuntimeError, match="its cap of 5"):
        jax.block_until_ready(jax.jit(jax.hessian(run))(0.0))


def test_a_warning_is_given_on_every_path():
    functions = ways(lambda g, a, effect: root(g, a, effect, on_cap="warn").carry)
    run = functions["native"]
    for fn in (*functions.values(), jax.jit(run), jax.grad(run), jax.jit(jax.grad(run))):
        fn(jnp.asarray(4.0))
        with pytest.warns(jp.LoopWarning, match="'root' ended unfinished"):
            jax.block_until_ready(fn(jnp.asarray(1e10)))


def test_a_used_status_is_reported_with_its_rows_and_does_not_raise():
    g = jp.Graph()
    g.output(status=g.map(lambda a: root(g, a).status, g.input("xs")))
    xs = np.array([4.0] * 999 + [1e10])
    assert jp.compile(g)(xs)["status"].sum() == jp.Status.CAPPED
    (loop,) = jp.compile(g).run({"xs": xs}).capped
    assert (loop, loop.rows) == ("root", (1, 1000))


def passed_on(g, a):
    loop = root(g, a)
    return {"x": loop.carry, "status": loop.status}


ROUTES = {
    "a map": lambda g, a: g.map(lambda a: passed_on(g, a), a[None]),
    "an arm": lambda g, a: g.branch(0, {"only": lambda a: passed_on(g, a)}, a),
    "a record": lambda g, a: g.loop(lambda c: jp.Next(c, record=passed_on(g, c)), a, 1).history,
    "a carry": lambda g, a: (
        g.loop(lambda c: passed_on(g, c["x"]), {"x": a, "status": np.int32(0)}, 1).carry
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_status_is_used_only_if_it_arrives_at_an_output(route):
    for run in program_and_oracle(lambda g, a: ROUTES[route](g, a)["status"], "a"):
        assert run(1e10) == jp.Status.CAPPED
    for run in program_and_oracle(lambda g, a: ROUTES[route](g, a)["x"], "a"):
        with pytest.raises(jp.LoopError):
            run(1e10)


def test_a_tentative_loop_gives_nan_and_a_body_may_give_its_own_verdict():
    def tentative(g, a, effect):
        with g.tentative():
            return root(g, a, effect, on_cap="raise").carry

    def judged(g, x, effect):
        def body(x):
            return jp.Next(effect(x - 1), status=g.call(jnp.where, x < 0, 2, 0))

        return g.loop(body, x, 3).carry

    for run in ways(tentative).values():
        assert run(jnp.asarray(4.0)) == 2
        assert np.isnan(run(jnp.asarray(1e10)))
    for run in ways(judged).values():
        assert run(jnp.asarray(5.0)) == 2
        with pytest.raises(jp.LoopError, match="gave up after 3 passes"):
            run(jnp.asarray(1.0))


def test_a_nan_that_is_kept_on_purpose_rides_along():
    def build(g, data, effect):
        def body(carry):
            x, data = carry
            slope = x - g.call(jnp.nanmean, data)
            return jp.Next((effect(x - 0.02 * slope), data * 1), until=abs(slope) < 1e-3)

        loop = g.loop(body, (0.0, data), 2000, on_cap="raise")
        return loop.carry[0], loop.status

    for run in ways(build).values():
        x, status = run(jnp.array([9, np.nan, 11]))
        assert (round(float(x), 2), status) == (10, jp.Status.DONE)


def nan_from(first, last, i):
    return jnp.where((first <= i) & (i < last), jnp.nan, 1.0)


UNTILS = {
    "compared": lambda i, x: (i >= 40) | (jnp.stack([x, 1.0]) < 0).any(),
    "guarded": lambda i, x: (i >= 40) | jnp.where(jnp.isnan(x), False, x < 0),
}


@pytest.mark.parametrize(
    ("cap", "turns", "until", "passes", "status"),
    [
        (99, (5, 99), "compared", 16, jp.Status.NAN),
        (99, (5, 99), "guarded", 41, jp.Status.NAN),
        (99, (0, 0), "compared", 41, jp.Status.DONE),
        (None, (5, 99), "guarded", 16, jp.Status.NAN),
        (None, (0, 0), "compared", 16, jp.Status.NAN),
    ],
)
def test_a_capped_loop_stops_on_both_signs_of_nan_and_one_with_no_cap_on_either(
    cap, turns, until, passes, status
):
    def build(g, x, effect):
        def body(carry):
            i = effect(carry[0])
            statistic = g.call(nan_from, 0, 20, i)  # It is NaN at first.
            kept = x * g.call(nan_from, *turns, i)
            return jp.Next((i + 1, kept), until=g.call(UNTILS[until], i, statistic))

        loop = g.loop(body, (0, x), cap)
        return loop.iterations, loop.status

    for name, run in ways(build).items():
        assert tuple(map(int, run(jnp.asarray(1.0)))) == (passes, status), name


def test_an_implicit_gradient_is_nan_where_there_is_no_fixed_point_to_differentiate():
    def unfinished(g, a):
        return root(g, a, gradient="implicit", on_cap="ignore").carry

    def counted(g, a):
        return g.loop(lambda x: (x + a / x) / 2, a, 10, gradient="implicit").carry

    def recorded(g, a):
        return g.loop(lambda x: jp.Next(x / 2 + a, record=x), a, 60, gradient="implicit")

    for build in (unfinished, counted):
        for run in program_and_oracle(build, "a"):
            assert np.isclose(jax.grad(run)(4.0), 0.25)
            assert np.isnan(jax.grad(run)(1e10))
    for run in program_and_oracle(recorded, "a"):
        assert np.isclose(jax.grad(lambda a, run=run: run(a).carry)(1.0), 2)
        assert np.isnan(jax.grad(lambda a, run=run: run(a).history.sum())(1.0))


def test_an_effect_happens_once_for_each_real_pass_of_each_lane():
    seen = []

    def noted(n):
        jax.debug.callback(lambda n: seen.append(int(n)), n)
        return n - 1

    def build(g, n):
        return g.loop(lambda n: jp.Next(g.call(noted, n), until=n <= 1), n).iterations

    counts = np.arange(1, 14) ** 2 % 17
    jax.vmap(compiled(build, "n"))(counts)
    jax.effects_barrier()
    assert sorted(seen) == sorted(k for count in counts for k in range(1, count + 1))


@pytest.mark.parametrize("index", [7, -4, np.array([0, 7]), np.uint8(200)])
def test_an_index_outside_its_axis_is_an_error(index):
    for run in program_and_oracle(lambda g, x, i: x[i], "x", "i"):
        assert run(np.arange(3.0), -3) == 0
        with pytest.raises(jp.KernelExecutionFailed, match="outside an axis of size 3"):
            run(np.arange(3.0), index)
    for run in program_and_oracle(lambda g, x: x[:, np.array([0, 7])], "x"):
        with pytest.raises(jp.KernelExecutionFailed, match="index 7"):
            run(np.ones((9, 3)))
