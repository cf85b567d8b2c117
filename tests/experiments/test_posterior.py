import json

import numpy as np
from numpy.testing import assert_allclose

from experiments.predator_prey import SYNTHETIC_THETA


def test_each_mean_is_within_3_percent_of_the_reference(run, reference_data):
    folder = reference_data / "lynx_hare"
    (trial,) = run("posterior", f"data.file={folder}/hudson-bay-lynx-hare.csv")
    reference = json.loads((folder / "posteriordb_mean.json").read_text())["mean_value"]
    assert_allclose(trial.output("mean"), reference, rtol=0.03)
    assert trial.output("r_hat").max() < 1.02
    assert len(np.unique(trial.output("theta")[:, -1, 0])) == 4


def test_the_default_table_has_its_true_parameters_inside_the_posterior(full, run):
    (trial,) = run("posterior")
    error = trial.output("mean") - [*SYNTHETIC_THETA, 0.1, 0.1]
    assert (abs(error) < 3 * trial.output("std")).all()
    assert trial.output("r_hat").max() < 1.02
