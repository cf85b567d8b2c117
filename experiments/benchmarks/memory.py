"""What a million lanes need, beside the bytes of their inputs and outputs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

import jaxplan as jp
from experiments.benchmarks import contenders as c
from experiments.benchmarks import workloads as w
from experiments.benchmarks.process import in_fresh_process
from experiments.benchmarks.tables import markdown
from experiments.benchmarks.timing import ON_XLA, backend_of

LANES = 1_000_000
_RUN = (w.escape_time, w.lorenz, w.newton)
"""A million lanes of these take seconds. The others are only compiled."""
_STATUS = Path("/proc/self/status")


def _functions(it: w.Iteration, is_gradient: bool) -> tuple[c.Function, c.Function]:
    """jaxplan's, and its rival."""
    if is_gradient:
        return jax.vmap(c.gradient(c.ours(it))), jax.vmap(c.gradient(c.by_equinox(it)))
    return jax.vmap(c.ours(it)), jax.vmap(c.by_hand(it))


def _analysis(fn: c.Function, params: Any) -> Any:
    return jax.jit(fn).lower(params).compile().memory_analysis()


def _resident(field: str) -> int:
    """A field of this process's status, in bytes. `getrusage` would count its parent's peak."""
    return int(_STATUS.read_text().partition(f"{field}:")[2].split()[0]) * 1024


def _resident_bytes(make: Callable[[], w.Iteration], is_gradient: bool, lanes: int) -> list[int]:
    """Just before the call, and the peak of the process. This sees what a kernel allocates, too."""
    it = make()
    params = w.with_lanes(it, lanes)
    compiled = jax.jit(_functions(it, is_gradient)[0]).lower(params).compile()
    before = _resident("VmRSS")
    jax.block_until_ready(compiled(params))
    return [before, _resident("VmHWM")]


def _megabytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB"


def report(quick: bool) -> str:
    lanes, rows = LANES // 100 if quick else LANES, []
    for make in (*w.SMALL, w.newton):
        it = make()
        params = jax.ShapeDtypeStruct((lanes,), it.params.dtype)
        for is_gradient in (False, True):
            ours, rival = _functions(it, is_gradient)
            found = _analysis(ours, params)
            with jp.backend("xla"):
                on_xla = _analysis(ours, params)
            sizes = [found.argument_size_in_bytes + found.output_size_in_bytes]
            sizes += [x.temp_size_in_bytes for x in (found, on_xla, _analysis(rival, params))]
            resident = ["not run"] * 2
            if make in _RUN and _STATUS.exists() and jax.default_backend() == "cpu":
                measured = in_fresh_process(_resident_bytes, make, is_gradient, lanes)
                resident = list(map(_megabytes, measured))
            name = make.__name__ + ", gradient" * is_gradient
            rows.append([name, backend_of(ours, params), *map(_megabytes, sizes), *resident])
    temporary = [f"temporary, {name}" for name in ("jaxplan", ON_XLA, "vmap")]
    header = [f"{lanes:,} lanes", "backend", "inputs and outputs", *temporary]
    return markdown([*header, "resident before the call", "resident at the peak"], rows)
