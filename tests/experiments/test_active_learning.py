import subprocess
import time

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxplan as jp
from experiments import active_learning
from experiments.simulator import true_yield


def jobs(log):
    return log.read_text().splitlines() if log.exists() else []


def test_a_killed_campaign_resumes_and_finds_the_peak_once_approved(
    jaxplan, configs, run, tmp_path
):
    log, store = tmp_path / "jobs.log", tmp_path / "store"
    overrides = [f"log={log}", "seconds=0.2"]
    command = [*jaxplan, "run", configs / "active_learning.yaml", *overrides, "--out", store]
    with subprocess.Popen(command) as process:
        while len(jobs(log)) < 5 and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    before = jobs(log)

    (trial,) = run("active_learning", *overrides)
    assert trial.status == "suspended"
    subprocess.run([*jaxplan, "answer", store, trial.id, "true"], check=True)
    best = jp.load(store)[0].output("best")

    # Only the job in flight at the kill may run twice, and then under the same id.
    assert 5 <= len(before) < len(set(jobs(log))) == best["runs"]
    assert len(jobs(log)) <= best["runs"] + 1
    settings = np.linspace(0, 1, 10_001)
    yields = np.vectorize(true_yield)(settings)
    assert_allclose(
        [best["setting"], best["yield"]], [settings[yields.argmax()], yields.max()], atol=1e-3
    )


@pytest.mark.usefixtures("x64")
def test_an_unclear_answer_is_asked_again_and_a_refusal_keeps_the_best_run(tmp_path):
    program, answers = jp.compile(active_learning.build(seconds=0)), {}
    for answer in ("perhaps", False):
        (question,) = program.run({}, store=tmp_path, answers=answers).pending
        answers = {question.id: answer}
    best = jax.device_get(program.run({}, store=tmp_path, answers=answers).outputs["best"])
    assert best["setting"] in active_learning.GRID
    assert best["yield"] == true_yield(best["setting"])
