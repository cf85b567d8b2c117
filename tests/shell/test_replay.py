"""The journal: what a resumed run repeats, refuses and gets back."""

import collections
import dataclasses
import enum
import os
import shutil
import signal
import threading
import time
import uuid
from datetime import UTC, datetime
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan as jp
from jaxplan.core.threads import cancelling
from jaxplan.store import Store, journal
from tests.support.shell import Crash, graph_of, run_step


def test_recorded_effects_are_not_repeated_and_one_in_flight_keeps_its_id(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "LOG_BYTES", 100)
    log, ids, lock = [], [], threading.Lock()

    def work(i, lock):
        log.append(i)
        ids.append(jp.effect_id())
        if log == [0, 1, 2, 3]:
            raise Crash
        return i * i

    def step(lock):
        total = 0
        for i in range(5):
            total += yield jp.Effect(work, i, lock)
        return total

    with pytest.raises(Crash):
        run_step(step, lock, store=tmp_path, run_id="r")
    assert run_step(step, threading.Lock(), store=tmp_path, run_id="r").outputs["y"] == 30
    assert log == [0, 1, 2, 3, 3, 4]
    run_step(step, lock, store=tmp_path, run_id="other")
    assert (ids[3] == ids[4], len(set(ids))) == (True, 10)


def test_concurrent_effects_replay_by_place_and_not_by_arrival(tmp_path):
    second_is_recorded = threading.Event()

    def slow():
        assert second_is_recorded.wait(30)
        return "slow"

    def step():
        return (yield [jp.Effect(slow), jp.Effect(str, "fast")])

    for _ in range(2):
        run = run_step(step, store=tmp_path, on_event=lambda event: second_is_recorded.set())
        assert run.outputs["y"] == ["slow", "fast"]
    assert all(event.data["replayed"] for event in run.events)


Point = collections.namedtuple("Point", "x y")
Colour = enum.Enum("Colour", "RED")


def test_a_value_comes_back_on_replay_as_it_did_at_first(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Reading:
        value: float
        unit: str

    pair = collections.namedtuple("Pair", "a b")(range(1, 9, 2), 0)
    network = eqx.nn.MLP(1, 1, 2, 1, activation=lambda x: x * x, key=jax.random.key(0))
    value = {
        "z": [np.nan, 2**70, (1j, b"\n"), Point(1, {2}), Colour.RED, Reading(0.1, "m")],
        "a": [np.float32(1), np.ones((2, 2), jnp.bfloat16).T, np.ones(9000, np.complex128)],
        "pair": pair,
        3: jax.random.key(7),
        None: [datetime.now(UTC), uuid.uuid4(), collections.Counter("aab")],
    }
    seen = []

    def step():
        seen.append((yield jp.Effect(lambda network: (value, network), network)))

    for _ in range(2):
        run_step(step, store=tmp_path, run_id="r")
    (first, first_network), (replayed, replayed_network) = seen
    assert repr(first) == repr(replayed) == repr(value)
    assert type(replayed["z"][-1]) is Reading
    assert type(replayed["pair"]) is type(pair)
    assert eqx.tree_equal(first_network, replayed_network, typematch=True)


def test_a_value_that_could_not_come_back_is_refused_at_once(tmp_path):
    def step():
        yield jp.Effect(threading.Lock)

    with pytest.raises(jp.StoreError, match=r"'step' cannot record .* cannot store"):
        run_step(step, store=tmp_path)


def test_a_failure_is_replayed_if_it_was_caught_and_tried_again_if_not(tmp_path):
    log, caught = [], []

    def read(name):
        log.append(name)
        return (tmp_path / name).read_text()

    def step():
        try:
            yield jp.Effect(read, "optional")
        except FileNotFoundError as error:
            caught.append((str(error), error.errno, error.filename))
        return (yield jp.Effect(read, "required"))

    with pytest.raises(jp.KernelExecutionFailed, match="effect 'read': FileNotFoundError"):
        run_step(step, store=tmp_path)
    for name in ("optional", "required"):
        (tmp_path / name).write_text("here")
    assert run_step(step, store=tmp_path).outputs["y"] == "here"
    assert (log, caught[0]) == (["optional", "required", "required"], caught[1])


@pytest.mark.parametrize(
    ("other", "message"), [(jp.Effect(abs, 2), "other arguments"), (jp.Suspend(1), "recorded abs")]
)
def test_a_replay_that_asks_for_something_else_is_an_error(tmp_path, other, message):
    asked = [jp.Effect(abs, 1)]

    def step():
        yield asked[0]

    run_step(step, store=tmp_path, run_id="r")
    asked[0] = other
    with pytest.raises(jp.ReplayError, match=message):
        run_step(step, store=tmp_path, run_id="r")


def test_a_run_id_holds_to_its_inputs_and_code(tmp_path):
    log = []

    def step(x):
        yield jp.Effect(log.append, "ran")
        return x

    def run(scale, inputs, **options):
        graph = graph_of(lambda g, x: g.call(lambda y: y * scale, g.step(step, x)), x=1.0)
        return jp.compile(graph).run(inputs, tmp_path, "r", **options).outputs["y"]

    assert run(2, {}) == run(2, {"x": np.float32(1)}) == 2
    for inputs in ({"x": 2.0}, {"seed": 1}):
        with pytest.raises(jp.ReplayError, match="other inputs"):
            run(2, inputs, allow_code_change=True)
    with pytest.raises(jp.ReplayError, match="other code"):
        run(3, {})
    assert (run(3, {}, allow_code_change=True), run(3, {}), log) == (3, 3, ["ran"])


def test_a_cached_kernel_runs_once_for_its_code_and_arguments(tmp_path):
    log = tmp_path / "log"

    def run(run_id, scale, x):
        @jp.kernel(host=True, cache=True)
        def scaled(x):
            with log.open("a") as stream:
                stream.write("x")
            return x * scale

        return jp.compile(graph_of(lambda g, x: g.call(scaled, x), x=x)).run({}, tmp_path, run_id)

    runs = run("a", 2, 1.0), run("b", 2, 1.0), run("c", 3, 1.0), run("d", 2, 5.0), run("e", 3, 1.0)
    assert ([run.outputs["y"] for run in runs], log.read_text()) == ([2, 2, 3, 10, 3], "xxx")


def test_one_run_cannot_be_running_twice_but_many_share_a_store(tmp_path):
    def outer(store):
        with pytest.raises(jp.StoreError, match="already running"):
            yield jp.Effect(lambda: run_step(int, store=store, run_id="r"))
        return (yield jp.Effect(lambda: run_step(int, store=store, run_id="s").status))

    with Store(tmp_path, write=True) as store:
        assert run_step(outer, store, store=store, run_id="r").outputs["y"] == "completed"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("is_stuck", [False, True])
def test_a_signal_cancels_a_run_and_keeps_what_ends_in_time(
    tmp_path, number, is_stuck, monkeypatch
):
    monkeypatch.setattr(cancelling, "DRAIN_SECONDS", 0.1 if is_stuck else 30)
    log, handler = [], signal.getsignal(number)

    def work(i):
        log.append(i)
        if log == [0, 1]:
            os.kill(os.getpid(), number)
            time.sleep(600 * is_stuck)

    def step():
        for i in range(3):
            yield jp.Effect(work, i)

    run = run_step(step, store=tmp_path)
    assert (run.status, run.outputs, log) == ("cancelled", None, [0, 1])
    assert signal.getsignal(number) == handler
    assert run_step(step, store=tmp_path).status == "completed"
    assert log == ([0, 1, 1, 2] if is_stuck else [0, 1, 2])


def test_a_signal_stops_a_pure_loop_at_its_next_checkpoint(tmp_path):
    program = jp.compile(graph_of(lambda g: g.loop(lambda x: x + 1, 0.0, 6, save_every=4).carry))
    run = program.run({}, tmp_path, on_event=lambda event: os.kill(os.getpid(), signal.SIGTERM))
    assert (run.status, len(run.events)) == ("cancelled", 1)
    run = program.run({}, tmp_path)
    assert (run.outputs["y"], len(run.events)) == (6, 1)


def format_1(log):
    """The run in tests/store/format_1, which was left suspended. Never change it."""

    def measure(i):
        log.append(i)
        return {"value": np.full(2, i, jnp.bfloat16), "id": jp.effect_id()}

    def step(total):
        readings = yield [jp.Effect(measure, 1), jp.Effect(measure, 2)]
        children = yield jp.Spawn([jp.Child(graph_of(lambda g, n: n + 1, n=0), n=4)])
        scale = yield jp.Suspend("scale?")
        return scale * (total + children[0]["y"] + float(readings[1]["value"][0]))

    def build(g):
        loop = g.loop(lambda x: jp.Next(x + 1, record=x), 0.0, 5, save_every=2, id="count")
        return g.step(step, loop.history.sum())

    return jp.compile(graph_of(build))


def test_a_store_of_format_1_resumes(tmp_path):
    log = []
    store = shutil.copytree(Path(__file__).parents[1] / "store" / "format_1", tmp_path / "store")
    (question,) = format_1(log).run({}, store, "kept").pending
    run = format_1(log).run({}, store, "kept", answers={question.id: 2})
    assert (question, run.outputs["y"], log) == (("fe1fb8d3512d", "scale?"), 34, [])
    assert [event.kind for event in run.events] == ["effect", "effect", "spawn"]
