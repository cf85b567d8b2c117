import asyncio
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan as jp
from jaxplan.core.reducers import reduce
from jaxplan.core.threads import cancelling
from jaxplan.shell.children import batch as batches
from tests.support.shell import Crash, graph_of, run_step, step_graph

COUNTER = graph_of(lambda g, count: count + 1, count=0)


class Using:
    def __init__(self, execute):
        self.execute = execute


async def backwards_later(batch):
    await asyncio.sleep(0)
    return [task() for task in reversed(list(batch))]


EXECUTORS = pytest.mark.parametrize(
    "executor",
    [jp.InlineExecutor(), jp.ThreadExecutor(), jp.BatchedExecutor(), Using(backwards_later)],
    ids=["inline", "threads", "batched", "async"],
)


def spawning(children, **options):
    def parent():
        return (yield jp.Spawn(children, **options))

    return parent


def counters(*counts):
    return [jp.Child(COUNTER, count=count) for count in counts]


@EXECUTORS
def test_every_reducer_sees_the_children_in_their_original_order(executor):
    tagged = graph_of(lambda g, count: {"last": count}, count=0)
    state = {"sum": 0, "total": 0.5, "list": [0], "array": np.zeros(1), "all": "old", "kept": 1}
    reducers = {
        "sum": "sum_integer",
        "total": "sum",
        "list": "append_array",
        "array": "append_array",
        "all": "collect",
        "digits": lambda old, new: 10 * old + new,
    }

    def parent():
        reductions = [jp.Reduction("y", *pair) for pair in reducers.items()]
        new = yield jp.Spawn(counters(4, 1, 2), state, reductions)
        assert type(new["sum"]) is int
        merge = [jp.Reduction("y", "dict", "merge_object")]
        children = [jp.Child(tagged, count=count) for count in (7, 8)]
        new |= yield jp.Spawn(children, {"dict": {"first": 1}}, merge)
        only = [jp.Reduction("y", "only", "reject_concurrent")]
        return new | (yield jp.Spawn(counters(5), {"only": 0}, only))

    expected = {"sum": 10, "total": 10.5, "list": [0, 5, 2, 3], "array": [0, 5, 2, 3]}
    expected |= {"all": [5, 2, 3], "digits": 523, "dict": {"first": 1, "last": 8}, "only": 6}
    for found in (
        run_step(parent, child_executor=executor).outputs["y"],
        jp.Executor().execute(step_graph(parent))["y"],
    ):
        assert jax.tree.map(lambda x: x.tolist(), found) == expected | {"kept": 1}
    assert (state["sum"], state["list"]) == (0, [0])


@EXECUTORS
def test_each_child_has_its_own_seed_whatever_runs_it(executor):
    noise = jp.compile(graph_of(lambda g, x: x + g.call(jax.random.uniform, g.key()), x=0.0))
    children = [jp.Child(noise, x=float(i)) for i in range(3)]
    children += [jp.Child(noise, seed=seed) for seed in (7, 8)]

    def parent():
        first, second = (yield jp.Spawn(children)), (yield jp.Spawn(children[:2]))
        return np.array([outputs["y"] for outputs in first + second])

    graph = step_graph(parent)
    run = jp.compile(graph).run({"seed": 1}, child_executor=executor)
    found, calls = run.outputs["y"], sum(event.kind == "children" for event in run.events)
    assert calls == (3 if isinstance(executor, jp.BatchedExecutor) else 7)
    np.testing.assert_allclose(found, jp.Executor().execute(graph, {"seed": 1})["y"], rtol=1e-6)
    assert len({round(x % 1, 4) for x in found.tolist()}) == 7
    assert found[3] == noise(seed=7)["y"]
    assert found[0] != jp.compile(graph)(seed=2)["y"][0]


def test_children_with_integers_of_any_size_are_one_batch_of_lanes():
    run = run_step(spawning(counters(1, -200, 70_000)), child_executor=jp.BatchedExecutor())
    assert [outputs["y"] for outputs in run.outputs["y"]] == [2, -199, 70_001]
    assert run.events[-1].data["ordinals"] == [0, 1, 2]


def test_like_pure_children_share_a_call_and_a_fault_names_its_child():
    def choose(g, n, shared):
        return g.branch(n, {"a": lambda x: x["w"].sum(), "b": lambda x: -x["w"][0]}, shared)

    child, shared = graph_of(choose, n=0, shared=None), {"w": np.arange(1.0, 4), "name": "w"}

    def run(*numbers):
        children = [jp.Child(child, n=n, shared=shared) for n in numbers] + counters(1)
        return run_step(spawning(children), child_executor=jp.BatchedExecutor())

    done = run(0, 1, 0)
    assert [outputs["y"] for outputs in done.outputs["y"]] == [6, -1, 6, 2]
    assert [e.data["ordinals"] for e in done.events if e.kind == "children"] == [[0, 1, 2], [3]]
    with pytest.raises(jp.ChildFailure, match="child 1 of") as raised:
        run(0, 5, 0)
    assert isinstance(raised.value.__cause__, jp.BranchError)


@pytest.mark.parametrize(
    ("extra", "reduction", "error", "message"),
    [
        ([jp.Child(COUNTER, cuont=1)], None, jp.InvalidBindingNode, "child 2.*no input 'cuont'"),
        (counters(2**40), None, jp.InputShapeMismatch, "does not fit"),
        ([jp.Child(len)], None, jp.ChildFailure, "Graph or a Program"),
        (counters(1, 2), None, jp.ChildFailure, "a batch may have 3"),
        ([], ("y", "t", "summ"), jp.ChildFailure, "Did you mean 'sum'"),
        ([], ("z", "t", "sum"), jp.ChildFailure, "no child has"),
        ([], ("y", "t", "reject_concurrent"), jp.ChildFailure, "one writer, but has 2"),
    ],
)
def test_a_batch_is_admitted_whole_or_not_at_all(extra, reduction, error, message, monkeypatch):
    monkeypatch.setattr(batches, "MAX_CHILDREN", 3)
    parent = spawning(
        counters(1, 2) + extra, reductions=[jp.Reduction(*reduction)] if reduction else []
    )
    with pytest.raises(error, match=message):
        run_step(parent, child_executor=Using(lambda batch: pytest.fail("it was started")))


def test_endless_recursion_stops_at_the_depth_limit():
    def again():
        yield jp.Spawn([jp.Child(graph)])

    graph = step_graph(again)
    with pytest.raises(jp.ChildFailure, match="may nest 32 deep"):
        jp.compile(graph)()


def all_of(batch):
    return [task() for task in batch]


def raising(error):
    def execute(batch):
        raise error

    return execute


@pytest.mark.parametrize(
    ("execute", "error", "message"),
    [
        (lambda b: all_of(b)[1:], jp.ChildFailure, "no completion for child 0"),
        (lambda b: all_of(b) * 2, jp.ChildFailure, "completion of child 0 twice"),
        (lambda b: all_of(b) + all_of(b), jp.ChildFailure, "ran child 0 twice"),
        (lambda b: [*all_of(b)[1:], jp.ChildCompletion(0)], jp.ChildFailure, "no task of this"),
        (lambda b: None, jp.ChildFailure, "not a list"),
        (raising(jp.StoreError("no room")), jp.ChildFailure, "no room"),
        (raising(OSError("no room")), jp.ExecutorCrash, "OSError: no room"),
    ],
)
def test_an_executor_that_breaks_the_protocol_reduces_nothing(execute, error, message):
    reductions = [jp.Reduction("y", "t", lambda old, new: pytest.fail("it was reduced"))]
    with pytest.raises(error, match=message):
        run_step(spawning(counters(1, 2), reductions=reductions), child_executor=Using(execute))


def test_an_executor_sees_the_size_and_mode_of_spawns_and_maps():
    seen = []

    def execute(batch):
        seen.append((len(batch), batch.mode))
        return all_of(batch)

    def row(x):
        return (yield jp.Spawn(counters(1, 2), mode="async"))[x]["y"]

    graph = graph_of(lambda g: g.map(lambda x: g.step(row, x), jnp.array([1])))
    assert jp.compile(graph).run(child_executor=Using(execute)).outputs["y"] == 3
    assert seen == [(1, "sync"), (2, "async")]


def test_a_failed_child_stops_its_siblings_descendants_before_the_parent_ends(monkeypatch):
    monkeypatch.setattr(cancelling, "DRAIN_SECONDS", 20)
    started, log = threading.Event(), []

    async def sleep():
        try:
            started.set()
            await asyncio.sleep(60)
        finally:
            await asyncio.sleep(0.05)
            log.append("grandchild stopped")

    def waits():
        yield jp.Effect(sleep)

    def fails():
        yield jp.Effect(lambda: started.wait(30) / 0)

    def parent():
        sibling = step_graph(spawning([jp.Child(step_graph(waits))]))
        with pytest.raises(jp.ChildFailure, match=r"child 1 .*ZeroDivisionError"):
            yield jp.Spawn([jp.Child(sibling), jp.Child(step_graph(fails))])
        log.append("parent")

    run_step(parent, child_executor=jp.ThreadExecutor())
    assert log == ["grandchild stopped", "parent"]


def test_a_resumed_batch_has_only_the_unfinished_children(tmp_path):
    log, sizes = [], []

    def work(i):
        yield jp.Effect(log.append, int(i))
        return (yield jp.Suspend("sure?")) if i == 0 else i

    child = graph_of(lambda g, i: g.step(work, i), i=0)
    parent = spawning([jp.Child(child, i=i) for i in range(3)])

    def execute(batch):
        sizes.append([task.ordinal for task in batch])
        return all_of(batch)

    options = {"store": tmp_path, "run_id": "r", "child_executor": Using(execute)}
    (question,) = run_step(parent, **options).pending
    run = run_step(parent, **options, answers={question.id: 9})
    assert run.outputs["y"] == [{"y": 9}, {"y": 1}, {"y": 2}]
    assert (log, sizes) == ([0, 1, 2], [[0, 1, 2], [0]])


def test_a_loop_of_three_children_killed_after_the_second_logs_each_once(tmp_path):
    log = []

    def work(i):
        yield jp.Effect(log.append, int(i))
        return i + 1

    def parent(i):
        return (yield jp.Spawn([jp.Child(graph_of(lambda g, i: g.step(work, i), i=0), i=i)]))[0][
            "y"
        ]

    def kill(event):
        if len(log) == 2:
            raise Crash

    program = jp.compile(graph_of(lambda g: g.loop(lambda i: g.step(parent, i), 0, 3).carry))
    with pytest.raises(Crash):
        program.run({}, tmp_path, "r", on_event=kill)
    assert (program.run({}, tmp_path, "r").outputs["y"], log) == (3, [0, 1, 2])


def test_a_child_with_other_code_is_a_replay_error(tmp_path):
    def run(graph, **options):
        return run_step(spawning([jp.Child(graph)]), store=tmp_path, run_id="r", **options)

    run(COUNTER)
    other = graph_of(lambda g, count: count - 1, count=0)
    with pytest.raises(jp.ReplayError, match="other code"):
        run(other)
    assert run(other, allow_code_change=True).outputs["y"] == run(other).outputs["y"] == [{"y": 1}]


@pytest.mark.parametrize("reducer", ["sum", "sum_integer"])
@pytest.mark.parametrize(("value", "total"), [(np.int32(2**31 - 1), 2**32 - 2), (True, 2)])
def test_sums_count_booleans_and_do_not_wrap_around(reducer, value, total):
    spawn = jp.Spawn([], reductions=[jp.Reduction("y", "total", reducer)])
    assert reduce("step", spawn, [{"y": np.asarray(value)}] * 2) == {"total": total}
