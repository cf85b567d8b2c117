import functools
import json
from collections import OrderedDict
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxplan as jp
from jaxplan.core.identity import fingerprint
from jaxplan.graph.builder import definition
from jaxplan.graph.nodes import Node
from jaxplan.graph.walk import all_nodes
from tests.support import assert_close


class Pair(NamedTuple):
    left: object
    right: object


@jax.tree_util.register_pytree_node_class
class Box:
    def __init__(self, item, label):
        self.item, self.label = item, label

    def tree_flatten(self):
        return [self.item], self.label

    @classmethod
    def tree_unflatten(cls, label, items):
        return cls(*items, label)


@jp.kernel(name="frozen", differentiable=False)
def halve(x):
    return x / 2


def total(state, chunk):
    return state + chunk.sum(), chunk


def ask(x):
    return (yield x)


def pure():
    inner = jp.Graph("inner")
    inner.output(y=inner.input("v", shape=("n",), dtype=float) * inner.input("k", default=2.0))
    g = jp.Graph("all")
    x = g.input("x", shape=("n",), default=np.arange(4.0))
    loop = g.loop(lambda c: jp.Next(c * 2, until=c[0] > -1, record=c), x, 3, on_cap="raise")
    stages = [jp.FixedState("add", 1.0), jp.Evolving(total, 0), jp.Barrier(jnp.flip)]
    g.output(
        loop=loop.history,
        branch=g.branch(
            x[1] > 0, {"true": lambda p: -p.left, "default": lambda p: p.right}, Pair(x, x)
        ),
        rows=g.map(lambda row: row + g.call(jax.random.normal, g.key()), x[None, ..., ::-1]),
        slope=g.jacobian(lambda v: g.call(halve, v) + v**2, x[np.array([1, 2])], "reverse"),
        stream=g.stream(x, stages, 3),
        inlined=g.call(inner, v=x).y,
        partial=g.call(functools.partial(jnp.clip, max=2.0), g.call(jax.nn.relu, x)),
    )
    return g


def effectful():
    g = pure()
    rows = g.input("rows", host=True)
    streamed = g.stream(rows, [jp.kernel(host=True, cache=True)(np.sort)], 2, save_every=5).output
    asked = g.step(ask, streamed, 3, handoffs={"again": lambda v: v + 1}, max_turns=4)
    g.output(far=g.remote(lambda a: a.unpack(2)[0], asked, tag="gpu"))
    return g


def test_a_loaded_graph_computes_the_same():
    g = pure()
    loaded = jp.Graph.from_json(g.to_json())
    assert jp.relativize(loaded) == jp.relativize(g)
    assert_close(jp.compile(loaded)(seed=1), jp.compile(g)(seed=1))


def test_every_kind_of_node_and_mark_is_kept():
    g = effectful()
    loaded = jp.Graph.from_json(g.to_json().encode())
    assert loaded.to_json() == g.to_json()
    assert jp.compile(loaded).plan == jp.compile(g).plan
    assert fingerprint(definition(loaded)) == fingerprint(definition(g))
    kinds = {type(node) for node in all_nodes(definition(loaded).body.nodes)}
    assert kinds == set(Node.__subclasses__())
    assert "._src" not in g.to_json()


def test_a_loaded_graph_can_be_built_on():
    g = jp.Graph()
    g.output(y=g.call(jnp.negative, g.input("x")))
    loaded = jp.Graph.from_json(g.to_json())
    loaded.output(z=loaded.call(jnp.negative, loaded.ref("negative")) + loaded.ref("x"))
    assert jp.Executor().execute(loaded, {"x": 2.0}) == {"y": -2, "z": 4}
    with pytest.raises(jp.GraphError, match="Did you mean 'negative'"):
        loaded.ref("negativ")


LITERALS = {
    "floats": lambda: [float("nan"), -float("inf"), -0.0, 0.1, 1j, 2**70, True],
    "arrays": lambda: [np.array([1.5, np.nan], jnp.bfloat16), np.complex128(1j), np.ones((0, 2))],
    "jax": lambda: [jnp.asarray(0.1), jnp.ones(2, jnp.int8), jax.random.key(3, impl="rbg")],
    "containers": lambda: {2: Pair((), [None]), 1: OrderedDict(b="x", a=b"y")},
    "statics": lambda: [
        jnp.float32,
        np.dtype("int8"),
        jp.Status.NAN,
        slice(1, None),
        frozenset("ab"),
    ],
    "custom": lambda: Box(1.5, ("a", 1)),
    "module": lambda: eqx.nn.MLP(1, 1, 2, 1, final_activation=jnp.tanh, key=jax.random.key(0)),
    "defaults": lambda: eqx.nn.MLP(1, 1, 2, 1, key=jax.random.key(0)),
    "optax": lambda: optax.adam(0.1).init(jnp.ones(2)),
}


@pytest.mark.parametrize("name", LITERALS)
def test_literals_are_exact(name):
    g, value = jp.Graph(), LITERALS[name]()
    g.output(y=value, x=g.input("x", default=value))
    text = g.to_json()
    json.loads(text, parse_constant=pytest.fail)
    loaded = definition(jp.Graph.from_json(text))
    assert fingerprint(loaded.body) == fingerprint(definition(g).body)
    assert jax.tree.structure(loaded.inputs[0].default) == jax.tree.structure(value)
    assert fingerprint(jax.tree.leaves(loaded.inputs[0].default)) == fingerprint(
        jax.tree.leaves(value)
    )


def test_what_cannot_be_imported_is_refused_by_node():
    def local(x):
        return x

    for args in [(lambda x: x, 1.0), (local, 1.0), (jnp.sin, object())]:
        g = jp.Graph()
        g.map(lambda row, g=g, args=args: g.call(*args, id="culprit"), np.ones(2))
        with pytest.raises(jp.GraphError, match=r"'culprit' .* cannot be imported") as caught:
            g.to_json()
        assert caught.value.node == "culprit"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "Upgrade"),
        ('"name": "all"', '"name": all', "not JSON.*column"),
        ('"kind": "Loop"', '"kind": "Lop"', r"graph\.nodes\[0\]\.kind.*\n.*Did you mean 'Loop'"),
        ('"chunk_size": 3', '"chunk_size": 0', r"\.chunk_size: expected an integer from 1"),
        ('["loop", ', '["loop.carry", ', r"graph\.outputs\.loop: 'loop.carry' is not made earlier"),
        ("jax.numpy:flip", "jax.numpy:flop", r"kernel\[0\]\.import: .*flop"),
        ('"max_iterations": 3', '"max_iterations": null', "records but no cap"),
        ('"default": []', '"default": [' + "[" * 60 + "]" * 61, "nests more than 48"),
        ('"default": []', '"default": ' + "[" * 200_000, "nests too deeply"),
    ],
    ids=range(9),
)
def test_malformed_json_is_refused_by_place(old, new, message):
    text = pure().to_json()
    assert old in text
    with pytest.raises(jp.GraphError, match=message):
        jp.Graph.from_json(text.replace(old, new, 1))


def test_bodies_nest_in_json_as_deeply_as_in_the_builder():
    g = jp.Graph()

    def nest(x, depth):
        return g.map(lambda row: nest(row, depth - 1), x) if depth else x

    nest(g.input("x"), 32)
    data = json.loads(jp.Graph.from_json(g.to_json()).to_json())
    outer = json.loads(json.dumps(data["nodes"][0] | {"bodies": []}))
    body = {"label": None, "params": [{"ref": ["p"]}], "nodes": data["nodes"], "results": [None]}
    data["nodes"] = [outer | {"id": "outer", "bodies": [body]}]
    with pytest.raises(jp.GraphError, match="more than 32 deep"):
        jp.Graph.from_json(json.dumps(data))


@functools.cache
def sample():
    return effectful().to_json()


@settings(max_examples=100)
@given(st.randoms(), st.sampled_from([None, -1, 1.5, "", "x", [], {}, [[]], {"tuple": []}, True]))
def test_any_damage_is_a_graph_error_or_a_graph_that_plans(random, junk):
    data = json.loads(sample())
    places = [(data, key) for key in data]
    for holder, key in places:
        if isinstance(item := holder[key], dict | list):
            places += [(item, k) for k in (item if isinstance(item, dict) else range(len(item)))]
    holder, key = random.choice(places)
    holder[key] = junk
    try:
        loaded = jp.Graph.from_json(json.dumps(data))
    except jp.GraphError as error:
        assert str(error).startswith("at graph")  # noqa: PT017
    else:
        assert jp.compile(loaded).plan.node_count()
