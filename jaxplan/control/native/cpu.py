"""Kernels on the host: vectors of lanes, on as many cores as are free."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxplan.control.native import handlers, jit
from jaxplan.control.native.drivers.batch import WINDOW, Division
from jaxplan.control.native.ir import analysis, llvm
from jaxplan.control.native.ir.values import Unfusable
from jaxplan.control.native.kernel import NativeKernel, Style
from jaxplan.control.tracing.staging import Arrays, memoised
from jaxplan.core.threads.cores import cores

_TASKS = 64
"""Enough to balance the cores. It is fixed, so that sums over lanes do not depend on those."""
_LONGEST_DRAW = 64
"""Lanes that a thread takes from the queue at once. Taking one at a time makes cores contend."""
_DRAWS = 4
"""The fewest draws that a thread should get, so that the cores finish at about the same time."""


def style(has_lanes: bool) -> Style:
    host = jit.host()
    is_arm = host.triple.startswith(("aarch64", "arm64"))
    if not (is_arm or (host.has("avx2") and host.has("fma"))):
        raise Unfusable("kernels need a processor with AVX2 and FMA, or with NEON")
    size = 16 if is_arm else 64 if host.has("avx512vl") and host.has("avx512dq") else 32
    if has_lanes:
        return Style(size, True, True, ring_bytes=32 << 10, most_work=50_000, most_bytes=480 << 10)
    return Style(size, False, True, ring_bytes=8 << 20, most_work=20_000, most_bytes=1 << 20)


def division(kernel: NativeKernel, lanes: int, is_pull: bool) -> Division:
    width = kernel.width if kernel.has_lanes else 1
    blocks = -(-lanes // width)
    threads = min(cores(), blocks)
    if kernel.refills:
        return Division(
            threads, lanes, min(max(blocks // (_DRAWS * threads), 1), _LONGEST_DRAW), 1, 0
        )
    window = WINDOW if is_pull else width * min(-(-blocks // _TASKS), _LONGEST_DRAW)
    windows = -(-lanes // window)
    parts = max(min(_TASKS // windows, blocks), 1) if is_pull else 1
    return Division(threads, lanes, window, parts, windows * parts)


def buffers(names: Sequence[str]) -> str:
    """Instructions that name the addresses in `%buffers`."""
    return "\n".join(
        f"%at{name} = getelementptr ptr, ptr %buffers, i64 {i}\n%a{name} = load ptr, ptr %at{name}"
        for i, name in enumerate(names)
    )


@memoised
def text(kernel: NativeKernel) -> tuple[str, int]:
    """The kernel with its handler for XLA, and the bytes of scratch memory for a thread."""
    names = kernel.names
    header = f"""
define internal void @kernel(ptr %buffers, ptr %queue, ptr noalias %unaligned) nounwind {{
{buffers(names)}
%ahead = getelementptr i8, ptr %unaligned, i64 {analysis.ALIGNMENT - 1}
%scratch = call ptr @llvm.ptrmask.p0.i64(ptr %ahead, i64 -{analysis.ALIGNMENT})"""
    module = llvm.Module(kernel.width, kernel.width if kernel.has_lanes else 1)
    body, size = module.kernel(header, kernel.scope, kernel.live)
    size += 2 * analysis.ALIGNMENT
    return f"{body}\ndeclare ptr @llvm.ptrmask.p0.i64(ptr, i64)\n{handler(len(names), size)}", size


def handler(count: int, size: int) -> str:
    """What XLA calls, for a `@kernel` with `count` buffers and `size` bytes for each thread."""
    return f"""
declare void @jaxplan_run(ptr, ptr, ptr, i64)
define ptr @handler(ptr %frame) {{
%buffers = alloca [{count} x ptr]
call void @jaxplan_run(ptr %frame, ptr @kernel, ptr %buffers, i64 {size})
ret ptr null
}}"""


def workspace(kernel: NativeKernel, division: Division) -> int:
    return text(kernel)[1] * division.threads


def start(
    kernel: NativeKernel,
    division: Division,
    operands: Arrays,
    types: Arrays,
    aliases: dict[int, int],
) -> Any:
    name = handlers.registered(text(kernel)[0])
    return jax.ffi.ffi_call(name, types, input_output_aliases=aliases)(*operands)
