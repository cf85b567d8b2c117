import asyncio
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan as jp
from jaxplan.core.threads import cancelling
from jaxplan.store import Store, questions
from tests.support.shell import graph_of, run_step, step_graph, through_host

both_executors = pytest.mark.parametrize(
    "execute",
    [lambda g, **inputs: jp.compile(g)(**inputs), lambda g, **x: jp.Executor().execute(g, x)],
    ids=["shell", "reference"],
)


async def double_later(x):
    await asyncio.sleep(0)
    return 2 * x


@both_executors
def test_a_step_gets_numpy_values_and_its_effects_results(execute):
    def step(x, label):
        assert (type(x), label) == (np.ndarray, "tag")
        doubled = yield jp.Effect(double_later, x)
        a, b = yield [jp.Effect(jnp.negative, doubled), jp.Effect(lambda *, by: by, by=10)]
        assert type(a) is np.ndarray
        assert (yield []) == []
        return {"sum": a + b}

    g = graph_of(lambda g, x: g.step(step, x + 1, "tag")["sum"] * 3, x=1.0)
    assert execute(g)["y"] == 18


@both_executors
def test_a_goto_gives_its_handoffs_result(execute):
    def step(target):
        yield jp.Effect(int)
        return jp.Goto(target, 3.0)

    handoffs = {"square": lambda x: x * x, "negate": lambda x: -x}
    assert execute(step_graph(step, "square", handoffs=handoffs))["y"] == 9
    with pytest.raises(jp.HandoffError, match="Did you mean 'negate'") as raised:
        execute(step_graph(step, "negated", handoffs=handoffs))
    assert raised.value.node == "step"


@both_executors
def test_an_effect_is_retried_under_one_id_and_then_fails_its_node(execute):
    def step(retries, ids):
        def flaky():
            ids().append(jp.effect_id())
            return 1 / (len(ids()) // 3)

        yield jp.Effect(flaky).options(retries=retries)
        return (yield jp.Effect(flaky))

    seen = []
    assert execute(step_graph(step, 2, lambda: seen))["y"] == 1
    assert seen[0] == seen[1] == seen[2] != seen[3]
    seen.clear()
    with pytest.raises(jp.KernelExecutionFailed) as raised:
        execute(step_graph(step, 1, lambda: seen))
    assert (len(seen), raised.value.node) == (2, "step")
    assert isinstance(raised.value.__cause__, ZeroDivisionError)


@both_executors
def test_a_step_may_yield_max_turns_times(execute):
    def step(turns):
        for _ in range(turns):
            yield jp.Effect(int)
        return turns

    assert execute(step_graph(step, 3, max_turns=3))["y"] == 3
    with pytest.raises(jp.ExecutionError, match="max_turns"):
        execute(step_graph(step, 4, max_turns=3))


def yields_a_number():
    yield 3


def suspends():
    yield jp.Suspend("go on?")


def calls_too_early():
    yield jp.Effect(abs(-1))


@both_executors
@pytest.mark.parametrize(
    ("step", "message"),
    [
        (yields_a_number, "not a request"),
        (suspends, "no store"),
        (calls_too_early, "takes a function first"),
        (lambda: double_later(1), "is async"),
        (jp.effect_id, "outside an effect"),
    ],
)
def test_a_misused_step_says_what_is_wrong(execute, step, message):
    with pytest.raises(jp.ExecutionError, match=message):
        execute(step_graph(step))


@both_executors
def test_async_effects_work_inside_a_running_event_loop(execute):
    def step():
        return (yield jp.Effect(double_later, 4))

    async def notebook():
        return execute(step_graph(step))["y"]

    assert asyncio.run(notebook()) == 8


@both_executors
def test_a_reader_that_refills_one_buffer_loses_nothing(execute):
    buffer = np.zeros(1024, np.float32)

    def read(value):
        buffer[:] = value
        return buffer

    def step():
        chunks = []
        for value in (1, 2, 3):
            chunks.append((yield jp.Effect(read, value)))
        return np.sum(chunks)

    assert execute(step_graph(step))["y"] == 6144
    kernel = jp.kernel(host=True)(read)

    def chain(g):
        first = g.call(kernel, 1)
        second = g.call(kernel, first[0] + 1)
        return (first + second + g.call(kernel, second[0] + 1)).sum()

    assert execute(graph_of(chain))["y"] == 6144


def test_listed_effects_and_parallel_steps_overlap_and_keep_their_order():
    everyone = threading.Barrier(4, timeout=30)

    def meet(value):
        everyone.wait()
        return value

    def step(first):
        return (yield [jp.Effect(meet, first), jp.Effect(meet, first + 1)])

    g = graph_of(lambda g: [g.step(step, 1), g.step(step, 3)])
    assert jp.compile(g)()["y"] == [[1, 2], [3, 4]]


@pytest.mark.parametrize("is_async", [False, True])
def test_an_effect_past_its_timeout_raises_in_the_step(is_async):
    release, ended = threading.Event(), []

    async def sleep():
        try:
            await asyncio.sleep(60)
        finally:
            ended.append(True)

    def step():
        with pytest.raises(TimeoutError, match=r"0\.05 s"):
            yield jp.Effect(sleep if is_async else release.wait).options(timeout=0.05, retries=1)
        return len(ended), (yield jp.Effect(abs, -1).options(timeout=30))

    run = run_step(step)
    release.set()
    assert run.outputs["y"] == (2 * is_async, 1)
    assert [event.kind for event in run.events] == ["retry", "effect"]


def test_precision_reaches_every_thread(x64):
    def gap():
        return (jnp.asarray(1.0) + 2.0**-30) - 1

    async def gap_later():
        return gap()

    child = graph_of(lambda g, x: (x + 2.0**-30) - 1, x=1.0)

    def step():
        effects = [jp.Effect(gap), jp.Effect(gap_later), jp.Effect(gap).options(timeout=30)]
        *gaps, children = yield [*effects, jp.Spawn([jp.Child(child)] * 2)]
        return [*gaps, *(outputs["y"] for outputs in children)]

    assert run_step(step, child_executor=jp.ThreadExecutor()).outputs["y"] == [2.0**-30] * 5


def test_a_failure_cancels_its_parallel_siblings_and_waits_only_so_long(monkeypatch):
    monkeypatch.setattr(cancelling, "DRAIN_SECONDS", 0.3)
    started, release, log = threading.Barrier(3, timeout=30), threading.Event(), []

    async def sleep():
        try:
            await asyncio.to_thread(started.wait)
            await asyncio.sleep(60)
        finally:
            log.append("cancelled")

    def step(fn):
        yield jp.Effect(fn)
        log.append("went on")
        yield jp.Effect(log.append, "too far")

    effects = sleep, lambda: (started.wait(), release.wait(60)), lambda: started.wait() / 0
    with pytest.raises(jp.KernelExecutionFailed, match="ZeroDivisionError"):
        jp.compile(graph_of(lambda g: [g.step(step, fn) for fn in effects]))()
    assert log == ["cancelled"]
    release.set()


def test_questions_suspend_only_what_waits_for_them(tmp_path):
    log = []

    def ask(prompt):
        yield jp.Effect(log.append, prompt)
        return (yield jp.Suspend(prompt))

    program = jp.compile(graph_of(lambda g: [g.step(ask, "a?"), g.step(ask, "b?")]))
    run = program.run({}, tmp_path, "r")
    assert (run.status, run.outputs) == ("suspended", None)
    assert [question.prompt for question in run.pending] == ["a?", "b?"]
    a, b = run.pending
    assert program.run({}, tmp_path, "r", answers={a.id: 1}).pending == [b]
    with pytest.raises(jp.StoreError, match=f"no question with id 'b'(.|\n)*{b.id}"):
        program.run({}, tmp_path, "r", answers={"b": 1})
    with Store(tmp_path, write=True) as store:
        assert questions.pending(store) == [("r", b)]
        assert [questions.answer(store, b.id, value) for value in (2, 20)] == [True, False]
        assert questions.pending(store) == []
    run = program.run({}, tmp_path, "r", answers={a.id: 10})
    assert (run.status, run.outputs["y"], run.pending) == ("completed", [1, 2], [])
    assert sorted(log) == ["a?", "b?"]


def test_events_are_seen_live_and_no_step_can_catch_the_observers_error():
    seen = []

    def step():
        yield jp.Effect(int)
        try:
            return (yield jp.Effect(len, seen))
        except ZeroDivisionError:
            return -1

    run = run_step(step, on_event=seen.append)
    assert (run.outputs["y"], run.events) == (1, seen)
    with pytest.raises(ZeroDivisionError):
        run_step(step, on_event=lambda event: 1 / (event.data["name"] == "int"))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.jit(f)(1.0),
        lambda f: jax.grad(f)(1.0),
        lambda f: jax.vmap(f)(np.ones(2)),
        lambda f: jax.jit(lambda: f(1.0))(),
    ],
)
def test_an_effectful_program_cannot_be_transformed(transform):
    program = jp.compile(graph_of(lambda g, x: g.call(through_host, x), x=0.0))
    with pytest.raises(jp.GraphError, match="effect 'through_host'"):
        transform(lambda x: program(x)["y"])
    with pytest.raises(jp.GraphError, match="effect 'through_host'"):
        program.lower()


@pytest.mark.parametrize(
    "option",
    [{"store": 3}, {"run_id": 3}, {"answers": [1]}, {"child_executor": jp.InlineExecutor}],
)
def test_a_wrong_option_of_run_is_named(option):
    with pytest.raises(jp.GraphError, match=f"got {next(iter(option))}="):
        run_step(int, **option)


def test_an_effect_that_awaits_what_it_cancelled_fails_and_is_tried_again():
    attempts = []

    async def flaky():
        attempts.append(task := asyncio.create_task(asyncio.sleep(0, 7)))
        if len(attempts) == 1:
            task.cancel()
        return await task

    def step():
        return (yield jp.Effect(flaky).options(retries=1))

    assert run_step(step).outputs == {"y": 7}
