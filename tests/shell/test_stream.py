import os
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxplan as jp
from tests.support import assert_close
from tests.support.compiles import counting_compiles
from tests.support.shell import graph_of, progress

X = np.arange(1, 11, dtype=np.float32)


def running(state, chunk):
    sums = state + jnp.cumsum(chunk)
    return sums[-1], sums


def total(state, chunk):
    return state + chunk.sum(), None


def graph(stages, size=4, output=True, host=True, save_every=None, **declared):
    g = jp.Graph()
    result = g.stream(g.input("x", host=host, **declared), stages, size, save_every)
    g.output(states=result.states, **({"y": result.output} if output else {}))
    return g


def readers():
    found = [thread for thread in threading.enumerate() if thread.name == "jaxplan-read"]
    for thread in found:
        thread.join(0.05)  # One that has finished its work may take a moment to end.
    return [thread for thread in found if thread.is_alive()]


SUMS = jp.compile(graph([jp.Evolving(running, 0.0)]))


@settings(max_examples=20)
@given(st.lists(st.integers(0, 10), max_size=5))
def test_chunks_of_any_sizes_are_cut_again(cuts):
    pieces = np.split(X, sorted(cuts))
    for source in (iter(pieces), pieces):
        chunks = list(SUMS.stream(x=source))
        assert list(map(len, chunks)) == [4, 4, 2]
        assert_close(np.concatenate(chunks), X.cumsum())


@pytest.mark.parametrize("rows", [0, 10])
@pytest.mark.parametrize("host", [True, False])
def test_effects_and_barriers_agree_with_the_reference(rows, host):
    @jp.kernel(host=True)
    def count(state, chunk):
        assert isinstance(chunk, np.ndarray)
        return state + len(chunk), np.repeat(chunk, 2)

    pure = [jp.Evolving(running, 0), jp.Barrier(jnp.flip), jp.Evolving(running, 0.0)]
    for stages in (pure, [jnp.negative, jp.Evolving(count, 0), *pure]):
        g = graph(stages, host=host)
        expected = jp.Executor().execute(g, {"x": X[:rows]})
        program = jp.compile(g)
        assert_close(program(x=X[:rows]), expected)
        assert_close(np.concatenate([X[:0], *program.stream(x=X[:rows])]), expected["y"])


@pytest.mark.parametrize(("init", "traces"), [(0.0, [3, 1]), (0, [3, 3, 1])])
def test_a_host_stream_compiles_twice(init, traces):
    seen = []

    def add(state, chunk):
        seen.append(len(chunk))
        return state + chunk.sum(), chunk * 2

    program = jp.compile(graph([jp.Evolving(add, init)], 3))
    with counting_compiles() as compiles:
        found, again = program(x=X), program(x=iter([X[:7]]))
    assert (len(compiles), seen) == (2, traces)
    assert_close(found, {"y": 2 * X, "states": [np.float32(55)]})
    assert again["states"] == [28]


@pytest.mark.parametrize("size", [1024, 1000])
def test_a_reader_may_refill_one_buffer(size):
    def reader():
        buffer = np.empty(1024, np.float32)
        for value in (1, 2, 3):
            buffer[:] = value
            yield buffer

    assert jp.compile(graph([jp.Evolving(total, 0.0)], size))(x=reader())["states"] == [6144]


def test_a_source_may_be_a_pytree_of_host_and_device_values():
    g = jp.Graph()
    source = {"x": g.input("x", host=True, dtype=float), "w": g.input("w") + 1.0}
    g.output(y=g.stream(source, [lambda chunk: chunk["x"] @ chunk["w"]], 5).output)
    program = jp.compile(g)
    assert program(x=iter([[1, 1], np.ones(8, int)]), w=X)["y"].tolist() == [20, 45]
    assert np.concatenate(list(program.stream(x=X * 0 + 1, w=X))).tolist() == [20, 45]
    with pytest.raises(jp.InputShapeMismatch, match="end at different rows"):
        program(x=X[:5], w=X)


def test_whatever_has_a_shape_and_slices_is_read_a_chunk_at_a_time():
    frame = pd.DataFrame({"a": X, "b": -X})
    program = jp.compile(graph([lambda chunk: chunk[:, 0]], 5, shape=("n", 2)))
    for source in (frame, [frame[:3], frame[3:]]):
        assert_close(program(x=source)["y"], X)


def resident_bytes(path):
    with open("/proc/self/smaps") as lines:
        rest = lines.read().partition(str(path))[2]
    return 1024 * int(rest.partition("Rss:")[2].split()[0])


@pytest.mark.skipif(not os.path.exists("/proc/self/smaps"), reason="needs Linux")
def test_a_memory_map_does_not_stay_resident(tmp_path):
    path = tmp_path / "rows.npy"
    np.save(path, np.ones(1 << 23, np.float32))
    program = jp.compile(graph([jp.Evolving(total, 0.0)], 1 << 18))
    rows = np.load(path, mmap_mode="r")
    assert program(x=rows)["states"] == [1 << 23]
    assert resident_bytes(path) < rows.nbytes / 8
    changed = np.load(path, mmap_mode="c")
    changed[:] = 2
    assert program(x=changed)["states"] == [1 << 24]
    assert changed.min() == 2


def test_chunks_come_as_they_are_ready_and_the_reader_ends_with_its_consumer():
    read = []

    def endless():
        while True:
            read.append(None)
            yield X[:4]

    chunks = SUMS.stream(x=endless())
    assert next(chunks).tolist() == [1, 3, 6, 10]
    chunks.close()
    assert len(read) <= 3
    assert not readers()
    with pytest.raises(jp.KernelExecutionFailed):
        jp.compile(graph([lambda chunk: chunk.nothing]))(x=endless())
    assert not readers()


def failing_after(count):
    yield from np.split(X[: 2 * count], count)
    raise OSError("the disk is gone")


def stopping_at(count):
    def on_event(event):
        if event.data.get("passes") == count:
            signal.raise_signal(signal.SIGINT)

    return on_event


@pytest.mark.parametrize("output", [True, False])
def test_a_resumed_stream_is_bit_identical_and_goes_on_from_its_checkpoint(tmp_path, output):
    def decay(state, chunk):
        return state * 0.9 + jnp.sin(chunk).sum(), {"rows": chunk * state, "last": state}

    program = jp.compile(graph([jp.Evolving(decay, 0)], 2, output, save_every=2))
    expected = program(x=X)
    with pytest.raises(jp.KernelExecutionFailed, match="disk is gone"):
        program.run({"x": failing_after(3)}, store=tmp_path, run_id="a")

    def resume(rows, **options):
        return program.run({"x": (x for x in [rows])}, tmp_path, "a", **options)

    with pytest.raises(jp.ReplayError, match="other rows"):
        resume(-X)
    assert resume(X, on_event=stopping_at(4)).status == "cancelled"
    for _ in range(2):
        run = resume(X)
        assert_close(run.outputs, expected, rtol=0, atol=0)
        assert min(progress(run), default=5) >= 4
        for other in (X[:2], X[:8], np.append(X, X), np.where(X < 10, X, 0)):
            with pytest.raises(jp.ReplayError, match="other rows"):
                resume(other)


def test_an_iterator_is_checked_without_checkpoints_too(tmp_path):
    assert SUMS.run({"x": iter([X])}, tmp_path).outputs["states"] == [55]
    assert SUMS.run({"x": iter([X[:3], X[3:]])}, tmp_path).outputs["states"] == [55]
    with pytest.raises(jp.ReplayError, match="other rows"):
        SUMS.run({"x": iter([-X])}, tmp_path)


def test_a_device_stream_honours_save_every_or_says_that_it_does_not(tmp_path):
    def summed(g, init):
        return g.stream(X, [jp.Evolving(total, init)], 5, save_every=1).states[0]

    program = jp.compile(graph_of(lambda g: summed(g, 0.0)))
    runs = [program.run({}, tmp_path) for _ in range(2)]
    assert [(run.outputs["y"], progress(run)) for run in runs] == [(55, [1, 2]), (55, [])]
    looped = jp.compile(graph_of(lambda g: g.loop(lambda s: summed(g, s), 0.0, 2).carry))
    for run in (program.run({}), looped.run({}, tmp_path)):
        assert [event.kind for event in run.events] == ["warning"]


def test_a_host_array_also_serves_as_an_ordinary_input():
    g = jp.Graph()
    x = g.input("x", host=True)
    stages = [jp.FixedState(jnp.add, g.call(jnp.max, x, id="peak"))]
    g.output(y=g.stream(x, stages, 5).output)
    for run in (lambda **inputs: jp.Executor().execute(g, inputs), jp.compile(g)):
        assert_close(run(x=X)["y"], X + 10)
        with pytest.raises(jp.InputShapeMismatch, match="'peak' takes it whole"):
            run(x=iter([X]))


def test_an_iterator_cannot_be_streamed_twice():
    g = jp.Graph()
    x = g.input("x", host=True)
    g.output(y=g.loop(lambda s: g.stream(x, [jp.Evolving(total, s)], 5).states[0], 0.0, 3).carry)
    program = jp.compile(g)
    assert program(x=[X[:3], X[3:]]) == {"y": 165}
    with pytest.raises(jp.InputShapeMismatch, match="already used up"):
        program(x=iter([X]))
    with pytest.raises(jp.GraphError, match="needs one stream"):
        program.stream(x=X)


@pytest.mark.parametrize(
    ("source", "declared", "message"),
    [
        ([X, X.astype(int)], {}, "from row 10, like int32"),
        ([np.ones((4, 2))], {"shape": ("n", 3)}, r"expected \('n', 3\)"),
        ([X], {"shape": (12,)}, "10 rows, but expected 12"),
        (iter([1.0]), {}, "equal numbers of rows"),
        ("rows.npy", {}, "needs arrays"),
    ],
)
def test_a_wrong_source_is_refused(source, declared, message):
    with pytest.raises(jp.JaxplanError, match=message):
        jp.compile(graph([], **declared))(x=source)


def test_a_host_stream_is_not_a_jax_function():
    with pytest.raises(jp.GraphError, match="'stream'"):
        jax.jit(SUMS)(X)
