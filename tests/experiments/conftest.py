import os
import sys
from pathlib import Path

import pytest

import jaxplan as jp


@pytest.fixture
def full():
    """For the full-size reproductions, which take minutes."""
    if os.environ.get("JAXPLAN_FULL") != "1":
        pytest.skip("JAXPLAN_FULL is not 1")


@pytest.fixture
def configs():
    return Path(__file__).parents[2] / "configs"


@pytest.fixture
def jaxplan():
    """The command, as the start of a subprocess's arguments."""
    return [sys.executable, "-m", "jaxplan"]


@pytest.fixture
def run(configs, tmp_path):
    """Runs a config in this process, and checks that no trial failed."""

    def run(name, *overrides):
        results = jp.run_config(configs / f"{name}.yaml", overrides, out=tmp_path / "store")
        assert [trial.error for trial in results if trial.status == "failed"] == []
        return results

    return run
