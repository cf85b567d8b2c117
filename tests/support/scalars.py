"""Running a function of a kernel's values on arrays, with neither JAX nor XLA in between."""

import ctypes

import numpy as np

from jaxplan.control.native import jit
from jaxplan.control.native.ir import analysis, flow, llvm, values
from jaxplan.control.native.ir.memory import Memory


def elementwise(fn, *dtypes, width=8):
    """`fn`, from values of `dtypes` to a value or a tuple, as a function of flat NumPy arrays.

    Subnormals are kept, as on a GPU. Under XLA, a CPU flushes them to zero.
    """
    with (
        values.building(values.Builder()) as builder,
        flow.counting(0, Memory("input", np.int64, source=0).load(0), width) as start,
    ):
        index = values.ramp(start)
        found = fn(*(Memory("input", d, source=i).load(index) for i, d in enumerate(dtypes, 1)))
        outs = found if isinstance(found, tuple) else (found,)
        for i, out in enumerate(outs, 1 + len(dtypes)):
            Memory("output", out.dtype, source=i).store(index, out)
    count = 1 + len(dtypes) + len(outs)
    header = f"define void @kernel({', '.join(f'ptr %a{i}' for i in range(count))}) nounwind {{"
    text, _ = llvm.Module(width, width).kernel(header, builder.root, analysis.used(builder.root))
    (address,) = jit.load(jit.compiled(text, jit.host()), ["kernel"], {})
    kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * count)(address)

    def run(*arrays):
        size = len(arrays[0])
        padded = size + -size % width
        inputs = [np.resize(np.asarray(x, d), padded) for x, d in zip(arrays, dtypes, strict=True)]
        results = [np.empty(padded, out.dtype) for out in outs]
        length = np.array([padded], np.int64)
        kernel(*(x.ctypes.data for x in (length, *inputs, *results)))
        return tuple(x[:size] for x in results) if isinstance(found, tuple) else results[0][:size]

    return run
