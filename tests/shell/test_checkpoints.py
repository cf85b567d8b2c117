"""`save_every`: segments, checkpoints and lanes."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan as jp
from jaxplan.core.threads.cancelling import Cancelled
from jaxplan.lowering.batch import Batch, Lanes
from jaxplan.lowering.region import saved_loops
from jaxplan.store import Store, checkpoints
from jaxplan.store.checkpoints import StoreKeeper
from jaxplan.store.segments import LaneCheckpoints
from tests.support.shell import Crash, crash_at, graph_of, progress, through_host


def assert_identical(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


def chaos(g, x, stop, via=lambda x: x, cap=50):
    """The logistic map, in which any change of rounding soon shows."""

    def body(carry, row):
        x = via(carry["x"])
        x = 3.99 * x * (1 - x) * (1 - row * g.call(jax.random.uniform, g.key()))
        count = carry["count"] + 1
        record = {"x": x, "pass": count}
        return jp.Next({"x": x, "count": count}, until=count >= stop, record=record)

    rows = np.linspace(0, 0.01, 60, dtype=np.float32)
    options = {"over": rows, "record_every": 3, "save_every": 10, "id": "chaos"}
    return g.loop(body, {"x": x * 0.5, "count": 0}, cap, **options)


CHAOS = jp.compile(graph_of(chaos, x=0.3, stop=45))
IN_SHELL = jp.compile(
    graph_of(
        lambda g, x, stop: chaos(g, x, stop, lambda x: g.call(through_host, x)), x=0.3, stop=45
    )
)


@pytest.mark.parametrize("program", [CHAOS, IN_SHELL], ids=["device", "shell"])
def test_a_resumed_loop_goes_on_from_its_checkpoint_bit_for_bit(program, tmp_path):
    whole = program()
    with pytest.raises(Crash):
        program.run({}, tmp_path, "r", on_event=crash_at(20))
    run = program.run({}, tmp_path, "r")
    assert progress(run) == [30, 40, 45]
    assert_identical(run.outputs, whole)
    live = next(event for event in run.events if event.kind == "progress").data["records"]
    assert live["pass"].tolist() == [21, 24, 27]
    assert_identical(live["x"], whole["y"].history["x"][7:10])
    again = program.run({}, tmp_path, "r")
    assert progress(again) == []
    assert_identical(again.outputs, whole)
    with Store(tmp_path) as store:
        curves = checkpoints.curves(store, "r")["chaos"]
    assert curves["pass_"].tolist() == list(range(1, 45, 3))


@pytest.mark.parametrize("inputs", [{"stop": 40}, {"stop": 99}, {"x": np.nan}])
def test_segments_end_with_the_status_and_passes_of_one_long_loop(inputs, tmp_path):
    run = CHAOS.run(inputs, tmp_path)
    assert_identical(run.outputs, CHAOS(**inputs))
    assert run.capped == (("chaos",) if inputs == {"stop": 99} else ())


def test_a_loop_may_go_on_past_its_old_cap_but_not_with_another_carry(tmp_path):
    def run(x, cap):
        graph = graph_of(lambda g: g.loop(lambda x: x + 1, x, cap, save_every=4, id="count").carry)
        return jp.compile(graph).run({}, tmp_path, "r", allow_code_change=True)

    run(0.0, 6)
    longer = run(0.0, 9)
    assert (progress(longer), longer.outputs["y"]) == ([8, 9], 9)
    with pytest.raises(jp.ReplayError, match="does not fit"):
        run(np.zeros(2), 9)


def test_loops_in_a_map_in_a_branch_are_saved_for_each_lane(tmp_path):
    def build(g):
        def walk(stop):
            def body(carry):
                key, count = g.call(jax.random.split, carry[0])[0], carry[1] + 1
                return jp.Next((key, count), until=count >= stop, record=count)

            loop = g.loop(body, (g.key(), 0), 9, save_every=2)
            return g.call(jax.random.key_data, loop.carry[0]), loop.history, loop.iterations

        return g.branch("all", {"all": lambda stops: g.map(walk, stops)}, np.array([1, 7, 4]))

    program = jp.compile(graph_of(build))
    with pytest.raises(Crash):
        program.run({}, tmp_path, on_event=crash_at(2))
    run = program.run({}, tmp_path)
    assert progress(run) == [4, 6, 7]
    assert_identical(run.outputs, program())


def test_a_stream_on_the_device_is_saved_too(tmp_path):
    total = jp.Evolving(lambda total, chunk: (total + chunk.sum(), None), 0.0)
    graph = graph_of(
        lambda g, xs: g.stream(xs, [total], 4, save_every=1).states, xs=np.arange(11.0)
    )
    with pytest.raises(Crash):
        jp.compile(graph).run({}, tmp_path, on_event=crash_at(2))
    run = jp.compile(graph).run({}, tmp_path)
    assert (progress(run), run.outputs["y"]) == ([3], [55])


def test_a_run_says_where_save_every_is_not_honoured(tmp_path, caplog):
    def cubed(g):
        return lambda x: g.loop(lambda y: y * x, x, 2, save_every=1, id="inner").carry

    graph = graph_of(lambda g: g.value_and_grad(cubed(g), 2.0, id="slope"))
    run = jp.compile(graph).run({}, tmp_path)
    assert run.outputs["y"] == (8, 12)
    assert [(event.kind, event.node) for event in run.events] == [("warning", "inner")]
    assert "save_every of loop 'inner' is not honoured" in caplog.text
    assert "no store" in jp.compile(graph).run().events[0].message
    assert "'slope'" in saved_loops(jp.compile(graph).definition.body.nodes)[1]["inner"]


def test_trials_resume_in_other_lanes_and_can_be_stopped(tmp_path):
    def lanes(*stops):
        return {"stop": np.array(stops, np.int32)}

    batch = Batch(Lanes.stacked(CHAOS.compiled, {}, lanes(0, 0, 0)), True, stoppable=True)
    cancel = threading.Event()

    class Watched(StoreKeeper):
        def save(self, states):
            super().save(states)
            seen.append({state.run: state.done for state in states})
            cancel.set()

    with Store(tmp_path, write=True) as store:
        seen, keeper = [], Watched(store)
        with pytest.raises(Cancelled):
            batch(lanes(35, 5, 5), LaneCheckpoints(keeper, ["a", None, "b"], "1", cancel=cancel))
        paused = LaneCheckpoints(keeper, "cda", "2", pause=("chaos", 30))
        result = batch(lanes(99, 28, 35), paused)
        assert seen == [
            {"a": 10, "b": 5},
            {"c": 10, "d": 10},
            {"c": 20, "d": 20, "a": 20},
            {"c": 30, "d": 28, "a": 30},
        ]
        assert paused.stopped == {0: 30, 2: 30}
        checkpoints.keep_latest(store, "cd")
        assert len(store.query("SELECT * FROM checkpoints WHERE run IN ('a', 'c', 'd')")) == 4
        result = batch(lanes(99, 28, 35), LaneCheckpoints(keeper, "cda", "2"))
        fresh = batch(lanes(99, 28, 35), LaneCheckpoints(keeper, "efg", "3"))
        checkpoints.forget(store, "abcdefg")
        assert checkpoints.curves(store, "d")["chaos"]["pass"].tolist() == list(range(0, 30, 3))
        checkpoints.delete(store, "d")
        assert checkpoints.curves(store, "d") == {}
    assert (result.capped, result.errors) == ({0: ("chaos",)}, {})
    assert result.outputs()["y"].iterations.tolist() == [50, 28, 35]
    assert_identical(*(jax.tree.map(lambda x: x[::2], r.outputs()) for r in (result, fresh)))


def test_lanes_in_step_keep_their_own_faults(tmp_path):
    def build(g, n):
        def body(total):
            return total + g.branch(n, {"one": lambda _: 1.0, "two": lambda _: 2.0})

        return g.loop(body, 0.0, 5, save_every=2).carry * 10

    lanes = {"n": np.array([1, 2, 0], np.int32)}
    with Store(tmp_path, write=True) as store:
        result = Batch(Lanes.stacked(jp.compile(graph_of(build, n=0)).compiled, {}, lanes), True)(
            lanes, LaneCheckpoints(StoreKeeper(store), "abc", "batch")
        )
    assert result.outputs()["y"][::2].tolist() == [100, 50]
    assert {lane: type(error) for lane, error in result.errors.items()} == {1: jp.BranchError}


def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, caplog):
    start = jnp.arange(20_000.0)
    program = jp.compile(graph_of(lambda g: g.loop(lambda x: x + 1, start, 8, save_every=2).carry))
    with pytest.raises(Crash):
        program.run({}, tmp_path, on_event=crash_at(6))
    files = {np.load(file)[0, 0]: file for file in tmp_path.rglob("*.npy")}
    assert set(files) == {4, 6}
    files[6].write_bytes(files[6].read_bytes()[:-100])
    run = program.run({}, tmp_path)
    assert (progress(run), "is damaged" in caplog.text) == ([6, 8], True)
    assert_identical(run.outputs["y"], start + 8)


def test_a_loop_in_the_shell_resumes_with_keys_among_its_records(tmp_path):
    def build(g):
        def body(x):
            return jp.Next(g.call(through_host, x), record=g.key())

        return g.call(jax.random.key_data, g.loop(body, 0.0, 7, save_every=2).history)

    program = jp.compile(graph_of(build))
    with pytest.raises(Crash):
        program.run({}, tmp_path, on_event=crash_at(4))
    assert_identical(program.run({}, tmp_path).outputs, program())
