"""Race the SMALL workloads on a GPU, against `vmap` and a hand-written CUDA kernel."""

import argparse
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import jax

from experiments.benchmarks import contenders as c
from experiments.benchmarks import workloads as w
from experiments.benchmarks.cuda import Kernels, Launch
from experiments.benchmarks.process import first_use_seconds, machine, set_up
from experiments.benchmarks.tables import table
from experiments.benchmarks.timing import (
    Effort,
    Race,
    Timing,
    agreeing,
    backend_of,
    compile_cold,
    in_turns,
)

_LANES = (1024, 65_536, 1_048_576)
_EFFORT = Effort(rounds=3, seconds=0.5)
_BY_HAND = "CUDA by hand"


def _race(name: str, it: w.Iteration, kernels: Kernels | None, with_vmap: bool) -> Race:
    ours, params = jax.vmap(c.ours(it)), it.params
    functions = {"jaxplan": ours} | ({"vmap": jax.vmap(c.by_hand(it))} if with_vmap else {})
    calls: dict[str, Callable[[], Any]] = {}
    costs, results = {}, {}
    for contender, fn in functions.items():
        compiled, seconds = compile_cold(fn, params)
        calls[contender] = partial(compiled, params)
        costs[contender] = seconds, compiled.memory_analysis().temp_size_in_bytes
        results[contender] = jax.tree.leaves(jax.device_get(compiled(params)))
    with ExitStack() as stack:
        if kernels:
            launch = Launch(kernels, name, params, results["jaxplan"])
            stack.enter_context(closing(launch))()
            calls[_BY_HAND], costs[_BY_HAND], results[_BY_HAND] = launch, (0, 0), launch.results()
        agreeing(it.tolerance, it.checked)(results)
        warm = in_turns(calls)
    return Race(name, {n: Timing(warm[n], *costs[n]) for n in calls}, backend_of(ours, params))


class _Schedule:
    """Gives each race an equal share of the time that is left, and skips what would overrun it."""

    def __init__(self, races: int, seconds: float) -> None:
        self._races, self._end = races, time.monotonic() + seconds
        self.disagreements: list[str] = []
        self._earlier: dict[tuple[str, str], list[tuple[int, Timing]]] = {}

    def races(self, lanes: int, kernels: Kernels | None) -> Iterator[Race]:
        for make in w.SMALL:
            name, left = make.__name__, self._end - time.monotonic()
            share, self._races = left / self._races, self._races - 1
            ours, rival = (self._expected(name, n, lanes) for n in ("jaxplan", "vmap"))
            if ours > left:
                print(f"Skipped {name}: jaxplan may take {ours:.0f} s, and {left:.0f} s are left.")
                continue
            if not (with_vmap := ours + rival <= share):
                print(
                    f"Skipped vmap of {name}: it may take {rival:.0f} s, of {share:.0f} s for all."
                )
            it = make()
            try:
                race = _race(name, it._replace(params=w.with_lanes(it, lanes)), kernels, with_vmap)
            except AssertionError as error:  # The other races are still worth their time.
                self.disagreements.append(f"{name} at {lanes:,} lanes: {error}")
                continue
            for contender, timing in race.timings.items():
                self._earlier.setdefault((name, contender), []).append((lanes, timing))
            yield race

    def _expected(self, name: str, contender: str, lanes: int) -> float:
        """Seconds to compile, check and time it, going by its last two sizes.

        A GPU that is not yet full takes more lanes for free, so one size says nothing of the next.
        """
        earlier = self._earlier.get((name, contender), [])
        if not earlier:
            return 0
        (few, before), (many, last) = earlier[-2:][0], earlier[-1]
        per_lane = max(0, last.warm - before.warm) / max(1, many - few)
        return last.compile + (last.warm + per_lane * (lanes - many)) * (1 + _EFFORT.rounds)


def _require_gpu() -> None:
    try:
        jax.devices("cuda")
    except RuntimeError as error:
        sys.exit(
            f"JAX sees no CUDA GPU: {error}\nCheck that nvidia-smi shows one, and that neither "
            "JAX_PLATFORMS nor CUDA_VISIBLE_DEVICES hides it."
        )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lanes", type=int, nargs="+", default=_LANES, help="the batches' sizes")
    parser.add_argument("--seconds", type=float, default=150, help="the time for all the races")
    parser.add_argument("--check", action="store_true", help="only check that JAX sees a GPU")
    parser.add_argument("--cpu", action="store_true", help="try it here, without the CUDA rival")
    options = parser.parse_args(arguments)
    if options.cpu:
        jax.config.update("jax_platforms", "cpu")
    else:
        _require_gpu()
    if options.check:
        print(machine())
        return
    sizes = sorted(set(options.lanes))
    schedule = _Schedule(len(sizes) * len(w.SMALL), options.seconds)
    set_up(_EFFORT)
    print(f"{machine()}. Each cell: warm time, compile time, temporary memory.")
    print(f"Compile times leave out {first_use_seconds():.2f} s that a process pays once.")
    kernels = None if options.cpu else Kernels()
    for lanes in sizes:
        print(f"\n{lanes:,} lanes\n")
        if races := list(schedule.races(lanes, kernels)):
            print(table(races), flush=True)
    if schedule.disagreements:
        sys.exit("\n".join(["Results disagree, so these were not timed.", *schedule.disagreements]))


if __name__ == "__main__":
    main()
