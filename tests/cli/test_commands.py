import csv
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import jaxplan as jp
from jaxplan.cli import main

EXPERIMENT = """
import time
import jax, jax.numpy as jnp
import jaxplan as jp

def build():
    print("building")
    g = jp.Graph()
    x = g.branch(g.input("arm", default=0), {"only": lambda x: x}, g.input("opt").x)
    loop = g.loop(lambda x: jp.Next(x, until=x > 2), x, max_iterations=1, id="wait")
    g.output(root=g.call(jnp.sqrt, x), pair=(x, loop.status), big=x + jnp.zeros(20_000))
    return g

def labelled(label):
    g = jp.Graph()
    g.call(jnp.cos, x := g.input("x"), id="unused")
    g.output(**{"=y": g.call(jnp.log, x), "z": -x})
    return g

def wrong(slope=1.0):
    same = jax.custom_jvp(lambda x: x)
    same.defjvp(lambda x, dx: (x[0], slope * dx[0]))
    g = jp.Graph()
    g.output(y=g.call(same, g.input("x"), id="same"))
    return g

def kink():
    g = jp.Graph()
    g.output(y=g.call(jnp.abs, g.input("x")))
    return g

def asks():
    def step(x):
        return x * (yield jp.Suspend("factor?")) + (yield jp.Suspend("offset?"))

    g = jp.Graph()
    g.output(y=g.step(step, g.input("x")))
    return g

def loops(effect=False):
    def halve(x, id):
        return g.loop(lambda x: jp.Next(x / 2, until=x < 1), x, max_iterations=9, id=id).carry

    def refuse(x):
        raise AssertionError("a plan runs nothing")

    g = jp.Graph()
    y = halve(g.input("x"), "early")
    if effect:
        y = g.loop(lambda y: g.call(jp.kernel(host=True)(refuse), y), y, max_iterations=2, id="io")
        y = halve(y.carry, "late")
    g.output(y=y)
    return g

def mismatched():
    g = jp.Graph()
    g.output(y=g.loop(lambda x: g.call(jnp.append, x, 1), g.input("x"), max_iterations=2).carry)
    return g

def waits():
    def nap():
        print("napping", flush=True)
        time.sleep(600)

    g = jp.Graph()
    g.output(y=g.call(jp.kernel(host=True)(nap)))
    return g
"""
COMMAND = [sys.executable, "-m", "jaxplan"]
CONFIG = """\
experiment: e.py:build
sweep:
  grid: {opt.x: [9.0, -1.0, 4.0]}
  objective: {minimize: root}
"""


@pytest.fixture
def jaxplan(tmp_path, monkeypatch, capsysbinary):
    (tmp_path / "e.py").write_text(EXPERIMENT)
    (tmp_path / "c.yaml").write_text(CONFIG)
    (tmp_path / "x.yaml").write_text("params: {x: 2.0}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("MPLCONFIGDIR", str(tmp_path / "matplotlib"))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)

    def jaxplan(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(arguments)
        streams = capsysbinary.readouterr()
        return stop.value.code, *(data.decode(errors="surrogateescape") for data in streams)

    return jaxplan


def test_a_run_shows_the_best_trials_and_results_are_valid_json(jaxplan):
    status, out, err = jaxplan("run", "c.yaml")
    assert status == 0
    assert [line.split()[1:3] for line in out.splitlines()[1:5]] == [
        ["opt.x", "root"],
        ["4", "2"],
        ["9", "3"],
        ["-1", "nan"],
    ]
    for expected in ("building", "trials 3/3", "loop 'wait' reached its cap in 1 of 3 trials"):
        assert expected in err
    assert "0 run now, 3 already stored" in jaxplan("run", "c.yaml")[1]
    assert "3 run now" in jaxplan("run", "c.yaml", "--rerun")[1]

    status, out, _ = jaxplan("results", "runs/c", "--format", "json")
    row = json.loads(out, parse_constant=pytest.fail)[1]
    assert (np.load(row["outputs"].pop("big")) == -1).all()
    assert row == {
        "id": row["id"],
        "params": {"opt": {"x": -1.0}},
        "seed": 0,
        "status": "completed",
        "outputs": {"root": None, "pair": [-1.0, jp.Status.CAPPED]},
        "error": None,
        "unranked": "loop 'wait' is unfinished (capped or failed); objective 'root' is nan",
        "run": 3,
        "code": jp.load("runs/c")[0].code,
    }


def test_a_failed_trial_gives_status_1(jaxplan):
    status, out, err = jaxplan("run", "c.yaml", "--out", "o", "opt.x=4.0", "arm=0,1")
    assert (status, "1 completed, 1 failed" in out) == (1, True)
    assert "arm=1" in err
    rows = json.loads(jaxplan("results", "o")[1])
    assert [row["status"] for row in rows] == ["completed", "failed"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "c.yml"], "Did you mean 'c.yaml'"),
        (["run", "c.yaml", "amr=1"], "Did you mean 'arm'"),
        (["run", "c.yaml", "--out", "e.py"], "cannot use the store"),
        (["results", "nowhere"], "there is no store"),
        (["report", "nowhere"], "there is no store"),
        (["answer", "nowhere", "a", "1"], "there is no store"),
        (["init", "e.py"], "cannot write to e.py"),
        (["plan", "x.yaml", "experiment=e.py:asks", "--format", "hlo"], "cannot transform"),
        (["gradcheck", "x.yaml", "experiment=e.py:wrong", "--wrt", "xx"], "Did you mean 'x'"),
    ],
)
def test_bad_input_gives_status_2_and_no_traceback(jaxplan, arguments, message):
    status, out, err = jaxplan(*arguments)
    assert (status, out) == (2, "")
    assert message in err
    assert "Traceback" not in err
    assert not Path("nowhere").exists()


@pytest.mark.parametrize("command", ["run", "plan"])
def test_an_unknown_backend_gives_status_2_before_any_work(jaxplan, monkeypatch, command):
    monkeypatch.setenv("JAXPLAN_BACKEND", "llvm")
    status, out, err = jaxplan(command, "c.yaml")
    assert (status, out) == (2, "")
    assert "JAXPLAN_BACKEND was given 'llvm'" in err
    assert "building" not in err
    assert not Path("runs").exists()


def test_tables_keep_numbers_as_numbers_and_text_as_text(jaxplan):
    run = "run", "x.yaml", "experiment=e.py:labelled", "--out", "o"
    jaxplan(*run, "label=-2", "x=0.0,-1.0")
    jaxplan(*run, "label=' =1+1'", "x=0.0")
    jaxplan(*run, "~x", "label=-2", "x=0.0")
    assert len(json.loads(jaxplan("results", "o")[1])) == 1

    text = jaxplan("results", "o", "--all", "--format", "csv")[1]
    assert [[row[i] for i in (1, 2, 7, 8)] for row in csv.reader(io.StringIO(text))] == [
        ["x", "label", "'=y", "z"],
        ["0.0", "-2", "-1e999", "-0.0"],
        ["-1.0", "-2", "", "1.0"],
        ["0.0", "' =1+1", "-1e999", "-0.0"],
    ]
    assert pd.read_csv(io.StringIO(text))["'=y"][0] == -np.inf
    data = jaxplan("results", "o", "--all", "--format", "parquet")[1]
    table = pd.read_parquet(io.BytesIO(data.encode(errors="surrogateescape")))
    assert list(table["label"]) == ["-2", "-2", " =1+1"]
    np.testing.assert_array_equal(table["=y"], [-np.inf, np.nan, -np.inf])


def test_a_plan_comes_in_every_format_with_diagnostics_kept_out_of_the_way(jaxplan):
    def plan(format):
        arguments = "x.yaml", "experiment=e.py:labelled", "label=a", "--format", format
        status, out, err = jaxplan("plan", *arguments)
        assert (status, "needs node 'unused'" in (out if format == "text" else err)) == (0, True)
        return out

    assert plan("text").startswith(str(jp.plan.ExecutionPlan.from_json(plan("json"))))
    assert ElementTree.fromstring(plan("svg")).tag.endswith("svg")
    assert plan("mermaid").startswith("flowchart")
    assert plan("dot").startswith("digraph")
    assert "stablehlo.log" in plan("hlo")


def loops_in_plan(jaxplan, *arguments):
    """The lines that follow the plan."""
    status, out, _ = jaxplan("plan", "x.yaml", "experiment=e.py:loops", *arguments)
    assert status == 0
    return out.rpartition("\n\n")[2].splitlines()


def test_a_plan_tells_each_loops_backend_as_the_sweep_would_run_it(jaxplan):
    with jp.backend("auto"):
        [_, alone], [_, batched] = (loops_in_plan(jaxplan, x) for x in ("x=5.0", "x=5.0,6.0"))
    assert alone.split()[:2] == batched.split()[:2] == ["early", "native"]
    assert ("lane" in alone, "lane" in batched) == (False, True)
    with jp.backend("xla"):
        assert loops_in_plan(jaxplan, "x=5.0,6.0")[1].split()[:2] == ["early", "xla"]
    for format in ("json", "mermaid", "dot", "svg"):
        assert "native" not in "".join(loops_in_plan(jaxplan, "x=5.0", "--format", format))


def test_a_plan_with_effects_explains_the_loops_that_it_can_and_runs_nothing(jaxplan):
    with jp.backend("auto"):
        _, early, io, late, _ = loops_in_plan(jaxplan, "x=5.0", "effect=true")
    assert early.split()[:2] == ["early", "native"]
    assert "'io' holds an effect" in io
    assert "'late' gets its backend during the run" in late


def test_a_graph_that_cannot_be_traced_still_has_a_plan(jaxplan):
    status, out, _ = jaxplan("plan", "x.yaml", "experiment=e.py:mismatched")
    assert (status, "Loop(" in out) == (0, True)
    assert "The loops cannot be explained: LoopError" in out


def test_gradcheck_checks_each_graph_and_names_the_wrong_node(jaxplan):
    check = "gradcheck", "x.yaml", "experiment=e.py:wrong"
    assert jaxplan(*check)[0] == 0
    status, out, _ = jaxplan(*check, "slope=1.0,1.01")
    assert (status, ": pass" in out, "fail at node 'same'" in out) == (1, True, True)
    status, out, _ = jaxplan("gradcheck", "x.yaml", "experiment=e.py:kink", "x=0.0")
    assert (status, "inconclusive" in out) == (1, True)


def test_an_answer_lets_its_trial_go_on_from_any_folder(jaxplan, tmp_path, monkeypatch):
    run = "run", "x.yaml", "experiment=e.py:asks", "x=2,3", "--out", "o"
    status, out, err = jaxplan(*run)
    assert (status, "2 suspended" in out, "asks: factor?" in err) == (3, True, True)
    first, second = jp.load("o")
    monkeypatch.chdir("o")
    status, _, err = jaxplan("answer", ".", first.id[:8], "-5")
    assert (status, "offset?" in err) == (3, True)
    [offset] = jp.load(".")[0].pending
    assert jaxplan("answer", ".", offset.id, "0.5")[0] == 0
    assert jaxplan("answer", ".", offset.id, "7")[0] == 0
    assert jaxplan("answer", ".", first.id, "7")[0] == 0
    assert jaxplan("answer", ".", "nobody", "7")[0] == 2
    rows = json.loads(jaxplan("results", ".")[1])
    assert [(row["status"], row["outputs"]) for row in rows] == [
        ("completed", {"y": -9.5}),
        ("suspended", {}),
    ]
    (tmp_path / "x.yaml").unlink()
    status, _, err = jaxplan("answer", ".", second.id, "1")
    assert (status, "The answer is kept" in err) == (0, True)


def test_the_starter_runs_as_it_is_and_fills_the_compile_cache(jaxplan, tmp_path):
    assert jaxplan("init", "new")[0] == 0
    assert jaxplan("init", "new")[0] == 2
    subprocess.run([*COMMAND, "run", "new/config.yaml"], check=True, timeout=300)
    np.testing.assert_allclose(jp.load("runs/config").best().output("theta"), [2, 0.5], rtol=0.02)
    assert any((tmp_path / "cache/jaxplan/xla").iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="It cannot catch SIGTERM.")
def test_sigterm_ends_a_run_promptly_and_the_users_own_cache_is_respected(jaxplan, tmp_path):
    command = [*COMMAND, "run", "x.yaml", "experiment=e.py:waits", "~x"]
    own = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "own")}
    with subprocess.Popen(command, env=own, stderr=subprocess.PIPE, text=True) as job:
        assert any("napping" in line for line in job.stderr)
        job.terminate()
        assert job.wait(60) == 128 + signal.SIGTERM
    assert not (tmp_path / "cache").exists()


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "jaxplan", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "results" in done.stdout
    assert "typer" in imported
    assert "jax" not in imported


def test_a_name_that_the_output_cannot_hold_is_escaped(jaxplan, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(out := io.BytesIO(), "ascii"))
    assert jaxplan("run", "x.yaml", "experiment=e.py:labelled", "label=Δt,a", "x=1.0")[0] == 0
    sys.stdout.flush()
    assert rb"\u0394t" in out.getvalue()
