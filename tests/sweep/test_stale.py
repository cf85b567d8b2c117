"""Edits that a hash of the code cannot see, each of which has to run a trial again."""

import importlib
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxplan as jp
from jaxplan.sweep.api import run_sweep
from jaxplan.sweep.config.read import read_config
from jaxplan.sweep.run.answers import keep_answer
from jaxplan.sweep.run.examine import examples
from jaxplan.sweep.run.recorder import SweepListener

HEAD = "import importlib, os, pathlib\nimport jax, jax.numpy as jnp, numpy as np, jaxplan as jp\n"
CALLED = """
def kernel(x):
    return x * ({factor})

def host(x):
    with open("calls", "a") as log:
        log.write(".")
    return np.float32(kernel(x))

def build(name="k.txt"):
    g = jp.Graph()
    g.output(y=g.call({how}, g.input("x", default=1.0)))
    return g
"""
WAYS = {
    "pure": "kernel",
    "host": "jp.kernel(host=True)(host)",
    "cached": "jp.kernel(host=True, cache=True)(host)",
    "callback": "lambda x: jax.pure_callback(host, x, x, vmap_method='sequential')",
    "after an effect": "kernel, g.call(jp.kernel(host=True)(lambda x: x), 1.0) * 1) * g.call(abs",
}
SOURCES = {
    "variable": "float(os.environ['GAIN'])",
    "file": "float((pathlib.Path(__file__).parent / '.'.join(['k', 'txt'])).read_text())",
    "module": "importlib.import_module('gain').K",
}


def outputs(results):
    return [trial.output("y").item() for trial in results]


class Counting(SweepListener):
    def trials(self, done, total):
        self.total = total


def count_run():
    run_sweep(read_config("c.yaml"), "out", progress := Counting())
    return progress.total


@pytest.mark.parametrize("how", WAYS)
@pytest.mark.parametrize("source", SOURCES)
def test_a_trial_runs_again_when_what_it_read_changes(project, monkeypatch, source, how):
    run = project(HEAD + CALLED.format(factor=SOURCES[source], how=WAYS[how]))
    for factor in 2.0, 3.0:
        monkeypatch.setenv("GAIN", f"{factor:.9f}")
        Path("k.txt").write_text(str(factor))
        Path("gain.py").write_text(f"K = {factor}")
        assert outputs(run()) == [factor]
    Path("gain.py").write_text("# A comment.\nK = 3.0")
    Path("e.py").write_text("# A comment.\n" + Path("e.py").read_text())
    assert count_run() == 0
    assert b"3.000000000" not in Path("out/store.sqlite").read_bytes()


def test_a_schedulers_variable_reruns_nothing_and_rerun_runs_everything(project, monkeypatch):
    project(HEAD + CALLED.format(factor="len(os.getenv('SLURM_JOB_ID'))", how=WAYS["cached"]))
    for job in "1", "22":
        monkeypatch.setenv("SLURM_JOB_ID", job)
        assert outputs(jp.run_config("c.yaml", out="out")) == [1]
    assert outputs(jp.run_config("c.yaml", out="out", rerun=True)) == [2]
    assert (count_run(), Path("calls").read_text()) == (0, "..")


def test_a_file_that_a_text_parameter_names_counts_even_if_python_never_opens_it(project):
    experiment = f"""{HEAD}
def build():
    g = jp.Graph()
    g.output(y=g.call(jp.kernel(host=True)(os.path.getsize), g.input("name")))
    return g
"""
    run = project(experiment, "params: {name: data.bin}")
    for size in 1, 2:
        Path("data.bin").write_bytes(bytes(size))
        assert outputs(run()) == [size]


def test_a_package_from_no_index_counts_by_its_source(project, tmp_path, monkeypatch):
    site = tmp_path / "env" / "site-packages"
    (info := site / "own_model-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: own_model\nVersion: 1.0\n")
    (info / "direct_url.json").write_text('{"url": "file:///own_model", "dir_info": {}}')
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    experiment = CALLED.format(factor="own_model.gain()", how=WAYS["host"])
    run = project(f"{HEAD}import own_model\n{experiment}")
    for source, factor in ("2", 2), ("3", 3), ("3 # A comment.", 3):
        (site / "own_model.py").write_text(f"def gain(): return {source}")
        importlib.invalidate_caches()
        assert outputs(run()) == [factor]
    del sys.modules["own_model"]
    assert Path("calls").read_text() == ".."


def test_a_file_under_a_linked_subfolder_of_a_path_counts(project, tmp_path):
    for name in "data", "elsewhere":
        (tmp_path / name).mkdir()
    (tmp_path / "data" / "link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere" / "back").symlink_to(tmp_path / "data")
    run = project(HEAD + CALLED.format(factor=1, how="kernel"), "params: {name: {path: data}}")
    ids = set()
    for text in "ab":
        (tmp_path / "elsewhere" / "k").write_text(text)
        ids.add(run()[0].id)
    assert len(ids) == 2


def test_trials_of_an_array_that_is_saved_again_while_they_run_are_not_stored(project):
    project(HEAD + CALLED.format(factor=1, how="jnp.sum"), "params: {x: {file: x.npy}}")
    np.save("x.npy", np.ones(4, np.float32))

    class Saving(SweepListener):
        def trials(self, done, total):
            np.save("x.npy", np.full(4, 2, np.float32))

    [trial] = run_sweep(read_config("c.yaml"), "out", Saving())
    assert (trial.status, "x.npy was saved again" in trial.error) == ("failed", True)
    np.save("x.npy", np.ones(4, np.float32))
    assert outputs(jp.run_config("c.yaml", out="out")) == [4]


def test_mappings_in_another_order_are_other_trials(project):
    experiment = f"""{HEAD}
def build(steps):
    g, x = jp.Graph(), 1
    for name, k in steps.items():
        x = x + k if name == "shift" else x * k
    g.output(y=g.call(jnp.abs, x))
    return g
"""
    config = "sweep: {grid: {steps: [{shift: 1, scale: 10}, {scale: 10, shift: 1}]}}"
    assert outputs(project(experiment, config)()) == [20, 11]


SETTINGS = """
    (jax.default_matmul_precision.value == "highest") + 2 * (not jax.threefry_partitionable.value)
"""


@pytest.mark.parametrize("how", ["pure", "after an effect"])
def test_jaxs_settings_are_in_the_id_and_in_what_runs(project, how):
    run = project(HEAD + CALLED.format(factor=SETTINGS, how=WAYS[how]))
    assert outputs(run()) == [0]
    with jax.default_matmul_precision("highest"), jax.threefry_partitionable(False):
        assert outputs(run()) == [3]


def test_each_random_draw_has_its_own_noise_unless_a_seed_is_given(project):
    experiment = f"""{HEAD}
def build(noisy=True):
    g = jp.Graph()
    x = g.input("x")
    g.output(y=g.call(jax.random.key_data, g.key())[1] if noisy else x)
    return g
"""
    run = project(experiment, "sweep: {random: {samples: 4, space: {x: {uniform: [0, 1]}}}}")
    assert len(set(outputs(run()))) == 4

    def seeds(*overrides):
        with examples(read_config("c.yaml", overrides)) as [example]:
            return example.group.seeds.tolist()

    assert seeds("sweep.random.samples=5") == [0, 1, 2, 3, 4]
    assert set(seeds("sweep.random.seed=1")).isdisjoint(seeds())
    assert seeds("sweep.seeds=1") == seeds("seed=0") == seeds("noisy=false") == [0] * 4


def test_suspended_trials_of_the_first_release_resume_and_repeat_no_effect(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "lab"))
    ids = [trial.id for trial in jp.load("out")]
    for id in ids:
        keep_answer(Path("out"), id, 9.0)
    for _ in range(2):
        results = jp.run_config("c.yaml", out="out")
        assert [trial.id for trial in results] == ids
        assert outputs(results) == pytest.approx([trial.params["x"] for trial in results])
    assert not Path("effects").exists()

    Path("e.py").write_text(Path("e.py").read_text().replace("3.0", "1.0"))
    assert {trial.status for trial in jp.run_config("c.yaml", out="out")} == {"suspended"}


def test_outputs_outlive_a_file_that_they_were_made_from(project):
    run = project(HEAD + CALLED.format(factor=SOURCES["file"], how=WAYS["host"]))
    for factor in 2.0, 3.0:
        Path("k.txt").write_text(str(factor))
        run()
    Path("k.txt").unlink()
    assert [trial.status for trial in run()] == ["failed"]
    *earlier, _ = jp.load("out", all_runs=True)
    assert outputs(earlier) == [2, 3]
    assert {trial.unranked for trial in earlier} == {"made by older code or data"}
