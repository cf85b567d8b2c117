import html
import pickle
import re
from itertools import combinations
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxplan as jp
from jaxplan.plan import (
    Branch,
    Composite,
    Empty,
    Execute,
    ExecutionPlan,
    Loop,
    Parallel,
    Remote,
    Sequence,
    Step,
    Stream,
    Tag,
)
from jaxplan.plan.diagram import layout
from jaxplan.plan.diagram.display import Box
from jaxplan.plan.fields import MAX_DEPTH
from tests.support.random_graphs import build, recipes

SVG = "{http://www.w3.org/2000/svg}"
on_host = jp.kernel(host=True)(np.sort)
a, b, c, d = map(Execute, "abcd")


def sqrt_program():
    def newton(x, a):
        return (x + a / x) / 2

    g = jp.Graph("sqrt")
    a = g.input("a", shape=())

    def refine(x):
        y = g.call(newton, x, a)
        return jp.Next(y, until=abs(y - x) < 1e-5)

    loop = g.loop(refine, a, max_iterations=50, id="newton")
    g.output(root=loop.carry, passes=loop.iterations)
    return jp.compile(g)


def name(node):
    return " ".join(node.lines) or node.kind


def edges(plan, kind=None):
    graph = plan.to_graph()
    names = {node.key: name(node) for node in graph.nodes}
    return {f"{names[a]} > {names[b]}" for a, b, found in graph.edges if kind in (None, found)}


def regions(box):
    def ids(item):
        return {i for x in item.items for i in ids(x)} if isinstance(item, Box) else item.node_ids

    boxes = [item for item in box.items if isinstance(item, Box)]
    return [ids(box)] if box.kind == "region" else [r for inner in boxes for r in regions(inner)]


def svg_texts(plan):
    return [
        text.text for text in ElementTree.fromstring(plan.to_graph().to_svg()).iter(SVG + "text")
    ]


def assert_nothing_overlaps(frame):
    for cell in frame.cells.values():
        assert 0 < cell.x - cell.width / 2 < cell.x + cell.width / 2 < frame.width
        assert 0 < cell.y < cell.y + cell.height < frame.height
    for p, q in combinations(frame.cells.values(), 2):
        assert p.row != q.row or abs(p.x - q.x) > (p.width + q.width) / 2
    for wire in frame.wires:
        heights = [y for _, y in wire.points]
        assert heights == sorted(heights)
    for inner in frame.frames.values():
        assert_nothing_overlaps(inner)


def laid_out(graph):
    return layout.lay_out(graph, lambda item: (40, 20))


def test_the_picture_in_the_docs_is_current():
    path = Path(__file__).parents[2] / "docs" / "images" / "sqrt-plan.svg"
    assert path.read_text(encoding="utf-8") == sqrt_program().plan.to_graph().to_svg()


def test_a_plan_alone_shows_its_order_with_forks_arms_and_back_edges():
    plan = Sequence([a, Parallel([b, Loop("l", c)]), Branch("if", {"x": d, "y": Empty()})])
    assert edges(plan, "order") == {
        *("a > fork", "fork > b", "fork > l", "l > c", "c > next pass", "b > if"),
        *("next pass > if", "x > d", "d > result", "y > result"),
    }
    assert edges(plan, "control") == {"if > x", "if > y"}
    assert edges(plan, "back") == {"next pass > l"}
    assert regions(plan.to_graph().root) == []


def test_a_compiled_plan_has_no_edge_that_is_only_order():
    g = jp.Graph()
    p, q = (g.call(on_host, g.input(x), id=f"of_{x}") for x in "xy")
    g.output(u=g.call(on_host, p, id="one"), v=g.call(on_host, (p, q), id="both"))
    plan = jp.compile(g).plan
    assert edges(plan) == {
        *("x > of_x", "y > of_y", "of_x > fork", "fork > one", "fork > both", "of_y > both"),
        *("one > u", "both > v"),
    }
    assert "of_y > fork" in edges(ExecutionPlan.from_json(plan.to_json()))


def test_captured_values_reach_into_bodies_and_selectors_are_control():
    g = jp.Graph()
    x, k, s = map(g.input, "xks")
    g.output(y=g.branch(s, {"scale": lambda v: v * k, "keep": lambda v: v}, x))
    plan = jp.compile(g).plan
    assert edges(plan, "control") == {"s > branch", "branch > scale", "branch > keep"}
    assert edges(plan, "data") == {
        *("x > branch", "scale > mul", "k > mul", "mul > result", "keep > result", "result > y")
    }


def test_a_stream_is_one_pill_that_takes_its_source_and_states():
    g = jp.Graph()
    stages = [abs, jp.FixedState(max, g.input("k"))]
    g.output(y=g.stream(g.input("x"), stages, 4, id="s").output)
    plan = jp.compile(g).plan
    assert edges(plan) == {"x > s → abs → max", "k > s → abs → max", "s → abs → max > y"}


def test_regions_are_the_maximal_pure_stretches():
    g = jp.Graph()
    before = g.loop(lambda v: v / 2, g.call("exp", g.input("x")), 2, id="pure").carry
    shell = g.loop(lambda v: g.call("sin", g.call(on_host, v)), before, 2, id="outer")
    g.output(y=g.call("cos", shell.carry))
    graph = jp.compile(g).plan.to_graph()
    assert regions(graph.root) == [{"exp", "pure", "truediv"}, {"sin"}, {"cos"}]
    in_shell = {id for node in graph.nodes if node.place == "shell" for id in node.node_ids}
    assert in_shell == {"outer", "sort"}
    for text in (graph.to_mermaid(), graph.to_graphviz(), graph.to_svg()):
        assert "region 3 · device" in text
        assert "host kernel · shell" in text


def test_the_pure_items_of_a_parallel_share_a_region():
    g = jp.Graph()
    x = g.input("x")
    g.output(y=[g.call("sin", x), g.call(on_host, x), g.call("cos", x)])
    assert regions(jp.compile(g).plan.to_graph().root) == [{"sin", "cos"}]


def test_data_flow_is_no_part_of_a_plan():
    plan = sqrt_program().plan
    loaded = ExecutionPlan.from_json(plan.to_json())
    assert (plan, hash(plan), repr(plan)) == (loaded, hash(loaded), repr(loaded))
    assert pickle.loads(pickle.dumps(plan)).to_mermaid() == loaded.to_mermaid() != plan.to_mermaid()
    assert plan._repr_svg_() == plan.to_graph().to_svg()


@pytest.mark.parametrize(
    ("id", "shown"),
    [
        *((id, id) for id in ('a"];b', "[x](y){z}|", "end", "<script>&amp;#35;", "😀漢", "\\N\\")),
        ("one\ntwo", "one\\ntwo"),
        ("\x00\x1b\ud800\u202e", "\\x00\\x1b\\ud800\\u202e"),
    ],
)
def test_odd_ids_stay_text(id, shown):
    plan = Remote(id, Tag("t"), Step(id, {id: Execute(id)}))
    assert svg_texts(plan).count(shown) == 4

    mermaid = [s.partition("<br/>")[0] for s in re.findall(r'"([^"]*)"', plan.to_mermaid())]
    assert not re.search(r"[<>&\[\](){}|\\]", "".join(mermaid))
    assert [re.sub(r"#(\d+);", lambda m: chr(int(m[1])), s) for s in mermaid].count(shown) == 4

    dot = re.findall(r'label="((?:[^"\\]|\\["\\])*)(?:"|\\n)', plan.to_graph().to_graphviz())
    assert [html.unescape(re.sub(r"\\(.)", r"\1", s)) for s in dot].count(shown) == 4


def test_mermaid_reads_no_label_as_markdown_or_as_a_statement():
    text = Composite(["__init__", "a_b", "direction TB"]).to_mermaid()
    assert '"#95;#95;init#95;#95;, a_b, direction#32;TB<br/>fused"' in text


def test_long_composites_and_ids_are_abbreviated():
    plan = Composite([f"n{i}" for i in range(10_000)])
    *lines, last, _ = svg_texts(plan)
    assert last == f"… {10_000 - ' '.join(lines).count('n') - 1:,} more, n9999"
    assert plan.to_graph().nodes[0].node_ids == plan.node_ids
    assert svg_texts(Execute("a" * 999 + "z")) == ["a" * 23 + "…" + "a" * 23 + "z"]


ids = st.text(max_size=3)
plans = st.recursive(
    st.just(Empty()) | st.builds(Execute, ids) | st.builds(Stream, st.lists(ids), st.just(2)),
    lambda inner: (
        st.builds(Sequence, st.lists(inner, max_size=3))
        | st.builds(Parallel, st.lists(inner, max_size=3))
        | st.builds(Loop, ids, inner)
        | st.builds(Step, ids, st.lists(st.tuples(ids, inner), max_size=2))
    ),
)


@settings(max_examples=40)
@given(plans)
def test_any_plan_is_drawn_with_all_its_nodes(plan):
    graph = plan.to_graph()
    assert [id for node in graph.nodes for id in node.node_ids] == plan.node_ids()
    assert ElementTree.fromstring(graph.to_svg()).tag == SVG + "svg"
    assert_nothing_overlaps(laid_out(graph))


@settings(max_examples=15)
@given(recipes())
def test_any_pure_program_is_one_region_with_nothing_overlapping(recipe):
    plan = jp.compile(build(recipe)).plan
    graph = plan.to_graph()
    assert regions(graph.root) == [set(plan.node_ids())] * bool(plan.node_count())
    assert_nothing_overlaps(laid_out(graph))


def test_wires_that_need_not_cross_do_not():
    g = jp.Graph()
    inputs = {x: g.input(x) for x in "abc"}
    g.output(**{x + "2": g.call(on_host, inputs[x]) for x in "cab"})
    rows = {}
    for wire in laid_out(jp.compile(g).plan.to_graph()).wires:
        rows.setdefault(wire.points[0][1], []).append((wire.points[0][0], wire.points[-1][0]))
    for links in rows.values():
        assert sorted(links) == sorted(links, key=lambda link: link[1])


def test_long_and_deep_plans_are_drawn():
    assert len(svg_texts(Sequence([Execute(str(i)) for i in range(2000)]))) == 2000
    plan = a
    for _ in range(MAX_DEPTH - 1):
        plan = Branch("b", {"arm": plan})
    assert svg_texts(plan).count("arm") == plan.to_mermaid().count('"arm"') == MAX_DEPTH - 1


def test_wires_past_the_limit_on_bends_are_still_drawn(monkeypatch):
    g = jp.Graph()
    chain = [g.input("x")]
    for _ in range(20):
        chain.append(g.call(on_host, chain[-1]))
    g.output(y=chain)
    graph = jp.compile(g).plan.to_graph()
    monkeypatch.setattr(layout, "MAX_BENDS", 10)
    wires = laid_out(graph).wires
    assert len(wires) == len(graph.edges)
    assert sum(len(wire.points) // 2 - 1 for wire in wires) <= 10
