import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxplan as jp
from jaxplan.graph.builder import definition
from jaxplan.graph.nodes import MAX_DEPTH
from jaxplan.graph.walk import all_nodes


def run(graph, **inputs):
    return jp.Executor().execute(graph, inputs)


def ids(graph):
    return [node.id for node in all_nodes(definition(graph).body.nodes)]


def test_default_ids_come_from_function_names_with_stable_suffixes():
    def build():
        g = jp.Graph()
        x = g.input("x")
        g.call(jnp.cos, x, id="sin_1")
        for fn in (jnp.sin, functools.partial(jnp.sin), "relu", jp.kernel("named")(jnp.sin)):
            g.call(fn, x)
        g.loop(lambda v: v + 1, x, 2)
        return ids(g)

    assert build() == build() == ["sin_1", "sin", "sin_2", "relu", "named", "loop", "add"]


def test_a_step_that_fails_leaves_the_graph_as_it_was():
    g = jp.Graph()
    x = -g.input("x")
    with pytest.raises(jp.GraphError, match="never end"):
        g.loop(lambda v: -v, x, id="it")
    g.loop(lambda v: -v, x, 1, id="it")
    assert ids(g) == ["neg", "it", "neg_1"]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda g, x: g.input("seed"), "reserved"),
        (lambda g, x: g.input("x"), "declared twice"),
        (lambda g, x: g.input("y", shape=3), "tuple of sizes"),
        (lambda g, x: g.input("y", dtype="real"), "not a dtype"),
        (lambda g, x: g.input("y", default=x), "is a ref"),
        (lambda g, x: g.call(jnp.sin, x, id="x"), "already taken"),
        (lambda g, x: g.call(3, x), "callable"),
        (lambda g, x: g.call(g), "itself"),
        (lambda g, x: g.loop(1.0, abs, 1), "function first"),
        (lambda g, x: g.loop(abs, x, -1), "max_iterations=-1"),
        (lambda g, x: g.loop(abs, x, x), "use until="),
        (lambda g, x: g.loop(abs, x, 1, record_every=0), "record_every=0"),
        (lambda g, x: g.loop(abs, x, 1, gradient="implict"), "Did you mean 'implicit'"),
        (lambda g, x: g.loop(lambda v: jp.Next(v, v > 0, v), x), "no cap"),
        (lambda g, x: g.loop(lambda v, _: v, x, over=x, gradient="implicit"), "no fixed point"),
        (lambda g, x: g.map(lambda v: jp.Next(v), x), "only a loop"),
        (lambda g, x: g.branch(x, {}), "dict of arms"),
        (lambda g, x: g.branch(x, {True: abs}), "string label"),
        (lambda g, x: g.jacobian(abs, x, mode="both"), "mode='both'"),
        (lambda g, x: g.map(lambda v: g.output(y=v), x), "inside 'map'"),
        (lambda g, x: (g.output(y=x), g.output(y=x)), "named twice"),
    ],
)
def test_a_graph_with_no_meaning_is_refused_while_building(misuse, message):
    g = jp.Graph()
    with pytest.raises(jp.GraphError, match=message):
        misuse(g, g.input("x"))


def test_a_body_is_called_once_with_the_structure_that_was_given():
    g, calls = jp.Graph(), []
    scale = g.input("scale")

    def body(carry):
        calls.append(jax.tree.map(type, carry))
        return {"pair": (carry["pair"][0] * scale, "text"), "none": None}

    g.output(y=g.loop(body, {"pair": (1.0, "text"), "none": None}, 3).carry)
    assert run(g, scale=2.0)["y"] == {"pair": (8, "text"), "none": None}
    assert calls == [{"pair": (jp.Ref, str), "none": None}]


def test_kernels_see_floats_traced_settings_static_and_keys_sorted():
    g, seen = jp.Graph(), []
    g.call(lambda *args, **kw: seen.extend([*args, kw]), 1.5, np.ones(1), {"b": 1, "a": 2}, axis=0)
    run(g)
    assert [isinstance(value, jax.Array) for value in seen[:2]] == [True, True]
    assert list(seen[2]) == ["a", "b"]
    assert type(seen[3]["axis"]) is int


def test_modules_and_optimiser_states_are_ordinary_values():
    model = eqx.nn.MLP(1, "scalar", 2, 1, jnp.tanh, key=jax.random.key(0))
    optimiser, x = optax.sgd(0.1, momentum=0.9), jnp.ones(1)
    start = model, optimiser.init(eqx.filter(model, eqx.is_array))

    def update(gradient, model, state):
        change, state = optimiser.update(gradient, state)
        return eqx.apply_updates(model, change), state

    g = jp.Graph()

    def epoch(carry):
        _, gradient = g.value_and_grad(lambda m: g.call(m, x) ** 2, carry[0])
        return g.call(update, gradient, *carry)

    g.output(y=g.loop(epoch, start, 2).carry)
    expected = start
    for _ in range(2):
        expected = update(eqx.filter_grad(lambda m: m(x) ** 2)(expected[0]), *expected)
    assert eqx.tree_equal(run(g)["y"], expected, rtol=1e-6)


def test_bodies_nest_up_to_the_limit_and_no_further():
    def nested(depth):
        g = jp.Graph()

        def nest(x, left):
            return g.loop(lambda v: nest(v, left - 1), x, 1).carry if left else x + 1

        g.output(y=nest(g.input("x"), depth))
        return g

    deepest, outer = nested(MAX_DEPTH), jp.Graph()
    assert run(deepest, x=1.0)["y"] == 2
    with pytest.raises(jp.GraphError, match="more than 32 deep"):
        nested(MAX_DEPTH + 1)
    with pytest.raises(jp.GraphError, match="more than 32 deep"):
        outer.map(lambda row: outer.call(deepest, x=row), np.ones(1))


@pytest.fixture
def inner():
    g = jp.Graph("inner")
    x, scale = g.input("x", shape=("n",)), g.input("scale", default=2.0)
    g.output(y=g.map(lambda row: row * scale, x), key=g.key(), both=(scale, "text"))
    return g


def test_a_graph_is_inlined_with_its_inputs_as_keywords(inner):
    g = jp.Graph()
    once = g.call(inner, x=g.input("x"))
    g.output(once=once, twice=g.call(inner, x=once.y, scale=10.0, id="again")["y"])
    outputs = run(g, x=np.array([1.0, 2.0]))
    assert outputs["twice"].tolist() == [20, 40]
    assert outputs["once"]["both"] == (2, "text")
    assert {"inner/mul", "again/mul"} <= set(ids(g))


def test_an_inlined_graph_still_checks_its_inputs(inner):
    g = jp.Graph()
    with pytest.raises(jp.MissingInput):
        g.call(inner)
    with pytest.raises(jp.InvalidBindingNode, match="Did you mean 'scale'"):
        g.call(inner, x=1.0, scal=1.0)
    g.call(inner, x=g.input("matrix"))
    with pytest.raises(jp.InputShapeMismatch, match="input 'x' has shape"):
        run(g, matrix=np.ones((2, 2)))


def test_each_inlined_call_has_its_own_keys_and_may_have_its_own_seed(inner):
    g = jp.Graph()
    g.output(keys=[g.call(inner, x=np.ones(1), **more).key for more in ({}, {}, {"seed": 5})])
    (a, b, fixed), (other_a, _, other_fixed) = (run(g, seed=seed)["keys"] for seed in (0, 1))
    assert b != a != other_a
    assert fixed == other_fixed
    assert run(g)["keys"][0] == a


def test_a_registry_starts_empty_and_returns_what_it_replaces():
    registry = jp.KernelRegistry()
    assert len(registry) == 0
    assert registry.register("f", jnp.sin) is None
    assert registry.register("f", jnp.cos) is jnp.sin
    assert {"add", "matmul", "relu"} <= set(jp.KernelRegistry.default())
    g = jp.Graph()
    g.output(y=g.call("f", 0.0))
    assert jp.Executor(registry).execute(g, {})["y"] == 1


def test_a_marked_function_is_still_a_function():
    @jp.kernel
    def double(x):
        """Twice x."""
        return 2 * x

    assert (double(2), double.__name__, double.__doc__) == (4, "double", "Twice x.")


def test_a_newcomers_slips_say_what_to_write():
    g = jp.Graph()
    x = g.input("x")
    with pytest.raises(jp.GraphError, match=r"Take its \.carry"):
        g.loop(lambda x: x, x, 3) + 1
    with pytest.raises(jp.GraphError, match="takes one argument"):
        g.branch(x > 0, {"true": lambda: x})
    with pytest.raises(TypeError, match="len"):  # A fault within the body is the user's own.
        g.map(lambda row: len(1), x)
