"""What a sweep's threads tell native kernels: the backend, and which cores are taken."""

import threading

import pytest

import jaxplan as jp
from jaxplan.core.settings import BACKENDS
from jaxplan.core.threads.cores import BUDGET

EXPERIMENT = """
import jaxplan as jp
from jaxplan.core.settings import BACKENDS, current_backend

def seen(x):
    return x * 0 + BACKENDS.index(current_backend())

def build(kind):
    g = jp.Graph()
    x = g.input("x", shape=())
    x = g.call(jp.kernel(host=True)(lambda x: x), x) if kind == "effectful" else x
    every = 1 if kind == "saved" else None
    g.output(y=g.loop(lambda x: g.call(seen, x), x, max_iterations=2, save_every=every).carry)
    return g
"""


@pytest.mark.parametrize("kind", ["plain", "saved", "effectful"])
def test_trials_run_under_the_callers_backend_which_is_no_part_of_their_ids(project, kind):
    run, ids = project(EXPERIMENT), []
    for name in ("xla", "native"):
        with jp.backend(name):
            trials = run(f"kind={kind}", "x=1.0,2.0", out=name)
        assert [BACKENDS[int(trial.output("y"))] for trial in trials] == [name, name]
        ids.append([trial.id for trial in trials])
    assert ids[0] == ids[1]


COUNTING = """
import jax, numpy as np
import jaxplan as jp
from jaxplan.core.threads import cores as threads

def build(kind):
    def held(x):
        jp.meet()
        count = threads.BUDGET.held
        jp.meet()
        return np.float32(count)

    def callback(x):
        return jax.pure_callback(held, x, x, vmap_method="sequential")

    g = jp.Graph()
    kernel = jp.kernel(host=True)(held) if kind == "effectful" else callback
    g.output(held=g.call(kernel, g.input("x", shape=())))
    return g
"""


@pytest.mark.parametrize("kind", ["plain", "effectful"])
@pytest.mark.parametrize("batches", [1, 2])
def test_a_core_is_held_for_each_running_batch_and_no_other(project, monkeypatch, kind, batches):
    monkeypatch.setattr(BUDGET, "cores", 2)
    monkeypatch.setattr(jp, "meet", threading.Barrier(batches, timeout=60).wait, raising=False)
    run = project(COUNTING, f"sweep: {{grid: {{x: {[1.0, 2.0][:batches]}}}}}")
    assert [trial.output("held") for trial in run(f"kind={kind}")] == [batches] * batches
    assert BUDGET.held == 0
