"""Making loops run in each of the ways that they can, whatever this machine would choose."""

import contextlib
from unittest import mock

import jax

import jaxplan as jp
from jaxplan.control.native import cpu, cuda, devices, handlers, jit, kernel

WAYS = ("xla", "native", "threads")
"""The last is a GPU's code, with a thread for each lane, run on the CPU."""


class GpuOnHost(cuda.Gpu):
    """Only the lines that tell a thread its number differ from those of a real GPU."""

    def start(self, built, division, operands, types, aliases):
        threads = -(-division.threads // cuda.BLOCK) * cuda.BLOCK
        header = "define internal void @thread(ptr %buffers, i64 %thread) {\n"
        source = f"""{cuda.body(built, header + cpu.buffers(built.names))}
define internal void @kernel(ptr %buffers, ptr %queue, ptr %unused) {{
  br label %next
next:
  %thread = atomicrmw add ptr %queue, i64 1 monotonic
  %is.real = icmp slt i64 %thread, {threads}
  br i1 %is.real, label %run, label %done
run:
  call void @thread(ptr %buffers, i64 %thread)
  br label %next
done:
  ret void
}}{cpu.handler(len(built.names), 0)}"""
        call = jax.ffi.ffi_call(handlers.registered(source), types, input_output_aliases=aliases)
        return call(*operands)


@contextlib.contextmanager
def running_as(way):
    """Loops that are traced and compiled in this context run in one of `WAYS`, or raise."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(jp.backend("xla" if way == "xla" else "native"))
        # However much faster XLA would be.
        stack.enter_context(mock.patch.object(kernel, "_refuse_if_large", return_value=None))
        if way == "threads" and jax.default_backend() == "cpu":
            stack.enter_context(mock.patch.object(devices, "device", return_value=GpuOnHost(None)))
        yield


def without_avx512():
    """Kernels for this host as if it had only AVX2."""
    host = jit.host()
    if not host.has("avx512f"):
        return contextlib.nullcontext()
    older = host._replace(cpu="haswell", features="+avx2,+fma")
    return mock.patch.object(jit, "host", return_value=older)


def kernel_calls(lowered):
    """How many calls of kernels a lowered function has."""
    text = lowered.as_text()
    return text.count("@jaxplan_kernel_") + text.count("xla.gpu.ptx")
