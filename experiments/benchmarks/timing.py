"""Timing functions against each other."""

import statistics
import time
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

_BUDGET = 2.0
"""Seconds of warm calls for one race, unless five rounds take longer."""


class Timing(NamedTuple):
    warm: float
    compile: float
    """Seconds to trace, lower and compile."""
    memory: int
    """Bytes of temporary buffers."""


def in_turns(calls: Mapping[str, Callable[[], Any]], repeats: int = 1) -> dict[str, float]:
    """The median seconds of each call. They take turns, so that drift hits all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    began, rounds = time.perf_counter(), 0
    while rounds < 5 or time.perf_counter() - began < _BUDGET:
        for name, call in calls.items():
            start = time.perf_counter()
            for _ in range(repeats):
                result = call()
            jax.block_until_ready(result)
            seconds[name].append((time.perf_counter() - start) / repeats)
        rounds += 1
    return {name: statistics.median(times) for name, times in seconds.items()}


def check_agreement(results: Mapping[str, Any], tolerance: float) -> None:
    """Each leaf must match the first result's, to `tolerance` of its largest entry or of 1."""
    (_, first), *others = results.items()
    for name, result in others:
        for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(result), strict=True):
            allowed = tolerance * max(1, np.abs(a).max())
            np.testing.assert_allclose(b, a, rtol=0, atol=allowed, equal_nan=False, err_msg=name)


def race(
    functions: Mapping[str, Callable[..., Any]],
    *args: Any,
    tolerance: float = 1e-6,
    unchecked: Container[str] = (),
) -> dict[str, Timing]:
    """Compile each function from cold, check that the results agree, and time them."""
    compiled: dict[str, Any] = {}
    compile_times = {}
    for name, fn in functions.items():
        jax.clear_caches()
        start = time.perf_counter()
        compiled[name] = jax.jit(fn).lower(*args).compile()
        compile_times[name] = time.perf_counter() - start
    results = {name: fn(*args) for name, fn in compiled.items()}
    check_agreement({name: r for name, r in results.items() if name not in unchecked}, tolerance)
    warm = in_turns({name: lambda fn=fn: fn(*args) for name, fn in compiled.items()})
    return {
        name: Timing(warm[name], compile_times[name], fn.memory_analysis().temp_size_in_bytes)
        for name, fn in compiled.items()
    }
