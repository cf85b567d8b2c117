"""How pruning ranks. What it stores and resumes is tested with the other durable sweeps."""

import pytest

import jaxplan as jp

EXPERIMENT = """
import jax.numpy as jnp
import jaxplan as jp

def build():
    g = jp.Graph()
    x = g.input("x", shape=())
    solve = g.loop(lambda y: jp.Next(y, until=y != 0), x, max_iterations=2, id="solve")
    level = g.call(lambda x: jnp.where(x < 0, -jnp.inf, x), solve.carry)
    body = lambda y: jp.Next(y, record={"loss": y})
    epochs = g.loop(body, level, max_iterations=8, id="epochs")
    g.output(loss=epochs.carry, score=-epochs.carry, status=solve.status)
    return g
"""
CONFIG = """
sweep:
  grid: {x: [0.0, -1.0, 1.0, 2.0, 3.0]}
  objective: {minimize: loss}
  prune: {loop: epochs, after: 4}
"""


def test_an_unfinished_loop_or_an_infinite_metric_is_pruned_first(project):
    run = project(EXPERIMENT, CONFIG)
    for _ in range(2):
        results = run()
        assert [trial.status for trial in results] == ["pruned"] * 2 + ["completed"] * 3
    assert "'solve' is unfinished" in results[0].unranked
    assert results.best().params == {"x": 1.0}


@pytest.mark.parametrize("override", ["sweep.objective={maximize: score}", "~sweep.objective"])
def test_another_metric_than_the_objective_needs_its_own_direction(project, override):
    with pytest.raises(jp.ConfigError, match=r"(?s)'loss' is not the objective.*direction"):
        project(EXPERIMENT, CONFIG)(override)
