"""Drawing floats, and measuring their errors."""

import contextlib
import ctypes
import platform
import sys

import numpy as np
import pytest


def wider(x):
    if x.dtype == np.float64 and np.finfo(np.longdouble).nmant < 63:
        pytest.skip("long double is no wider than float64 here")
    return x.astype(np.float64 if x.dtype == np.float32 else np.longdouble)


def ulps(got, exact, floor=0):
    """The error, in units of the last place of the exact result, or of `floor` if that is more."""
    info, rounded = np.finfo(got.dtype), exact.astype(got.dtype)
    size = np.clip(np.maximum(abs(exact), floor), info.tiny, info.max)
    error = np.ldexp(abs(got - exact), info.nmant + 1 - np.frexp(size)[1])
    is_same = (got == rounded) & np.isinf(got) | np.isnan(got) & np.isnan(exact)
    return np.where(is_same, 0, np.where(np.isnan(error), np.inf, error))


def assert_within(errors, bound, *operands):
    worst = np.argmax(errors)
    assert errors[worst] <= bound, f"at {[x[worst] for x in operands]}"


def assert_same(got, expected, *operands):
    """Zeros must have the same sign. NaNs need not."""
    is_same = (got == expected) & (np.signbit(got) == np.signbit(expected))
    wrong = ~(is_same | np.isnan(got) & np.isnan(expected))
    assert not wrong.any(), [x[wrong][:5] for x in (*operands, got, expected)]


def any_floats(rng, dtype, count):
    """Of either sign and any exponent, subnormals included."""
    size = np.dtype(dtype).itemsize
    infinity = np.array(np.inf, dtype).view(f"i{size}")
    sizes = rng.integers(1, infinity, count, f"i{size}").view(dtype)
    return sizes * rng.choice([-1, 1], count).astype(dtype)


@contextlib.contextmanager
def flushing_subnormals():
    """As XLA does on a CPU. In glibc's x86-64 `fenv_t`, the last word is the register MXCSR."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        pytest.skip("this sets a register of x86-64")
    libm, saved = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
    libm.fegetenv(saved)
    libm.fesetenv((ctypes.c_uint32 * 8)(*saved[:7], saved[7] | 0x8040))
    try:
        yield
    finally:
        libm.fesetenv(saved)
