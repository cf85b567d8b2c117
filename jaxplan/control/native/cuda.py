"""Kernels on an NVIDIA GPU: a thread for each lane. The driver compiles their PTX."""

import ctypes
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxplan.control.native import handlers, jit
from jaxplan.control.native.drivers.batch import Division
from jaxplan.control.native.ir import analysis, llvm
from jaxplan.control.native.ir.values import Unfusable
from jaxplan.control.native.kernel import NativeKernel, Style
from jaxplan.control.tracing.cost import size_in_bytes
from jaxplan.control.tracing.staging import Arrays, aval_of, memoised

WARP, BLOCK = 32, 64
_MOST_BYTES = 1 << 30
"""Working memory for all threads. Past this, a thread takes several lanes in turn."""
_MOST_RESIDENT = 1 << 18
"""Threads that have working memory. It is about as many as the largest GPUs hold at once."""

Launch = Callable[[str, int, Arrays, Arrays, dict[int, int]], Arrays]
"""`(ptx, blocks, operands, result types, aliases) -> results`."""


def body(kernel: NativeKernel, header: str) -> str:
    """A kernel's text. `header` defines `%thread` and the buffers."""
    warp = f"""{header}
%slot = and i64 %thread, {WARP - 1}
%warp = udiv i64 %thread, {WARP}
%scratch = getelementptr [{_warp_bytes(kernel)} x i8], ptr %aworkspace, i64 %warp"""
    return llvm.Module(1, WARP).kernel(warp, kernel.scope, kernel.live)[0]


@memoised
def _warp_bytes(kernel: NativeKernel) -> int:
    """The threads of a warp interleave their scratch memory, so that they read it together."""
    return analysis.lay_out(kernel.scope, kernel.live, WARP)[1]


@memoised
def ptx(kernel: NativeKernel, architecture: str) -> str:
    header = f"""
declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
define ptx_kernel void @kernel({", ".join(f"ptr %a{name}" for name in kernel.names)}) nounwind {{
%member = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
%block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
%first = mul i32 %block, {BLOCK}
%number = add i32 %first, %member
%thread = zext i32 %number to i64"""
    machine = jit.Processor("nvptx64-nvidia-cuda", architecture, "+ptx70")
    return jit.compiled(body(kernel, header), machine).decode()


@dataclass(frozen=True)
class Gpu:
    launch: Launch
    architecture: str = "sm_80"

    def style(self, has_lanes: bool) -> Style:
        # One thread is slow, but XLA takes some microseconds to start each kernel of each pass.
        most_work = 20_000 if has_lanes else 1000
        return Style(
            0,
            False,
            False,
            ring_bytes=2 << 10,
            most_work=most_work,
            most_bytes=8 << 10,
            most_buffers=500,
        )

    def division(self, kernel: NativeKernel, lanes: int, is_pull: bool) -> Division:
        each = _warp_bytes(kernel) // WARP
        if is_pull:  # Each thread adds up shared operands' cotangents in a row of its own.
            each += sum(size_in_bytes(x.type) for x in kernel.outputs if x)
        threads = min(lanes, _MOST_RESIDENT, max(_MOST_BYTES // each, 1)) if each else lanes
        return Division(threads, lanes, lanes, threads, threads)

    def workspace(self, kernel: NativeKernel, division: Division) -> int:
        return max(_warp_bytes(kernel) * math.ceil(division.threads / WARP), 1)

    def start(
        self,
        kernel: NativeKernel,
        division: Division,
        operands: Arrays,
        types: Arrays,
        aliases: dict[int, int],
    ) -> Arrays:
        blocks = math.ceil(division.threads / BLOCK)
        return self.launch(ptx(kernel, self.architecture), blocks, operands, types, aliases)


def by_xla(ptx: str, blocks: int, operands: Arrays, types: Arrays, aliases: Any) -> Arrays:
    """XLA's own custom call keeps the PTX in the executable, but it is not public API."""
    avals = tuple(map(aval_of, types))
    return ptx_p.bind(*operands, ptx=ptx, blocks=blocks, avals=avals, aliases=(*aliases.items(),))


def _lower_ptx(ctx: Any, *operands: Any, ptx: str, blocks: int, avals: Any, aliases: Any) -> Any:
    ir = mlir.ir

    def int32(number: int) -> Any:
        return mlir.ir_attribute(np.int32(number))

    sizes = {"grid_x": blocks, "block_x": BLOCK, "shared_mem_bytes": 0}
    sizes |= dict.fromkeys(("grid_y", "grid_z", "block_y", "block_z"), 1)
    texts = {"name": "kernel", "kernel_type": "ptx", "kernel_data": ptx}
    config = {
        **{key: int32(size) for key, size in sizes.items()},
        **{key: ir.StringAttr.get(text) for key, text in texts.items()},
        "output_indices": ir.ArrayAttr.get([int32(len(operands) + i) for i in range(len(avals))]),
    }
    rule = jax.ffi.ffi_lowering(
        "__gpu$xla.gpu.ptx",
        api_version=1,
        backend_config=str(ir.DictAttr.get(config)),
        operand_output_aliases=dict(aliases),
    )
    return rule(ctx, *operands)


ptx_p = Primitive("jaxplan_ptx")
ptx_p.multiple_results = True
ptx_p.def_abstract_eval(lambda *_, avals, **__: avals)
mlir.register_lowering(ptx_p, _lower_ptx)


def by_driver(ptx: str, blocks: int, operands: Arrays, types: Arrays, aliases: Any) -> Arrays:
    """A handler of ours asks the driver, which has to be that of CUDA 12 or later."""
    source, imports = driver_handler(ptx, blocks, len(operands) + len(types))
    name = handlers.registered(source, "CUDA", **imports)
    return jax.ffi.ffi_call(name, types, input_output_aliases=aliases)(*operands)


def driver_handler(ptx: str, blocks: int, count: int) -> tuple[str, dict[str, int]]:
    """The text of a handler for `count` buffers, and the addresses that it needs."""
    source = f"""; {jit.digest(ptx, jit.host())}
@launch = external global i8
@kernel = external global i8
declare ptr @jaxplan_launch(ptr, ptr, ptr, i64, ptr, ptr, i32, i32)
define ptr @handler(ptr %frame) {{
%buffers = alloca [{count} x ptr]
%places = alloca [{count} x ptr]
%error = call ptr @jaxplan_launch(ptr %frame, ptr %buffers, ptr %places, i64 {count},
  ptr @launch, ptr @kernel, i32 {blocks}, i32 {BLOCK})
ret ptr %error
}}"""
    launch = ctypes.cast(driver().cuLaunchKernel, ctypes.c_void_p).value or 0
    return source, {"launch": launch, "kernel": _loaded(ptx)}


@functools.cache
def driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def _loaded(ptx: str) -> int:
    """A kernel's handle. That of a library, unlike a module's, serves every device."""
    library, kernel, nothing = ctypes.c_void_p(), ctypes.c_void_p(), (None, None, 0)
    status = driver().cuLibraryLoadData(ctypes.byref(library), ptx.encode(), *nothing, *nothing)
    if status or (status := driver().cuLibraryGetKernel(ctypes.byref(kernel), library, b"kernel")):
        raise Unfusable(f"the CUDA driver refused its kernel, with error {status}")
    return kernel.value or 0
