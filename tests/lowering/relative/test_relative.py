import dataclasses
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan as jp
from jaxplan.graph.builder import definition
from jaxplan.lowering import cache
from jaxplan.lowering.relative import RelativeGraph, prepare, relativize_body
from tests.support import assert_close
from tests.support.compiles import counting_compiles

X = np.arange(12, dtype=np.float32).reshape(6, 2)


def window(name="a", scale=2.0, start=0, length=3, offset=(1.0, 2.0), depth=1):
    g = jp.Graph(name)
    y = g.input(f"x_{name}", shape=(f"n_{name}", "m"))[start : start + length] * scale
    for i in range(depth):
        y = g.call(jnp.tanh, y, id=f"{name}_{i}")
    noise = g.call(jax.random.normal, g.key(id=f"key_{name}"))
    bias = g.input("bias", shape=(), default=scale)
    g.output(**{f"y_{name}": y + np.array(offset, np.float32) + noise + bias})
    return g, {f"x_{name}": X}


def key_of(fn, *values):
    g = jp.Graph()
    inputs = {f"x{i}": value for i, value in enumerate(values)}
    g.output(y=fn(g, *map(g.input, inputs)))
    return jp.relativize(g, inputs)[0].key


def test_one_relative_graph_runs_the_bindings_of_another():
    relative, _ = jp.relativize(*window())
    for other in (window(), window("b", -0.1, 2, 3, (5.0, 6.0)), window("c", 0.1, -3, 2)):
        found, bindings = jp.relativize(*other)
        assert found.key == relative.key
        inputs = other[1] | {"seed": 3}
        expected = jp.Executor().execute(other[0], inputs)
        assert_close(jp.run_relative(relative, bindings, inputs), expected, rtol=1e-5)


def test_bindings_hold_nothing_for_intermediate_values():
    _, bindings = jp.relativize(*window(start=1))
    assert bindings.tensors == [(0, "x_a"), (1, "bias"), (2, "y_a")]
    assert (bindings.shapes, bindings.scalars, bindings.ranges) == ([2, 6], [2.0], [(1, 4, None)])
    assert bindings == jp.relativize(*window(start=1, depth=50))[1]
    assert bindings != jp.relativize(*window(start=2))[1]


def test_rebuilt_graphs_share_one_compile_under_the_relative_key():
    with counting_compiles() as compiles:
        before = jp.cache_info()
        for i in range(12):
            g, inputs = window(f"g{i}", i / 7, i % 3, depth=2)
            relative, bindings = jp.relativize(g, inputs)
            found = (
                jp.compile(g)(**inputs) if i % 2 else jp.run_relative(relative, bindings, inputs)
            )
            assert list(found) == [f"y_g{i}"]
    after = jp.cache_info()
    assert (len(compiles), after.misses - before.misses, after.hits - before.hits) == (1, 1, 11)
    assert set(after.keys) - set(before.keys) == {relative.key}


def test_each_miss_has_its_reason_and_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MAX_EXECUTABLES", 2)
    fresh = cache.Cache()
    for name, value in vars(fresh).items():
        monkeypatch.setattr(cache.CACHE, name, value)
    for length, x in [(3, X), (2, X), (2, X[:5]), (2, X[:5].astype(np.int32))]:
        jp.compile(window(length=length)[0]).lower(x_a=x)
    info = jp.cache_info()
    assert info.reasons == ("new structure", "new slice lengths", "new shapes", "new dtypes")
    assert (info.misses, info.size) == (4, 2)


def test_the_key_keeps_ranks_dtypes_equal_dims_and_static_literals():
    def add(g, a, b):
        return a + b

    def same(a, b):
        return key_of(add, np.ones(a), np.ones(b))

    assert same((3, 4), (4,)) == same((7, 5), (5,))
    assert key_of(add, 1.0, 2.0) == key_of(add, np.float32(3), jnp.float32(4))
    assert key_of(lambda g, x: x * 2.0, X) == key_of(lambda g, x: x * np.float32(3), X)
    keys = [
        same((3, 4), (4,)),
        same((4, 4), (4,)),
        same((3, 4), (3, 4)),
        key_of(add, np.ones((3, 4), int), np.ones(4)),
        key_of(lambda g, a, b: b + a, np.ones((3, 4)), np.ones(4)),
        key_of(lambda g, x: x**2, X),
        key_of(lambda g, x: x**3, X),
        key_of(lambda g, x: x * 2, X),
        key_of(lambda g, x: x * 2.0, X),
        key_of(lambda g, x: x[::2], X),
        key_of(lambda g, x: x[::3], X),
        key_of(lambda g, x: g.call(jnp.sum, x, axis=0), X),
        key_of(lambda g, x: g.call(jnp.sum, x, axis=1), X),
        key_of(lambda g, x: x, {"a": "one"}),
        key_of(lambda g, x: x, {"a": "two"}),
    ]
    assert len(set(keys)) == len(keys)


def test_the_key_ignores_the_names_in_an_inlined_graph():
    def inlining(name):
        inner, _ = window(name)
        return lambda g, x: g.call(inner, **{f"x_{name}": x})[f"y_{name}"]

    assert key_of(inlining("a"), X) == key_of(inlining("z"), X)


def test_a_numpy_scalar_keeps_its_width_against_a_narrower_array():
    for scale, dtype in [(2.0, jnp.float16), (np.float32(2), jnp.float32)]:
        g = jp.Graph()
        g.output(y=g.input("x") * scale)
        inputs = {"x": np.ones(2, np.float16)}
        assert jp.run_relative(*jp.relativize(g, inputs), inputs)["y"].dtype == dtype


def test_kernels_with_another_helper_or_captured_array_share_nothing():
    def run(helper, table):
        g = jp.Graph()
        g.output(y=g.call(lambda x: helper(x) + table[-1], g.input("x")))
        relative, bindings = jp.relativize(g, {"x": 3.0})
        return relative.key, float(jp.run_relative(relative, bindings, {"x": 3.0})["y"])

    table = np.zeros(2000, np.float32)
    found = [run(lambda x: x + 1, table), run(lambda x: x + 2, table)]
    table[-1] = 10
    keys, values = zip(*found, run(lambda x: x + 2, table), strict=True)
    assert (len(set(keys)), values) == (3, (4, 5, 15))


@pytest.mark.parametrize(
    "copy", [lambda x: type(x).from_json(x.to_json()), lambda x: pickle.loads(pickle.dumps(x))]
)
def test_both_halves_serialise(copy):
    g, inputs = window()
    relative, bindings = jp.relativize(g, inputs)
    expected = jp.run_relative(relative, bindings, inputs)
    assert (copy(relative).key, copy(bindings)) == (relative.key, bindings)
    assert_close(jp.run_relative(copy(relative), copy(bindings), inputs), expected)


def test_modules_are_inputs_and_gradients_pass():
    g = jp.Graph()
    g.output(y=g.input("net")(g.input("x")) * 3.0)
    net = Scale(jnp.float32(2), jnp.square)
    relative, bindings = jp.relativize(g, {"net": net, "x": 1.0})
    relative = RelativeGraph.from_json(relative.to_json())
    assert (
        jax.grad(lambda x: jp.run_relative(relative, bindings, {"net": net, "x": x})["y"])(1.0)
        == 12
    )
    with pytest.raises(jp.InputShapeMismatch, match=r"net\.act"):
        jp.run_relative(relative, bindings, {"net": Scale(net.weight, abs), "x": 1.0})


class Scale(eqx.Module):
    weight: jax.Array
    act: object

    def __call__(self, x):
        return self.weight * self.act(x)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scalars": []}, "scalars must be a list of 1"),
        ({"scalars": [2]}, r"scalars\[0\] must be a number of dtype float32"),
        ({"ranges": [(0, 3, 2)]}, r"ranges\[0\] must be \(start, stop, 1\)"),
        ({"ranges": [(0.5, 3, None)]}, r"ranges\[0\]"),
        ({"shapes": [2]}, "shapes must be a list of 2"),
        ({"shapes": [2, 2]}, "each size once"),
        ({"shapes": [2, 7]}, r"'x_a' has shape \(6, 2\), but expected \(7, 2\)"),
        ({"arrays": [np.ones(3)]}, r"float32\[2\] array"),
        ({"keys": [1]}, "an id"),
        ({"tensors": [(0, "x_a"), (5, "bias"), (2, "y")]}, r"tensors\[1\]"),
        ({"tensors": [(0, "x_a"), (1, "x_a"), (2, "y")]}, "not distinct"),
        ({"defaults": {}}, "'bias'.* has no value"),
    ],
)
def test_bindings_that_do_not_fit_are_refused(change, message):
    g, inputs = window()
    relative, bindings = jp.relativize(g, inputs)
    with pytest.raises(jp.ExecutionError, match=message):
        jp.run_relative(relative, dataclasses.replace(bindings, **change), inputs)


def test_another_dtype_or_precision_is_refused():
    g, inputs = window()
    relative, bindings = jp.relativize(g, inputs)
    with pytest.raises(jp.InputShapeMismatch, match=r"x_a is int32\[6,2\]"):
        jp.run_relative(relative, bindings, {"x_a": X.astype(int)})
    with jax.enable_x64(True), pytest.raises(jp.ExecutionError, match="precision"):
        jp.run_relative(relative, bindings, inputs)


def test_an_effect_has_no_relative_form():
    with pytest.raises(jp.GraphError, match="'sort' is an effect"):
        key_of(lambda g, x: g.call(jp.kernel(host=True)(np.sort), x), X)


def test_a_body_is_split_with_the_values_around_it():
    g = jp.Graph()
    w = g.input("w")
    noisy = g.map(
        lambda x: x * w + g.call(jax.random.normal, g.key(), dtype=jnp.float16),
        X[0].astype(np.float16),
    )
    g.output(y=noisy)
    body = definition(g).body.nodes[0].body
    relative, bindings, values = relativize_body(body, [np.float16(1)], {"w": jnp.asarray(2.0)})
    on_host = list(map(np.asarray, values))
    prepared, arguments = prepare(relative, bindings, on_host, np.int32(0), [np.int32(1)])
    (found,) = prepared.checked(*prepared.run(arguments))
    assert_close(found, jp.Executor().execute(g, {"w": np.float16(2)})["y"][1], rtol=1e-2)
