import re
from pathlib import Path

from numpy.testing import assert_allclose


def assert_certified(results, count):
    assert len(results) == count
    for trial in results:
        text = Path(trial.params["series"]["path"]).read_text()
        mean, std = (float(re.search(rf"\b{name}:(.*)", text)[1]) for name in ("ybar", "s"))
        assert_allclose(trial.output("mean"), mean, rtol=1e-13, err_msg=str(trial.params))
        assert_allclose(trial.output("std"), std, rtol=1e-8, err_msg=str(trial.params))


def test_the_default_series_has_its_exact_moments_at_every_chunk_size(run):
    table = run("moments").table()
    assert table["count"].tolist() == [41] * 4
    assert_allclose(table["mean"], 1e9, rtol=1e-15)
    assert_allclose(table["std"] ** 2, 41 * 42 / 12 / 16, rtol=1e-14)


def test_the_hardest_series_matches_its_certified_values(run, reference_data):
    path = reference_data / "nist_univariate" / "NumAcc4.dat"
    assert_certified(run("moments", f"series.path={path}", "chunk_size=1,64"), 2)


def test_all_nine_series_match_at_every_chunk_size(full, run, reference_data):
    assert_certified(run("moments", f"series.path={reference_data}/nist_univariate/*.dat"), 36)
