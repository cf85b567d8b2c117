"""The kernels of `ensembles.cu`, compiled by NVRTC and started through the driver. Linux only."""

import ctypes
import importlib.util
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

SOURCE = Path(__file__).with_name("ensembles.cu")
_BLOCK = 128
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
"""The driver's numbers for these attributes of a device."""


class CudaError(RuntimeError):
    """NVRTC or the driver is missing, or refused a call."""


def _call(library: ctypes.CDLL, name: str, *args: Any) -> None:
    if status := getattr(library, name)(*args):
        raise CudaError(f"{name} failed with status {status}")


def _nvrtc() -> ctypes.CDLL:
    """The one that JAX's CUDA extra installs, or else the system's."""
    package = importlib.util.find_spec("nvidia")
    for folder in (package and package.submodule_search_locations) or ():
        for file in sorted(Path(folder).glob("*/lib/libnvrtc.so.*"), reverse=True):
            for builtins in file.parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))  # NVRTC asks for it by name, and it is on no path.
            return ctypes.CDLL(str(file))
    try:
        return ctypes.CDLL("libnvrtc.so")
    except OSError as error:
        raise CudaError(f"NVRTC is not installed: {error}") from error


def compile_for(architecture: str) -> bytes:
    """Machine code for a GPU such as "sm_90". Unlike PTX, it loads on an older driver too."""
    nvrtc, program, size = _nvrtc(), c_void_p(), c_size_t()
    source, name = SOURCE.read_bytes(), SOURCE.name.encode()
    _call(nvrtc, "nvrtcCreateProgram", byref(program), source, name, 0, None, None)
    options = (c_char_p * 1)(f"--gpu-architecture={architecture}".encode())
    if nvrtc.nvrtcCompileProgram(program, len(options), options):
        _call(nvrtc, "nvrtcGetProgramLogSize", program, byref(size))
        _call(nvrtc, "nvrtcGetProgramLog", program, log := ctypes.create_string_buffer(size.value))
        raise CudaError(f"NVRTC cannot compile {SOURCE.name}:\n{log.value.decode()}")
    _call(nvrtc, "nvrtcGetCUBINSize", program, byref(size))
    _call(nvrtc, "nvrtcGetCUBIN", program, code := ctypes.create_string_buffer(size.value))
    _call(nvrtc, "nvrtcDestroyProgram", byref(program))
    return code.raw


class Kernels:
    """The compiled file on the first GPU, in the context that JAX uses too."""

    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        device, major, minor = c_int(), c_int(), c_int()
        self._context, self._module = c_void_p(), c_void_p()
        _call(self._driver, "cuInit", 0)
        _call(self._driver, "cuDeviceGet", byref(device), 0)
        _call(self._driver, "cuDeviceGetAttribute", byref(major), _CAPABILITY_MAJOR, device)
        _call(self._driver, "cuDeviceGetAttribute", byref(minor), _CAPABILITY_MINOR, device)
        _call(self._driver, "cuDevicePrimaryCtxRetain", byref(self._context), device)
        code = compile_for(f"sm_{major.value}{minor.value}")
        self.call("cuModuleLoadData", byref(self._module), code)

    def call(self, name: str, *args: Any) -> None:
        """JAX may have left this thread with another context, or with none."""
        _call(self._driver, "cuCtxSetCurrent", self._context)
        _call(self._driver, name, *args)

    def function(self, name: str) -> c_void_p:
        self.call("cuModuleGetFunction", byref(found := c_void_p()), self._module, name.encode())
        return found


class Launch:
    """One kernel on these lanes. As with JAX, its inputs and outputs stay on the device."""

    def __init__(self, kernels: Kernels, name: str, params: Any, results: Sequence[Any]) -> None:
        """`results` has the shape and dtype of each array that the kernel fills."""
        self._kernels, self._function = kernels, kernels.function(name)
        self._arrays = [np.array(params), *(np.empty(x.shape, x.dtype) for x in results)]
        self._buffers = [c_uint64() for _ in self._arrays]
        for buffer, array in zip(self._buffers, self._arrays, strict=True):
            kernels.call("cuMemAlloc_v2", byref(buffer), c_size_t(array.nbytes))
        kernels.call("cuMemcpyHtoD_v2", self._buffers[0], *_extent(self._arrays[0]))
        self._lanes = c_int(len(params))
        addresses = [ctypes.addressof(value) for value in (self._lanes, *self._buffers)]
        self._arguments = (c_void_p * len(addresses))(*addresses)

    def __call__(self) -> None:
        grid, block = (-(-self._lanes.value // _BLOCK), 1, 1), (_BLOCK, 1, 1)
        call = self._kernels.call
        call("cuLaunchKernel", self._function, *grid, *block, 0, None, self._arguments, None)
        call("cuCtxSynchronize")

    def results(self) -> list[np.ndarray]:
        for buffer, array in zip(self._buffers[1:], self._arrays[1:], strict=True):
            address, size = _extent(array)
            self._kernels.call("cuMemcpyDtoH_v2", address, buffer, size)
        return self._arrays[1:]

    def close(self) -> None:
        for buffer in self._buffers:
            self._kernels.call("cuMemFree_v2", buffer)


def _extent(array: np.ndarray) -> tuple[c_void_p, c_size_t]:
    return c_void_p(array.ctypes.data), c_size_t(array.nbytes)
