import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan as jp

host_sin = jp.kernel(host=True)(np.sin)
TABLE = np.zeros((1000, 500), np.float32)


def compiled(graph, registry=None):
    return jp.compile(graph, registry)


def warnings_of(graph):
    return [(found.kind, found.node) for found in compiled(graph).diagnostics]


def test_dead_nodes_are_dropped_and_reported_at_every_depth():
    g = jp.Graph()
    x = g.input("x")
    feeder = g.call(jnp.cos, x)
    g.map(lambda row: row + 1, x, id="unused")

    def body(row):
        g.call(jnp.add, row, feeder, id="inner")
        return -row

    g.output(y=g.map(body, x))
    assert compiled(g).plan.node_ids() == ["body", "neg"]
    assert warnings_of(g) == [("dead_node", "cos"), ("dead_node", "unused"), ("dead_node", "inner")]
    assert str(compiled(g).diagnostics[0]).startswith("dead node: no output or effect needs node")


def test_an_effect_keeps_itself_its_sources_and_its_containers():
    g = jp.Graph()
    x = g.input("x")

    def body(row):
        g.call(host_sin, -row)

    g.map(body, x)
    result = compiled(g)
    assert result.plan.node_ids() == ["body", "neg", "sin"]
    assert result.compiled.effectful == {"body", "sin"}
    assert not result.is_pure
    assert result.diagnostics == ()


def test_names_resolve_in_the_given_registry_and_unknown_ones_wait():
    g = jp.Graph()
    g.output(y=g.call("add", g.call("lookup", g.input("x")), 1.0))
    registry = jp.KernelRegistry()
    registry.register("lookup", jp.kernel(cache=True)(jnp.sin))
    result = compiled(g, registry)
    assert [node.kernel for node in result.definition.body.nodes] == [registry.get("lookup"), "add"]
    assert result.compiled.effectful == {"lookup"}
    assert compiled(g).is_pure


def test_an_effect_cannot_be_differentiated():
    g = jp.Graph()
    g.jacobian(lambda x: g.map(lambda row: g.call(host_sin, row), x), g.input("x"), id="slope")
    for attempt in (compiled, lambda g: jp.Executor().execute(g, {"x": jnp.ones(2)})):
        with pytest.raises(jp.GraphError, match="'sin' in it is an effect") as caught:
            attempt(g)
        assert caught.value.node == "slope"


@pytest.mark.parametrize(
    ("read", "save_every", "is_kept"),
    [
        (lambda loop: (loop.carry, loop.status, loop.iterations), None, False),
        (lambda loop: (loop[0], loop[-3], loop.unpack(5)[1]), None, False),
        (lambda loop: loop.carry, 2, True),
        (lambda loop: loop.history, None, True),
        (lambda loop: loop.history_mask, None, True),
        (lambda loop: loop.unpack(5)[3], None, True),
        (lambda loop: loop[-1], None, True),
        (lambda loop: loop, None, True),
    ],
)
def test_records_are_kept_only_if_something_can_read_them(read, save_every, is_kept):
    g = jp.Graph()
    loop = g.loop(lambda x: jp.Next(x * 2, record=-x), 1.0, 4, save_every=save_every)
    g.output(y=read(loop))
    result = compiled(g)
    assert result.definition.body.nodes[0].has_record == is_kept
    assert ("neg" in result.plan.node_ids()) == is_kept


def test_a_blocked_gradient_is_reported_only_where_one_could_flow():
    g = jp.Graph()
    rounded = jp.kernel(differentiable=False)(jnp.round)
    draw = jp.kernel(differentiable=False)(jax.random.normal)
    g.output(
        inside=g.map(lambda row: g.call(rounded, row * 2, id="blocks"), g.input("x")),
        count=g.call(rounded, g.input("n", dtype=int)),
        noise=g.call(draw, g.key()),
    )
    assert warnings_of(g) == [("blocked_gradient", "blocks")]


def look_up(x):
    return x + TABLE[0, 0]


def closing_over(table):
    return lambda x: x + table["rows"][0, 0]


@pytest.mark.parametrize(
    "kernel",
    [
        look_up,
        lambda x: look_up(x),
        jax.jit(look_up),
        closing_over({"rows": TABLE}),
        functools.partial(jnp.add, TABLE),
        lambda x, table=TABLE: x,
    ],
)
def test_a_large_captured_array_is_reported(kernel):
    g = jp.Graph()
    g.output(y=g.call(kernel, g.input("x"), id="k"))
    assert warnings_of(g) == [("large_constant", "k")]
    assert "float32[1000,500] array of 2.0 MB" in compiled(g).diagnostics[0].message


def test_small_captures_and_large_arguments_are_not_reported():
    g = jp.Graph()
    g.output(y=g.call(closing_over({"rows": TABLE[:2]}), g.call(jnp.add, g.input("x"), TABLE)))
    assert warnings_of(g) == []
