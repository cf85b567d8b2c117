"""A fresh process for each case, so that no compile finds its kernel left by an earlier one."""

import multiprocessing
import platform
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from experiments.benchmarks import contenders
from experiments.benchmarks.timing import EFFORT, Effort, compile_cold
from experiments.benchmarks.workloads import Iteration
from jaxplan.core.threads.cores import cores

T = TypeVar("T")


def in_fresh_process(fn: Callable[..., T], *args: Any) -> T:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, set_up, (EFFORT,)) as pool:
        return pool.submit(fn, *args).result()


def set_up(effort: Effort) -> None:
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_enable_compilation_cache", False)
    jax.config.update("jax_compilation_cache_dir", None)
    EFFORT.rounds, EFFORT.seconds = effort.rounds, effort.seconds


def machine() -> str:
    device = jax.devices()[0].device_kind
    return f"JAX {jax.__version__} on {device}, {platform.machine()}, {cores()} cores"


def first_use_seconds() -> float:
    """Pay what a process pays once, before its first kernel, and tell how long that took.

    It is how much longer a tiny loop takes to compile than a second one, once JAX itself is warm.
    """

    def counting(stride: float) -> Iteration:
        return Iteration(
            (0.0,), lambda c, p: (c[0] * stride + p,), lambda c: c[0] > 9, jnp.ones(64)
        )

    first, second = counting(2.0), counting(3.0)
    compile_cold(jax.vmap(contenders.by_hand(first)), first.params)
    seconds = [compile_cold(jax.vmap(contenders.ours(it)), it.params)[1] for it in (first, second)]
    return seconds[0] - seconds[1]
