import json
import subprocess

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxplan as jp
from experiments import predator_prey


@pytest.fixture
def best_outputs(jaxplan, configs, tmp_path):
    def best_outputs(*overrides):
        config = configs / "predator_prey.yaml"
        subprocess.run([*jaxplan, "run", config, *overrides, "--out", tmp_path], check=True)
        trials = json.loads(
            subprocess.check_output([*jaxplan, "results", tmp_path, "--format", "json"])
        )
        assert [trial["status"] for trial in trials] == ["completed"] * 64
        assert len({tuple(trial["outputs"]["theta"]) for trial in trials}) == 64
        return min((trial["outputs"] for trial in trials), key=lambda outputs: outputs["loss"])

    return best_outputs


def test_the_hudson_bay_table_reaches_its_optimum(reference_data, best_outputs):
    table = reference_data / "lynx_hare" / "hudson-bay-lynx-hare.csv"
    best = best_outputs(f"data.file={table}")
    assert_allclose(best["loss"], 2.018661, atol=1e-6)
    assert_allclose(
        best["theta"], [0.540159, 0.0271654, 0.796386, 0.0236946, 34.6024, 5.84451], 1e-5
    )


def test_the_default_table_gives_back_its_parameters_to_within_its_noise(full, best_outputs):
    best = best_outputs()
    assert best["status"] == jp.Status.DONE
    assert_allclose(best["theta"], predator_prey.SYNTHETIC_THETA, rtol=0.15)


def test_the_default_table_is_what_the_experiment_generates(configs):
    table = np.loadtxt(configs / "predator_prey_synthetic.csv", delimiter=",", skiprows=2)
    assert_allclose(table, predator_prey.synthetic_table(), atol=0.006)


def test_rates_that_add_a_cycle_between_counts_are_rejected():
    slow, years = np.log(predator_prey.SYNTHETIC_THETA), np.array([0.0, 0, 1, 4])
    assert_allclose(predator_prey.unaliased(slow, years), slow, rtol=1e-6)
    assert np.isnan(predator_prey.unaliased(slow + np.log([11] * 4 + [1, 1]), years)).all()


def test_another_table_is_fitted_while_wild_starts_end_with_a_status(full, x64):
    theta = (1.1, 0.004, 0.4, 0.0002, 900.0, 120.0)
    years = np.delete(np.arange(1845, 1890), [3, 20, 21])
    newest_first = predator_prey.synthetic_table(theta, years, noise=0)[::-1]
    program = jp.compile(predator_prey.build())
    fits = jax.vmap(lambda seed, spread: program(data=newest_first, seed=seed, spread=spread))(
        np.arange(24), np.repeat([0.5, 30.0], [16, 8])
    )
    assert_allclose(fits["theta"][fits["loss"].argmin()], theta, rtol=1e-5)
    diverged = fits["loss"] == predator_prey.DIVERGED
    assert diverged.any()
    assert (fits["status"][diverged] == jp.Status.NAN).all()
    assert fits["iterations"][diverged].max() < fits["iterations"][:16].min()
