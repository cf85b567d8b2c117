"""`g.remote` on a real cluster. No worker can import this module: see driver.py."""

import asyncio
import dataclasses
import functools
import os
import signal
import sys
import threading
import time
import types
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxplan as jp
from jaxplan.core.settings import BACKENDS, current_backend
from jaxplan.plan import Tag, WorkerId

pytestmark = pytest.mark.xdist_group("ray")


def remotely(body, *args, **target):
    g = jp.Graph()
    g.output(y=g.remote(functools.partial(body, g), *args, **(target or {"worker": "w2"})))
    return g


def run(body, *args, **target):
    return jp.compile(remotely(body, *args, **target)).run({})


def kinds(*runs):
    return [event.kind for run in runs for event in run.events]


def whereabouts():
    return {
        "machine": sys.modules["ray"].get_runtime_context().get_node_id(),
        "process": str(os.getpid()),
        "preallocates": os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE"),
        "gpus": os.environ.get("CUDA_VISIBLE_DEVICES", "all"),
    }


def worker_of(**target):
    return run(lambda g: g.call(jp.kernel(host=True)(whereabouts)), **target).outputs["y"]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_body_runs_on_the_node_with_its_label(cluster):
    g = jp.Graph()
    targets = {"w1": {"worker": "w1"}, "w2": {"worker": "w2"}, "gpu": {"tag": "gpu"}}
    g.output(**{name: g.remote(lambda: g.call(whereabouts), **to) for name, to in targets.items()})
    found = jp.compile(g)()
    assert [found[name]["machine"] for name in targets] == [cluster.w1, cluster.w2, cluster.w2]
    assert found["w1"]["process"] != str(os.getpid())
    assert found["gpu"]["preallocates"] == "false"
    assert found["gpu"]["gpus"] == ""  # It has reserved none.
    assert worker_of(worker="w2") == found["w2"]


def test_an_edited_plans_target_picks_the_worker(cluster):
    g = remotely(lambda g: g.call(whereabouts), worker="w2")
    plan = jp.compile(g).plan
    assert plan.target == WorkerId("w2")
    for target, machine in ((WorkerId("w1"), cluster.w1), (Tag("gpu"), cluster.w2)):
        found = jp.compile(g, plan=dataclasses.replace(plan, target=target)).run({})
        assert found.outputs["y"]["machine"] == found.events[-1].data["machine"] == machine


def test_an_unknown_tag_fails_at_once_and_lists_the_nodes(cluster):
    with pytest.raises(jp.JaxplanError, match=r"(?s)tpu=true.*gpu=true, worker=w2") as caught:
        run(lambda g, x: x, 1.0, tag="tpu", id="far")
    assert caught.value.node == "far"
    assert "worker=w1" in str(caught.value)


def test_the_callers_precision_reaches_the_worker(cluster):
    for x64, expected in ((True, 2.0**-30), (False, 0.0)):
        with jax.enable_x64(x64):
            y = run(lambda g, x: (1 + x) - 1, 2.0**-30).outputs["y"]
            assert (float(y), y.dtype.itemsize) == (expected, 8 if x64 else 4)


def test_the_callers_backend_reaches_the_worker(cluster):
    def seen(x):
        return x * 0 + BACKENDS.index(current_backend())

    for name in ("xla", "native"):
        with jp.backend(name):
            assert BACKENDS[int(run(lambda g, x: g.call(seen, x), 1.0).outputs["y"])] == name


def test_results_and_keys_equal_the_reference_executors(cluster):
    g = jp.Graph()
    scale = g.input("scale")

    def noisy(x):
        return x[1:] * scale + g.call(jax.random.normal, g.key()), g.call(jax.random.bits, g.key())

    def one_pass(x):
        rest, bits = g.remote(noisy, x, tag="gpu")
        return jp.Next(g.call(jnp.append, rest, 1.0), record=bits)

    loop = g.loop(one_pass, jnp.arange(3.0), 3)
    g.output(x=loop.carry, bits=loop.history)
    inputs = {"scale": 0.5, "seed": 7}
    found, expected = jp.compile(g).run(inputs), jp.Executor().execute(g, inputs)
    assert_allclose(found.outputs["x"], expected["x"], rtol=1e-5)
    assert_array_equal(found.outputs["bits"], expected["bits"])
    assert kinds(found).count("remote") == 3


def test_a_graph_is_sent_once_and_then_only_bindings(cluster):
    def attempt(name, factor, start):
        def body(g, x):
            return g.call(jnp.cumsum, x[start : start + 2] * factor, id=name)

        found = run(body, np.arange(5.0))
        assert_array_equal(found.outputs["y"], np.cumsum([start, start + 1]) * factor)
        return found

    runs = attempt("a", 2.0, 0), attempt("b", 3.0, 1), attempt("c", 4.0, 3)
    assert kinds(*runs) == ["sent", "remote", "remote", "remote"]


def test_a_worker_that_evicted_the_graph_or_died_gets_it_again(cluster):
    from jaxplan.cluster import pool

    program = jp.compile(remotely(lambda g, x: x * x - x, 3.0))
    assert kinds(program.run({}), program.run({})) == ["sent", "remote", "remote"]
    worker = pool._workers[cluster.w2]
    others = [worker.actor.keep.remote(~n, b"", None, None) for n in range(worker.capacity)]
    sys.modules["ray"].get(others)
    evicted = program.run({})
    os.kill(int(worker_of(worker="w2")["process"]), signal.SIGKILL)
    restarted = program.run({})
    assert kinds(evicted, restarted) == ["sent", "remote", "retry", "sent", "remote"]
    assert evicted.outputs["y"] == restarted.outputs["y"] == 6


class Refusal(Exception):
    def __init__(self, what, why):
        super().__init__(f"{what} is {why}")


def refuse(x):
    raise Refusal("x", "odd")


def test_failures_have_their_local_classes_and_the_callers_ids(cluster):
    def endless(g, id, on_cap):
        return g.loop(lambda x: jp.Next(x + 1, until=x < 0), 0, 2, on_cap=on_cap, id=id).carry

    bodies = {
        jp.KernelExecutionFailed: lambda g, id: g.call(refuse, 1.0, id=id),
        jp.BranchError: lambda g, id: g.branch(g.call(jnp.add, 1, 2), {"a": abs}, 1.0, id=id),
        jp.LoopError: lambda g, id: endless(g, id, "raise"),
    }
    for id in ("first", "second"):
        for kind, body in bodies.items():
            with pytest.raises(kind) as remote:
                run(functools.partial(body, id=id))
            g = jp.Graph()
            g.output(y=body(g, id))
            with pytest.raises(kind) as local:
                jp.compile(g)()
            assert (remote.value.node, str(remote.value)) == (id, str(local.value))
            assert remote.value.problem == local.value.problem
            assert type(remote.value.__cause__) is type(local.value.__cause__)
        with pytest.warns(jp.LoopWarning, match=id):
            assert run(functools.partial(endless, id=id, on_cap="warn")).capped == (id,)


def test_a_loop_whose_status_is_used_outside_the_body_is_only_reported(cluster):
    def statuses(g, xs):
        def row(x):
            return g.loop(lambda x: jp.Next(x + 1, until=x > 2), x, 2, id="count").status

        return g.map(row, xs)

    found = run(statuses, np.array([0, 5, 6]))
    assert_array_equal(found.outputs["y"], [jp.Status.CAPPED, jp.Status.DONE, jp.Status.DONE])
    assert [(loop, loop.rows) for loop in found.capped] == [("count", (1, 3))]


class Scaled(eqx.Module):
    inner: eqx.nn.MLP
    gain: float = eqx.field(static=True, default=2.0)

    def __post_init__(self):
        self.gain += 0.5

    def __call__(self, x):
        return self.gain * self.inner(x)


class Layer(eqx.Module):
    inner: eqx.nn.MLP

    def __call__(self, x):
        return self.inner(x)


class Shifted(Layer):
    shift: jax.Array = eqx.field(converter=jnp.asarray)

    def __init__(self, inner, shift):
        self.inner, self.shift = inner, shift

    def __call__(self, x):
        return super().__call__(x) + self.shift


@functools.partial(jax.tree_util.register_dataclass, data_fields=["x"], meta_fields=["unit"])
@dataclasses.dataclass
class Reading:
    unit: str
    x: jax.Array


class Fit(NamedTuple):
    model: Shifted
    reading: Reading


@functools.cache
def offset():
    return 1.0


@jax.jit
def helper(x):
    return jnp.tanh(x) + offset()


def refit(fit):
    x = helper(fit.model(fit.reading.x) + Scaled(fit.model.inner)(fit.reading.x))
    return Fit(Shifted(fit.model.inner, fit.model.shift + 1), Reading(fit.reading.unit, x))


def test_a_modules_own_functions_and_classes_go_and_come_back(cluster):
    fit = Fit(
        Shifted(eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0)), 0.5), Reading("m", jnp.ones(2))
    )
    method = vars(Shifted)["__call__"]
    runs = [run(lambda g, fit: g.call(refit, fit), fit) for _ in range(2)]
    assert eqx.tree_equal(runs[1].outputs["y"], refit(fit), rtol=1e-5)
    assert kinds(*runs).count("sent") == 1
    assert vars(Shifted)["__call__"] is method


def test_a_kernel_may_call_a_program_that_has_run(cluster):
    g = jp.Graph()
    g.output(y=g.input("x") * 3)
    inner = jp.compile(g)
    assert inner(x=1.0)["y"] == 3
    assert run(lambda g: g.call(lambda x: inner(x=x)["y"], 2.0)).outputs["y"] == 6


def test_the_callers_random_number_settings_reach_the_worker(cluster):
    def draw():
        return jax.random.bits(jax.random.key(0), (4,))

    usual = draw()
    with jax.threefry_partitionable(not jax.config.jax_threefry_partitionable):
        assert (draw() != usual).all()
        assert_array_equal(run(lambda g: g.call(jp.kernel(host=True)(draw))).outputs["y"], draw())


def test_a_worker_with_another_version_of_a_library_fails_the_call(cluster):
    from jaxplan.cluster import setup as remote_setup

    real = remote_setup.release
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(remote_setup, "release", lambda m: "optax 0.0" if m == "optax" else real(m))
        import optax

        with pytest.raises(jp.ExecutionError, match=r"has optax .* its caller has optax 0\.0"):
            run(lambda g, x: g.call(lambda x: optax.l2_loss(x), x), 1.0)


HELPERS = """
import threading
TOKEN, LOCK, GAIN, OFFSET = "hunter2", threading.Lock(), 3.0, 1.0
def scale(x):
    return this.GAIN * x
"""


def test_only_the_globals_of_a_module_that_are_needed_are_sent(cluster):
    from jaxplan.cluster.pickling import pack, unpack

    helpers, name = types.ModuleType("own_helpers"), "OFFSET"
    helpers.this = helpers
    exec(HELPERS, vars(helpers))

    def kernel(x):
        return helpers.scale(x) + getattr(helpers, name)

    assert b"hunter2" not in pack(kernel)[0]
    assert run(lambda g, x: g.call(kernel, x), 2.0).outputs["y"] == 7
    with pytest.raises(AttributeError, match=r"Write own_helpers\.TOKEN"):
        unpack(pack(lambda: getattr(helpers, "token".upper()))[0])[0]()


def test_a_worker_killed_for_memory_or_with_its_node_is_lost(cluster):
    from ray import exceptions

    from jaxplan.cluster.machines import is_lost

    assert is_lost(exceptions.OutOfMemoryError("killed"))
    assert is_lost(exceptions.NodeDiedError("gone"))
    assert not is_lost(exceptions.RuntimeEnvSetupError("no such package"))


def test_a_worker_reserves_its_gpu_and_does_not_wait_for_ever_for_one(cluster):
    from jaxplan.cluster import placement, pool

    with_gpus = [machine._replace(gpus=2) for machine in pool.machines()]
    with pytest.MonkeyPatch.context() as patch:  # The nodes have none for Ray to give.
        patch.setattr(pool, "machines", lambda: with_gpus)
        patch.setattr(pool, "_workers", {})
        patch.setattr(placement, "GPU_SECONDS", 0)
        with pytest.raises(jp.ExecutionError, match=r"for a GPU|lost its worker"):
            run(lambda g, x: x + 1, 1.0)


def test_what_cannot_be_pickled_is_refused_by_name(cluster):
    lock = threading.Lock()
    with pytest.raises(jp.ExecutionError, match=r"'far' cannot be sent.*lock"):
        run(lambda g: g.call(jp.kernel(host=True)(lambda: lock.locked())), tag="gpu", id="far")


def test_effects_inside_run_on_the_worker_and_the_result_is_journalled(cluster, tmp_path):
    def note():
        with (tmp_path / "log").open("a") as log:
            print(whereabouts()["machine"], file=log)
        return 2.0

    def step(x):
        return x * (yield jp.Effect(note))

    def body(g, x):
        return g.loop(lambda x: g.step(step, x) + 1, x, 2).carry

    program = jp.compile(remotely(body, 1.0))
    first, again = (program.run({}, store=tmp_path / "store") for _ in range(2))
    assert first.outputs["y"] == again.outputs["y"] == 7
    assert (tmp_path / "log").read_text().split() == [cluster.w2] * 2
    assert (kinds(first).count("effect"), kinds(again)) == (2, [])


def cancelled(body, began):
    cancel = threading.Event()
    threading.Thread(target=lambda: (wait_for(began.exists), cancel.set()), daemon=True).start()
    return jp.compile(remotely(body, worker="w1")).run({}, cancel=cancel).status == "cancelled"


def test_cancelling_stops_the_workers_effects(cluster, tmp_path):
    async def sleep():
        try:
            (tmp_path / "began").touch()
            await asyncio.sleep(600)
        finally:
            (tmp_path / "ended").touch()

    def step():
        yield jp.Effect(sleep)

    assert cancelled(lambda g: g.step(step), tmp_path / "began")
    wait_for((tmp_path / "ended").exists)


def test_cancelling_ends_a_worker_that_is_stuck_in_xla(cluster, tmp_path):
    def stuck():
        jax.debug.callback(lambda: ((tmp_path / "began").touch(), time.sleep(600)))
        return 1.0

    def is_gone():
        try:
            os.kill(process, 0)
        except ProcessLookupError:
            return True

    process = int(worker_of(worker="w1")["process"])
    assert cancelled(lambda g: g.call(stuck), tmp_path / "began")
    wait_for(is_gone)
