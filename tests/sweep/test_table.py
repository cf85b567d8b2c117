"""A long axis of floats stays an array, and gives the trials that a short one would."""

import numpy as np
import pytest

from jaxplan.sweep.config.read import read_config
from jaxplan.sweep.trials import space
from jaxplan.sweep.trials.table import digests

EXPERIMENT = """
import jaxplan as jp

def build(gain=1.0):
    g = jp.Graph()
    x, opt = g.input("x", shape=()), g.input("opt")
    g.output(y=gain * x + opt["a"]["rate"] * opt["b"], label=g.input("label", default=0.0))
    return g
"""
CONFIG = """
params: {opt: {b: 2, a: {name: "{b}\\0é", rate: 0.5}}, x: 1.0}
sweep:
  grid: {opt.b: [2, 3]}
  random: {samples: 5, space: {x: {normal: [0, 1]}, opt.a.rate: {log_uniform: [1e-3, 1]}}}
  seeds: 2
"""


@pytest.mark.parametrize("overrides", [[], ["label=${x}"], ["gain=${opt.a.rate}", "sweep.seeds=1"]])
def test_trials_have_the_same_ids_params_and_outputs_either_way(project, monkeypatch, overrides):
    run = project(EXPERIMENT, CONFIG)
    overrides = [*overrides, "sweep.random.samples=2"] if len(overrides) > 1 else overrides
    one_by_one = run(*overrides, out="short").table()
    monkeypatch.setattr(space, "_LONG_AXIS", 1)
    columns = space.TrialSpace(read_config("c.yaml", overrides)).all_trials().columns
    assert [set(columns[name].leaves) for name in ("x", "opt")] == [{()}, {("a", "rate")}]
    assert len(np.unique(digests(columns["opt"], np.arange(len(one_by_one))), axis=0)) in (4, 10)
    table = run(*overrides, out="long").table()
    assert table.equals(one_by_one)
    gain = table.get("gain", 1)
    expected = gain * table["x"] + table["opt.a.rate"] * table["opt.b"]
    np.testing.assert_allclose(table["y"], expected, rtol=1e-5, atol=1e-6)
