"""What a direct call, a stored run and a cached kernel have to notice."""

import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxplan as jp
from tests.support.compiles import counting_compiles
from tests.support.shell import graph_of


def calling(kernel):
    return jp.compile(graph_of(lambda g, x: g.call(kernel, x), x=1.0))


def test_a_rebuilt_program_sees_an_edited_file_and_otherwise_compiles_nothing(tmp_path):
    file = tmp_path / "k.npy"

    def scale(x):
        weights = np.load(file)
        return jax.jit(lambda x: (x * weights).sum())(x)

    def build(g, x):
        return g.loop(lambda x: g.call(scale, x), x, 1).carry

    for last in 2, 3:
        np.save(file, np.float32([0] * 999 + [last]))
        assert jp.compile(graph_of(build, x=1.0))()["y"] == last
    assert jp.cache_info().reasons[-1] == "new trace"
    with counting_compiles() as compiled:
        assert jp.compile(graph_of(build, x=1.0))()["y"] == 3
    assert not compiled


@pytest.mark.parametrize("kind", [jax.custom_jvp, jax.custom_vjp])
def test_what_a_derivative_rule_reads_counts(monkeypatch, kind):
    same = kind(lambda x: x)
    if kind is jax.custom_jvp:
        same.defjvp(lambda x, dx: (same(*x), dx[0] * float(os.environ["SLOPE"])))
    else:
        same.defvjp(lambda x: (x, None), lambda _, ct: (ct * float(os.environ["SLOPE"]),))
    for slope in 2, 3:
        monkeypatch.setenv("SLOPE", str(slope))
        assert jax.grad(lambda x: calling(same)(x)["y"])(1.0) == slope


@pytest.mark.parametrize("make", [dict, SimpleNamespace, type("Settings", (SimpleNamespace,), {})])
def test_edited_settings_make_another_run_and_a_kernels_own_count_does_not(tmp_path, make):
    settings = make(k=2, calls=0)
    state = settings if make is dict else vars(settings)

    def get():
        return settings if isinstance(settings, dict) else vars(settings)

    @jp.kernel(host=True)
    def scale(x):
        get()["calls"] += 1
        return x * get()["k"]

    program = calling(scale)
    answers = []
    for k, x in (2, 1.0), (2, 5.0), (3, 1.0), (2, 1.0), (2, 5.0), (3, 1.0):
        state["k"] = k
        answers.append(program.run({"x": x}, tmp_path).outputs["y"])
    assert (answers, state["calls"]) == ([2, 10, 3] * 2, 3)


def test_mending_the_settings_of_a_kernel_that_failed_repeats_no_effect(tmp_path):
    sent, divisor = [], {"k": 0}

    def build(g):
        first = g.call(jp.kernel(host=True)(lambda: sent.append(1) or 6))
        return g.call(jp.kernel(host=True)(lambda x: int(x) // divisor["k"]), first)

    with pytest.raises(jp.KernelExecutionFailed):
        jp.compile(graph_of(build)).run({}, tmp_path)
    divisor["k"] = 2
    assert (jp.compile(graph_of(build)).run({}, tmp_path).outputs["y"], sent) == (3, [1])


@pytest.mark.parametrize("host", [True, False])
def test_a_cached_kernel_sees_new_contents_of_its_path(tmp_path, host):
    file = tmp_path / "k"
    read = jp.kernel(host=host, cache=True)(lambda path: float(path.read_text()))
    for name, text in ("a", "2"), ("b", "3"):
        file.write_text(text)
        program = jp.compile(graph_of(lambda g: g.call(read, file)))
        assert program.run({}, tmp_path / "store", name).outputs["y"] == float(text)


def test_files_that_a_kernels_threads_list_and_read_count(tmp_path):
    (folder := tmp_path / "data").mkdir()

    @jp.kernel(host=True)
    def total(x):
        with ThreadPoolExecutor(1) as pool:
            return x * sum(pool.map(lambda file: float(file.read_text()), folder.iterdir()))

    for name, text, expected in ("a", "1", 1), ("b", "2", 3), ("a", "5", 7):
        (folder / name).write_text(text)
        assert calling(total).run({}, tmp_path / "store").outputs["y"] == expected


def test_a_change_stops_no_run_from_resuming_but_a_finished_one_runs_again(tmp_path, monkeypatch):
    file, log, store = tmp_path / "k", tmp_path / "log", tmp_path / "store"

    def read():
        with log.open("a") as stream:
            stream.write(".")
        return float(file.read_text()) + float(os.environ["SHIFT"])

    def step():
        return (yield jp.Effect(read)) * (yield jp.Suspend("factor?"))

    program = jp.compile(graph_of(lambda g: g.step(step)))
    for number in "1", "2":
        file.write_text(number)
        monkeypatch.setenv("SHIFT", number)
        [question] = program.run({}, store).pending
    assert program.run({}, store, answers={question.id: 10}).outputs["y"] == 20
    [question] = program.run({}, store).pending
    assert program.run({}, store, answers={question.id: 10}).outputs["y"] == 40
    with log.open("a") as stream:
        stream.write("!")
    assert (program.run({}, store).outputs["y"], log.read_text()) == (40, "..!")
