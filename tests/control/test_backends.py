"""Which backend a loop gets, what `explain` says of it, and how kernels are kept."""

import os
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan as jp
from jaxplan.control.native import cpu, devices, jit
from tests.support import assert_close, by_lane, program_and_oracle
from tests.support.backends import kernel_calls

pytestmark = pytest.mark.usefixtures("unoptimised")
XS = np.random.default_rng(0).uniform(1, 9, (5, 4)).astype(np.float32)


def shrinking(kernel):
    """A loop around `kernel`, which has a small loop in it."""

    def build(g, x):
        def body(x):
            x = g.loop(lambda x: jp.Next(x * 0.9, until=x[0] < 3), x, 50, id="inner").carry
            return jp.Next(g.call(kernel, x) * 0.5, until=x[0] < 1)

        return g.loop(body, x, 50, id="outer").carry

    return program_and_oracle(build, "x")


def printing(x):
    jax.debug.callback(lambda _: None, x)
    return x


UNFUSABLE = {
    "uses fft": lambda x: jnp.fft.ifft(jnp.fft.fft(x)).real,
    "an effect": printing,
    "uses pure_callback": lambda x: jax.pure_callback(np.abs, x, x, vmap_method="expand_dims"),
    "of type float16": lambda x: x.astype(jnp.float16).astype(x.dtype),
    "XLA runs faster": lambda x: x + 0 * (jnp.outer(x.repeat(50), x.repeat(50)) @ x.repeat(50))[:4],
}


def test_a_small_loop_is_one_kernel_with_the_loops_in_it():
    run, oracle = shrinking(jnp.sin)
    (record,) = jp.explain(jax.vmap(run), XS)
    assert (record.name, record.backend) == ("outer", "native")
    assert "inner inside" in record.reason
    assert kernel_calls(jax.jit(jax.vmap(run)).lower(XS)) == 1
    assert_close(jax.vmap(run)(XS), by_lane(oracle, XS), rtol=1e-5)
    (record,) = jp.explain(jax.grad(lambda x: run(x).sum()), jax.ShapeDtypeStruct((4,), "float32"))
    assert record.backend == "native"
    assert "pullback" in record.reason


@pytest.mark.parametrize("reason", UNFUSABLE)
def test_a_loop_that_cannot_fuse_goes_to_xla_and_its_inner_loop_chooses_again(reason):
    run, oracle = shrinking(UNFUSABLE[reason])
    explanation = jp.explain(jax.vmap(run), XS)
    assert [record[:2] for record in explanation] == [("outer", "xla"), ("inner", "native")]
    assert reason in explanation[0].reason
    assert str(explanation).splitlines()[1].split()[:2] == ["outer", "xla"]
    lowered = jax.jit(jax.vmap(run)).lower(XS)
    assert kernel_calls(lowered)
    assert_close(lowered.compile()(XS), by_lane(oracle, XS), rtol=1e-3)
    with jp.backend("native"), pytest.raises(jp.GraphError, match=f"'outer'.*{reason}"):
        jax.vmap(run)(XS)


def test_a_body_that_would_be_slow_to_compile_is_refused():
    with mock.patch("jaxplan.control.native.kernel._LONGEST", 300):
        run, _ = shrinking(lambda x: jax.lax.fori_loop(0, 99, lambda _, x: jnp.tan(x) ** x, x))
        assert "operations long" in jp.explain(run, XS[0])[0].reason


def test_the_setting_and_export_turn_kernels_off():
    run, _ = shrinking(jnp.sin)
    with jp.backend("xla"):
        assert {record[1:] for record in jp.explain(run, XS[0])} == {
            ("xla", "kernels are turned off")
        }
        assert not kernel_calls(jax.jit(run).lower(XS[0]))
    assert kernel_calls(jax.jit(run).lower(XS[0]))
    exported = jax.export.export(jax.jit(run))(XS[0])
    assert_close(exported.call(XS[0]), run(XS[0]), rtol=1e-5)


def test_the_choice_does_not_depend_on_the_number_of_lanes():
    for kernel, backend in ((jnp.sin, "native"), (UNFUSABLE["XLA runs faster"], "xla")):
        batch = jax.vmap(shrinking(kernel)[0])
        for size in (1, 3, 1_000_000):
            assert (
                jp.explain(batch, jax.ShapeDtypeStruct((size, 4), "float32"))[0].backend == backend
            )


def wrong_results(kernel, division, operands, types, aliases):
    return [jnp.ones(t.shape, t.dtype) for t in types]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it breaks the CPU's kernels")
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (mock.patch.object(cpu, "start", wrong_results), "its results were wrong"),
        (mock.patch.object(jit, "host", side_effect=ImportError("no llvmlite")), "no llvmlite"),
        (
            mock.patch.object(jit, "host", return_value=jit.Processor("x86_64", "core2", "+sse2")),
            "AVX2",
        ),
    ],
)
def test_loops_go_to_xla_where_the_first_kernel_does_not_work(fault, reason):
    run, oracle = shrinking(jnp.cos)
    with fault, mock.patch.object(devices, "_working", devices._working.__wrapped__):
        outer, inner = jp.explain(run, XS[0])
        assert_close(run(XS[0] + 1), oracle(XS[0] + 1), rtol=1e-5)
    assert outer.backend == inner.backend == "xla"
    assert reason in outer.reason


CACHED = """
import sys, jax, numpy as np, jaxplan as jp
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
g = jp.Graph()
g.output(y=g.loop(lambda x: jp.Next(x / 2, until=x < 2), g.input("x"), 99).iterations)
program = jp.compile(g)
assert "llvmlite" not in sys.modules
from jaxplan.control.native import jit
compiles, compile = [], jit._compile
jit._compile = lambda *args: compiles.append(1) or compile(*args)
for size in (3, 50):
    passes = jax.jit(jax.vmap(lambda x: program(x=x)["y"]))(2.0 ** np.arange(size))
    assert passes.tolist() == list(range(1, size + 1))
print(len(compiles))
"""


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it counts the CPU's kernels")
def test_kernels_are_kept_beside_jaxs_cache_and_a_lost_or_damaged_one_is_compiled_again(tmp_path):
    def compiles():
        env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
        done = subprocess.run(
            [sys.executable, "-c", CACHED], env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return int(done.stdout)

    assert compiles() == 3  # The runtime, the first-use check, and one kernel for both sizes.
    lost, damaged, _ = (tmp_path / "jaxplan-kernels").iterdir()
    lost.unlink()
    damaged.write_bytes(damaged.read_bytes()[:-9])
    assert compiles() == 2
