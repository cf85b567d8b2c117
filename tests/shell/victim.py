"""A run for the crash test to kill. It serves one for each folder named on its input.

It forks before JAX has a backend, so that each run costs no import.
"""

import asyncio
import os
import sys
import time
import traceback
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxplan as jp


def note(folder, name, text):
    with (folder / name).open("a") as stream:
        stream.write(text + "\n")


def build(folder):
    def measure(x):
        note(folder, "effects", jp.effect_id())
        time.sleep(0.002)
        return np.sin(x * np.float32(3))

    async def measure_later(x):
        await asyncio.sleep(0)
        return measure(x)

    def sense(x):
        a, b = yield [jp.Effect(measure, x), jp.Effect(measure_later, x + 1)]
        return a * b + (yield jp.Effect(measure, a))

    def family(child):
        def spawn(x):
            children = [jp.Child(child, x=x + np.float32(i)) for i in range(2)]
            return (yield jp.Spawn(children, {}, [jp.Reduction("y", "y", "sum")]))["y"]

        return spawn

    leaf, middle, g = jp.Graph("leaf"), jp.Graph("middle"), jp.Graph("victim")
    leaf.output(y=leaf.step(sense, leaf.input("x")))
    middle.output(y=middle.step(family(leaf), middle.input("x")))

    def churn(field):
        field = 3.9 * field * (1 - field)
        return jp.Next(field, record=field[0])

    def epoch(x):
        start = g.call(lambda x: jnp.linspace(0.1, 0.8, 20_000) + 0.1 * jnp.sin(x), x)
        field = g.loop(churn, start, 30, save_every=10)
        mixed = g.step(sense, field.carry[7]) + g.step(family(middle), field.history[25])
        return jp.Next(mixed, record=field.history)

    loop = g.loop(epoch, 0.5, 5, save_every=2)
    g.output(x=loop.carry, history=loop.history)
    return jp.compile(g)


def run(folder):
    def on_event(event):
        note(folder, "events", f"{event.kind} {event.data.get('id', '')}")

    done = build(folder).run(
        {}, folder / "store", "r", on_event=on_event, child_executor=jp.ThreadExecutor()
    )
    note(folder, "result", b"".join(np.asarray(x).tobytes() for x in done.outputs.values()).hex())


if __name__ == "__main__":
    jax.config.update("jax_compilation_cache_dir", sys.argv[1])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jp.compile, jp.Graph  # noqa: B018
    for line in sys.stdin:
        if not (pid := os.fork()):
            try:
                run(Path(line.strip()))
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        print(pid, flush=True)
        sys.stdin.readline()  # Until then it is not reaped, so its id cannot be another's.
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
