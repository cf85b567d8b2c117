"""Trials that write to the store as they go: effects, checkpoints and pruning."""

import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import jaxplan as jp
from jaxplan.core.threads.cores import BUDGET
from jaxplan.sweep.api import run_sweep
from jaxplan.sweep.config.read import read_config
from jaxplan.sweep.run.answers import keep_answer
from jaxplan.sweep.run.recorder import SweepListener

DECAY = """
import jaxplan as jp

def build(save_every=None, host=False):
    g = jp.Graph()
    rate = g.input("rate", shape=())
    scale = jp.kernel(host=host)(lambda x, rate: x * rate)

    def epoch(x):
        y = g.call(scale, x, rate)
        return jp.Next(y, record={"val": y, "gain": -y})

    loop = g.loop(epoch, 1.0, max_iterations=12, save_every=save_every, id="epochs")
    g.output(loss=loop.carry, history=loop.history)
    return g
"""
PRUNED = """
sweep:
  grid: {rate: [0.9, 0.5, .nan, 0.8, 0.6, 0.7]}
  objective: {minimize: loss}
  prune: {loop: epochs, metric: val, rule: median, after: 4, direction: minimize}
"""


class Passes(SweepListener):
    def __init__(self):
        self.seen, self.total = set(), None

    def trials(self, done, total):
        self.total = total

    def passes(self, loop, count):
        self.seen.add(count)


def watched(*overrides):
    return run_sweep(read_config("c.yaml", overrides), "out", progress := Passes()), progress


@pytest.mark.parametrize("host", [False, True])
def test_trials_worse_than_the_median_are_pruned_and_can_go_on_later(project, host):
    results = project(DECAY, PRUNED)(f"host={host}")
    expected = ["pruned", "completed", "pruned", "pruned", "completed", "completed"]
    assert [trial.error or trial.status for trial in results] == expected
    assert results.best().output("loss") == 0.5**12
    curve = results[0].curves()["epochs"]
    np.testing.assert_allclose(curve["val"], 0.9 ** (curve["pass"] + 1), rtol=1e-6)
    assert len(curve["val"]) == 4
    assert watched(f"host={host}")[1].total == 0

    rule = "sweep.prune.metric=gain", "sweep.prune.after=4"
    results, progress = watched(f"host={host}", *rule)
    assert [trial.status for trial in results].count("pruned") == 1  # NaN is always the worst.
    assert (progress.total, 4 in progress.seen) == (3, False)
    np.testing.assert_allclose(results[0].output("loss"), 0.9**12, rtol=1e-6)


def test_a_verdict_is_taken_again_when_the_direction_or_the_peers_change(project):
    run = project(DECAY, PRUNED)
    assert run()[0].status == "pruned"
    assert [trial.status for trial in run("rate=0.9,0.95,0.99")][:2] == ["completed"] * 2
    assert run("sweep.prune.direction=maximize")[3].status == "completed"


def test_a_loop_is_pruned_by_a_record_that_no_output_reads(project):
    results = project(DECAY.replace(", history=loop.history", ""), PRUNED)()
    assert [trial.status for trial in results].count("pruned") == 3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sweep.prune.loop=epoch", "no loop 'epoch'.\n  Did you mean 'epochs'"),
        ("sweep.prune.metric=vall", "records no 'vall'.\n  Did you mean 'val'"),
        ("~sweep.prune.metric", "c.yaml:6: the loop 'epochs' records several values"),
    ],
)
def test_a_mistake_in_prune_is_reported_before_any_work(project, override, message):
    with pytest.raises(jp.ConfigError, match=message):
        project(DECAY, PRUNED)(override)
    assert not Path("out").exists()


KILLER = """
import os, signal, threading
from jaxplan.core.threads.cores import BUDGET
from jaxplan.sweep.config.read import read_config
from jaxplan.sweep.api import run_sweep
from jaxplan.sweep.run.recorder import SweepListener

class Killer(SweepListener):
    stored, segments = threading.Event(), 0

    def trials(self, done, total):
        if done:
            self.stored.set()

    def passes(self, loop, count):
        self.segments += 1
        if self.segments == 5:  # The second of the second batch.
            self.stored.wait()
            os.kill(os.getpid(), signal.SIGKILL)

BUDGET.cores = 1
run_sweep(read_config("c.yaml"), "out", Killer())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="It has no SIGKILL.")
def test_a_killed_sweep_resumes_mid_trial_to_the_same_bits(project, monkeypatch):
    monkeypatch.setattr(BUDGET, "cores", 1)
    config = "params: {save_every: 4}\nsweep: {grid: {rate: [0.6, 0.7, 0.8, 0.9]}, lanes: 2}"
    undisturbed = project(DECAY, config)(out="other")
    killed = subprocess.run([sys.executable, "-c", KILLER], timeout=300, check=False)
    assert (killed.returncode, len(jp.load("out"))) == (-signal.SIGKILL, 2)
    resumed, progress = watched()
    assert (progress.total, progress.seen) == (2, {12})
    assert resumed.table().drop(columns="run").equals(undisturbed.table().drop(columns="run"))


ASKS = """
import os, threading
import jaxplan as jp

LOCK, SCALE = threading.Lock(), 2

def measure(x):
    with LOCK, open("log", "a") as log:
        print(x, file=log)
    return x

def step(x):
    x = yield jp.Effect(measure, x)
    if x == 3 and not os.path.exists("repaired"):
        raise OSError("broken")
    return SCALE * x + ((yield jp.Suspend("offset?")) if x == 2 else 0)

def build():
    g = jp.Graph()
    g.output(y=g.step(step, g.input("x")))
    return g
"""


def test_effectful_trials_fail_and_suspend_alone_and_never_repeat_an_effect(project):
    run = project(ASKS, "sweep: {grid: {x: [1, 2, 3]}}")
    done, waiting, failed = run()
    assert (done.output("y"), waiting.status, failed.status) == (2, "suspended", "failed")
    [question] = waiting.pending
    assert (question.prompt, "broken" in failed.error) == ("offset?", True)
    keep_answer(Path("out"), question.id, 10)
    Path("repaired").touch()
    assert [trial.output("y") for trial in run()] == [2, 14, 6]
    assert sorted(Path("log").read_text().split()) == ["1", "2", "3"]
    assert project(ASKS.replace("(), 2", "(), 5"))("x=1")[0].output("y") == 5


STREAMS = """
import jax.numpy as jnp
import jaxplan as jp

def build():
    g = jp.Graph()
    total = jp.Evolving(lambda total, rows: (total + rows.sum(), None), jnp.zeros(()))
    g.output(total=g.stream(g.input("rows", host=True), [total], 1 << 16).states[0])
    return g
"""


def test_an_array_file_reaches_a_host_input_without_being_copied(project):
    rows = np.lib.format.open_memmap("rows.npy", "w+", np.float64, (1 << 23,))
    rows[[0, -1]] = 1
    rows.flush()
    run = project(STREAMS, "params: {rows: {file: rows.npy}}")
    tracemalloc.start()
    try:
        assert run()[0].output("total") == 2
        assert tracemalloc.get_traced_memory()[1] < rows.nbytes / 3
    finally:
        tracemalloc.stop()
    rows[-2] = 1
    rows.flush()
    assert run()[0].output("total") == 3


OVERFITTING = """
import jaxplan as jp

def build():
    g = jp.Graph()
    q = g.input("q", shape=())
    body = lambda t: jp.Next(t + 1, record=q + ((t - 20) / 20) ** 2)
    g.output(loss=q, t=g.loop(body, 0.0, max_iterations=100, id="epochs").carry)
    return g
"""


def test_the_leader_is_never_pruned_by_the_earlier_values_of_those_that_it_beat(project, caplog):
    run = project(
        OVERFITTING,
        """sweep:
  grid: {q: [0.1, 0.2, 0.3, 0.4]}
  objective: {minimize: loss}
  prune: {loop: epochs, rule: median, after: 20, direction: minimize}
""",
    )
    for _ in range(2):
        assert [trial.status for trial in run()] == ["completed", *["pruned"] * 3]
    assert "Nothing will be pruned" not in caplog.text
    assert {trial.status for trial in run("sweep.prune.after=100")} == {"completed"}
    assert "Nothing will be pruned" in caplog.text
