"""The small ensembles as a careful person would write them for Numba: scalars, on all cores.

No loop allocates, and none uses fast-math. Where XLA would multiply by a constant's reciprocal,
so do these. Each gives the leaves of its workload's results, in order.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
from numba import prange

from experiments.benchmarks.workloads import Filter, Iteration

_CHUNKS_PER_THREAD = 16
"""Lanes differ in cost, so each thread takes a chunk at a time."""

# NumPy's error model spares each division a test for zero.
_inlined = numba.njit(inline="always", error_model="numpy")
_parallel = numba.njit(parallel=True, error_model="numpy")
_f32, _u32 = np.float32, np.uint32


@_inlined
def _oscillator(x: float, v: float, mu: float) -> Any:
    return v, mu * (1 - x * x) * v - x


@_parallel
def van_der_pol(mus: Any) -> Any:
    ts, ys, hs = np.empty(len(mus)), np.empty((len(mus), 2)), np.empty(len(mus))
    for lane in prange(len(mus)):
        mu, t, x, v, h = mus[lane], 0.0, 2.0, 0.0, 1e-3
        while t < 20:
            h = min(h, 20 - t)
            x1, v1 = _oscillator(x, v, mu)
            x2, v2 = _oscillator(x + h / 2 * x1, v + h / 2 * v1, mu)
            x3, v3 = _oscillator(x + 0.75 * h * x2, v + 0.75 * h * v2, mu)
            new_x = x + h * (2 * x1 + 3 * x2 + 4 * x3) * (1 / 9)
            new_v = v + h * (2 * v1 + 3 * v2 + 4 * v3) * (1 / 9)
            x4, v4 = _oscillator(new_x, new_v, mu)
            a = h * (-5 / 72 * x1 + 1 / 12 * x2 + 1 / 9 * x3 - x4 / 8) / (1e-4 + 1e-4 * abs(x))
            b = h * (-5 / 72 * v1 + 1 / 12 * v2 + 1 / 9 * v3 - v4 / 8) / (1e-4 + 1e-4 * abs(v))
            ratio = math.sqrt((a * a + b * b) / 2)
            if ratio <= 1:
                t, x, v = t + h, new_x, new_v
            h *= min(max(0.9 * ratio ** (-1 / 3), 0.2), 5.0)
        ts[lane], ys[lane, 0], ys[lane, 1], hs[lane] = t, x, v, h
    return ts, ys, hs


@_parallel
def escape_time(cs: Any) -> Any:
    xs = np.empty(len(cs))
    for lane in prange(len(cs)):
        c, x = cs[lane], 0.0
        while x <= 2:
            x = x * x + c
        xs[lane] = x
    return (xs,)


@_inlined
def _convection(x: Any, y: Any, z: Any, rho: Any) -> Any:
    return _f32(10) * (y - x), x * (rho - z) - y, x * y - _f32(8 / 3) * z


@_parallel
def lorenz(rhos: Any) -> Any:
    counts, ys = np.empty(len(rhos), np.int32), np.empty((len(rhos), 3), _f32)
    h, half, sixth, two = _f32(0.001), _f32(0.001 / 2), _f32(0.001 / 6), _f32(2)
    for lane in prange(len(rhos)):
        rho, count, x, y, z = rhos[lane], 0, _f32(1), _f32(0), _f32(0)
        while count < 1000:
            x1, y1, z1 = _convection(x, y, z, rho)
            x2, y2, z2 = _convection(x + half * x1, y + half * y1, z + half * z1, rho)
            x3, y3, z3 = _convection(x + half * x2, y + half * y2, z + half * z2, rho)
            x4, y4, z4 = _convection(x + h * x3, y + h * y3, z + h * z3, rho)
            x += sixth * (x1 + two * x2 + two * x3 + x4)
            y += sixth * (y1 + two * y2 + two * y3 + y4)
            z += sixth * (z1 + two * z2 + two * z3 + z4)
            count += 1
        counts[lane], ys[lane, 0], ys[lane, 1], ys[lane, 2] = count, x, y, z
    return counts, ys


@_inlined
def _swing(a: float, b: float, u: float, v: float, drive: float) -> Any:
    return u, v, math.sin(b - a) - 2 * math.sin(a), drive * math.cos(a) - math.sin(b) - 0.05 * v


@_parallel
def pendulum(drives: Any) -> Any:
    ts, ys = np.empty(len(drives)), np.empty((len(drives), 4))
    h, half = 0.01, 0.01 / 2
    for lane in prange(len(drives)):
        p, t, a, b, u, v = drives[lane], 0.0, 0.0, 0.0, 0.0, 0.0
        while t < 20 and abs(b) <= 3:
            a1, b1, u1, v1 = _swing(a, b, u, v, p)
            a2, b2, u2, v2 = _swing(a + half * a1, b + half * b1, u + half * u1, v + half * v1, p)
            a3, b3, u3, v3 = _swing(a + half * a2, b + half * b2, u + half * u2, v + half * v2, p)
            a4, b4, u4, v4 = _swing(a + h * a3, b + h * b3, u + h * u3, v + h * v3, p)
            a += h / 6 * (a1 + 2 * a2 + 2 * a3 + a4)
            b += h / 6 * (b1 + 2 * b2 + 2 * b3 + b4)
            u += h / 6 * (u1 + 2 * u2 + 2 * u3 + u4)
            v += h / 6 * (v1 + 2 * v2 + 2 * v3 + v4)
            t += h
        ts[lane], ys[lane, 0], ys[lane, 1], ys[lane, 2], ys[lane, 3] = t, a, b, u, v
    return ts, ys


@_inlined
def _eliminated(pivot: Any, row: Any) -> Any:
    factor = row[0] / pivot[0]
    return row[1] - factor * pivot[1], row[2] - factor * pivot[2], row[3] - factor * pivot[3]


@_inlined
def _solve(first: Any, second: Any, third: Any) -> Any:
    """Elimination with partial pivoting. Each row ends with its right-hand side."""
    if abs(second[0]) > abs(first[0]):
        first, second = second, first
    if abs(third[0]) > abs(first[0]):
        first, third = third, first
    upper, lower = _eliminated(first, second), _eliminated(first, third)
    if abs(lower[0]) > abs(upper[0]):
        upper, lower = lower, upper
    factor = lower[0] / upper[0]
    z = (lower[2] - factor * upper[2]) / (lower[1] - factor * upper[1])
    y = (upper[2] - upper[1] * z) / upper[0]
    return (first[3] - first[1] * y - first[2] * z) / first[0], y, z


@_parallel
def newton(loads: Any) -> Any:
    changes, xs = np.empty(len(loads)), np.empty((len(loads), 3))
    for lane in prange(len(loads)):
        load, change, x, y, z = loads[lane], 1.0, 1.0, 1.0, 1.0
        while change >= 1e-9:
            dx, dy, dz = _solve(
                (3 * x * x + 2, 0.0, -1.0, x * x * x + 2 * x - z - load),
                (-1.0, 3 * y * y + 2, 0.0, y * y * y + 2 * y - x - 2 * load),
                (0.0, -1.0, 3 * z * z + 2, z * z * z + 2 * z - y - 3 * load),
            )
            change, x, y, z = max(abs(dx), abs(dy), abs(dz)), x - dx, y - dy, z - dz
        changes[lane], xs[lane, 0], xs[lane, 1], xs[lane, 2] = change, x, y, z
    return changes, xs


@_inlined
def _mixed(x: Any, y: Any, distance: int) -> Any:
    # Numba widens each result to 64 bits. Cut back at once, it becomes one 32-bit instruction.
    x = _u32(x + y)
    return x, _u32(x ^ _u32(_u32(y << _u32(distance)) | _u32(y >> _u32(32 - distance))))


@numba.njit
def _rounds(x: Any, y: Any, distances: Any, a: Any, b: Any, number: int) -> Any:
    x, y = _mixed(x, y, distances[0])
    x, y = _mixed(x, y, distances[1])
    x, y = _mixed(x, y, distances[2])
    x, y = _mixed(x, y, distances[3])
    return _u32(x + a), _u32(y + b + _u32(number))


@numba.njit
def _threefry(a: Any, b: Any, counter: int) -> Any:
    """Threefry-2x32 with the key `(a, b)`, of the block `(0, counter)`, as JAX hashes an index."""
    c, odd, even = _u32(a ^ b ^ _u32(0x1BD11BDA)), (13, 15, 26, 6), (17, 29, 16, 24)
    x, y = _rounds(a, _u32(b + _u32(counter)), odd, b, c, 1)
    x, y = _rounds(x, y, even, c, a, 2)
    x, y = _rounds(x, y, odd, a, b, 3)
    x, y = _rounds(x, y, even, b, c, 4)
    return _rounds(x, y, odd, c, a, 5)


@_inlined
def _uniform(a: Any, b: Any, index: int) -> float:
    high, low = _threefry(a, b, index)
    return float((np.int64(high) << 20) | (np.int64(low) >> 12)) * 2.0**-52


@_parallel
def first_passage(seeds: Any) -> Any:
    counts, xs = np.empty(len(seeds), np.int32), np.empty((len(seeds), 2))
    h = 0.005
    for lane in prange(len(seeds)):
        seed, count, x, y = _u32(seeds[lane]), 0, 0.0, 0.0
        while x * x + y * y <= 1:
            a, b = _threefry(_u32(0), seed, count)
            length = math.sqrt(-2 * h * math.log(1 - _uniform(a, b, 0)))
            angle = 2 * math.pi * _uniform(a, b, 1)
            x, y = (1 - h) * x + length * math.cos(angle), (1 - h) * y + length * math.sin(angle)
            count += 1
        counts[lane], xs[lane, 0], xs[lane, 1] = count, x, y
    return counts, xs


@_parallel
def collatz(firsts: Any) -> Any:
    counts, lasts, peaks = np.empty_like(firsts), np.empty_like(firsts), np.empty_like(firsts)
    for lane in prange(len(firsts)):
        count, n, peak = 0, firsts[lane], 0
        while n != 1:
            n = 3 * n + 1 if n & 1 else n >> 1
            count, peak = count + 1, max(peak, n)
        counts[lane], lasts[lane], peaks[lane] = count, n, peak
    return counts, lasts, peaks


@_parallel
def kalman(series: Any, noises: Any) -> Any:
    lanes = len(noises)
    misfits, means, covariances = np.empty(lanes), np.empty((lanes, 2)), np.empty((lanes, 2, 2))
    levels = np.empty((lanes, len(series)))
    for lane in prange(lanes):
        noise, misfit, level, slope, a, b, c = noises[lane], 0.0, 0.0, 0.0, 1.0, 0.0, 1.0
        for row in range(len(series)):
            level, a, b, c = level + slope, a + 2 * b + c + noise, b + c, c + noise
            surprise, variance = series[row] - level, a + 1
            first, second = a / variance, b / variance
            level, slope = level + first * surprise, slope + second * surprise
            a, b, c = a - first * a, b - first * b, c - second * b
            misfit += surprise * surprise / variance + math.log(variance)
            levels[lane, row] = level
        misfits[lane], means[lane, 0], means[lane, 1] = misfit, level, slope
        covariances[lane, 0, 0], covariances[lane, 0, 1] = a, b
        covariances[lane, 1, 0], covariances[lane, 1, 1] = b, c
    return misfits, means, covariances, levels


_SOLVERS = {
    solve.__name__: solve
    for solve in (
        van_der_pol,
        escape_time,
        lorenz,
        pendulum,
        newton,
        first_passage,
        collatz,
        kalman,
    )
}


def by_numba(name: str, work: Iteration | Filter) -> dict[str, Callable[[], Any]]:
    """Calls that solve all the lanes of the workload of this name. The first one compiles.

    The one on a single thread shows whether the other had the machine to itself.
    """
    rows = [np.array(work.rows)] if isinstance(work, Filter) else []
    solve = partial(_SOLVERS[name], *rows, np.array(work.params))

    def call(threads: int) -> Any:
        numba.set_num_threads(threads)
        with numba.parallel_chunksize(max(1, len(work.params) // (_CHUNKS_PER_THREAD * threads))):
            return solve()

    everything = numba.config.NUMBA_NUM_THREADS
    return {"Numba": partial(call, everything), "Numba, one thread": partial(call, 1)}
