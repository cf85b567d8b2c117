"""A test that takes `cluster` runs in a second process, which has started one and is connected.

So Ray is never imported here, among tests that expect it to be unconnected.
"""

import importlib.util
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PATIENCE = 300


def loopback_only(home):
    """Left alone, Ray binds an outside address and queries the clouds' metadata addresses.

    It skips the query only if it finds this file. All of this must be so before Ray is imported.
    """
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    return inherited | {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_TMPDIR": str(home),
        "TMPDIR": str(home),
        "XDG_CACHE_HOME": str(home / "cache"),
    }


@pytest.fixture(scope="session")
def cluster():
    """Here, a function that runs a test there. There, a `driver.TwoNodes`."""
    if importlib.util.find_spec("ray") is None:
        pytest.skip("Ray is not installed")
    home = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))  # Short, as a socket's path must be.
    driver = subprocess.Popen(
        [sys.executable, "-P", HERE / "driver.py"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=home,
        env=loopback_only(home),
        start_new_session=True,
    )

    def run(file, name, arguments):
        print(json.dumps([str(file), name, arguments], default=str), file=driver.stdin, flush=True)
        if not select.select([driver.stdout], [], [], PATIENCE)[0]:
            os.killpg(driver.pid, signal.SIGKILL)
        if failure := json.loads(driver.stdout.readline() or '"The driver has hung or ended."'):
            pytest.fail(failure, pytrace=False)

    yield run
    with suppress(subprocess.TimeoutExpired):
        driver.communicate(timeout=60)
    with suppress(ProcessLookupError):
        os.killpg(driver.pid, signal.SIGKILL)
    driver.wait()
    shutil.rmtree(home, ignore_errors=True)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "cluster" not in pyfuncitem.funcargs:
        return None
    code = pyfuncitem.function.__code__
    arguments = {name: pyfuncitem.funcargs[name] for name in code.co_varnames[: code.co_argcount]}
    arguments.pop("cluster")(pyfuncitem.path, pyfuncitem.originalname, arguments)
    return True
