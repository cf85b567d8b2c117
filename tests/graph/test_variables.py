"""A kernel computes with what its variables held when its node was made."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan as jp

SCALE = 1.0


def scale(v):
    return v * SCALE


def through_helper(v):
    return scale(v)


def applied(v, fn):
    return fn(v)


def both_ways(g, **inputs):
    found = jp.compile(g)(**inputs)["y"]
    assert found == jp.Executor().execute(g, inputs)["y"]
    return found


def with_rule(fn):
    ruled = jax.custom_jvp(fn)
    ruled.defjvp(lambda primals, tangents: (ruled(*primals), fn(*tangents)))
    return ruled


WAYS = {
    "plain": lambda g, fn, x: g.call(fn, x),
    "helper": lambda g, fn, x: g.call(lambda v: fn(v), x),
    "default": lambda g, fn, x: g.call(lambda v, *, fn=fn: fn(v), x),
    "partial": lambda g, fn, x: g.call(functools.partial(applied, fn=fn), x),
    "argument": lambda g, fn, x: g.call(applied, x, fn),
    "Partial": lambda g, fn, x: g.call(jax.tree_util.Partial(fn), x),
    "marked": lambda g, fn, x: g.call(jp.kernel(fn), x),
    "jit": lambda g, fn, x: g.call(jax.jit(jax.checkpoint(fn)), x),
    "rule": lambda g, fn, x: g.value_and_grad(lambda v: x * g.call(with_rule(fn), v), x)[1],
    "stage": lambda g, fn, x: g.stream(x[None], [fn], 1).output[0],
    "cached": lambda g, fn, x: g.call(jp.kernel(cache=True)(fn), x),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_loop_variable_is_read_when_the_node_is_made(way):
    g = jp.Graph()
    x = g.input("x")
    for k in (1.0, 2.0, 3.0):
        x = WAYS[way](g, lambda v: v * k, x)  # noqa: B023
    g.output(y=x)
    assert both_ways(g, x=1.0) == 6


def test_globals_of_helpers_are_bound_and_survive_pickle_and_json(monkeypatch):
    g = jp.Graph()
    x = g.input("x")
    for k in (2.0, 3.0, 5.0):
        monkeypatch.setitem(globals(), "SCALE", k)
        x = g.call(through_helper, x)
    g.output(y=x)
    for graph in (g, pickle.loads(pickle.dumps(g)), jp.Graph.from_json(g.to_json())):
        assert both_ways(graph, x=1.0) == 30


def test_a_program_keeps_its_values_at_a_new_shape_and_a_rebuilt_one_compiles_nothing():
    def build():
        g = jp.Graph()
        g.output(y=g.call(lambda v: v * k, g.input("x")))
        return jp.compile(g)

    k = 2.0
    first = build()
    assert first(x=1.0)["y"] == 2
    k = 3.0
    assert build()(x=np.ones(1))["y"] == 3
    assert first(x=np.ones(1))["y"] == 2
    assert jax.grad(lambda x: first(x=x)["y"])(1.0) == 2
    k, misses = 2.0, jp.cache_info().misses
    again = build()
    k = 7.0
    assert (again(x=1.0)["y"], jp.cache_info().misses) == (2, misses)


def test_unbound_names_objects_counters_and_host_kernels_stay_live():
    def kernel(v):
        nonlocal calls
        calls += 1
        return v * k * later * settings["k"]

    g, k, calls, settings = jp.Graph(), 2.0, 0, {"k": 1.0}
    g.output(y=g.call(jp.kernel(host=True)(lambda v: v * k), g.call(kernel, 1.0)))
    k, later, settings["k"] = 3.0, 5.0, 7.0
    assert (jp.Executor().execute(g)["y"], calls) == (2 * 3 * 5 * 7, 1)


def test_a_function_whose_variables_are_unchanged_is_itself():
    g, k = jp.Graph(), True
    g.output(y=g.call(lambda: scale if k else None))
    k = False
    assert jp.Executor().execute(g)["y"] is scale


def test_a_refilled_buffer_changes_no_literal_or_default():
    g, buffer = jp.Graph(), np.full(1, 4.0)
    x = g.input("x", default=buffer)
    for value in (1, 2, 2):
        buffer[:] = value
        x = x + buffer
    g.output(y=g.call(jnp.sum, x))
    buffer[:] = 100
    assert both_ways(g) == 9
    assert len(jp.relativize(g)[1].arrays) == 2
