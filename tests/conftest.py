import gc
import os
import signal
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

import jaxplan as jp

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
gc.set_threshold(100_000, 20, 100)  # Tracing makes many objects, and few of them are garbage.

UNOPTIMISED = (
    "control/plain",
    "control/test_implicit",
    "control/test_pull",
    "control/test_tape",
    "gradcheck",
    "kernels",
    "lowering",
    "reference",
    "shell/test_constructs",
)
"""Tests that spend their time compiling, and do not depend on the last bits of XLA's code."""


@pytest.fixture(scope="session", autouse=True)
def quick_emitters():
    """On JAX 0.10, the unoptimised tests skip XLA's fusion emitters, a quarter of their time.

    In `XLA_FLAGS` that would hold for every test, and JAX has no public setting for it.
    """
    if jax.__version_info__[:2] != (0, 10):
        yield
        return
    from jax._src import compiler  # noqa: TID251  No later JAX reaches this line.

    def options(*args, original=compiler.get_compile_options, **kwargs):
        if jax.config.read("jax_disable_most_optimizations"):
            own = dict(kwargs.get("env_options_overrides") or {})
            kwargs["env_options_overrides"] = {"xla_cpu_use_fusion_emitters": False} | own
        return original(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "get_compile_options", options)
        yield


@pytest.fixture(autouse=True)
def quick_compiles(request):
    place = request.path.relative_to(Path(__file__).parent).as_posix()
    jax.config.update("jax_disable_most_optimizations", place.startswith(UNOPTIMISED))


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def in_xla():
    with jp.backend("xla"):
        yield


@pytest.fixture(params=["auto", "xla"])
def each_backend(request):
    with jp.backend(request.param):
        yield


@pytest.fixture(scope="session")
def reference_data():
    """The folder of published answers. Tests that need it skip without it."""
    folder = os.environ.get("JAXPLAN_REFERENCE_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("JAXPLAN_REFERENCE_DATA is not set")
    return Path(folder).resolve()


@pytest.fixture(scope="session", autouse=True)
def caches_outside_home(tmp_path_factory):
    """The command line keeps compiled programs, and matplotlib its fonts, in these folders."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("XDG_CACHE_HOME", "MPLCONFIGDIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell's background job ignores Ctrl-C, and so would the runs that tests interrupt."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
