"""Remote nodes with no cluster."""

import sys

import jax.numpy as jnp
import pytest

import jaxplan as jp


@pytest.mark.parametrize("is_installed", [True, False])
def test_without_a_cluster_it_runs_locally_and_says_so_once(is_installed, caplog, monkeypatch):
    if not is_installed:
        monkeypatch.setitem(sys.modules, "ray", None)
    before = sys.modules.get("ray")
    g = jp.Graph()
    half = g.remote(lambda x: x / 2, g.input("x"), worker="w1")
    g.output(y=g.remote(lambda x: x / 2, half, tag="gpu"))
    program = jp.compile(g)
    for run in (program.run({"x": 8.0}), program.run({"x": 8.0})):
        assert run.outputs["y"] == 2
        assert ["locally" in event.message for event in run.events] == [True]
    assert caplog.text.count("locally") == 1
    assert sys.modules.get("ray") is before


def test_a_replayed_result_keeps_its_weak_type_and_its_capped_loops(tmp_path):
    def body(x):
        loop = g.loop(lambda x: jp.Next(x + 1, until=x < 0), x, 3, on_cap="warn", id="count")
        return 2.0, loop.carry

    g = jp.Graph()
    weak, count = g.remote(body, 1.0, tag="gpu")
    g.output(y=weak * jnp.float16(3), count=count)
    for _ in range(2):
        with pytest.warns(jp.LoopWarning, match="'count'"):
            run = jp.compile(g).run({}, store=tmp_path)
        assert (run.outputs["y"].dtype, run.outputs["count"]) == (jnp.float16, 4)
        assert run.capped == ("count",)
    assert [event.kind for event in run.events] == ["capped"]
