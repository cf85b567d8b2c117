"""What makes a call the same run as an earlier one, and what a failed step does next time."""

import types

import equinox as eqx
import pandas as pd
import pytest

import jaxplan as jp
from tests.support.shell import graph_of, run_step


@pytest.mark.parametrize(
    "make", [lambda k: types.SimpleNamespace(k=[k]), lambda k: pd.DataFrame({"k": [k]})]
)
def test_an_input_that_is_an_object_counts_by_its_content(tmp_path, make):
    def step(settings):
        return (yield jp.Effect(lambda: int(settings.k[0])))

    program = jp.compile(graph_of(lambda g, c: g.step(step, c), c=make(0)))
    assert [program.run({"c": make(k)}, tmp_path).outputs["y"] for k in (1, 2)] == [1, 2]
    used = make(1)
    for given in (used, used, make(1)):
        program.run({"c": given}, tmp_path, "a")
    with pytest.raises(jp.ReplayError, match="other inputs"):
        program.run({"c": make(2)}, tmp_path, "a")


def test_without_a_run_id_captured_constants_make_another_run_but_counters_do_not(tmp_path):
    calls = 0

    def run(k):
        def read():
            nonlocal calls
            calls += 1
            return k

        def step():
            return (yield jp.Effect(read))

        return run_step(step, store=tmp_path).outputs["y"]

    assert ([run(1), run(2), run(1)], calls) == ([1, 2, 1], 2)


@pytest.mark.parametrize("run_id", [None, "a"])
def test_a_run_does_not_change_its_own_code_by_logging(tmp_path, run_id):
    seen, traces, best = [], [], None

    def double(x):
        traces.append(x.shape)
        return 2 * x

    def step(x):
        nonlocal best
        best = (yield jp.Effect(eqx.nn.Identity)) if best is None or seen else best
        seen.append(best)
        return x

    for _ in range(2):
        graph = graph_of(lambda g, x: g.step(step, g.call(double, x)), x=1.0)
        run = jp.compile(graph).run({}, tmp_path, run_id)
    assert [event.data["replayed"] for event in run.events] == [True]


def test_a_function_that_a_step_is_handed_may_change_but_its_helper_may_not(tmp_path):
    def run(effect, helper):
        def step():
            return helper((yield jp.Effect(effect)))

        return run_step(step, store=tmp_path, run_id="a").outputs["y"]

    def helper(x):
        return x + 1

    with pytest.raises(jp.KernelExecutionFailed):
        run(lambda: 1 / 0, helper)
    assert run(lambda: 1, helper) == 2

    def helper(x):
        return x + 2

    with pytest.raises(jp.ReplayError, match="other code"):
        run(lambda: 1, helper)


def test_effect_ids_differ_between_stores(tmp_path):
    def step():
        return (yield jp.Effect(jp.effect_id))

    ids = [run_step(step, store=tmp_path / name, run_id="a").outputs["y"] for name in "xyx"]
    assert ids[0] == ids[2] != ids[1]


@pytest.mark.parametrize("is_chained", [True, False])
def test_a_failure_that_ended_its_step_is_tried_again_and_no_success_is(tmp_path, is_chained):
    log = []

    def do(name):
        log.append(name)
        if name == "flaky" and log.count(name) < 3:
            raise OSError("not yet")
        return name

    def step():
        value = None
        try:
            value = yield jp.Effect(do, "flaky")
            yield jp.Effect(do, "use")
        except OSError:
            yield jp.Effect(do, "alert")
            yield jp.Effect(do, "page")
            if is_chained:
                raise
        finally:
            yield jp.Effect(do, "clean")
        return value.upper()

    for _ in range(2):
        with pytest.raises(jp.KernelExecutionFailed):
            run_step(step, store=tmp_path)
    assert [run_step(step, store=tmp_path).outputs["y"] for _ in range(2)] == ["FLAKY"] * 2
    assert log == ["flaky", "alert", "page", "clean", "flaky", "flaky", "use"]


def calling(kernel):
    return jp.compile(graph_of(lambda g, x: g.call(kernel, x), x=1.0))


def test_with_no_run_id_a_captured_module_or_a_cached_kernels_settings_change_the_result(tmp_path):
    def with_model(k):
        slope = eqx.nn.PReLU(k)
        return calling(jp.kernel(host=True)(lambda x: slope(-x)))

    def with_settings(k):
        settings = {"k": k}
        return calling(jp.kernel(host=True, cache=True)(lambda x: -x * settings["k"]))

    for make in with_model, with_settings:
        assert [make(k).run({"x": 1.0}, tmp_path).outputs["y"] for k in (2.0, 3.0)] == [-2, -3]


def test_a_cached_host_kernel_sees_edits_between_runs_and_not_its_own_counting(tmp_path):
    state = {"k": 2.0, "calls": 0}

    @jp.kernel(host=True, cache=True)
    def scale(x):
        state["calls"] += 1
        return x * state["k"]

    program = calling(scale)
    assert [program.run({"x": 1.0}, tmp_path, id).outputs["y"] for id in "ab"] == [2, 2]
    assert state["calls"] == 1
    state["k"] = 3.0
    assert program.run({"x": 10.0}, tmp_path, "c").outputs["y"] == 30
    state.update(k=2.0, calls=0)
    assert calling(scale).run({"x": 10.0}, tmp_path, "d").outputs["y"] == 20


def test_the_method_of_a_global_object_is_a_helper_and_its_state_is_not(tmp_path):
    def run(offset, state):
        scope = {"jp": jp, "__name__": "lab"}
        source = f"""
class Sensor:
    def read(self, x): return x + {offset}
sensor = Sensor()
sensor.state = {state}
def step(): return (yield jp.Effect(sensor.read, 1))
"""
        exec(source, scope)
        return jp.compile(graph_of(lambda g: g.step(scope["step"]))).run({}, tmp_path, "a")

    assert run(1, state=0).outputs == run(1, state=5).outputs == {"y": 2}
    with pytest.raises(jp.ReplayError, match="other code"):
        run(2, state=0)


def test_an_effect_on_another_table_is_another_effect(tmp_path):
    days = pd.date_range("2020", periods=2)
    first, other = (pd.DataFrame({"k": [k, 0], "name": ["a", "b"]}, days) for k in (1, 2))
    tables = [other, first, first]

    def step():
        return (yield jp.Effect(lambda table: int(table.loc["2020-01-01", "k"]), tables.pop()))

    program = jp.compile(graph_of(lambda g: g.step(step)))
    assert program.run({}, tmp_path, "a").outputs == program.run({}, tmp_path, "a").outputs
    with pytest.raises(jp.ReplayError):
        program.run({}, tmp_path, "a")


def test_a_cached_kernel_that_keeps_state_does_not_make_a_rebuilt_graph_another_run(tmp_path):
    memo, sent = {}, []

    def build(g, x):
        def step(x):
            yield jp.Effect(sent.append, float(x))
            return (yield jp.Suspend("ok?"))

        scale = jp.kernel(host=True, cache=True)(lambda x: x * memo.setdefault("k", 3))
        return g.step(step, g.call(scale, x))

    [question] = jp.compile(graph_of(build, x=1.0)).run({}, tmp_path).pending
    run = jp.compile(graph_of(build, x=1.0)).run({}, tmp_path, answers={question.id: 5})
    assert (run.outputs, sent) == ({"y": 5}, [3])
