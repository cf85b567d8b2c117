import importlib
import math
import pickle
import subprocess
import sys
import threading
from contextlib import nullcontext

import equinox as eqx
import jax
import numpy as np
import pytest

import jaxplan as jp
from jaxplan.core.threads.cores import BUDGET
from jaxplan.sweep.run import lanes, machine
from jaxplan.sweep.trials.experiment import imported
from jaxplan.sweep.trials.groups import build_graph

EXPERIMENT = """
import equinox as eqx, jax, jax.numpy as jnp
import jaxplan as jp
from helper import scale

def build(power=1):
    if power < 0:
        raise ValueError("negative power")
    g = jp.Graph()
    x, data = g.input("x", shape=()), g.input("data", default=0.0)
    noise = g.call(jax.random.uniform, g.key(id="noise"))
    y = g.call(scale, x) ** power + g.call(jnp.sum, data)
    g.output(y=y, noise=noise, loss=g.call(jnp.sqrt, x) + noise)
    return g

def faulty():
    g = jp.Graph()
    arm = g.branch(g.input("arm", shape=()), {"a": lambda x: x, "b": lambda x: x + 9}, 0.0)
    loop = g.loop(
        lambda x: jp.Next(x + 1, until=x > 5), arm, max_iterations=2, on_cap="warn", id="climb"
    )
    g.output(y=loop.carry)
    return g

def named(file):
    g = jp.Graph()
    g.output(y=g.call(jnp.abs, float(file.stem)))
    return g

def halves(host=False):
    g = jp.Graph()
    halve = jp.kernel(host=host)(lambda x, count: (x / 2, count + 1))
    start = g.input("x", shape=()), g.input("count", shape=())
    y, count = g.loop(lambda state: g.call(halve, *state), start, max_iterations=2).carry.unpack(2)
    g.output(y=y, count=count)
    return g

def hungry():
    g = jp.Graph()
    g.output(y=g.call(lambda x: jnp.sort(x * jnp.arange(1000.0))[1], g.input("x")))
    return g

def network():
    g = jp.Graph()
    g.output(net=g.call(lambda key: eqx.nn.MLP(1, 1, 2, 1, key=key), g.key(id="k")))
    return g
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the experiment. `run.batches` and `run.lanes` record the last run's work."""
    (tmp_path / "e.py").write_text(EXPERIMENT)
    (tmp_path / "helper.py").write_text("def scale(x): return 2 * x")
    (tmp_path / "c.yaml").write_text("experiment: e.py:build")
    monkeypatch.chdir(tmp_path)

    def noted(graph, shared, stacked, make=lanes.Lanes.stacked):
        run.batches.append((sorted(shared), sorted(stacked)))
        run.widths += [len(x) for x in jax.tree.leaves(stacked)[:1]]
        return make(graph, shared, stacked)

    class Counted(lanes.Batch):
        def __call__(self, stacked, drive):
            if len(stacked.get("x", ())) > run.most:
                raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")
            if 13 in stacked.get("x", ()):
                raise RuntimeError("unlucky")
            run.lanes.update(np.asarray(stacked.get("x", [])).tolist())
            return super().__call__(stacked, drive)

    def run(*overrides):
        run.batches, run.widths, run.lanes = [], [], set()
        return jp.run_config("c.yaml", overrides, out="out")

    run.most = math.inf
    monkeypatch.setattr(lanes, "Batch", Counted)
    monkeypatch.setattr(lanes.Lanes, "stacked", noted)
    monkeypatch.setattr(BUDGET, "cores", 2)
    return run


def values(results, name="y"):
    return [trial.output(name).item() for trial in results]


def test_trials_that_differ_in_inputs_and_seed_share_one_compile(run):
    results = run("x=1,0.5,3", "data=[1,2]", "sweep.seeds=7", "sweep.lanes=4")
    assert run.batches == [(["data"], ["seed", "x"])]
    assert values(results) == [2 * x + 3 for x in (1, 0.5, 3) for _ in range(7)]
    g = jp.Graph()
    g.output(noise=g.call(jax.random.uniform, g.key(id="noise")))
    noise = [jp.Executor().execute(g, {"seed": seed})["noise"].item() for seed in range(7)]
    assert values(results, "noise") == 3 * noise
    assert values(jp.load("out")) == values(results) == list(results.table()["y"])


def test_build_arguments_and_shapes_split_trials_into_groups(run):
    assert values(run("x=3.0", "power=1,2", "data=[1],[1,2]")) == [7, 9, 37, 39]
    assert len(run.batches) == 4


def test_float64_reaches_the_threads_and_is_part_of_a_trial(run):
    tiny = f"x={1 + 2**-30},2.0"
    assert values(run(tiny)) == [2, 4]
    assert values(run(tiny, "precision=float64")) == [2 + 2**-29, 4]
    assert not jax.config.jax_enable_x64


def test_a_rerun_does_only_what_is_missing(run, tmp_path):
    first = run("x=1.0,2.0")
    (tmp_path / "helper.py").write_text("# A comment.\ndef scale(x):\n    return 2 * x")
    assert [trial.id for trial in run("x=1.0,2.0")] == [trial.id for trial in first]
    assert run.batches == []
    assert values(run("x=2.0,3.0,4.0")) == [4, 6, 8]
    assert run.lanes == {3, 4}


def test_an_edit_to_a_helper_or_a_file_reruns(run, tmp_path):
    (tmp_path / "t.csv").write_text("a\n1")
    assert values(run("x=1.0", "data.file=t.csv")) == [3]
    (tmp_path / "helper.py").write_text("def scale(x): return 3 * x")
    assert values(run("x=1.0", "data.file=t.csv")) == [4]
    (tmp_path / "t.csv").write_text("a\n2")
    assert values(run("x=1.0", "data.file=t.csv")) == [5]


@pytest.mark.parametrize("folder", [".", "elsewhere"])
def test_a_helper_that_is_already_imported_is_read_again(run, tmp_path, monkeypatch, folder):
    (tmp_path / "elsewhere").mkdir()
    helper = (tmp_path / "helper.py").rename(tmp_path / folder / "helper.py")
    monkeypatch.syspath_prepend(helper.parent)
    monkeypatch.setitem(sys.modules, "helper", None)  # So that it is removed afterwards.
    del sys.modules["helper"]
    callers = importlib.import_module("helper") if folder == "." else None
    assert values(run("x=1.0")) == [2]
    helper.write_text("def scale(x): return 7 * x")
    assert values(run("x=1.0")) == [7]
    assert callers in (None, sys.modules["helper"])


@pytest.mark.parametrize("host", [False, True])
def test_an_integer_that_starts_a_loop_takes_the_type_that_the_body_gives_it(run, host):
    results = run("experiment=e.py:halves", f"host={host}", "x=1,2,3", "count=5")
    assert values(results) == [0.25, 0.5, 0.75]
    assert repr(values(results, "count")) == "[7, 7, 7]"


def test_files_that_differ_only_in_name_are_each_given_to_the_function(run, tmp_path):
    for name in ("1.dat", "2.dat"):
        (tmp_path / name).touch()
    assert values(run("experiment=e.py:named", "file.path=*.dat")) == [1, 2]


def test_an_experiment_that_turns_on_x64_is_told_that_the_config_decides(run, tmp_path, caplog):
    with (tmp_path / "helper.py").open("a") as helper:
        helper.write("\nimport jax; jax.config.update('jax_enable_x64', True)")
    try:
        assert run("x=1.0")[0].output("y").dtype == np.float32
    finally:
        jax.config.update("jax_enable_x64", False)
    assert "Add precision: float64" in caplog.text


def test_lanes_are_as_many_as_fit_in_memory(run, monkeypatch):
    monkeypatch.setattr(machine, "batch_bytes", lambda: 10_000)
    results = run("experiment=e.py:hungry", "x=range(20.0,60)")
    assert values(results) == list(range(20, 60))
    assert run.widths[0] > 2 >= run.widths[-1]  # A lane sorts 4,000 bytes.


def test_a_device_that_runs_out_of_memory_gets_fewer_lanes(run):
    run.most = 2
    assert values(run("x=range(20.0,36)")) == list(range(40, 72, 2))


def test_jobs_that_run_side_by_side_cost_alike_and_survive_pickling(run, monkeypatch):
    class Cluster:
        slots, accelerators = 3, 0

        def run(self, jobs, link):
            worker = None
            for job in map(pickle.loads, map(pickle.dumps, jobs)):
                costs.append(job.lanes["x"].sum())
                with imported(job.spec.source) as build:
                    graph = build_graph(job.spec.source, build, job.spec.arguments)
                    worker = worker or lanes.Worker(job.spec, jp.compile(graph).compiled)
                    yield worker.run(job, link, threading.Event())

    costs = []
    monkeypatch.setattr("jaxplan.sweep.run.driver._cluster", lambda address: nullcontext(Cluster()))
    assert values(run("x=range(20.0,1220)", "power=1")) == list(range(40, 2440, 2))
    for abreast in np.reshape(costs, (-1, Cluster.slots)):
        assert abreast.max() < 1.2 * abreast.min()


def test_provenance_names_the_commit_and_whether_it_was_changed(run, tmp_path):
    def git(*arguments):
        identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
        return subprocess.check_output(["git", *identity, *arguments], text=True).strip()

    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "Start", "--no-gpg-sign")
    found = run("x=1.0").provenance
    assert found["git"] == {"commit": git("rev-parse", "HEAD"), "dirty": False}
    assert (found["versions"]["jax"], found["precision"]) == (jax.__version__, "float32")
    (tmp_path / "c.yaml").write_text("experiment: e.py:build # changed")
    assert run("x=1.0").provenance["git"]["dirty"]


def test_a_faulty_lane_fails_alone_and_caps_are_reported(run):
    with pytest.warns(jp.LoopWarning, match="climb"):
        low, fault, high = run("experiment=e.py:faulty", "arm=0,2,1")
    assert (low.output("y"), low.capped, high.output("y"), high.capped) == (2, ("climb",), 10, ())
    assert (fault.status, fault.error.split(":")[0]) == ("failed", "BranchError")


def test_an_exception_in_a_batch_or_a_build_fails_only_its_trials(run):
    results = run("power=1,-1", "x=11.0,12.0,13.0,14.0")
    errors = [trial.error and trial.error.splitlines()[0] for trial in results]
    assert errors == [
        None,
        None,
        "RuntimeError: unlucky",
        None,
        *4 * ["ValueError: negative power"],
    ]


def test_the_best_trial_follows_the_objective_and_nan_is_last(run):
    sweep = "x=-1.0,0.0,0.01", "sweep.seeds=3"
    results = run(*sweep, "sweep.objective.minimize=loss")
    assert results.best().output("loss") == np.nanmin(values(results, "loss"))
    assert run(*sweep, "sweep.objective.maximize=loss").best().params == {"x": 0.01}
    with pytest.raises(jp.ConfigError, match="no objective"):
        run(*sweep).best()


def test_a_module_loads_back(run):
    trial = run("experiment=e.py:network", "sweep.seeds=2")[1]
    g = jp.Graph()
    g.output(key=g.key(id="k"))
    expected = eqx.nn.MLP(1, 1, 2, 1, key=jp.Executor().execute(g, {"seed": 1})["key"])
    net = trial.output("net", like=eqx.nn.MLP(1, 1, 2, 1, key=jax.random.key(9)))
    assert eqx.tree_equal(net, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], r"c.yaml:1: MissingInput: input 'x'.*\n  Add x"),
        (["x=[0]"], r"override .*input 'x' has shape \(1,\)"),
        (
            ["x=1", "powr=2"],
            "override 'powr=2': unknown parameter 'powr'.*\n  Did you mean 'power'",
        ),
        (["x=1", "sweep.objective.minimize=los"], "Did you mean 'loss'"),
        (["experiment=e.py:network", "sweep.objective.minimize=net"], "must be one real number"),
        (["x=1", "power=-1"], r"negative power\n  At .*e.py:8, in build"),
        (["experiment=e.py:biuld"], "Did you mean 'build'"),
        (["experiment=f.py:build"], "f.py' does not exist"),
        (["experiment=no_such.module:build"], "cannot import no_such.module"),
    ],
)
def test_a_mistake_is_reported_before_any_work(run, tmp_path, overrides, message):
    with pytest.raises(jp.ConfigError, match=message):
        run(*overrides)
    assert not (tmp_path / "out").exists()


def test_an_integer_for_an_input_whose_default_is_a_float_arrives_as_a_float(project):
    experiment = """
import jaxplan as jp

def build():
    g = jp.Graph()
    g.output(y=g.value_and_grad(lambda x: x * x, g.input("x", default=1.0))[1])
    return g
"""
    assert values(project(experiment, "params: {x: 2}")()) == [4]


@pytest.mark.parametrize("every", [None, 30])
def test_a_callback_is_called_once_for_each_pass_of_each_trial(project, capsys, every):
    experiment = """
import jax
import jaxplan as jp

def noted(n):
    jax.debug.callback(lambda n: print("pass"), n)
    return n - 1

def build(every):
    g = jp.Graph()
    body = lambda n: jp.Next(g.call(noted, n), until=n <= 1)
    g.output(y=g.loop(body, g.input("n"), save_every=every).iterations)
    return g
"""
    results = project(experiment, "sweep: {grid: {n: [1, 80, 100]}, lanes: 2}")(
        f"every={every or 'null'}"
    )
    jax.effects_barrier()
    assert (
        sum(trial.output("y") for trial in results) == capsys.readouterr().out.count("pass") == 181
    )
