"""The benchmark's CUDA kernels, which run only on a GPU, solve the same problems as its JAX."""

import ctypes
import shutil
import subprocess

import jax
import numpy as np
import pytest

from experiments.benchmarks import contenders, cuda, workloads
from experiments.benchmarks.timing import agreeing

ON_THE_HOST = """
#include <math.h>
#define __global__
#define __device__
struct Index { int x; };
Index blockIdx = {0}, blockDim = {0}, threadIdx = {0};
"""


def few_lanes(make):
    work = make()
    work = work._replace(params=work.params[:: len(work.params) // 16])
    return work, jax.tree.leaves(jax.vmap(contenders.by_hand(work))(work.params))


@pytest.fixture(scope="module")
def host_kernels(tmp_path_factory):
    if not (compiler := shutil.which("c++")):
        pytest.skip("there is no C++ compiler")
    library = tmp_path_factory.mktemp("kernels") / "ensembles.so"
    command = [compiler, "-std=c++17", "-shared", "-fPIC", "-xc++", "-", "-o", library]
    subprocess.run(command, input=ON_THE_HOST + cuda.SOURCE.read_text(), text=True, check=True)
    return ctypes.CDLL(str(library))


@pytest.mark.parametrize("make", workloads.SMALL)
def test_the_cuda_kernels_give_jaxs_results_when_run_as_host_code(x64, host_kernels, make):
    work, expected = few_lanes(make)
    params, found = np.array(work.params), [np.zeros(x.shape, x.dtype) for x in expected]
    for lane in range(len(params)):
        ctypes.c_int.in_dll(host_kernels, "threadIdx").value = lane
        host_kernels[make.__name__](len(params), *(x.ctypes for x in (params, *found)))
    agreeing(work.tolerance, work.checked)({"JAX": expected, "CUDA C": found})
