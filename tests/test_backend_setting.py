"""`jp.backend` reaches every trace, whichever cache or thread stands between."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan as jp
from jaxplan.core.settings import BACKENDS, current_backend
from jaxplan.lowering.batch import Batch, Lanes

VISITS = ("xla", "native", "auto", "xla")


def seen(x):
    """The setting under which it is traced, as its place in `BACKENDS`."""
    return x * 0 + BACKENDS.index(current_backend())


def observer(**options):
    g = jp.Graph()
    x = g.input("x", shape=())
    g.output(y=g.loop(lambda x: g.call(seen, x), x, max_iterations=2, **options).carry)
    return g


def under_each(call):
    found = []
    for name in VISITS:
        with jp.backend(name):
            found.append(BACKENDS[int(call())])
    return tuple(found)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["direct", "under jit"])
def test_one_program_is_traced_again_for_each_backend(transform):
    program, x = transform(jp.compile(observer())), jnp.ones(())
    assert under_each(lambda: program(x)["y"]) == VISITS


def test_like_graphs_share_an_executable_only_under_one_backend():
    def call():
        g = jp.Graph()
        g.output(y=g.call(seen, g.input("x")) + g.call(jnp.floor, 0.5))
        return jp.compile(g)(1.0)["y"]

    before = jp.cache_info()
    assert under_each(call) == VISITS
    after = jp.cache_info()
    assert (after.misses - before.misses, after.reasons[-1]) == (3, "new backend")
    assert len(set(after.keys) - set(before.keys)) == 1


def test_lanes_are_compiled_again_for_each_backend():
    program, lanes = jp.compile(observer()), {"x": np.float32([1, 2, 3])}
    assert (
        under_each(lambda: Batch(Lanes.stacked(program.compiled, {}, lanes))().outputs(2)["y"])
        == VISITS
    )


def test_a_saved_loop_is_traced_again_for_each_backend(tmp_path):
    program, folders = jp.compile(observer(save_every=1)), iter("abcd")
    run = lambda: program.run({"x": 1.0}, tmp_path / next(folders))  # noqa: E731
    assert under_each(lambda: run().outputs["y"]) == VISITS


def test_the_threads_of_a_run_inherit_the_backend():
    child = observer()

    def spawn():
        return (yield jp.Spawn([jp.Child(child, x=x) for x in (1.0, 2.0)]))[1]["y"]

    g = jp.Graph()
    g.output(y=g.step(spawn))
    program, threads = jp.compile(g), jp.ThreadExecutor(2)
    assert under_each(lambda: program.run(child_executor=threads).outputs["y"]) == VISITS


def test_a_run_has_one_id_under_every_backend(tmp_path):
    program, ids = jp.compile(observer(save_every=1)), set()
    for name in BACKENDS:
        with jp.backend(name):
            ids.add(program.run({"x": 1.0}, tmp_path / name).run_id)
    assert len(ids) == 1


def test_the_environment_sets_the_default_and_a_context_overrides_it(monkeypatch):
    monkeypatch.setenv("JAXPLAN_BACKEND", "xla")
    program = jp.compile(observer())
    assert BACKENDS[int(program(1.0)["y"])] == "xla"
    assert under_each(lambda: program(1.0)["y"]) == VISITS
