"""What can be checked of CUDA kernels with no GPU. `test_loops.py` runs their code on the CPU."""

import ctypes
import re
import shutil
import subprocess
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan as jp
from jaxplan.control.native import cuda, devices, handlers
from jaxplan.control.native.ir import analysis
from jaxplan.control.native.ir.memory import Memory
from jaxplan.control.native.ir.values import Builder, building, constant
from tests.support import compiled
from tests.support import random_bodies as bodies
from tests.support.backends import kernel_calls, running_as
from tests.support.kernels import as_loop

pytestmark = pytest.mark.usefixtures("x64")


def noisy_solves(g, x):
    def step(x, key):
        matrix = jnp.eye(3) * (2 + jnp.sin(x)) + 0.1 * jax.random.normal(key, (3, 3))
        return jnp.linalg.solve(matrix, jnp.exp(-x) + x**0.7 + jnp.cumsum(x.repeat(20))[-3:] / 99)

    def body(x):
        x = g.call(step, x, g.key())
        return jp.Next(x, until=x[0] < 0.1, record=x)

    loop = g.loop(body, x, max_iterations=5000)
    return loop.carry.sum() + loop.history.sum()


def kernels_for_cuda(fn, *args):
    """The PTX of each kernel in `fn`."""
    found = []

    def launch(ptx, *rest):
        found.append(ptx)
        return cuda.by_xla(ptx, *rest)

    with running_as("native"), mock.patch.object(devices, "device", return_value=cuda.Gpu(launch)):
        lowered = jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",))
    assert kernel_calls(lowered) == len(found) > 0
    return found


def every_function(x, z):
    return [
        fn(y)
        for kinds, fns in bodies.SMOOTH.items()
        for y in (x, z)
        if y.dtype.kind in kinds
        for fn in fns
    ]


@pytest.mark.skipif(not shutil.which("ptxas"), reason="ptxas is not installed")
def test_the_ptx_of_loops_pullbacks_and_every_function_assembles(tmp_path):
    batch = jax.vmap(jax.value_and_grad(compiled(noisy_solves, "x")))
    sources = kernels_for_cuda(batch, np.ones((1000, 3)))
    sources += kernels_for_cuda(
        jax.vmap(as_loop(every_function)), np.ones(9), np.ones(9, "complex64")
    )
    assert len(sources) == 3
    for ptx in sources:
        assert ".extern" not in ptx  # No libdevice.
        assert not re.search(r"\b(add|sub|mul)\.f(32|64)", ptx)  # The driver may fuse these.
        (tmp_path / "kernel.ptx").write_text(ptx)
        for architecture in ("sm_80", "sm_90"):
            command = ["ptxas", "-O1", "-arch", architecture, "kernel.ptx", "-o", "kernel.cubin"]
            done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="it is about a machine with no GPU")
def test_the_backend_is_chosen_for_the_platform_that_is_lowered_for():
    traced = jax.jit(jax.vmap(compiled(noisy_solves, "x"))).trace(np.ones((1000, 3)))
    texts = {p: traced.lower(lowering_platforms=(p,)).as_text() for p in ("cpu", "cuda", "tpu")}
    found = {
        p: ("@jaxplan_kernel_" in t, "xla.gpu.ptx" in t, "stablehlo.while" in t)
        for p, t in texts.items()
    }
    assert found == {
        "cpu": (True, False, False),
        "cuda": (False, True, False),
        "tpu": (False, False, True),
    }
    assert "grid_x = 16 : i32" in texts["cuda"]


@pytest.mark.parametrize("status", [0, 701])
def test_the_handler_passes_xlas_stream_and_buffers_to_the_driver(status):
    """The driver and XLA are stand-ins, laid out as in cuda.h and xla/ffi/api/c_api.h."""
    word, pointer, seen = ctypes.c_uint64, ctypes.c_void_p, {}

    def words(*items):
        kept.append(array := (word * len(items))(*items))
        return ctypes.addressof(array)

    def function(fn, result, *params):
        kept.append(callback := ctypes.CFUNCTYPE(result, *params)(fn))
        return callback

    def launch(kernel, *rest):
        *sizes, stream, places, _ = rest
        buffers = [word.from_address(place).value for place in (word * 3).from_address(places)]
        seen.update(kernel=kernel, sizes=sizes, stream=stream, buffers=buffers)
        return status

    def get_stream(request):
        fields = (word * 4).from_address(request)
        fields[3] = fields[2] + 1

    def create_error(request):
        seen["error"] = ctypes.c_char_p.from_address(request + 16).value.decode()
        return 99

    kept, api = [], [0] * 18
    for place, fn in ((6, create_error), (10, get_stream)):
        api[place] = ctypes.cast(function(fn, pointer, pointer), pointer).value
    params = pointer, *[ctypes.c_uint] * 7, pointer, pointer, pointer
    driver = SimpleNamespace(cuLaunchKernel=function(launch, ctypes.c_int, *params))
    with mock.patch.multiple(cuda, driver=lambda: driver, _loaded=lambda _: 4096):
        source, imports = cuda.driver_handler("", 5, 3)
    lists = [
        (0, 0, len(data), 0, words(*(words(0, 0, 0, x) for x in data))) for data in ([11, 22], [33])
    ]
    frame = words(0, 0, words(*api), 70, 3, *lists[0], *lists[1])
    error = ctypes.CFUNCTYPE(pointer, pointer)(handlers.loaded(source, **imports))(frame)

    assert (error, "could not start" in seen.pop("error", "")) == (
        (99, True) if status else (None, False)
    )
    sizes = [5, 1, 1, cuda.BLOCK, 1, 1, 0]
    assert seen == {"kernel": 4096, "sizes": sizes, "stream": 71, "buffers": [11, 22, 33]}


def test_each_byte_of_a_warps_scratch_memory_belongs_to_one_thread():
    owners = {}
    with building(Builder()) as builder:
        result = Memory("output", np.float64, source="result")
        for dtype in (np.float32, np.bool_, np.float64, np.int16, np.float32):
            memory, index = Memory("private", dtype, 5), Memory("input", np.int32).load(0)
            memory.store(index, constant(1, dtype))
            result.store(0, memory.load(0).astype(np.float64))
    offsets, total = analysis.lay_out(builder.root, analysis.used(builder.root), cuda.WARP)
    for memory, start in offsets.items():
        for byte in range(memory.size * memory.dtype.itemsize * cuda.WARP):
            thread = byte // memory.dtype.itemsize % cuda.WARP
            assert owners.setdefault(start + byte, thread) == thread
    assert len(set(offsets.values())) == 4  # The second float32 array takes the first one's place.
    assert max(owners) < total
