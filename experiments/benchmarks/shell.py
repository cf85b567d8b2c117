"""What the shell costs: durable effects, replay, checkpoints and children.

    python -m experiments.benchmarks.shell [--folder DIR]

Stores are made in DIR, so choose the disk that you will use. The rival needs `pip install dbos`.
"""

import argparse
import importlib.util
import tempfile
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxplan as jp

Rival = Callable[[int], Any]
"""It takes the number of the round."""


def best_of(rounds: int, **rivals: Rival) -> tuple[dict[str, Any], dict[str, float]]:
    """Each rival's result and least time. They run in turns, after one round to warm up."""
    results, seconds = {}, dict.fromkeys(rivals, np.inf)
    for number in range(rounds + 1):
        for name, rival in rivals.items():
            began = time.perf_counter()
            results[name] = jax.block_until_ready(rival(number))
            if number:
                seconds[name] = min(seconds[name], time.perf_counter() - began)
    return results, seconds


def output(run: jp.Run, name: str) -> jax.Array:
    assert run.outputs is not None, run.status
    return run.outputs[name]


def increment(x: int) -> int:
    return x + 1


def counting(effects: int) -> jp.Program:
    def count() -> Generator[jp.Effect, int, int]:
        total = 0
        for _ in range(effects):
            total = yield jp.Effect(increment, total)
        return total

    g = jp.Graph("count")
    g.output(total=g.step(count))
    return jp.compile(g)


@contextmanager
def dbos_counting(folder: Path, effects: int) -> Iterator[Callable[[], int]]:
    """The same work as a DBOS workflow on SQLite. With no conductor or export, it stays local."""
    from dbos import DBOS

    url = f"sqlite:///{folder / 'dbos.sqlite'}"
    config = {"name": "bench", "system_database_url": url, "log_level": "ERROR"}
    DBOS(config=config | {"run_admin_server": False, "enable_otlp": False})
    step = DBOS.step()(increment)

    @DBOS.workflow()
    def count() -> int:
        total = 0
        for _ in range(effects):
            total = step(total)
        return total

    DBOS.launch()
    try:
        yield count
    finally:
        DBOS.destroy(destroy_registry=True)


def durable_effect(folder: Path, effects: int = 1000, rounds: int = 3) -> dict[str, Any]:
    """Seconds for each effect, with opening and closing the store. DBOS's is None if missing."""
    program = counting(effects)

    def ours(number: int) -> jax.Array:
        return output(program.run({}, folder / "effects", f"run {number}"), "total")

    if importlib.util.find_spec("dbos") is None:
        results, seconds = best_of(rounds, jaxplan=ours)
    else:
        with dbos_counting(folder, effects) as count:
            results, seconds = best_of(rounds, jaxplan=ours, dbos=lambda number: count())
    assert all(total == effects for total in results.values())
    return {"dbos": None} | {name: total / effects for name, total in seconds.items()}


def replay(
    folder: Path, sizes: Sequence[int] = (10_000, 100_000), rounds: int = 2
) -> dict[int, float]:
    """Seconds to replay a finished run, for each number of effects."""

    def rival(effects: int) -> Rival:
        program = counting(effects)
        return lambda number: output(program.run({}, folder / f"replay {effects}"), "total")

    results, seconds = best_of(rounds, **{str(size): rival(size) for size in sizes})
    assert all(results[str(size)] == size for size in sizes)
    return {size: seconds[str(size)] for size in sizes}


def checkpoints(
    folder: Path, size: int, segment_seconds: float = 1.0, segments: int = 4, rounds: int = 3
) -> dict[str, float]:
    """Seconds for one long loop and for the same in segments, on a lattice of `size` maps."""

    def lattice(x: jax.Array) -> jax.Array:
        y = 3.9 * x * (1 - x)
        return 0.9 * y + 0.1 * jnp.roll(y, 1)

    def program(passes: int, save_every: int | None = None) -> jp.Program:
        g = jp.Graph("lattice")
        g.output(
            x=g.loop(
                lambda x: g.call(lattice, x), g.input("x"), passes, save_every=save_every
            ).carry
        )
        return jp.compile(g)

    def time_of(probe: jp.Program) -> float:
        return best_of(2, probe=lambda number: probe(x))[1]["probe"]

    x = np.linspace(0.1, 0.9, size, dtype=np.float32)
    passes, taken = 100, 0.0
    while taken < segment_seconds / 10:
        taken = time_of(program(passes := passes * 4))
    every = int(passes * segment_seconds / taken)
    long = program(every * segments, every)
    results, seconds = best_of(
        rounds,
        whole=lambda number: long(x)["x"],
        segmented=lambda number: output(long.run({"x": x}, folder / f"{size}", f"{number}"), "x"),
    )
    np.testing.assert_array_equal(results["whole"], results["segmented"])
    return seconds


def children(folder: Path | None = None, count: int = 1000, rounds: int = 5) -> dict[str, float]:
    """Seconds for a whole run that spawns `count` square roots, under each executor."""
    child = jp.Graph("sqrt")
    a = child.input("a", shape=())

    def refine(x: jp.Ref) -> jp.Next:
        y = (x + a / x) / 2
        return jp.Next(y, until=abs(y - x) < 1e-5)

    child.output(root=child.loop(refine, a, max_iterations=50).carry)

    def parent() -> Generator[jp.Spawn, Any, Any]:
        batch = [jp.Child(child, a=1.0 + i) for i in range(count)]
        return (yield jp.Spawn(batch, {}, [jp.Reduction("root", "sum", "sum")]))["sum"]

    g = jp.Graph("parent")
    g.output(sum=g.step(parent))
    program = jp.compile(g)

    def rival(executor: jp.InlineExecutor | jp.BatchedExecutor) -> Rival:
        store = folder and folder / type(executor).__name__
        return lambda n: output(program.run({}, store, f"{n}", child_executor=executor), "sum")

    rivals = {"inline": rival(jp.InlineExecutor()), "batched": rival(jp.BatchedExecutor())}
    results, seconds = best_of(rounds, **rivals)
    for total in results.values():
        np.testing.assert_allclose(total, np.sqrt(1.0 + np.arange(count)).sum(), rtol=1e-4)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--folder", help="where to make the stores")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as name:
        folder = Path(name)
        ours, dbos = itemgetter("jaxplan", "dbos")(durable_effect(folder))
        rival = f"{dbos * 1e3:.2f} ms ({dbos / ours:.1f}x)" if dbos else "not installed"
        print(f"a durable effect: {ours * 1e3:.3f} ms; a DBOS step: {rival}")
        for effects, seconds in replay(folder).items():
            each = seconds / effects * 1e6
            print(f"replaying {effects:,} effects: {seconds:.2f} s, {each:.1f} us each")
        for size in (16, 1_000_000):
            whole, segmented = checkpoints(folder, size).values()
            print(
                f"save_every with a carry of {4 * size:,} bytes: {segmented:.3f} s against "
                f"{whole:.3f} s ({segmented / whole - 1:+.1%})"
            )
        for label, store in (("no store", None), ("a store", folder)):
            inline, batched = children(store).values()
            print(
                f"1,000 children, {label}: inline {inline * 1e3:.0f} ms, batched "
                f"{batched * 1e3:.1f} ms ({inline / batched:.1f}x)"
            )


if __name__ == "__main__":
    main()
