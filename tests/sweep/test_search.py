import sys

import numpy as np
import pytest

import jaxplan as jp
from jaxplan.sweep.run import lanes

EXPERIMENT = """
import jax.numpy as jnp
import jaxplan as jp

def gain(x, centre, pair):
    return jnp.where(x < 1e-5, jnp.nan, pair[0] - jnp.abs(jnp.log10(x) - centre))

def build():
    g = jp.Graph()
    g.output(gain=g.call(gain, g.input("x"), g.input("centre"), g.input("pair")))
    return g
"""
CONFIG = """
sweep:
  grid: {centre: [-3.0, 3.0]}
  search:
    samples: 20
    batch: 4
    space: {x: {log_uniform: [1e-6, 1e6]}, pair: {choice: [[0, 1], [2, 1]]}}
  objective: {maximize: gain}
"""


@pytest.fixture
def work(monkeypatch):
    work = {"compiles": 0, "trials": 0}

    class Counted(lanes.Worker):
        def _compile(self, job, width):
            work["compiles"] += 1
            return super()._compile(job, width)

        def run(self, job, *rest):
            work["trials"] += len(job.trials)
            return super().run(job, *rest)

    monkeypatch.setattr(lanes, "Worker", Counted)
    return work


def test_a_search_reaches_the_tail_of_a_log_normal(project):
    results = project(EXPERIMENT, CONFIG)(
        "centre=1.0", "pair=[0,1]", "sweep.search.space.x={log_normal: [0, 2]}"
    )
    assert abs(np.log10(results.best().params["x"]) - 1) < 0.2


def test_a_search_compiles_once_resumes_and_closes_in_on_each_points_optimum(project, work):
    run = project(EXPERIMENT, CONFIG)
    first = [trial.id for trial in run()]
    assert work == {"compiles": 1, "trials": 40}
    results = run("sweep.search.samples=40")
    assert ([trial.id for trial in results[:40]], work["trials"]) == (first, 80)
    for centre, table in results.table().groupby("centre"):
        is_near = abs(np.log10(table["x"][-24:]) - centre) < 0.5
        assert is_near.sum() >= 5  # Random draws would give 2.
    assert results.best().output("gain") > 1.8
    other = run("seed=1", "sweep.search.samples=1")
    assert other[0].params["x"] != results[0].params["x"]


def test_a_search_without_optuna_says_what_to_install(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(jp.ConfigError, match=r"c.yaml:5: .*\n  Install jaxplan\[optuna\]"):
        project(EXPERIMENT, CONFIG)()


@pytest.mark.parametrize("choices", ["[bad, good]", "[good, bad]"])
def test_a_search_goes_on_whichever_round_fails_to_build(project, choices):
    experiment = """
import jaxplan as jp

def build(kind):
    g = jp.Graph()
    g.output(loss=g.call(abs, {"good": 1.0}[kind]))
    return g
"""
    config = f"""sweep:
  search: {{samples: 6, batch: 1, space: {{kind: {{choice: {choices}}}}}}}
  objective: {{minimize: loss}}
"""
    found = {(trial.params["kind"], trial.status) for trial in project(experiment, config)()}
    assert found == {("good", "completed"), ("bad", "failed")}
    with pytest.raises(jp.ConfigError, match="cannot build"):
        project(experiment.replace("good", "other"), config)()
