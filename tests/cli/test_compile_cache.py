import os
import subprocess
import sys
import warnings

import pytest

from jaxplan.cli.compile_cache import use_compile_cache

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="It has no modes.")

TEAR = """
import pathlib, sys
from jaxplan.cli.compile_cache import use_compile_cache
use_compile_cache()
import jax

def double(x):
    return 2 * x

assert jax.jit(double)(1.0) == 2
[entry] = pathlib.Path(sys.argv[1]).rglob("jit_double-*-cache")
entry.write_bytes(entry.read_bytes()[:100])
jax.clear_caches()
assert jax.jit(double)(1.0) == 2
assert entry.stat().st_size > 100
"""


@pytest.fixture
def environment(tmp_path, monkeypatch):
    own = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    monkeypatch.setattr(os, "environ", own | {"XDG_CACHE_HOME": str(tmp_path)})
    with warnings.catch_warnings():
        yield os.environ


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("opened", [None, "jaxplan", "jaxplan/xla"])
def test_a_cache_that_others_can_write_is_not_used(environment, tmp_path, capsys, opened, is_named):
    (folder := tmp_path / "jaxplan/xla").mkdir(parents=True)
    if opened:
        (tmp_path / opened).chmod(0o777)
    if is_named:
        environment["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    use_compile_cache()
    assert environment.get("JAX_COMPILATION_CACHE_DIR") == (None if opened else str(folder))
    assert ("is not used" in capsys.readouterr().err) == bool(opened)


def test_a_torn_entry_is_replaced_without_a_warning(environment, tmp_path):
    command = [sys.executable, "-c", TEAR, tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, "Error" in done.stderr) == (0, False), done.stderr
