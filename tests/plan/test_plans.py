import copy
import dataclasses
import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxplan as jp
from jaxplan.plan import (
    BodyTerminal,
    Branch,
    Composite,
    Empty,
    Execute,
    ExecutionPlan,
    Exhaust,
    Grad,
    Loop,
    Map,
    Parallel,
    PlanSummary,
    Remote,
    Sequence,
    Step,
    Stream,
    Tag,
    WhenSignaled,
    WorkerId,
)
from jaxplan.plan.fields import MAX_DEPTH

a, b, c = map(Execute, "abc")
ids = st.text(max_size=3)
untils = st.builds(WhenSignaled, ids) | st.just(Exhaust()) | st.just(BodyTerminal())


def containers(inner):
    labelled = st.lists(st.tuples(ids, inner), max_size=2)
    return st.one_of(
        st.builds(Sequence, st.lists(inner, max_size=3)),
        st.builds(Parallel, st.lists(inner, max_size=3)),
        st.builds(Step, ids, labelled),
        st.builds(Branch, ids, labelled),
        st.builds(Loop, ids, inner, st.none() | st.integers(0, 9), untils, st.none() | ids),
        st.builds(Remote, ids, st.builds(Tag, ids) | st.builds(WorkerId, ids), inner),
        st.builds(Map, ids, inner),
        st.builds(Grad, ids, inner),
    )


plans = st.recursive(
    st.just(Empty())
    | st.builds(Execute, ids)
    | st.builds(Composite, st.lists(ids, max_size=3))
    | st.builds(Stream, st.lists(ids, max_size=3), st.integers(1, 9)),
    containers,
    max_leaves=8,
)


def test_recorded_plans_round_trip_and_print_as_recorded(reference_data):
    files = sorted((reference_data / "plans").glob("*.json"))
    assert files
    for file in files:
        case = json.loads(file.read_text(encoding="utf-8"))
        plan = ExecutionPlan.from_json(json.dumps(case["plan"]))
        assert json.loads(plan.to_json()) == case["plan"], file.name
        assert str(plan) == case["text"], file.name
        assert plan.node_ids() == case["node_ids"], file.name
        if "summary" in case:
            assert dataclasses.asdict(plan.summary()) == case["summary"], file.name


@given(plans)
def test_any_plan_survives_json_and_pickle(plan):
    for copied in (ExecutionPlan.from_json(plan.to_json()), pickle.loads(pickle.dumps(plan))):
        assert copied == plan
        assert hash(copied) == hash(plan)
        assert copied.node_ids() == plan.node_ids()


@given(plans)
def test_simplify_keeps_the_nodes_and_leaves_nothing_to_simplify(plan):
    pending = [plan.simplify()]
    assert pending[0].node_ids() == plan.node_ids()
    for item in pending:
        children = [child for _, child in item.children()]
        if isinstance(item, Sequence | Parallel):
            assert len(children) > 1
            assert not any(isinstance(child, type(item) | Empty) for child in children)
        pending += children


def test_simplify_splices_only_like_into_like():
    plan = Sequence([Parallel([Sequence([a, Empty(), b])]), Parallel([Parallel([a, b]), c])])
    assert plan.simplify() == Sequence([a, b, Parallel([a, b, c])])
    assert Parallel([Sequence([]), Empty()]).simplify() == Empty()


def test_lists_and_tuples_give_equal_frozen_plans():
    items = [a, b]
    plan = Sequence(items)
    items.clear()
    assert plan == Sequence((a, b)) != Parallel((a, b))
    assert Branch("n", [["x", a]]) == Branch("n", (("x", a),)) == Branch("n", {"x": a})
    assert {Composite(["a", "b"])} == {Composite(node_ids=("a", "b"))}
    assert Map("n", a) != Grad("n", a)
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.plans = ()


def test_node_ids_is_both_the_field_and_the_accessor():
    plan = copy.deepcopy(Stream(["a", "b"], 4))
    assert plan.node_ids == ("a", "b")
    assert plan.node_ids() == ["a", "b"]


def test_children_label_arms_and_handoffs_only():
    assert list(Branch("n", [("x", a), ("y", b)]).children()) == [("x", a), ("y", b)]
    assert list(Step("n", [("x", a)]).children()) == [("x", a)]
    assert list(Loop("n", a).children()) == list(Parallel([a]).children()) == [(None, a)]
    assert list(Composite(["a", "b"]).children()) == []


def test_summary_counts_parallel_width_through_sequences_only():
    pair = Parallel([a, b])
    plan = Sequence([pair, Sequence([Parallel([pair, b, c])]), Map("m", pair)])
    assert plan.summary() == PlanSummary(total_nodes=9, cached_nodes=0, parallel_branches=5)
    assert Remote("r", Tag("gpu"), a).node_ids() == ["a"]


def test_map_and_grad_print_their_bodies():
    assert str(Map("m", Grad("g", Empty()))) == "Map(m):\n  Grad(g):\n    Empty\n"


def test_missing_optional_fields_take_their_defaults():
    loop = ExecutionPlan.from_json('{"Loop": {"node_id": "n", "body": "Empty"}}')
    assert loop == Loop("n", Empty(), None, BodyTerminal(), None)


def loop_with(**fields):
    return {"Loop": {"node_id": "n", "body": "Empty"} | fields}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (3, "at plan: expected an object"),
        ({"Sequense": []}, "Did you mean 'Sequence'"),
        ({"Parallel": {}}, "at plan.Parallel: expected a list"),
        ({"Sequence": ["Empty", {"Execute": {}}]}, "plan.Sequence[1].Execute: the field 'node_id'"),
        ({"Execute": {"node_id": 1}}, "at plan.Execute: Execute.node_id must be a string"),
        ({"Execute": {"node_id": "a", "colour": 1}}, "'colour' is not one of the fields"),
        ({"Branch": {"node_id": "n", "arms": [["x"]]}}, "at plan.Branch.arms[0]: expected [label"),
        ({"Stream": {"node_ids": ["a"], "chunk_size": 0}}, "chunk_size must be a positive"),
        ({"Composite": {"node_ids": "ab"}}, "node_ids must be a list"),
        ({"Remote": {"node_id": "n", "target": {"Tag": 1}, "plan": "Empty"}}, "target.Tag:"),
        (loop_with(max_iterations=True), "max_iterations must be a count"),
        (loop_with(until={"type": []}), "at plan.Loop.until.type:"),
        (loop_with(until={"type": "WhenSignaled"}), "at plan.Loop.until: the field 'node'"),
        (loop_with(body=None), "at plan.Loop.body:"),
    ],
)
def test_malformed_json_names_the_place(data, message):
    with pytest.raises(jp.PlanError) as caught:
        ExecutionPlan.from_json(json.dumps(data))
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"), [('{\n"a"', "line 2"), (b"\xff", "not JSON"), ({}, "JSON text")]
)
def test_what_is_not_json_is_refused(text, message):
    with pytest.raises(jp.PlanError, match=message):
        ExecutionPlan.from_json(text)


def test_plans_nest_up_to_the_limit_and_no_further():
    plan = a
    for _ in range(MAX_DEPTH - 1):
        plan = Branch("n", [("x", plan)])
    assert ExecutionPlan.from_json(plan.to_json()) == plan.simplify()
    assert str(plan).count("Branch") == repr(plan).count("Branch") == plan.node_count() - 1
    with pytest.raises(jp.PlanError, match="more than 128"):
        Sequence([plan])


@pytest.mark.parametrize("depth", [MAX_DEPTH, 100_000])
def test_json_past_the_limit_is_refused(depth):
    with pytest.raises(jp.PlanError, match="more than 128"):
        ExecutionPlan.from_json('{"Sequence": [' * depth + '"Empty"' + "]}" * depth)
