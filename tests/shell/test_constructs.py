"""Loops, branches and maps mean the same in the shell as on the device."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings

import jaxplan as jp
from tests.support import assert_close, random_graphs
from tests.support.shell import graph_of, through_host


def newton(g, via):
    def body(carry):
        x, count = via(carry["x"]), carry["count"]
        y = (x + 2 / x) / 2
        return jp.Next({"x": y, "count": count + 1}, until=abs(y - x) < 1e-3, record=(y, count))

    return g.loop(body, {"x": 5, "count": 0}, max_iterations=9, record_every=2)


def capped(g, via):
    return g.loop(lambda x: jp.Next(via(x) * 2, until=x < 0), 1.0, max_iterations=3)


def nan_stops_it(g, via):
    return g.loop(lambda x: jp.Next(g.call(jnp.log, via(x)), until=abs(x) < 1e-9), 0.5)


def keys_by_pass_and_row(g, via):
    def body(total, row):
        draws = g.map(lambda x: via(x) * g.call(jax.random.normal, g.key()), row)
        return jp.Next(total + draws, record=draws)

    return g.loop(body, jnp.zeros(2), over=jnp.arange(6.0).reshape(3, 2))


def arms(g, via):
    def choose(n):
        by_number = {"a": lambda x: via(x), "default": lambda x: -x, "b": lambda x: 10 * x}
        by_flag = {"true": lambda x: via(x) + 1, "false": lambda x: x}
        return g.branch(n > 0, by_flag, g.branch(n, by_number, 2.0))

    return g.map(choose, jnp.arange(-1, 3))


def three_ways(build):
    def graph(is_effectful):
        return graph_of(
            lambda g: build(g, lambda x: g.call(through_host, x) if is_effectful else x)
        )

    return jp.compile(graph(False)), jp.compile(graph(True)), graph(True)


@pytest.mark.parametrize("build", [newton, capped, nan_stops_it, keys_by_pass_and_row, arms])
def test_both_lowerings_and_the_reference_agree(build, x64):
    device, shell, graph = three_ways(build)
    assert (device.is_pure, shell.is_pure) == (True, False)
    assert_close(shell(seed=5), device(seed=5))
    assert_close(shell(seed=5), jp.Executor().execute(graph, {"seed": 5}))


def misses(g, via):
    return g.map(lambda n: g.branch(n, {"only": via}, 1.0), jnp.array([0, 3]))


def misses_in_a_region(g, via):
    return g.loop(lambda n: g.branch(via(n), {"only": lambda n: n + 1}, n), 0, 3)


def raises_at_cap(g, via):
    return g.loop(lambda x: jp.Next(via(x), until=x < 0), 1.0, 2, on_cap="raise")


def changes_type(g, via):
    return g.loop(lambda c: {"x": via(c["x"]) * 0.5}, {"x": np.int32(1)}, 2)


@pytest.mark.parametrize("build", [misses, misses_in_a_region, raises_at_cap, changes_type])
def test_both_lowerings_raise_the_same_error(build):
    errors = []
    for program in three_ways(build)[:2]:
        with pytest.raises((jp.BranchError, jp.LoopError)) as raised:
            program()
        errors.append((raised.type, str(raised.value), raised.value.node))
    assert errors[0] == errors[1]


def test_a_run_reports_capped_loops_in_either_lowering():
    for program in three_ways(capped)[:2]:
        run = program.run()
        assert (run.status, run.capped, run.outputs["y"].carry) == ("completed", ("loop",), 8)
        (event,) = (event for event in run.events if event.kind == "capped")
        assert event.node == "loop"


def test_a_loop_in_the_shell_may_grow_its_carry_and_branch_on_a_label():
    @jp.kernel(host=True)
    def grow(xs):
        return np.append(xs, len(xs)), "long" if len(xs) > 1 else "short"

    def build(g):
        def body(xs):
            xs, label = g.call(grow, xs).unpack(2)
            return g.branch(label, {"short": lambda xs: xs, "long": lambda xs: -xs}, xs)

        return g.loop(body, jnp.zeros(0), 3).carry

    np.testing.assert_array_equal(jp.compile(graph_of(build))()["y"], [0, -1, -2])


def test_each_pure_stretch_is_compiled_once_however_many_passes():
    def step(x):
        value = yield jp.Effect(float, x)
        return {"value": value, "note": f"saw {value}"}

    def build(g):
        def body(x):
            noisy = g.call(jnp.cos, x) + g.call(jax.random.uniform, g.key())
            return g.call(jnp.tanh, g.step(step, noisy)["value"]) * np.float32(0.37)

        return g.loop(body, 0.25, 20).carry

    before = jp.cache_info().misses
    jp.compile(graph_of(build))()
    assert jp.cache_info().misses - before == 2


def test_an_effect_beside_light_pure_work_stays_on_the_callers_thread():
    where = jp.kernel(host=True)(lambda x: threading.current_thread().name)
    outputs = jp.compile(graph_of(lambda g, x: (g.call(where, x * 2), x + 1), x=1.0))()
    assert outputs["y"] == (threading.current_thread().name, 2)


def test_a_remote_body_runs_in_the_reference_and_locally():
    graph = graph_of(lambda g, x: g.remote(lambda a, b: a * b + x, x, 3.0, tag="gpu"), x=2.0)
    assert jp.compile(graph)()["y"] == jp.Executor().execute(graph)["y"] == 8


@settings(max_examples=6)
@given(random_graphs.recipes(2), random_graphs.st.randoms(use_true_random=False))
def test_wrapping_random_nodes_as_effects_changes_no_result(tmp_path_factory, recipe, random):
    def wrap(kernel):
        marks = random.choice([{"host": True}, {"host": True}, {"cache": True}, {}])
        return jp.kernel(**marks)(kernel)

    inputs = {"x": np.array([0.3, -0.7]), "p": np.array([0.9, 0.4]), "k": 1, "seed": 3}
    recipe = ("count", 0, ("chain", 1, recipe, ("call", 0)))
    with jax.enable_x64(True):
        expected = jp.Executor().execute(random_graphs.build(recipe), inputs)
        program, store = jp.compile(random_graphs.build(recipe, wrap)), tmp_path_factory.mktemp("s")
        first, replayed = (program.run(inputs, store, "r").outputs for _ in range(2))
    assert_close(first, expected)
    assert_close(replayed, first, 0, 0)
