import json
import subprocess
import sys

import numpy as np
import pytest

from jaxplan.cli import main

EXPERIMENT = """
import jax.numpy as jnp
import jaxplan as jp

def build():
    print("building")
    g = jp.Graph()
    x = g.branch(g.input("arm", default=0), {"only": lambda x: x}, g.input("opt").x)
    loop = g.loop(lambda x: jp.Next(x, until=x > 2), x, max_iterations=1, id="wait")
    g.output(root=g.call(jnp.sqrt, x), pair=(x, loop.iterations), big=x + jnp.zeros(20_000))
    return g
"""
CONFIG = """\
experiment: e.py:build
sweep:
  grid: {opt.x: [9.0, -1.0, 4.0]}
  objective: {minimize: root}
"""


@pytest.fixture
def jaxplan(tmp_path, monkeypatch, capsys):
    (tmp_path / "e.py").write_text(EXPERIMENT)
    (tmp_path / "c.yaml").write_text(CONFIG)
    monkeypatch.chdir(tmp_path)

    def jaxplan(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(arguments)
        return stop.value.code, *capsys.readouterr()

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

    status, out, _ = jaxplan("results", "runs/c", "--format", "json")
    row = json.loads(out, parse_constant=pytest.fail)[1]
    assert (np.load(row["outputs"].pop("big")) == -1).all()
    assert row == {
        "id": row["id"],
        "params": {"opt": {"x": -1.0}},
        "seed": 0,
        "status": "completed",
        "outputs": {"root": None, "pair": [-1.0, 1]},
        "error": None,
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
    ],
)
def test_bad_input_gives_status_2_and_no_traceback(jaxplan, arguments, message):
    status, out, err = jaxplan(*arguments)
    assert (status, out) == (2, "")
    assert message in err
    assert "Traceback" not in err


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "jaxplan", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "results" in done.stdout
    assert "typer" in imported
    assert "jax" not in imported
