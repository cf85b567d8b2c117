import itertools
import sys

import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxplan as jp
from jaxplan.compiler import plan_graph
from jaxplan.graph.builder import definition
from jaxplan.graph.nodes import MAX_DEPTH
from jaxplan.plan import (
    Branch,
    Composite,
    Empty,
    Execute,
    Exhaust,
    Grad,
    Loop,
    Map,
    Parallel,
    Sequence,
    WhenSignaled,
)


def total(*xs):
    return sum(xs)


FUSES, STAYS = total, jp.kernel(differentiable=False)(total)
EFFECT = jp.kernel(host=True)(total)
a, b, c, d, e = map(Execute, "abcde")


def plan_of(graph):
    return plan_graph(definition(graph)).plan


def build(parents, kernels=None, default=STAYS):
    """A graph with a node for each key of `parents`. Every node is an output."""
    g = jp.Graph()
    x, refs = g.input("x"), {}
    for name, sources in parents.items():
        kernel = (kernels or {}).get(name, default)
        refs[name] = g.call(kernel, x, *(refs[source] for source in sources), id=name)
    g.output(all=list(refs.values()))
    return g


def test_inputs_and_literals_have_no_plan_nodes():
    g = jp.Graph()
    g.output(x=g.input("x"), one=1.0)
    assert plan_of(g) == Empty()


def test_a_series_parallel_graph_gets_its_own_shape():
    g = build({"a": "", "b": "a", "c": "a", "e": "b", "d": "ec"})
    assert plan_of(g) == Sequence([a, Parallel([Sequence([b, e]), c]), d])


def test_an_edge_that_skips_ahead_adds_no_order():
    assert plan_of(build({"a": "", "b": "a", "c": "ab"})) == Sequence([a, b, c])


def test_a_graph_with_no_decomposition_is_layered():
    g = build({"a": "", "b": "", "c": "ab", "d": "b"})
    assert plan_of(g) == Sequence([Parallel([a, b]), Parallel([c, d])])


def test_effects_at_different_depths_overlap_and_pure_work_stays_together():
    g = build({"a": "", "b": "a", "c": "b", "d": "a", "e": "bd"}, {"c": EFFECT, "d": EFFECT})
    assert plan_of(g) == Sequence([a, b, Parallel([c, d]), e])


def test_calls_fuse_across_a_diamond():
    g = build({"a": "", "b": "a", "c": "a", "d": "bc"}, default=FUSES)
    assert plan_of(g) == Composite(list("abcd"))


def test_calls_do_not_fuse_round_a_path_that_leaves_and_comes_back():
    g = build({"a": "", "b": "a", "c": "ab", "d": "c"}, {"b": STAYS}, FUSES)
    assert plan_of(g) == Sequence([a, b, Composite(["c", "d"])])


def test_unconnected_calls_do_not_fuse():
    assert plan_of(build({"a": "", "b": ""}, default=FUSES)) == Parallel([a, b])


def test_a_call_that_is_ready_early_joins_the_calls_that_use_it():
    g = build({"a": "", "b": "", "c": "ab"}, {"b": STAYS}, FUSES)
    assert plan_of(g) == Sequence([b, Composite(["a", "c"])])


def test_fusing_does_not_put_independent_effects_in_sequence():
    parents = {"a": "", "b": "a", "c": "", "d": "ac", "e": "d"}
    g = build(parents, dict.fromkeys("bce", EFFECT), FUSES)
    assert Parallel([b, c]) in plan_of(g).plans


def test_operators_slices_and_inlined_graphs_fuse():
    inner = jp.Graph("inner")
    inner.output(y=-inner.input("v", shape=("n",)))
    g = jp.Graph()
    g.output(y=g.call("relu", g.call(inner, v=g.input("x")[1:] * 2).y))
    assert plan_of(g) == Composite(["slice", "mul", "inner", "inner/neg", "relu"])


def test_each_construct_plans_its_bodies():
    g = jp.Graph()
    x = g.input("x")
    loop = g.loop(lambda v: jp.Next(y := v * 2, until=y > 9), x, max_iterations=5)
    arms = {"true": lambda v: -v, "default": lambda v: v}
    rows = g.map(lambda row: g.branch(g.key(), arms, row), loop.carry)
    g.output(y=g.jacobian(abs, rows))
    branch = Branch("branch", [("true", Execute("neg")), ("default", Empty())])
    assert plan_of(g) == Sequence(
        [
            Loop("loop", Composite(["mul", "gt"]), 5, WhenSignaled("gt"), "mul"),
            Map("map", Sequence([Execute("key"), branch])),
            Grad("jacobian", Execute("abs")),
        ]
    )


def test_carry_from_is_none_when_several_nodes_give_the_carry():
    g = jp.Graph()
    g.output(y=g.loop(lambda v: (-v[0], abs(v[1])), (1.0, 2.0), over=None, max_iterations=3))
    body = Parallel([Execute("neg"), Execute("abs")])
    assert plan_of(g) == Loop("loop", body, 3, Exhaust(), None)


def test_a_node_waits_for_what_its_body_takes_from_outside():
    g = jp.Graph()
    scale = g.call(jnp.exp, g.input("x"), id="a")
    g.output(y=g.map(lambda row: g.map(lambda _: scale, row, id="c"), jnp.ones((2, 2)), id="b"))
    assert plan_of(g) == Sequence([a, Map("b", Map("c", Empty()))])


def precedence(plan):
    """Every pair of ids that the plan runs in that order."""
    if isinstance(plan, Composite):
        return set(itertools.combinations(plan.node_ids(), 2))
    children = [child for _, child in plan.children()]
    pairs = set().union(*map(precedence, children))
    if isinstance(plan, Sequence):
        for early, late in itertools.combinations(children, 2):
            pairs |= set(itertools.product(early.node_ids(), late.node_ids()))
    return pairs


def composites(plan):
    if isinstance(plan, Composite):
        yield plan.node_ids()
    for _, child in plan.children():
        yield from composites(child)


@st.composite
def dags(draw):
    names = [f"n{i}" for i in range(draw(st.integers(1, 12)))]
    return {
        name: draw(st.lists(st.sampled_from(names[:i]), max_size=3)) if i else []
        for i, name in enumerate(names)
    }


@given(dags(), st.data())
def test_any_plan_runs_each_node_once_after_its_sources(parents, data):
    kinds = st.sampled_from([FUSES, FUSES, STAYS, EFFECT])
    kernels = {name: data.draw(kinds) for name in parents}
    plan = plan_of(build(parents, kernels))
    assert sorted(plan.node_ids()) == sorted(parents)
    edges = {(source, name) for name in parents for source in parents[name]}
    assert edges <= precedence(plan)
    for ids in composites(plan):
        assert len(ids) > 1
        assert all(kernels[name] is FUSES for name in ids)
        reached = {ids[0]}
        for _ in ids:
            reached |= {n for edge in edges if reached & set(edge) for n in edge if n in ids}
        assert reached == set(ids)


@given(dags())
def test_a_plan_adds_order_only_where_the_graph_is_not_series_parallel(parents):
    order = set()
    for name, sources in parents.items():
        order |= {(s, name) for s in sources} | {(p, name) for p, s in order if s in sources}

    def apart(p, q):
        return p != q and (p, q) not in order and (q, p) not in order

    # An order is series-parallel exactly when no four of its elements form an N.
    has_n = any(
        (r, q) in order and apart(p, r) and apart(p, s) and apart(q, s)
        for (p, q), (r, s) in itertools.product(order, order)
    )
    assert (precedence(plan_of(build(parents))) == order) == (not has_n)


SHAPES = {
    "chain": lambda i, n: [i - 1],
    "ladder": lambda i, n: [i - 2, i - 1] if i % 2 else [i - 2],
    "fan": lambda i, n: range(1, i) if i == n - 1 else [0],
    "comb": lambda i, n: [(i - 1) // 2 * 2],
}


def large(shape, n, kinds):
    parents = {f"n{i}": [f"n{j}" for j in SHAPES[shape](i, n) if 0 <= j < i] for i in range(n)}
    return build(parents, dict(zip(parents, itertools.cycle(kinds))))


def calls_made(fn):
    count = itertools.count()
    sys.setprofile(lambda *_: next(count))
    try:
        fn()
    finally:
        sys.setprofile(None)
    return next(count)


@pytest.mark.parametrize("shape", SHAPES)
def test_building_and_planning_take_work_linear_in_the_nodes(shape):
    small, big = (
        calls_made(lambda n=n: plan_of(large(shape, n, [FUSES, STAYS, EFFECT]))) for n in (150, 600)
    )
    assert big < 4.4 * small


def test_a_chain_of_ten_thousand_nodes_plans_without_recursion():
    assert plan_of(large("chain", 10_000, [STAYS, FUSES])).node_count() == 10_000


def test_the_deepest_graph_has_a_plan():
    g = jp.Graph()

    def nest(x, depth):
        for _ in range(3):
            g.call(EFFECT, x)
            x = g.call(STAYS, x)
        return g.map(lambda row: nest(row, depth - 1), x) if depth else x

    g.output(y=nest(g.input("x"), MAX_DEPTH))
    plan = plan_of(g)
    assert plan.node_count() == 7 * MAX_DEPTH + 6
    assert plan.from_json(plan.to_json()) == plan
