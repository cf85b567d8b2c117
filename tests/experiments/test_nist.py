import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose

import jaxplan as jp


def assert_certified(results, count):
    assert len(results) == count
    for trial in results:
        path = Path(trial.params["problem"]["path"])
        table = np.loadtxt(re.findall(r"^ *b\d+ *=(.*)", path.read_text(), re.MULTILINE))
        assert trial.output("status") == jp.Status.DONE, trial.params
        assert_allclose(trial.output("theta"), table[:, 2], rtol=1e-6, err_msg=str(trial.params))


def test_the_default_file_gives_back_its_parameters_from_both_starts(run):
    results = run("nist")
    assert [trial.params["start"] for trial in results] == [1, 2]
    assert_allclose([trial.output("theta") for trial in results], [[2.5, 0.4, 1.5, 0.75]] * 2, 1e-8)


def test_hard_problems_reach_six_certified_digits(run, reference_data, tmp_path):
    for name in ("BoxBOD", "MGH10"):
        shutil.copy(reference_data / "nist_nonlinear" / f"{name}.dat", tmp_path)
    assert_certified(run("nist", f"problem.path={tmp_path}/*.dat"), 4)


def test_all_54_fits_reach_six_certified_digits(full, jaxplan, configs, reference_data, tmp_path):
    files = f"problem.path={reference_data}/nist_nonlinear/*.dat"
    subprocess.run([*jaxplan, "run", configs / "nist.yaml", files, "--out", tmp_path], check=True)
    assert_certified(jp.load(tmp_path), 54)
