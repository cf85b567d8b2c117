"""Making a kernel known to XLA, as a handler of its foreign function interface."""

import ctypes
import functools
import threading
from importlib import resources

import jax

from jaxplan.control.native import jit
from jaxplan.core.threads.cores import BUDGET

_RUNTIME = ("jaxplan_run", "jaxplan_launch")
_lock = threading.Lock()
_registered: set[str] = set()


@functools.cache
def _runtime() -> dict[str, int]:
    source = resources.files("jaxplan.control.native").joinpath("runtime.ll").read_text()
    code = jit.compiled(source, jit.host())
    addresses = jit.load(code, _RUNTIME, {"budget": ctypes.addressof(BUDGET)})
    return dict(zip(_RUNTIME, addresses, strict=True))


def loaded(source: str, **imports: int) -> int:
    """The address of the `@handler` in `source`, which may call the functions of `runtime.ll`."""
    return jit.load(jit.compiled(source, jit.host()), ["handler"], _runtime() | imports)[0]


def registered(source: str, platform: str = "cpu", **imports: int) -> str:
    """The name under which XLA knows the `@handler` in `source`.

    It follows from the content. So an executable from JAX's persistent cache, which is looked up
    only after lowering, finds its kernels in any process.
    """
    name = f"jaxplan_kernel_{jit.digest(source, jit.host())}"
    with _lock:
        if name not in _registered:
            handler = ctypes.CFUNCTYPE(None)(loaded(source, **imports))
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform=platform)
            _registered.add(name)
    return name
