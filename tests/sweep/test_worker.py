"""A cluster's worker, in this process: it runs only the graph that its driver hashed."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxplan.cluster.actor import Actor, Terms
from jaxplan.cluster.messages import Reply
from jaxplan.cluster.pickling import pack, unpack
from jaxplan.cluster.setup import Setup
from jaxplan.core.threads.cores import BUDGET
from jaxplan.sweep.config.read import read_config
from jaxplan.sweep.run.batches import Batcher
from jaxplan.sweep.run.cluster import RemoteGroup
from jaxplan.sweep.run.examine import examples
from jaxplan.sweep.trials.experiment import locate
from jaxplan.sweep.trials.groups import Work

EXPERIMENT = """
import os, pathlib
import jax, jaxplan as jp

def build():
    here = pathlib.Path(__file__)
    def scale(x):
        highest = jax.default_matmul_precision.value == "highest"
        return x * float(os.environ["GAIN"]) + highest + here.exists()
    g = jp.Graph()
    g.output(y=g.call(scale, g.input("x")) + float(os.environ["SHIFT"]))
    return g
"""


@pytest.fixture
def job(project, monkeypatch):
    monkeypatch.setenv("GAIN", "2")
    monkeypatch.setenv("SHIFT", "0")
    project(EXPERIMENT, "sweep: {grid: {x: [3.0]}}")
    config = read_config("c.yaml")
    with jax.default_matmul_precision("highest"), examples(config) as [example]:
        batcher = Batcher(config, locate(config), is_remote=True)
        work = Work(example.group, np.arange(1))
        return next(batcher.jobs([work], SimpleNamespace(slots=1, accelerators=0)))


def answer_of_worker(job, source=EXPERIMENT, setup=None):
    """What the call returns, and what it delivers."""
    delivered = []

    async def listen(actor):
        reply = None
        while message := await actor.exchange(0, reply):
            method, args, _ = unpack(message, code)[0]
            delivered.extend(args[0] if method == "deliver" else [])
            reply = pack(Reply(None))[0]

    async def serve(actor):
        await actor.write("files", Path("e.py").resolve(), 0, source.encode())
        await actor.keep(0, group, setup or Setup.here(), "files")
        try:
            return (await asyncio.gather(actor.call(0, batch, terms, None), listen(actor)))[0]
        finally:
            await actor.remove("files")
            assert await actor.call(0, batch, terms, None) is None

    batch, terms = pack(job[1:])[0], Terms(job.spec.mode, BUDGET.cores, mailbox=0)
    group, code = pack(RemoteGroup(job.spec), by_value=False)
    return unpack(asyncio.run(serve(Actor(1, 1))), code)[0], delivered


def test_a_worker_runs_under_the_drivers_settings_from_other_paths(job):
    answer, [ended] = answer_of_worker(job)
    assert (answer, ended.trials) == (True, job.trials)
    assert ended.outputs["y"].tolist() == [3 * 2 + 1 + 1]


@pytest.mark.parametrize(("variable", "part"), [("GAIN", "traces"), ("SHIFT", "constants")])
def test_a_worker_that_builds_another_graph_fails_its_trials(job, monkeypatch, variable, part):
    monkeypatch.setenv(variable, "5")
    assert f"other {part} than the driver's" in answer_of_worker(job)[0]


def test_a_worker_with_other_code_or_libraries_runs_no_trial(job):
    other = EXPERIMENT.replace("here.exists()", "here.is_file()")
    assert "other code or libraries" in answer_of_worker(job, other)[0]
    assert "jax 0.1" in answer_of_worker(job, setup=Setup({"jax": "jax 0.1"}))[0].problem
