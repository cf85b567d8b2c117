import json

from numpy.testing import assert_allclose


def test_each_system_ends_at_its_published_state(run, reference_data):
    published = json.loads((reference_data / "ode_references.json").read_text())
    ends = {trial.params["system"]: trial.output("y1") for trial in run("orbits")}
    for orbit in ("pleiades", "arenstorf"):
        assert_allclose(ends[orbit], published[orbit]["y1"], rtol=0, atol=1e-6)
    assert_allclose(ends["robertson"], published["robertson"]["y1"], rtol=1e-6)
