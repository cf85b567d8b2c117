"""Sweeps as whole commands: against Hydra, at scale, run again, checkpointed, and on two cores.

    python -m experiments.benchmarks.sweeps [--trials 1024]

Every command starts with an empty compile cache. Hydra's full run takes minutes. Linux only.
"""

import argparse
import compileall
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jaxplan

MODEL = """
import jax.numpy as jnp

START, STEPS = (2.0, 0.0), 200

def rk4(y, mu, dt=0.01):
    def van_der_pol(y):
        return jnp.stack([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]])

    k1 = van_der_pol(y)
    k2 = van_der_pol(y + dt / 2 * k1)
    k3 = van_der_pol(y + dt / 2 * k2)
    k4 = van_der_pol(y + dt * k3)
    return y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
"""
EXPERIMENT = """
import numpy as np
import jaxplan as jp
from model import START, STEPS, rk4

def small():
    g = jp.Graph()
    mu = g.input("mu", shape=())
    loop = g.loop(lambda y: g.call(rk4, y, mu), np.array(START), max_iterations=STEPS)
    g.output(x=loop.carry[0])
    return g

def ragged():
    g = jp.Graph()
    mu, steps = g.input("mu", shape=()), g.input("steps", shape=())

    def advance(state):
        y, count = state
        return jp.Next((g.call(rk4, y, mu), count + 1), until=count + 1 >= steps)

    g.output(x=g.loop(advance, (np.array(START), 0)).carry[0][0])
    return g
"""
HYDRA = """
import os
import hydra, jax, jax.numpy as jnp
from model import START, STEPS, rk4

def jitted():
    def solve(mu):
        return jax.lax.fori_loop(0, STEPS, lambda _, y: rk4(y, mu), jnp.array(START))[0]

    return jax.jit(solve)

reused = jitted() if os.environ["REUSE"] == "1" else None

@hydra.main(version_base=None, config_path=".", config_name="hydra_config")
def main(config):
    print("x =", float((reused or jitted())(config.mu)))

main()
"""
FUNCTION = """
import jax, jax.numpy as jnp
from model import START, STEPS, rk4

def solve(mu):
    return {"x": jax.lax.fori_loop(0, STEPS, lambda _, y: rk4(y, mu), jnp.array(START))[0]}
"""

VMAP = """
import sys
import jax, numpy as np
from function import solve

mu = np.random.default_rng(0).uniform(0.1, 4, int(sys.argv[1])).astype(np.float32)
print(np.asarray(jax.jit(jax.vmap(solve))(mu)["x"]).min())
"""

TRAINING = """
import jax, jax.numpy as jnp

def train(key, rate, steps):
    keys = jax.random.split(key, 3)
    x = jax.random.normal(keys[0], (128, 64))
    weights = [0.1 * jax.random.normal(key, (64, 64)) for key in keys[1:]]

    def step(weights, _):
        loss, slopes = jax.value_and_grad(
            lambda w: jnp.mean((jnp.tanh(x @ w[0]) @ w[1] - jnp.sin(x)) ** 2)
        )(weights)
        return [w - rate * slope for w, slope in zip(weights, slopes)], loss

    return {"x": jax.lax.scan(step, weights, length=steps)[1][-1]}
"""
UNCUT = """
import math
from jaxplan.cli import main
from jaxplan.cli.process import tune_process

tune_process()
from jaxplan.lowering.saved import marking

marking.SHORT_SECONDS = math.inf  # No loop is then long enough to be cut.
main()
"""

FILES = {
    "training.py": TRAINING,
    "uncut.py": UNCUT,
    "function.py": FUNCTION,
    "with_vmap.py": VMAP,
    "model.py": MODEL,
    "experiment.py": EXPERIMENT,
    "with_hydra.py": HYDRA,
    "hydra_config.yaml": "mu: 1.0",
    "config.yaml": "experiment: experiment.py:small\nsweep: {objective: {minimize: x}}",
}
JAXPLAN = [sys.executable, "-m", "jaxplan"]


class Measured(NamedTuple):
    seconds: float
    peak_bytes: int
    stdout: str


@contextmanager
def workspace() -> Iterator[Path]:
    compileall.compile_dir(Path(jaxplan.__file__).parent, quiet=2)  # As installing it does.
    with tempfile.TemporaryDirectory() as name:
        for file, text in FILES.items():
            Path(name, file).write_text(text)
        yield Path(name)


def measure(folder: Path, *command: str, **environment: str) -> Measured:
    """One command's wall time and peak resident memory."""
    inherited = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    environment = inherited | {"XDG_CACHE_HOME": tempfile.mkdtemp(dir=folder)} | environment
    stdout, stderr = folder / "stdout", folder / "stderr"
    with stdout.open("w") as out, stderr.open("w") as err:
        start = time.perf_counter()
        with subprocess.Popen(command, cwd=folder, env=environment, stdout=out, stderr=err) as job:
            _, status, usage = os.wait4(job.pid, 0)
            seconds = time.perf_counter() - start
    if status:
        raise RuntimeError(f"{' '.join(command)[:200]} failed:\n{stderr.read_text()}")
    return Measured(seconds, usage.ru_maxrss * 1024, stdout.read_text())


def sweep(folder: Path, out: str, *overrides: str, prefix: Sequence[str] = ()) -> Measured:
    return measure(folder, *prefix, *JAXPLAN, "run", "config.yaml", *overrides, "--out", out)


def outputs(folder: Path, out: str) -> list[float]:
    rows = json.loads(measure(folder, *JAXPLAN, "results", out).stdout)
    return [row["outputs"]["x"] for row in rows]


def against_hydra(trials: int = 1024) -> dict[str, Any]:
    """Seconds for the same sweep by each. Hydra's are None if it is not installed."""
    axis = "mu=" + ",".join(f"{mu:.6f}" for mu in np.linspace(0.1, 4, trials))
    with workspace() as folder:
        seconds: dict[str, Any] = {"jaxplan": sweep(folder, "out", axis).seconds}
        expected = outputs(folder, "out")
        for name, reuse in (("Hydra, jitted per trial", "0"), ("Hydra, jitted once", "1")):
            seconds[name] = None
            if importlib.util.find_spec("hydra"):
                run = measure(folder, sys.executable, "with_hydra.py", "-m", axis, REUSE=reuse)
                found = [float(line[4:]) for line in run.stdout.splitlines() if line[:4] == "x = "]
                np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
                seconds[name] = run.seconds
    return seconds


def at_scale(trials: int) -> tuple[Measured, Measured, Measured]:
    """A sweep of this many random draws of a plain function; the same command again, which must
    run none; and a script that `vmap`s the function, and stores nothing."""
    space = f"sweep.random={{samples: {trials}, space: {{mu: {{uniform: [0.1, 4]}}}}}}"
    overrides = space, "function=function.py:solve"
    with workspace() as folder:
        first, again = sweep(folder, "out", *overrides), sweep(folder, "out", *overrides)
        script = measure(folder, sys.executable, "with_vmap.py", str(trials))
        best = jaxplan.load(folder / "out").best().output("x")
    assert f"{trials} completed, 0 failed; {trials} run now" in first.stdout
    assert f"; 0 run now, {trials} already stored" in again.stdout
    np.testing.assert_allclose(best, float(script.stdout), atol=1e-2)
    return first, again, script


def checkpoint_costs(rounds: int = 3) -> Iterator[tuple[str, float, float]]:
    """For sweeps of 16 long trials, the least seconds with automatic checkpoints and with none."""

    def ragged(longest: int) -> list[str]:
        steps, mu = np.linspace(longest / 2, longest, 16, dtype=int), np.linspace(1, 2, 16)
        axes = f"sweep.zip={{steps: {steps.tolist()}, mu: {mu.tolist()}}}"
        return ["experiment=experiment.py:ragged", axes]

    training = ["function=training.py:train", "rate=range(0.01,0.165,0.01)", "steps=20000"]
    cases = {
        "A ragged ODE, native": (ragged(600_000_000), "auto"),
        "A ragged ODE, on XLA": (ragged(250_000_000), "xla"),
        "Training a network": (training, "auto"),
    }
    for name, (overrides, backend) in cases.items():
        seconds: dict[str, list[float]] = {"cut": [], "uncut": []}
        with workspace() as folder:
            for number in range(rounds):
                for how, start in (("cut", JAXPLAN), ("uncut", [sys.executable, "uncut.py"])):
                    command = *start, "run", "config.yaml", *overrides, "--out", f"{how}{number}"
                    seconds[how].append(measure(folder, *command, JAXPLAN_BACKEND=backend).seconds)
            np.testing.assert_allclose(
                outputs(folder, "cut0"), outputs(folder, "uncut0"), atol=1e-2
            )
        yield name, min(seconds["cut"]), min(seconds["uncut"])


def help_seconds() -> float:
    with workspace() as folder:
        return min(measure(folder, *JAXPLAN, "--help").seconds for _ in range(3))


def on_cores(trials: int = 1024, longest: int = 40_000_000) -> dict[int, float] | None:
    """Seconds on one core and on two, for trials sorted by cost. None without two cores."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        return None
    steps = ",".join(map(str, np.geomspace(longest / 100, longest, trials).astype(int)))
    overrides = "experiment=experiment.py:ragged", "mu=1.0", f"steps={steps}"
    seconds = {}
    with workspace() as folder:
        for count in (1, 2):
            taskset = "taskset", "-c", ",".join(map(str, cores[:count]))
            seconds[count] = sweep(folder, f"on{count}", *overrides, prefix=taskset).seconds
        np.testing.assert_allclose(outputs(folder, "on1"), outputs(folder, "on2"), atol=1e-2)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=1024, help="against Hydra; 0 leaves that out")
    trials = parser.parse_args().trials

    print(f"{trials:,} trials of a small ODE")
    seconds = against_hydra(trials) if trials else {}
    for name, taken in seconds.items():
        shown = f"{taken:8.2f} s {taken / seconds['jaxplan']:7.1f}×" if taken else "not installed"
        print(f"  {name:26}{shown}", flush=True)

    print("At scale")
    for count in (10_000, 100_000, 1_000_000):
        first, again, script = at_scale(count)
        print(
            f"  {f'{count:,} draws':18}{first.seconds:6.2f} s {first.peak_bytes / 1e6:5.0f} MB,"
            f" {first.seconds / script.seconds:.2f}× a vmap script's {script.seconds:.2f} s;"
            f" again {again.seconds:.2f} s, {again.seconds / first.seconds:.0%} of the first",
            flush=True,
        )
    print("Automatic checkpoints")
    for name, cut, uncut in checkpoint_costs():
        print(f"  {name:26}{cut:6.2f} s, {uncut:.2f} s without: {cut / uncut - 1:+.1%}", flush=True)
    print(f"jaxplan --help: {help_seconds():.2f} s", flush=True)
    if cores := on_cores():
        one, two = cores.values()
        print(f"Ragged trials: {one:.1f} s on one core, {two:.1f} s on two: {one / two:.2f}×")
    else:
        print("Ragged trials: not measured, for want of a second core")


if __name__ == "__main__":
    main()
