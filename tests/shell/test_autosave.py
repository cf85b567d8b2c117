"""Checkpoints for loops with no `save_every`."""

import math
import pickle
import threading
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxplan as jp
from jaxplan.core.threads.cancelling import Cancelled
from jaxplan.lowering.batch import Batch, Lanes
from jaxplan.lowering.saved import chains, marking, pace, window
from jaxplan.shell import run as shell
from jaxplan.store import Store, autosave, checkpoints
from jaxplan.store.checkpoints import StoreKeeper
from jaxplan.store.segments import LaneCheckpoints
from tests.shell.test_checkpoints import assert_identical
from tests.support.shell import Crash, graph_of, progress, through_host

RATES = np.linspace(3.7, 3.99, 19, dtype=np.float32)
RUNS = [f"trial {lane}" for lane in range(len(RATES))]
LARGE = 6000
"""A scan on so many numbers is left to JAX."""


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path, write=True) as store:
        yield store


@pytest.fixture
def eager(monkeypatch):
    """Every loop counts as long, segments are short, and each of them is saved."""
    monkeypatch.setattr(marking, "SHORT_SECONDS", 0)
    monkeypatch.setattr(autosave, "SAVE_SECONDS", 0)
    monkeypatch.setattr(autosave, "OVERHEAD", math.inf)
    monkeypatch.setattr(window, "WINDOW_BYTES", 2000)
    monkeypatch.setattr(pace, "fixed_passes", lambda *_: 7)
    monkeypatch.setattr(pace.Pace, "passes", lambda *_: 5)


class Keeper(StoreKeeper):
    """Notes what it saves, as it would come from another machine, and may crash after a save."""

    def __init__(self, store, crash_at=None):
        super().__init__(store)
        self.saves, self._crash_at = [], crash_at

    def save(self, states):
        self.saves.append(states := pickle.loads(pickle.dumps(states)))
        super().save(states)
        if len(self.saves) == self._crash_at:
            raise Crash


def lanes_of(build):
    return Lanes.stacked(jp.compile(graph_of(build, rate=3.9)).compiled, {}, {"rate": RATES})


def calling(fn):
    return lambda g, rate: g.call(fn, rate, id="f")


def logistic(rate, x):
    return rate * x * (1 - x) * (1 - 0.01 * jnp.sin(x))


def ragged(g, rate):
    def body(carry, row):
        x = g.call(logistic, rate, carry[0]) * (1 - row)
        return jp.Next((x, carry[1] + 1), until=carry[1] > (rate - 3.7) * 150, record={"x": x})

    rows = np.linspace(0, 0.01, 60, dtype=np.float32)
    return g.loop(body, (0.3, 0), over=rows, record_every=3, id="chaos")


def mapped(g, rate):
    return g.map(lambda scale: ragged(g, rate * scale), np.float32([1, 0.99]))


def scan(rate, size=2, reverse=False):
    def body(carry, row):
        key, noise = jax.random.split(carry[0])
        x = logistic(rate, carry[1]) * (1 - row * jax.random.uniform(noise))
        return (key, x), {"loss": x.sum(), "first": (x[0],)}

    start = jax.random.key(0), jnp.linspace(0.1, 0.9, size)
    (key, x), records = lax.scan(body, start, jnp.linspace(0, 0.01, 30), reverse=reverse)
    return jax.random.key_data(key), x, records


def two_loops(rate):
    """The first takes no pass in some lanes, and the second has a loop inside."""

    def inner(x):
        return lax.while_loop(lambda y: y > 0.5, lambda y: y * 0.9, logistic(rate, x))

    def repeat(step, x, count):
        return lax.while_loop(lambda c: c[0] < count, lambda c: (c[0] + 1, step(c[1])), (0, x))

    first = repeat(lambda x: logistic(rate, x), 0.3, (rate - 3.8) * 40)
    return first, repeat(inner, first[1], (rate - 3.7) * 100)


def large_solve(rate):
    import diffrax

    term = diffrax.ODETerm(lambda t, y, _: jnp.sin(rate**3 * t) - y)
    control = diffrax.PIDController(1e-3, 1e-3)
    return diffrax.diffeqsolve(
        term, diffrax.Heun(), 0, 0.5, 0.01, jnp.ones(LARGE), stepsize_controller=control
    ).ys


CASES = {
    "ragged native": (ragged, "auto"),
    "ragged xla": (mapped, "xla"),
    "scan native": (calling(jax.jit(scan)), "auto"),
    "large scan": (calling(jax.checkpoint(lambda rate: scan(rate, LARGE, True))), "auto"),
    "whiles native": (calling(two_loops), "auto"),
    "whiles xla": (calling(two_loops), "xla"),
    "diffrax": (calling(large_solve), "auto"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_batch_gives_the_bits_of_an_undisturbed_one(case, eager, store, monkeypatch):
    if case == "diffrax":
        pytest.importorskip("diffrax")
    build, backend = CASES[case]
    with jp.backend(backend):
        batch = Batch(lanes_of(build), checkpointed=True)
    early = {}

    def note(result, lanes):
        assert early.keys().isdisjoint(lanes)
        early.update({lane: result.outputs(lane) for lane in lanes})

    with pytest.raises(Crash):
        batch(None, LaneCheckpoints(crashed := Keeper(store, 4), RUNS, "b", on_finished=note))
    monkeypatch.setattr(pace.Pace, "passes", lambda *_: 2)
    runs = [None if lane in early else run for lane, run in enumerate(RUNS)]
    resumed = batch(None, LaneCheckpoints(keeper := Keeper(store), runs, "b"))
    (last,), (following,) = crashed.saves[-1], keeper.saves[0]
    assert (following.key, following.done > last.done) == (last.key, True)

    monkeypatch.setattr(pace.Pace, "passes", lambda *_: 1000)
    whole = batch(None, LaneCheckpoints(Keeper(store), RUNS, "undisturbed"))
    assert_identical(resumed.outputs(), whole.outputs())
    assert bool(early) == case.startswith(("ragged", "whiles"))
    for lane, outputs in early.items():
        assert_identical(outputs, whole.outputs(lane))


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_a_cut_batch_computes_what_its_function_does(backend, eager, store):
    def build(g, rate):
        def body(x, row):
            x = g.call(lambda x: lax.while_loop(lambda y: y > 9, lambda y: y - 4, x), x + row)
            return jp.Next(x, until=x == count % 9, record=x)

        count = g.call(lambda rate: ((rate - 3.7) * 100).astype(int), rate)
        loop = g.loop(body, count, over=np.arange(14), record_every=2, on_cap="ignore")
        sums = g.call(
            lambda n: lax.scan(lambda s, x: (s + x, s), n, jnp.arange(9), reverse=True), count
        )
        shared = g.call(lambda: lax.scan(lambda s, x: (s * 2 + x, s), 0, jnp.arange(9)))
        return (
            loop,
            shared,
            sums,
            g.call(lambda n: lax.while_loop(lambda i: i < 9, lambda i: i + 2, n), count),
        )

    with jp.backend(backend):
        lanes = lanes_of(build)
        cut = Batch(lanes, checkpointed=True)(None, LaneCheckpoints(Keeper(store), RUNS, "b"))
        whole = Batch(lanes)()
    assert_identical(cut.outputs(), whole.outputs())


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_a_nan_stops_a_lane_at_the_same_pass_wherever_segments_end(backend, eager, store):
    def build(g, rate):
        def body(x):
            x = g.call(lambda x, rate: jnp.sqrt(x - rate + 3.6) ** 2, x, rate)
            return jp.Next(x, until=x > 100)

        return g.loop(body, rate * 1.5, None, on_cap="ignore").iterations

    with jp.backend(backend):
        batch = Batch(lanes_of(build), checkpointed=True)
    result = batch(None, LaneCheckpoints(Keeper(store), RUNS, "b"))
    first_nan = np.floor(RATES * 1.5 / (RATES - 3.6)) + 1
    assert result.outputs()["y"].tolist() == (np.ceil(first_nan / 16) * 16).tolist()


def test_only_top_level_loops_that_may_be_long_are_cut(monkeypatch):
    monkeypatch.setattr("jaxplan.lowering.saved.pieces.Pieces.compile", lambda *_: 0)
    monkeypatch.setattr(Batch, "_compile", lambda _: (None, 0))

    def counted(rate, passes=10**8, step=jnp.sin):
        return lax.fori_loop(0, passes, lambda _, x: step(x), rate)

    def is_cut(fn):
        return Batch(lanes_of(calling(fn)), checkpointed=True).is_cut

    assert is_cut(counted)
    assert is_cut(lambda rate: counted(rate, 2, counted))
    assert is_cut(lambda rate: counted(rate, 2, lambda x: (jax.debug.callback(abs, x), x)[1]))
    assert not is_cut(lambda rate: counted(rate, 100))
    assert not is_cut(lambda rate: [counted(rate), rate][1])
    assert not is_cut(jax.grad(counted))
    assert not is_cut(lambda rate: lax.cond(rate > 0, counted, abs, rate))
    assert not is_cut(lambda rate: lax.scan(lambda x, _: (x, x + 1), rate, length=10**8))


def test_a_quick_job_writes_nothing_unless_it_is_cancelled_or_keeps_records(store, monkeypatch):
    monkeypatch.setattr(autosave, "SAVE_SECONDS", math.inf)
    seen, cancel = [], threading.Event()

    def counting(rate):
        def body(total, _):
            jax.debug.callback(lambda total: (seen.append(total), cancel.set()), total)
            return total + rate, {"total": total}

        rate = lax.while_loop(lambda x: x < 4, lambda x: x + 1, rate)
        return lax.scan(body, rate, length=3)

    batch, keeper = Batch(lanes_of(calling(counting)), checkpointed=True), Keeper(store)
    whole = batch(None, LaneCheckpoints(keeper, RUNS, "quick"))
    assert (keeper.saves, len(seen)) == ([], 3 * len(RUNS))

    cancel.clear()
    monkeypatch.setattr(pace, "SEGMENT_SECONDS", 0)
    with pytest.raises(Cancelled):
        batch(None, LaneCheckpoints(keeper, RUNS, "b", cancel=cancel))
    assert [[state.key for state in states] for states in keeper.saves] == [
        ["while in f", "scan in f"]
    ]
    assert_identical(batch(None, LaneCheckpoints(keeper, RUNS, "b")).outputs(), whole.outputs())
    assert len(seen) == 6 * len(RUNS)

    # The checkpoint under "b" is of other code.
    batch = Batch(lanes_of(calling(scan)), checkpointed=True, keeps_records=True)
    records = batch(None, LaneCheckpoints(keeper, [None, *RUNS[1:]], "b")).outputs(2)["y"][2]
    expected = {"pass": np.arange(30), "first.0": records["first"][0], "loss": records["loss"]}
    assert_identical(checkpoints.lane_curves(store, "b", 2), {"scan in f": expected})
    by_lane = checkpoints.by_lane(keeper.saves[-1][0])
    assert list(by_lane) == list(range(1, len(RUNS)))
    assert_identical(by_lane[2], expected)


def test_a_loop_after_a_paused_one_does_not_go_on_from_what_paused_lanes_gave_it(eager, store):
    def build(g, rate):
        first = g.loop(lambda x: x + 1, rate, 4, save_every=2, id="first").carry
        return g.loop(lambda x: x * 2, first, 6).carry

    batch = Batch(lanes_of(build), checkpointed=True, stoppable=True)
    batch(None, LaneCheckpoints(Keeper(store), RUNS, "b", pause=("first", 2)))
    result = batch(None, LaneCheckpoints(Keeper(store), RUNS, "b"))
    np.testing.assert_allclose(result.outputs()["y"], (RATES + 4) * 64, rtol=1e-6)


def test_lanes_of_a_save_every_loop_are_given_as_they_finish(eager, store):
    def build(g, rate):
        loop = g.loop(lambda x: jp.Next(x + 0.1, until=x > 4), rate, 9, save_every=1)
        return loop.iterations * 10

    given = []

    def note(result, lanes):
        given.append({int(result.outputs(lane)["y"]) for lane in lanes})

    drive = LaneCheckpoints(Keeper(store), RUNS, "b", on_finished=note)
    Batch(lanes_of(build), checkpointed=True)(None, drive)
    assert given == [{20}, {30}, {40}]


def test_segments_grow_to_their_time_and_a_later_run_starts_at_that_length():
    speed, counts = pace.Pace(), []
    for _ in range(7):
        counts.append(count := speed.passes(8))
        speed.note(8, count, 8 * count, count / 1024)
    assert counts == [1, 4, 16, 64, 256, 512, 512]
    speed.note(1, 3, 3, 1.0)  # A straggler says nothing of a full batch.
    assert speed.passes(8) == 512


@pytest.mark.parametrize("in_shell", [False, True], ids=["region", "shell loop"])
def test_a_run_that_saves_itself_resumes_its_top_level_loops(in_shell, eager, store):
    def build(g, rate):
        def body(x):
            x = g.call(logistic, rate, g.call(through_host, x) if in_shell else x)
            return jp.Next(x, record=x)

        return g.loop(body, g.call(through_host, 0.3), 12, id="chaos")

    program = jp.compile(graph_of(build, rate=3.9))

    def run(id, rate=3.9, on_event=None):
        options = shell.Options(store, id, None, on_event, None, True, saves_itself=True)
        return shell.run(program.compiled, program.compiled.bind({"rate": rate}), options, None)

    def crash(event):
        if event.data.get("passes") == 10:
            raise Crash

    with pytest.raises(Crash):
        run("r", on_event=crash)
    resumed = run("r")
    assert progress(resumed) == ([11, 12] if in_shell else [12])
    assert_identical(resumed.outputs, run("undisturbed").outputs)
    curve = checkpoints.curves(store, "r")["chaos"]["record"]
    assert_identical(curve, np.asarray(resumed.outputs["y"].history))


def test_many_quick_loops_are_saved_in_chains_that_a_resumed_run_skips(store, monkeypatch):
    monkeypatch.setattr(autosave, "SAVE_SECONDS", 0)
    monkeypatch.setattr(autosave, "OVERHEAD", math.inf)
    monkeypatch.setattr(marking, "_seconds", lambda *_: 0.6 * chains.CHAIN_SECONDS / 2)
    epochs = []

    def training(rate):
        key, x, losses = jax.random.key(0), 0.3, []
        for epoch in range(9):
            x = lax.fori_loop(0, 3, lambda _, x: 0.5 * logistic(rate, x), x)
            key, noise = jax.random.split(key)
            losses.append(x := x * (1 - 0.01 * jax.random.uniform(noise)))
            jax.debug.callback(lambda epoch=epoch: epochs.append(epoch))
        return x, jnp.stack(losses)

    batch = Batch(lanes_of(calling(training)), checkpointed=True)
    with pytest.raises(Crash):
        batch(None, LaneCheckpoints(Keeper(store, 2), RUNS, "b"))
    epochs.clear()
    resumed = batch(None, LaneCheckpoints(Keeper(store), RUNS, "b")).outputs()
    jax.effects_barrier()
    assert sorted(epochs) == [3, 7, 8]  # Those that follow a chain's last loop, or no chain.
    assert_identical(resumed, batch(None, LaneCheckpoints(Keeper(store), RUNS, "c")).outputs())
    np.testing.assert_allclose(resumed["y"][1], jax.vmap(training)(RATES)[1], rtol=1e-5)


def test_quick_passes_do_not_make_a_segment_long_if_a_dear_arm_may_follow(monkeypatch):
    monkeypatch.setattr(pace.Pace, "passes", lambda *_: 10**9)
    monkeypatch.setattr("jaxplan.lowering.saved.pieces.Pieces.compile", lambda *_: 0)

    def warming(rate):
        def step(index, w):
            return lax.cond(index > 20_000, lambda w: jnp.tanh(w @ w), lambda w: w, w)

        return lax.fori_loop(0, 10**6, step, jnp.full((200, 200), rate)).sum()

    window = Batch(lanes_of(calling(warming)), checkpointed=True)._run._pieces[0].next_loop
    assert window.goal(0, len(RATES)) < 1000
    assert window.goal(19_999, len(RATES)) < 22_000


def test_a_slow_listener_does_not_make_saves_rarer(monkeypatch):
    clock = 0.0
    monkeypatch.setattr(autosave, "time", SimpleNamespace(monotonic=lambda: clock))
    timer = autosave.Timer()
    for _ in range(2):
        with timer.doing():
            clock += 10.01
        timer.discount(10)
    clock += autosave.SAVE_SECONDS + 0.01
    assert timer.is_due()
