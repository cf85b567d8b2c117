"""`jaxplan run --ray` on a real cluster."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import jaxplan as jp
from jaxplan.core.settings import BACKENDS
from jaxplan.core.threads.cores import cores
from jaxplan.core.threads.waiting import start

pytestmark = pytest.mark.xdist_group("ray")

EXPERIMENT = """
import os, sys
from pathlib import Path
import equinox as eqx
import jax
import jaxplan as jp
from parts.gain import GAIN

class Line(eqx.Module):
    slope: jax.Array

def build(table, log):
    with open(log, "a") as file:
        is_worker = "RAY_JOB_ID" in os.environ
        print(os.getpid() if is_worker else "driver", __file__, table, file=file)
    g = jp.Graph()
    x = g.input("x", shape=())
    y = g.branch(x < 11, {"true": lambda x: x * GAIN + float(table.read_text())}, x)
    noise = g.call(jax.random.uniform, g.key())
    g.output(y=y, tiny=(1 + (x * 0 + 2.0**-30)) - 1, noise=noise, line=g.call(Line, y))
    return g
"""

TRAINING = """
import jax.numpy as jnp
import jaxplan as jp

def build():
    g = jp.Graph()
    x = g.input("x", shape=())
    def epoch(w):
        w = g.call(lambda w, x: jnp.sin(w * x) + x, w, x)
        return jp.Next(w, record={"loss": w})
    g.output(loss=g.loop(epoch, 1.0, max_iterations=8, save_every=2, id="epochs").carry)
    return g
"""

STALLING = """
import sys, time
from pathlib import Path
import jax
import jaxplan as jp

def build(doomed, folder):
    def count(n, x):
        machine = sys.modules["ray"].get_runtime_context().get_node_id()
        with open(Path(folder, machine), "a") as file:
            print(int(x), int(n), file=file)
        if machine == doomed and n == 5:
            Path(folder, "stalled").touch()
            time.sleep(600)
        return n + 1

    g = jp.Graph()
    x = g.input("x", shape=())
    call = lambda n, x: jax.pure_callback(count, x, n, x, vmap_method="sequential")
    body = lambda n: jp.Next(g.call(call, n, x), record={"n": n})
    g.output(y=g.loop(body, x * 0, max_iterations=8, save_every=2).carry * x)
    return g
"""

WATCHING = """
import jax, numpy as np
import jaxplan as jp
from jaxplan.core.settings import BACKENDS, current_backend
from jaxplan.core.threads import cores as threads

def observe(x):
    counts = lambda x: np.float32([threads.BUDGET.cores, threads.BUDGET.held])
    budget = jax.pure_callback(counts, jax.ShapeDtypeStruct((2,), np.float32), x)
    return x * 0 + BACKENDS.index(current_backend()), budget

def build():
    g = jp.Graph()
    backend, budget = g.call(observe, g.input("x", shape=())).unpack(2)
    g.output(backend=backend, budget=budget)
    return g
"""

LOCATING = """
import os
import jax
import jaxplan as jp

def build(log, fatal=-1.0):
    def note(x):
        with open(log, "a") as file:
            print(os.getpid(), __file__, os.environ["CUDA_VISIBLE_DEVICES"], file=file)
        return os._exit(1) if x == fatal else x

    g = jp.Graph()
    call = lambda x: jax.pure_callback(note, x, x, vmap_method="sequential")
    g.output(y=g.call(call, g.input("x", shape=())))
    return g
"""


def write(folder, experiment, **config):
    (folder / "e.py").write_text(experiment)
    (folder / "c.yaml").write_text(json.dumps({"experiment": "e.py:build", **config}))
    return folder / "c.yaml"


def command(*words):
    """It inherits the driver's environment, which keeps Ray on loopback."""
    words = [sys.executable, "-m", "jaxplan", *map(str, words)]
    return subprocess.run(words, capture_output=True, text=True, timeout=240)


def test_a_sweep_runs_from_shipped_files_and_equals_a_local_one(cluster, tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "gain.py").write_text("GAIN = 3.0")
    (tmp_path / "offset.txt").write_text("0.5")
    config = write(
        tmp_path,
        EXPERIMENT,
        precision="float64",
        params={"table": {"path": "offset.txt"}, "log": str(tmp_path / "log")},
        sweep={"grid": {"x": [float(x) for x in range(12)]}, "seeds": 2, "lanes": 2},
    )
    done = command("run", config, "--out", tmp_path / "far", "--ray", cluster.address)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    builds = [line.split() for line in (tmp_path / "log").read_text().splitlines()]
    on_workers = [build for build in builds if build[0] != "driver"]
    assert len(on_workers) == len({process for process, *_ in on_workers}) == 2, builds
    assert not any(path.startswith(str(tmp_path)) for _, *paths in on_workers for path in paths)

    far, near = (
        jp.load(tmp_path / "far").table(),
        jp.run_config(config, out=tmp_path / "near").table(),
    )
    assert far.equals(near), f"{far}\n{near}"
    passed = far[far.status == "completed"]
    assert len(passed) == 22
    np.testing.assert_array_equal(passed.y, 3 * passed.x + 0.5)
    np.testing.assert_array_equal(passed.tiny, 2.0**-30)
    assert all("BranchError" in error for error in far[far.status == "failed"].error)


def test_a_worker_has_the_drivers_backend_and_its_nodes_cpus(cluster, tmp_path):
    config = write(tmp_path, WATCHING, params={"x": 1.0})
    with jp.backend("xla"):
        [trial] = jp.run_config(config, out=tmp_path / "out", ray=cluster.address)
    assert BACKENDS[int(trial.output("backend"))] == "xla"
    [cpus] = {node["Resources"].get("CPU") for node in sys.modules["ray"].nodes()} - {None}
    assert trial.output("budget").tolist() == [min(cpus, cores()), 1]


def remote_worker(label):
    """The process that `g.remote` gets there, and the GPUs that it sees."""
    look = jp.kernel(host=True)(lambda: (str(os.getpid()), os.environ["CUDA_VISIBLE_DEVICES"]))
    g = jp.Graph()
    g.output(y=g.remote(lambda: g.call(look), worker=label))
    return jp.compile(g)()["y"]


def test_a_sweep_borrows_the_workers_of_remote_nodes_and_removes_its_files(cluster, tmp_path):
    before = remote_worker("w1"), remote_worker("w2")
    config = write(tmp_path, LOCATING, params={"log": str(tmp_path / "log"), "x": 1.0})
    [trial] = jp.run_config(config, out=tmp_path / "out", ray=cluster.address)
    process, copy = (tmp_path / "log").read_text().split()
    assert (trial.output("y"), Path(copy).parent.exists()) == (1, False)
    assert (process, "") in before
    assert (remote_worker("w1"), remote_worker("w2")) == before


def test_a_bad_address_is_refused_and_starts_no_cluster(cluster, tmp_path):
    config = write(tmp_path, STALLING, params={"doomed": "", "folder": "", "x": 1.0})
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as web:
        closed.bind(("127.0.0.1", 0))
        nobody, other = (f"127.0.0.1:{each.getsockname()[1]}" for each in (closed, web))

        def answer():
            with web.accept()[0] as connection:
                connection.recv(100)
                connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

        threading.Thread(target=answer, daemon=True).start()
        for address in ("local", "local://", "", "127.0.0.1:x", f"ray://{nobody}", other):
            with pytest.raises(jp.ConfigError, match="cannot join a Ray cluster"):
                jp.run_config(config, out=tmp_path / "out", ray=address)
        done = command("run", config, "--out", tmp_path / "out", "--ray", nobody)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False), done.stderr
    assert nobody in done.stderr
    assert not (tmp_path / "out").exists()


def recorded(config, out, ray=None):
    """The results, and the passes that `on_record` was given for each `x`."""
    passes = {}

    def on_record(trial, params, loop, records):
        passes.setdefault(params["x"], []).extend(records["pass"].tolist())

    return jp.run_config(config, out=out, ray=ray, on_record=on_record), passes


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def free_cpus():
    return sys.modules["ray"].available_resources().get("CPU", 0)


def test_saved_loops_and_pruning_equal_a_local_sweeps(cluster, tmp_path):
    sweep = {
        "grid": {"x": [0.3, 0.5, 0.7, 0.9, 1.1, 1.3]},
        "objective": {"minimize": "loss"},
        "prune": {"loop": "epochs", "after": 4},
    }
    config = write(tmp_path, TRAINING, sweep=sweep)
    far, far_passes = recorded(config, tmp_path / "far", cluster.address)
    near, near_passes = recorded(config, tmp_path / "near")
    assert far_passes == near_passes
    assert set(map(len, far_passes.values())) == {4, 8}
    for one, other in zip(far, near, strict=True):
        assert (one.id, one.status) == (other.id, other.status)
        curve, expected = (trial.curves()["epochs"]["loss"] for trial in (one, other))
        np.testing.assert_allclose(curve, expected, rtol=1e-6)
        np.testing.assert_allclose(one.output("loss"), other.output("loss"), rtol=1e-6)


def test_what_on_record_raises_stops_the_sweep_and_fails_no_trial(cluster, tmp_path):
    config = write(tmp_path, TRAINING, params={"x": 0.3})
    with pytest.raises(ZeroDivisionError):
        jp.run_config(config, out=tmp_path / "out", ray=cluster.address, on_record=lambda *_: 1 / 0)
    assert not any(trial.status == "failed" for trial in jp.load(tmp_path / "out"))
    assert recorded(config, tmp_path / "out", cluster.address)[1] == {0.3: list(range(2, 8))}


def test_a_sweep_reserves_the_cpus_that_are_free_and_gives_them_back(cluster, tmp_path):
    from jaxplan.cluster import fleet, pool
    from jaxplan.cluster.reservation import Reservation

    def run(out, **options):
        return jp.run_config(config, out=tmp_path / out, ray=cluster.address, **options)

    def hold(id):
        [reservation] = [Reservation(each) for each in pool.alive() if each.id == id]
        wait_for(lambda: reservation.refresh() or reservation.is_whole)
        held.callback(reservation.release)
        return reservation.cpus

    params = {"doomed": "", "folder": str(tmp_path)}
    config = write(tmp_path, STALLING, params=params, sweep={"grid": {"x": [1.0, 2.0]}, "lanes": 1})
    total = sys.modules["ray"].cluster_resources()["CPU"]
    with ExitStack() as held, pytest.MonkeyPatch.context() as patch:
        taken = hold(cluster.w2)
        results = run("some", on_record=lambda *_: wait_for(lambda: free_cpus() == 0))
        assert [trial.output("y") for trial in results] == [8, 16]
        assert not (tmp_path / cluster.w2).exists()
        wait_for(lambda: free_cpus() == total - taken)

        hold(cluster.w1)
        warnings = []
        patch.setattr(fleet._log, "warning", lambda text, *args: warnings.append(text % args))
        patch.setattr(fleet, "_QUIET_SECONDS", 0)
        patch.setattr(fleet, "BLOCKED_SECONDS", 0.1)
        with pytest.raises(jp.ExecutionError, match="no CPU is free"):
            run("none")
        assert ["no CPU is free" in warning for warning in warnings] == [True]
        assert remote_worker("w1")  # It needs no CPU.
    wait_for(lambda: free_cpus() == total)


def test_a_driver_stopped_by_sigterm_ends_and_resumes(cluster, tmp_path):
    """Its worker stalls for longer than the test waits."""
    params = {"doomed": cluster.w1, "folder": str(tmp_path), "x": 3.0}
    experiment = STALLING.replace("machine == doomed", 'not Path(folder, "stalled").exists()')
    config, out = write(tmp_path, experiment, params=params), tmp_path / "out"
    words = [sys.executable, "-m", "jaxplan", "run", config, "--out", out, "--ray", cluster.address]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as driver:
        try:
            wait_for(lambda: (tmp_path / "stalled").exists() or driver.poll() is not None)
            [running] = jp.load(out, running=True)
            driver.terminate()
            errors = driver.communicate(timeout=60)[1]
        finally:
            driver.kill()
    assert (driver.returncode, "Traceback" in errors) == (128 + signal.SIGTERM, False), errors
    [curves] = running.curves().values()
    assert (running.status, curves["n"].tolist()) == ("running", [0, 1, 2, 3])
    [trial], passes = recorded(config, out, cluster.address)
    assert (trial.output("y"), passes) == (24, {3: [4, 5, 6, 7]})


def test_a_node_killed_in_mid_job_loses_only_its_last_segment(cluster, tmp_path):
    config = write(
        tmp_path,
        STALLING,
        params={"doomed": cluster.w2, "folder": str(tmp_path)},
        sweep={"grid": {"x": [float(x) for x in range(16)]}, "lanes": 2},
    )

    def passes_on(machine):
        lines = (tmp_path / machine).read_text().splitlines()
        return [tuple(map(int, line.split())) for line in lines]

    killing = start(lambda: (wait_for((tmp_path / "stalled").exists), cluster.kill_w2()))
    results, heard = recorded(config, tmp_path / "out", cluster.address)
    killing.result()
    saved = [(x, n) for x, n in passes_on(cluster.w2) if n < 4]
    cluster.add_w2()
    assert saved
    assert sorted(saved + passes_on(cluster.w1)) == [(x, n) for x in range(16) for n in range(8)]
    assert heard == {x: list(range(8)) for x in range(16)}
    assert [trial.output("y") for trial in results] == [8 * x for x in range(16)]
    assert sys.modules["ray"].is_initialized()


def test_a_sweep_takes_all_gpus_and_outlives_a_batch_that_kills_its_workers(cluster, tmp_path):
    params = {"log": str(tmp_path / "log"), "fatal": 1.0}
    config = write(tmp_path, LOCATING, params=params, sweep={"grid": {"x": [1.0, 2.0]}, "lanes": 1})
    with cluster.with_w3(gpus=2):
        assert remote_worker("w3")[1] in ("0", "1")
        table = jp.run_config(config, out=tmp_path / "out", ray=cluster.address).table()
        assert remote_worker("w3")[1] in ("0", "1")
    seen = {line.split()[2] for line in (tmp_path / "log").read_text().splitlines()}
    assert seen <= {"0,1", "1,0"}
    killer, other = table.sort_values("x").itertuples()
    assert "3 workers died" in killer.error
    assert (other.status, other.y) == ("completed", 2)
