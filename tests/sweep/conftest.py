import pytest

import jaxplan as jp


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes an experiment and its config in the working folder. Gives a function that runs it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("MPLCONFIGDIR", str(tmp_path / "matplotlib"))

    def project(experiment, config=""):
        (tmp_path / "e.py").write_text(experiment)
        (tmp_path / "c.yaml").write_text(f"experiment: e.py:build\n{config}")
        return lambda *overrides, out="out": jp.run_config("c.yaml", overrides, out=out)

    return project
