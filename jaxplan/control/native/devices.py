"""What runs kernels on each platform, once a tiny one has been seen to work there."""

import functools
import threading
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxplan.control.calls import LoopCall
from jaxplan.control.iteration import COUNT, Iteration
from jaxplan.control.native import cpu, cuda, launch
from jaxplan.control.native.ir.values import Unfusable
from jaxplan.control.native.kernel import KernelSpec, build
from jaxplan.control.native.launch import Device
from jaxplan.control.tracing.staging import Staged
from jaxplan.core.threads.waiting import start

_lock = threading.Lock()


def device(platform: str) -> Device:
    """What runs kernels on a platform. It raises `Unfusable` if they do not work there."""
    with _lock:
        choice = _working(platform)
    if isinstance(choice, str):
        raise Unfusable(choice)
    return choice


@functools.cache
def _working(platform: str) -> Device | str:
    """The first of a platform's devices that passes the check, or why none does."""
    if platform not in ("cpu", "cuda"):
        return "kernels run only on CPUs and NVIDIA GPUs"
    try:
        hardware = jax.local_devices(backend=platform)[0]
    except RuntimeError:  # It is being lowered for another machine, so nothing can be run.
        return cuda.Gpu(cuda.by_xla) if platform == "cuda" else "JAX has no CPU backend here"
    problems = []
    for candidate in _candidates(platform, hardware):
        # This thread is in the middle of tracing. A new one has JAX's plain settings.
        error = start(functools.partial(_check, candidate, hardware), inherits=False).exception()
        if error is None:
            return candidate
        if isinstance(error, Unfusable):
            return str(error)
        problems.append(f"{type(error).__name__}: {str(error).strip().splitlines()[:1]}")
    return f"a test kernel failed on this machine ({'; '.join(problems)})"


def _candidates(platform: str, hardware: Any) -> Iterator[Device]:
    if platform == "cpu":
        yield cpu
        return
    architecture = "sm_80" if float(hardware.compute_capability) >= 8 else "sm_70"
    yield cuda.Gpu(cuda.by_driver, architecture)
    yield cuda.Gpu(cuda.by_xla, architecture)


def _check(candidate: Device, hardware: Any) -> None:
    """Run lanes that count down from different numbers, and record the way."""
    one, starts = np.float32(1), np.arange(1, 131, dtype=np.float32) % 4 + 1

    def step(x: Any, _: Any) -> Any:
        return lax.sub(x, one), x, lax.le(x, one)

    types = jax.ShapeDtypeStruct((), np.float32), COUNT
    iteration = Iteration("check", Staged(step, types), 0, 1, 4, True, backend="native")
    call = LoopCall(iteration, (True,))
    kernel = build(KernelSpec(call, (False, True, True, False), ()), candidate.style(True))
    run = jax.jit(lambda x: launch.run(candidate, kernel, call, [x])[1:3])
    history, passes = jax.device_get(run(jax.device_put(starts, hardware)))
    expected = np.maximum(starts[:, None] - np.arange(4), 0)
    if not (np.array_equal(history, expected) and np.array_equal(passes, starts)):
        raise ArithmeticError("its results were wrong")
