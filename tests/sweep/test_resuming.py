"""Going on from earlier work: after a stop, in another shard, or with a larger cap."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxplan as jp
from jaxplan.cli import main
from jaxplan.core.threads.cores import BUDGET
from jaxplan.sweep.run import lanes

TRAINING = """
import jax, jax.numpy as jnp, jaxplan as jp

def logged(what):
    def log(x):
        with open("log", "a") as file:
            print(what, file=file)
        return x
    return jp.kernel(host=True)(log)

def build(epochs=8, every=2, schedule=False, host=False, stop=None):
    g = jp.Graph()
    x = g.input("x", shape=())
    x = g.call(logged("before"), x) if host else x

    def epoch(w):
        w = g.call(lambda w, x: jnp.sin(w * x) + x, w, x) * (1 / epochs if schedule else 1)
        w = g.call(logged("pass"), w) if host else w
        return jp.Next(w, record={"loss": w}, until=None if stop is None else w > stop)

    loop = g.loop(epoch, 1.0, max_iterations=epochs, save_every=every, id="epochs")
    after = g.loop(lambda w: w * 0.5, loop.carry, max_iterations=2, save_every=every, id="after")
    loss = g.call(logged("after"), after.carry) if host else after.carry
    g.output(loss=loss, history=loop.history["loss"])
    return g
"""
GRID = "sweep: {grid: {x: [0.3, 0.5, 0.7, 0.9, 1.1]}}"


class Stop(Exception):
    pass


def recorded(*overrides, out="out", stop_at=None, **options):
    """The results, and the passes that each `x` has recorded in this run."""
    seen = {}

    def on_record(trial, params, loop, records):
        seen.setdefault(params["x"], []).extend(records["pass"].tolist())
        if stop_at in records["pass"]:
            raise Stop

    return jp.run_config("c.yaml", overrides, out=out, on_record=on_record, **options), seen


def bits(results):
    return [(t.id, t.status, *(x.tobytes() for x in t.outputs.values())) for t in results]


@pytest.mark.parametrize("host", [False, True])
def test_a_larger_cap_goes_on_from_the_checkpoint(project, host):
    straight = project(TRAINING, GRID)(f"host={host}", "epochs=11", out="straight")
    Path("log").write_text("")
    recorded(f"host={host}", "epochs=7")
    longer, seen = recorded(f"host={host}", "epochs=11")
    assert list(seen.values()) == [[7, 8, 9, 10]] * 5
    assert bits(longer) == bits(straight)
    assert longer[0].curves()["epochs"]["pass"].tolist() == list(range(11))
    calls = Path("log").read_text().split()
    assert list(map(calls.count, ("before", "pass", "after"))) == [5 * host, 55 * host, 10 * host]


def test_a_trial_that_failed_at_its_cap_goes_on_too(project):
    run = project(TRAINING, "params: {x: 0.9, stop: 1.89}")
    assert "LoopError" in run("epochs=1")[0].error
    [trial], seen = recorded("epochs=50")
    assert (trial.status, seen[0.9][0]) == ("completed", 1)


@pytest.mark.parametrize(
    ("first", "then", "rerun"),
    [
        (["schedule=true", "epochs=4"], ["schedule=true", "epochs=6"], False),
        (["epochs=6"], ["epochs=4"], False),
        (["epochs=4"], ["epochs=6", "x=0.4"], False),
        (["epochs=4"], ["epochs=6"], True),
    ],
)
def test_any_other_change_starts_at_pass_0(project, first, then, rerun):
    project(TRAINING, "params: {x: 0.3}")(*first)
    [passes] = recorded(*then, rerun=rerun)[1].values()
    assert passes[0] == 0


def test_a_resumed_sweep_keeps_its_batches_whatever_is_missing(project, monkeypatch):
    jobs, run_job = [], lanes.Worker.run

    def noted(self, job, link, cancel):
        jobs.append((job.width, *job.trials))
        run_job(self, job, link, cancel)

    def fail_in_third_job(*_):
        if len(jobs) == 3:
            raise Stop

    monkeypatch.setattr(lanes.Worker, "run", noted)
    monkeypatch.setattr(BUDGET, "cores", 1)
    run = project(TRAINING, "sweep: {grid: {x: 'range(0.1, 4.1, 0.1)'}}")
    undisturbed, laid_out = run(out="other"), list(jobs)
    jobs.clear()
    with pytest.raises(Stop):
        jp.run_config("c.yaml", out="out", on_record=fail_in_third_job)
    jobs.clear()
    monkeypatch.setattr(BUDGET, "cores", 2)
    resumed = run("x=range(0.1, 4.2, 0.1)")
    assert set(laid_out[2:]) < set(jobs)
    assert bits(resumed)[:40] == bits(undisturbed)


def test_running_trials_have_their_curves_so_far_once_a_segment_is_announced(project):
    project(TRAINING, GRID + "\nparams: {epochs: 4}")
    lengths = []

    def on_record(id, params, loop, records):
        [trial] = [trial for trial in jp.load("out", running=True) if trial.id == id]
        assert (trial.status, trial.params) == ("running", params)
        assert id not in {trial.id for trial in jp.load("out")}
        curve = trial.curves()[loop]
        assert curve["loss"][-2:].tolist() == records["loss"].tolist()
        lengths.append(len(curve["pass"]))

    jp.run_config("c.yaml", out="out", on_record=on_record)
    assert sorted(lengths) == [2] * 5 + [4] * 5
    assert {trial.status for trial in jp.load("out", running=True)} == {"completed"}


@pytest.mark.parametrize("shard", [None, "1/2"])
def test_a_lost_shards_effects_are_not_repeated_by_whoever_finishes_it(project, shard):
    project(TRAINING, GRID + "\nparams: {host: true}")
    recorded(shard="0/2")
    with pytest.raises(Stop):
        recorded(shard="1/2", stop_at=5)
    results, _ = recorded(shard=shard)
    assert [trial.status for trial in results] == ["completed"] * 5
    calls = Path("log").read_text().split()
    assert list(map(calls.count, ("before", "pass", "after"))) == [5, 40, 5]


SHARD = """
import os, signal, sys, jaxplan as jp

def on_record(trial, params, loop, records):
    if sys.argv[1] == "1/3" and 3 in records["pass"]:
        os.kill(os.getpid(), signal.SIGKILL)

jp.run_config("c.yaml", out="out", shard=sys.argv[1], on_record=on_record)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="It has no SIGKILL.")
def test_concurrent_shards_with_one_killed_and_one_doubled_equal_one_process(project):
    alone = project(TRAINING, GRID)(out="alone")
    shards = ["0/3", "1/3", "2/3", "2/3"]
    started = [subprocess.Popen([sys.executable, "-c", SHARD, each]) for each in shards]
    assert [process.wait(300) for process in started] == [0, -signal.SIGKILL, 0, 0]
    assert bits(jp.load("out")) == [bits(alone)[row] for row in (0, 2, 3)]
    results, seen = recorded(shard="1/3")
    assert set(seen) <= {0.5, 1.1}
    assert [4, 5, 6, 7] in seen.values()  # The batch that was killed lost nothing.
    assert bits(results) == bits(alone)
    assert {trial.run for trial in results} == {1}
    assert recorded()[1] == {}


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as ended:
        main(["run", "c.yaml", "--out", "out", *arguments])
    return ended.value.code, *capsys.readouterr()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--shard", "3/3"], "3/3 is out of range"),
        (["--shard=-1/3"], "-1/3 is out of range"),
        (["--shard", "0/0"], "N must be 1 or more"),
        (["--shard", "/4"], "not two whole numbers"),
        (["--shard", "0/2", "sweep.prune={loop: epochs}"], "sweep.prune compares all the trials"),
    ],
)
def test_a_bad_shard_exits_with_2_before_any_work(project, capsys, arguments, cause):
    project(TRAINING, GRID)
    status, _, error = command(capsys, *arguments)
    assert (status, cause in error, Path("out").exists()) == (2, True, False)


def test_a_shard_reports_its_own_share_even_if_that_is_empty(project, capsys):
    project(TRAINING, GRID + "\nparams: {every: null}")
    for shard, count in (("7/8", 0), ("0/2", 3), ("1/2", 2)):
        status, out, _ = command(capsys, "--shard", shard)
        assert (status, f"{count} completed, 0 failed; {count} run now, 0 al" in out) == (0, True)


def test_a_dry_run_counts_what_would_run_and_writes_nothing(project, capsys):
    def forecast(*arguments):
        files = {path: path.stat().st_mtime_ns for path in Path().rglob("*")}
        status, out, _ = command(capsys, "--dry-run", *arguments)
        assert {path: path.stat().st_mtime_ns for path in Path().rglob("*")} == files
        assert (status, "experiment: e.py:build" in out) == (0, True)
        return [int(line.rpartition(" ")[2]) for line in out.splitlines()[-3:]]

    run = project(TRAINING, GRID + "\nparams: {every: null}")
    assert forecast("epochs=2,3") == [10, 0, 2]
    run("epochs=2", "x=0.3,0.5")
    assert forecast("epochs=2,3") == [10, 2, 2]
    assert forecast("epochs=2", "x=0.3,0.5") == [2, 2, 0]
    assert forecast("epochs=2", "--shard", "1/2") == [2, 1, 1]
    assert forecast("epochs=2", "--rerun") == [5, 0, 1]


def test_the_progress_line_says_when_it_compiles_and_shows_the_best_record(project, capsys):
    project(TRAINING, "params: {x: 0.3}")
    _, _, progress = command(capsys)
    first = np.sin((np.sin(0.3) + 0.3) * 0.3) + 0.3
    assert progress.splitlines()[1:4] == [
        "trials 0/1 compiling",
        "trials 0/1",
        f"trials 0/1 epochs at pass 2, best loss {first:.4g}",
    ]
