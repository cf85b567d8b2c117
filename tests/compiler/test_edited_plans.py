"""The plan is what runs: `jp.compile(graph, plan=...)`, in a region and in the shell."""

import dataclasses
import pickle
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxplan as jp
from jaxplan import plan as p
from jaxplan.lowering.region import LoweredRegion
from jaxplan.plan.diagram.display import Box
from tests.support import assert_close
from tests.support.random_graphs import build, recipes

on_host = jp.kernel(host=True)
in_both = pytest.mark.parametrize("wrap", [lambda fn: fn, on_host], ids=["region", "shell"])


def edited(plan, change):
    """`plan` with `change` made to each item, from the inside out."""
    fields = {}
    for name, value in vars(plan).items():
        if isinstance(value, p.ExecutionPlan):
            fields[name] = edited(value, change)
        elif name == "plans":
            fields[name] = [edited(item, change) for item in value]
        elif name in ("arms", "handoffs"):
            fields[name] = [(label, edited(item, change)) for label, item in value]
    return change(dataclasses.replace(plan, **fields))


def with_fields(graph, kind, **fields):
    def change(item):
        return dataclasses.replace(item, **fields) if isinstance(item, kind) else item

    return jp.compile(graph, plan=edited(jp.compile(graph).plan, change))


def halving(wrap, **options):
    g = jp.Graph()

    def body(x):
        half = g.call(wrap(lambda x: x / 2), x, id="half")
        g.call(jnp.less, half, 9.0, id="early")
        return jp.Next(half, until=g.call(jnp.less, half, 3.0, id="late"), **options)

    loop = g.loop(body, g.input("x"), max_iterations=6, id="loop")
    g.output(y=loop.carry, passes=loop.iterations, status=loop.status)
    return g


def ending(program):
    out = program(x=32.0)
    return float(out["y"]), int(out["passes"]), jp.Status(int(out["status"])).name


@in_both
def test_a_loop_takes_its_cap_from_the_plan(wrap):
    g = halving(wrap)
    assert ending(jp.compile(g)) == (2, 4, "DONE")
    assert ending(with_fields(g, p.Loop, max_iterations=1)) == (16, 1, "CAPPED")
    assert ending(with_fields(g, p.Loop, max_iterations=None)) == (2, 4, "DONE")
    assert ending(jp.compile(g)) == (2, 4, "DONE")  # The graph is as it was.


@in_both
def test_a_loop_takes_its_stop_signal_from_the_plan(wrap):
    g = halving(wrap)
    assert ending(with_fields(g, p.Loop, until=p.Exhaust())) == (0.5, 6, "DONE")
    body = p.Sequence([p.Execute("half"), p.Execute("early")])
    for until in (p.WhenSignaled("early"), p.BodyTerminal()):
        assert ending(with_fields(g, p.Loop, body=body, until=until)) == (8, 2, "DONE")


def test_a_gradient_follows_the_plan_and_a_pickle_keeps_it():
    program = with_fields(halving(lambda fn: fn), p.Loop, max_iterations=2)
    assert jax.grad(lambda x: program(x=x)["y"])(32.0) == 0.25
    g = jp.Graph()
    g.output(y=g.loop(lambda x: x * 2.0, g.input("x"), 5).carry)
    assert pickle.loads(pickle.dumps(with_fields(g, p.Loop, max_iterations=2)))(x=1.0)["y"] == 4


def test_a_stored_run_of_another_cap_is_not_taken_for_this_one(tmp_path):
    g = halving(on_host)
    programs = jp.compile(g), with_fields(g, p.Loop, max_iterations=1)
    assert [each.run({"x": 32.0}, tmp_path).outputs["y"] for each in programs] == [2, 16]
    programs[0].run({"x": 32.0}, tmp_path, "named")
    with pytest.raises(jp.ReplayError, match="other code"):
        programs[1].run({"x": 32.0}, tmp_path, "named")


@pytest.mark.parametrize("host", [False, True])
def test_a_stream_takes_its_chunk_size_from_the_plan(host):
    g = jp.Graph()
    g.output(y=g.stream(g.input("x", host=host), [jnp.cumsum], 2).output)
    program = with_fields(g, p.Stream, chunk_size=3)
    assert program(x=np.ones(6))["y"].tolist() == [1, 2, 3, 1, 2, 3]
    assert [len(chunk) for chunk in program.stream(x=np.ones(6))] == [3, 3]


def test_a_remote_node_takes_its_placement_from_the_plan():
    g = jp.Graph()
    g.output(y=g.remote(lambda x: x + 1, g.input("x"), tag="gpu", id="far"))
    (node,) = with_fields(g, p.Remote, target=p.WorkerId("w")).definition.body.nodes
    assert (node.worker, node.tag) == ("w", None)


def test_effects_run_in_the_order_of_the_plan():
    log, g = [], jp.Graph()

    def note(name):
        time.sleep(0.02 * (name == "b"))
        log.append(name)

    for name in "ab":
        g.call(on_host(note), name, id=name)
    for order in ("ab", "ba"):
        jp.compile(g, plan=p.Sequence(list(map(p.Execute, order))))()
    assert "".join(log) == "abba"


def two_chains():
    g = jp.Graph("chains")
    x = g.input("x")
    g.output(u=g.call(jnp.cos, g.call(jnp.sin, x)), v=g.call(jnp.exp, x))
    g.call(jnp.tan, x)
    return g


SIN, COS, EXP, TAN = map(p.Execute, ["sin", "cos", "exp", "tan"])


def test_a_region_is_lowered_in_the_order_of_the_plan_and_a_composite_under_its_own_scope():
    def lowered(*items):
        program = jp.compile(two_chains(), plan=p.Sequence(items))
        return program.lower(x=1.0).as_text(debug_info=True)

    fused, apart = lowered(p.Composite(["sin", "cos"]), EXP), lowered(SIN, COS, EXP)
    assert "composite_sin..cos/sin" in fused
    assert "composite" not in apart.replace("a_composite", "")
    for text, is_first in ((apart, False), (lowered(EXP, SIN, COS, TAN), True)):
        assert (text.index("stablehlo.exponential") < text.index("stablehlo.sine")) == is_first


@pytest.mark.parametrize(
    ("plan", "cause"),
    [
        (p.Empty(), "omits node 'sin'"),
        (p.Sequence([SIN, COS]), "omits node 'exp'"),
        (p.Sequence([SIN, COS, p.Execute("expo")]), "names 'expo'.*\n.*Did you mean 'exp'"),
        (p.Sequence([SIN, COS, EXP, p.Execute("x")]), "names 'x', which is no node"),
        (p.Sequence([SIN, COS, EXP, SIN]), "runs node 'sin' twice"),
        (p.Sequence([COS, SIN, EXP]), "runs node 'cos' before its input 'sin'"),
        (p.Parallel([SIN, COS, EXP]), "runs node 'cos' before its input 'sin'"),
        (p.Composite(["cos", "sin", "exp"]), "runs node 'cos' before its input 'sin'"),
        (p.Sequence([SIN, COS, p.Loop("exp", p.Empty(), 2)]), "Loop, but the graph needs Execute"),
        (p.Remote("exp", p.Tag("t"), p.Sequence([SIN, COS])), "omits node 'sin'"),
        ('"Empty"', "expected a plan"),
    ],
)
def test_a_plan_that_does_not_fit_its_graph_is_refused(plan, cause):
    with pytest.raises(jp.PlanError, match=cause) as caught:
        jp.compile(two_chains(), plan=plan)
    assert caught.value.remedy


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"until": p.Exhaust(), "max_iterations": None}, "would never end"),
        ({"max_iterations": 2**40}, "max_iterations"),
        ({"until": p.WhenSignaled("x")}, "no node of its body"),
        ({"carry_from": "late"}, "carry_from='late'"),
        ({"body": p.Execute("half")}, "omits node 'late'"),
        ({"body": p.Composite(["half", "late"])}, "'half' the variant Composite"),
    ],
)
def test_a_loop_that_does_not_fit_its_graph_is_refused(fields, cause):
    with pytest.raises(jp.PlanError, match=cause):
        with_fields(halving(on_host), p.Loop, **fields)


@in_both
def test_arms_are_matched_by_label_and_none_may_be_missing(wrap):
    g = jp.Graph()
    arms = {"a": lambda x: g.call(wrap(lambda x: x + 1), x), "b": lambda x: x * 5}
    g.output(y=g.branch(g.input("k"), arms, 2.0))
    a, b = jp.compile(g).plan.arms
    assert [with_fields(g, p.Branch, arms=[b, a])(k=k)["y"] for k in (0, 1)] == [3, 10]
    for wrong, cause in (([a], "the labels"), ([("a", b[1]), ("b", a[1])], "omits node")):
        with pytest.raises(jp.PlanError, match=cause):
            with_fields(g, p.Branch, arms=wrong)


INPUTS = {"x": np.float32([0.3, -0.7]), "p": np.float32([0.5, 1.1]), "k": 1}


@settings(max_examples=6)
@given(recipes(2), st.booleans())
def test_a_plan_from_json_in_another_valid_order_agrees_with_the_reference(recipe, has_effects):
    def reordered(item):
        if isinstance(item, p.Composite):
            return p.Sequence(list(map(p.Execute, item.node_ids)))
        return p.Sequence(item.plans[::-1]) if isinstance(item, p.Parallel) else item

    g = build(recipe, on_host if has_effects else lambda fn: fn)
    plan = edited(p.ExecutionPlan.from_json(jp.compile(g).plan.to_json()), reordered)
    program = jp.compile(g, plan=plan)
    assert program.plan == plan
    assert_close(program(**INPUTS), jp.Executor().execute(g, INPUTS), rtol=1e-4, atol=1e-5)


def test_the_regions_in_the_picture_are_those_that_are_compiled(monkeypatch):
    def drawn(item):
        if not isinstance(item, Box):
            return []
        if item.kind == "region":
            return [{id for node in item.items for id in node.node_ids}]
        return [region for inner in item.items for region in drawn(inner)]

    g = jp.Graph()
    shared = g.call(jnp.sin, g.input("x"), id="first")
    blocked = jp.kernel(differentiable=False)(jnp.cos)
    beside, effect = g.call(blocked, shared, id="beside"), g.call(on_host(np.exp), shared)
    g.output(y=g.call(jnp.add, beside, effect, id="last"))
    program, lowered, make = jp.compile(g), [], LoweredRegion.__init__

    def noted(self, members, *args):
        lowered.append({node.id for node in members})
        make(self, members, *args)

    monkeypatch.setattr(LoweredRegion, "__init__", noted)
    program(x=1.0)
    assert drawn(program.plan.to_graph().root) == lowered == [{"first", "beside"}, {"last"}]
