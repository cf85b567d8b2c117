"""Timing functions against each other."""

import statistics
import time
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxplan as jp

Check = Callable[[dict[str, list[Any]]], None]
"""Raises unless the leaves of each contender's result are right."""

ON_XLA = "jaxplan on XLA"
_SETTLE_SECONDS = 0.02
"""Numba's threads spin for a while after a call, which would slow whoever came next."""


@dataclass
class Effort:
    """A race takes at least this many rounds, and at least this long."""

    rounds: int = 5
    seconds: float = 2.0


EFFORT = Effort()


class Timing(NamedTuple):
    warm: float
    compile: float
    """Seconds to trace, lower and compile."""
    memory: int
    """Bytes of temporary buffers."""


class Race(NamedTuple):
    workload: str
    timings: dict[str, Timing]
    """jaxplan's first, and then its rivals'."""
    backend: str
    """What ran jaxplan's loops."""


def in_turns(
    calls: Mapping[str, Callable[[], Any]], repeats: int = 1, pause: float = 0.0
) -> dict[str, float]:
    """The median seconds of each call. They take turns, so that drift hits all alike.

    With a `pause`, each turn begins with it, and with an untimed call that wakes its own threads.
    """
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    began, rounds = time.perf_counter(), 0
    while rounds < EFFORT.rounds or time.perf_counter() - began < EFFORT.seconds:
        for name, call in calls.items():
            if pause:
                time.sleep(pause)
                jax.block_until_ready(call())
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


def agreeing(tolerance: float, leaves: int | None = None, but: Container[str] = ()) -> Check:
    """A check of the first `leaves` of each result, or of all. It skips those in `but`."""
    return lambda results: check_agreement(
        {name: result[:leaves] for name, result in results.items() if name not in but}, tolerance
    )


def backend_of(fn: Callable[..., Any], *args: Any) -> str:
    """The backends of the loops of `fn`, in a word or two. Empty if it has no loop."""
    return " and ".join(sorted({loop.backend for loop in jp.explain(fn, *args)}))


def compile_cold(fn: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    """The executable, and the seconds that it took to trace, lower and compile."""
    jax.clear_caches()
    start = time.perf_counter()
    compiled = jax.jit(fn).lower(*args).compile()
    return compiled, time.perf_counter() - start


def race(
    workload: str,
    functions: Mapping[str, Callable[..., Any]],
    *args: Any,
    check: Check | None = None,
    outsiders: Mapping[str, Callable[[], Any]] | None = None,
) -> Race:
    """Compile each function from cold, check that the results agree, and time them.

    If `functions["jaxplan"]` has a loop, it also races with its kernels turned off.

    Args:
        check: by default, all results have to agree to 1e-6.
        outsiders: rivals that are not JAX's. They hold their arguments, and compile on first call.
    """
    built = {name: compile_cold(fn, *args) for name, fn in functions.items()}
    if backend := backend_of(functions["jaxplan"], *args):
        with jp.backend("xla"):
            built[ON_XLA] = compile_cold(functions["jaxplan"], *args)
    calls: dict[str, Callable[[], Any]] = {n: partial(fn, *args) for n, (fn, _) in built.items()}
    costs = {
        name: (seconds, fn.memory_analysis().temp_size_in_bytes)
        for name, (fn, seconds) in built.items()
    }
    for name, call in (outsiders or {}).items():
        start = time.perf_counter()
        call()
        calls[name], costs[name] = call, (time.perf_counter() - start, 0)
    results = {name: jax.tree.leaves(jax.block_until_ready(call())) for name, call in calls.items()}
    (check or agreeing(1e-6))(results)
    warm = in_turns(calls, pause=_SETTLE_SECONDS if outsiders else 0.0)
    return Race(workload, {name: Timing(warm[name], *costs[name]) for name in calls}, backend)


def called(workload: str, calls: dict[str, Callable[..., Any]], repeats: int) -> Race:
    """The warm times of calls that are made from Python, under no `jit`."""

    def on_xla() -> Any:
        with jp.backend("xla"):
            return calls["jaxplan"]()

    if backend := backend_of(calls["jaxplan"]):
        calls = calls | {ON_XLA: on_xla}
    check_agreement({name: call() for name, call in calls.items()}, 1e-12)
    timings = {name: Timing(seconds, 0, 0) for name, seconds in in_turns(calls, repeats).items()}
    return Race(workload, timings, backend)
