"""What makes a trial the same as a stored one."""

import subprocess
import sys

import jax
import pytest

import jaxplan as jp

HEAD = "import jax, jax.numpy as jnp, numpy as np, jaxplan as jp\n"


def outputs(results):
    return [trial.output("y").item() for trial in results]


@pytest.mark.parametrize("marks", ["", "host=True, cache=True"])
def test_an_edit_to_a_file_that_a_kernel_opens_gives_a_new_result(project, tmp_path, marks):
    experiment = f"""{HEAD}
def build(file):
    g = jp.Graph()
    g.output(y=g.call(jp.kernel({marks})(lambda x: x * float(file.read_text())), 2.0))
    return g
"""
    run = project(experiment, "params: {file: {path: p.dat}}")
    for number in 3.5, 4.5:
        (tmp_path / "p.dat").write_text(str(number))
        assert outputs(run()) == [2 * number]


def test_an_integer_that_its_axis_makes_a_float_is_another_trial(project):
    experiment = f"""{HEAD}
def build():
    g = jp.Graph()
    g.output(y=g.input("k", shape=()) ** 2)
    return g
"""
    run = project(experiment)
    assert outputs(run("k=65536")) == [0]  # As in JAX, int32 wraps round.
    assert outputs(run("k=0.5,65536")) == [0.25, 2**32]


SEEDED = f"""{HEAD}
def build(seed):
    g = jp.Graph()
    g.output(y=g.call(jnp.abs, 10.0 * seed), noise=g.call(jax.random.uniform, g.key()))
    return g
"""


def test_a_function_that_takes_a_seed_gets_each_trials(project):
    run = project(SEEDED, "seed: 4\nsweep: {seeds: 2}")
    assert outputs(run()) == [40, 50]
    assert outputs(run("params.seed=1")) == [10, 10]


def test_a_setting_of_jax_that_changes_results_makes_another_trial(project):
    run = project(SEEDED)
    before = next(iter(run())).id
    with jax.threefry_partitionable(False):
        assert next(iter(run())).id != before


def test_a_pydantic_model_counts_by_its_values_in_any_process():
    script = """
import pydantic
from jaxplan.core.identity import fingerprint

class Settings(pydantic.BaseModel):
    rate: float = 2.0

before = Settings

class Settings(pydantic.BaseModel):
    rate: float = 4.0

print(*map(fingerprint, (before(), before(rate=3.0), before, Settings)))
"""
    first, second = (subprocess.check_output([sys.executable, "-c", script]) for _ in range(2))
    assert first == second
    assert len(set(first.split())) == 4


def test_a_refused_objective_does_not_become_the_latest_run(project):
    run = project(
        SEEDED.replace("10.0 * seed", "np.ones(2)"), "sweep: {objective: {minimize: noise}}"
    )
    best = run().best().id
    with pytest.raises(jp.ConfigError, match="one real number"):
        run("sweep.objective.minimize=y")
    assert jp.load("out").best().id == best


@pytest.mark.parametrize(
    "sweep",
    [
        "grid: {o.k: [65536, 0.5]}",
        "zip: {m: [a, b], o.k: [65536, 0.5]}",
        "search: {samples: 6, batch: 1, space: {o.k: {choice: [65536, 0.5]}}}",
    ],
)
def test_an_axis_with_a_float_gives_floats_to_every_group_and_round(project, sweep):
    experiment = f"""{HEAD}
def build(m=None):
    g = jp.Graph()
    g.output(y=g.input("o")["k"] ** 2)
    return g
"""
    run = project(experiment, f"sweep:\n  objective: {{minimize: y}}\n  {sweep}")
    assert set(outputs(run())) == {0.25, 2**32}


def test_a_path_as_an_input_counts_by_name_and_is_read_once_for_all_that_share_it(
    project, tmp_path
):
    experiment = f"""{HEAD}
@jp.kernel(host=True, cache=True)
def read(file):
    with open("reads", "a") as log:
        log.write(".")
    return float(file.stem) * float(file.read_text())

def build():
    g = jp.Graph()
    settings = g.input("settings")
    g.output(y=g.call(read, settings["data"]) + settings["shift"])
    return g
"""
    for name in "3.dat", "4.dat":
        (tmp_path / name).write_text("2")
    run = project(experiment, "params: {settings: {data: {path: '*.dat'}}}")
    assert sorted(outputs(run("settings.shift=0,10", "sweep.lanes=1"))) == [6, 8, 16, 18]
    assert (tmp_path / "reads").read_text() == ".."
