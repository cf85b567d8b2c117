import jax
import pytest

from tests.support.backends import running_as


@pytest.fixture
def unoptimised():
    """For tests that spend their time compiling, and do not depend on the last bits of XLA's."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(params=["xla", "native"])
def both_backends(request):
    """Unlike the backend "auto", this fails a test whose loop does not become a kernel."""
    with running_as(request.param):
        yield
