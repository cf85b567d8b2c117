"""What can be checked of accelerators without one."""

import os
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan as jp
from jaxplan.control.xla import policy
from jaxplan.lowering import guard
from tests.support import assert_close, compiled
from tests.support.backends import kernel_calls


def halve(g, x, **options):
    def body(x):
        return jp.Next(x / 2 + 0.1, until=x < 1, record=x)

    return g.loop(body, x, max_iterations=100_000, **options)


def everything(g, x):
    """Each construct that runs on the device, with a fault that can be raised."""
    rows = x * jnp.arange(1.0, 6.0)
    arms = {"loop": lambda x: halve(g, x, on_cap="raise").history.sum(), "flat": lambda x: -x}
    mapped = g.map(lambda x: g.branch((x > 2).astype(int), arms, x), rows)
    root = g.loop(lambda y: (y + x / y) / 2, 1.0, max_iterations=9, gradient="implicit").carry
    _, slope = g.value_and_grad(lambda x: halve(g, x).carry, x)
    jacobian = g.jacobian(lambda x: g.loop(lambda y, row: y * row, x, over=rows[1:]).carry, x)
    total = g.stream(rows, [jp.Evolving(lambda s, chunk: (s + chunk.sum(), None), 0.0)], 2)
    noise = g.call(jax.random.normal, g.key())
    return mapped.sum() + root + slope + jacobian + total.states[0] + noise


TRANSFORMS = {
    "value": (lambda f: f, ()),
    "gradient": (jax.grad, ()),
    "batch": (jax.vmap, 2000),
    "batched gradient": (lambda f: jax.vmap(jax.grad(f)), 2000),
}
ROUND_TRIPS = ("callback", "infeed", "outfeed", "stablehlo.send", "stablehlo.recv")


def round_trips(module):
    """For each operation that involves the host, the loops and branches around it."""
    functions = {
        f.name.value: f.operation for f in module.body.operations if hasattr(f, "entry_block")
    }

    def visit(op, around):
        target = (
            op.attributes["call_target_name"].value if op.name == "stablehlo.custom_call" else ""
        )
        if any(word in op.name + target for word in ROUND_TRIPS):
            yield around
        if op.name == "func.call":
            yield from visit(functions[op.attributes["callee"].value], around)
        for inner in (x for region in op.regions for block in region for x in block):
            yield from visit(inner.operation, around + [op.name] * op.name.startswith("stablehlo"))

    return list(visit(functions["main"], []))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_on_a_gpu_only_a_fault_reaches_the_host_and_in_an_export_nothing_does(name):
    transform, shape = TRANSFORMS[name]
    fn, x = jax.jit(transform(compiled(everything, "x"))), jnp.ones(shape)

    def stand_in(_, result_type, *args):  # With no GPU, no callback can be lowered for one.
        return jax.ffi.ffi_call("callback", result_type)(*jax.tree.leaves(args))

    with (
        mock.patch.object(guard, "io_callback", stand_in),
        mock.patch.object(guard, "target", return_value=None),
    ):
        lowered = fn.trace(x).lower(lowering_platforms=("cuda",))
    assert kernel_calls(lowered)
    assert round_trips(lowered.compiler_ir()) == [["stablehlo.case"]]

    exported = jax.export.export(fn, platforms=["cuda", "tpu"])(x)
    assert exported.out_avals[0].shape == x.shape
    lines = exported.mlir_module().splitlines()
    operations = "".join(line for line in lines if not line.startswith("#loc"))
    assert not [word for word in (*ROUND_TRIPS, "gpu.ptx") if word in operations]


def test_the_accelerator_layout_is_wide_and_gives_the_same_values_and_gradients(x64, in_xla):
    def build(g, x):
        def ragged(x):
            return g.loop(lambda x: jp.Next(x * 0.7, until=x < 1), x, max_iterations=60).carry

        return ragged(g.branch(x > 50, {"true": ragged, "false": lambda x: x * 3}, x))

    xs, results, texts = np.geomspace(1, 1e6, 20_000), [], []
    for platform in ("cpu", "cuda"):
        with policy.tuned_for(platform):
            f = jax.vmap(compiled(build, "x"))
            lowered = jax.jit(jax.value_and_grad(lambda xs, f=f: (f(xs) ** 2).sum())).lower(xs)
        texts.append(lowered.as_text())
        results.append(lowered.compile()(xs))
    assert ["tensor<10000xf64>" in text for text in texts] == [False, True]
    assert_close(*results)


SHARDED = """
import contextlib, sys, tempfile, jax, numpy as np, pytest, jaxplan as jp
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
from jaxplan.lowering.batch import Batch, Lanes
from jaxplan.store import Store
from jaxplan.store.checkpoints import StoreKeeper
from jaxplan.store.segments import LaneCheckpoints

g = jp.Graph()
n, step = g.input("n", shape=()), g.input("step", shape=())
loop = g.loop(lambda x: jp.Next(x - step, until=x <= step), n, max_iterations=9, on_cap="raise")
g.output(passes=loop.iterations, rest=loop.carry)
program = jp.compile(g)

lanes = {"n": np.float32([2, 4, 6, 8, 10, 12, 99, 14, 16, 18, 2])}
batch = Batch(Lanes.stacked(program.compiled, {"step": 2.0}, lanes))
assert len(batch._run._own.output_shardings[0][0].device_set) == 4
result = batch()
assert result.outputs()["passes"].tolist() == [1, 2, 3, 4, 5, 6, 9, 7, 8, 9, 1]
assert list(result.errors) == [6]

# Saved loops get the same devices. The first device's lanes end long before the others.
g = jp.Graph()
n, step = g.input("n", shape=()), g.input("step", shape=())
def body(x):
    return jp.Next(x - g.call(abs, step), until=x <= step, record=x)
def saved(x):
    return g.loop(body, x, max_iterations=9, on_cap="raise", save_every=2)
first, rows = saved(n), g.map(lambda r: saved(r * n).iterations, np.float32([0.5, 1]))
g.output(passes=first.iterations, history=first.history, rows=rows, sum=first.carry + n)
compiled, seen = jp.compile(g).compiled, []
whole = Batch(Lanes.stacked(compiled, {"step": 2.0}, lanes))()
with Store(tempfile.mkdtemp(dir=sys.argv[1]), write=True) as store:
    inner = LaneCheckpoints(StoreKeeper(store), "abcdefghijk", "batch")
    def drive(loop):
        seen.append(len(loop.segments.carry[0].sharding.device_set))
        return inner(loop)
    result = Batch(Lanes.stacked(compiled, {"step": 2.0}, lanes), checkpointed=True)(None, drive)
assert seen == [4, 4] and list(result.errors) == [6]
for lane in {*range(11)} - {6}:
    jax.tree.map(np.testing.assert_array_equal, result.outputs(lane), whole.outputs(lane))

# So do loops with no `save_every`: a shared scan, ragged lanes, and a `while` that stays JAX's.
from jaxplan.lowering.saved import marking, pace
from jaxplan.store import autosave
marking.SHORT_SECONDS = pace.SEGMENT_SECONDS = autosave.SAVE_SECONDS = 0
autosave.OVERHEAD = np.inf
def count_down(n):
    from equinox.internal import while_loop
    step, steps = jax.lax.scan(lambda x, _: (x + 1, x), 0.0, length=2)
    rest = jax.lax.while_loop(lambda x: x > 8, lambda x: x - step, n)
    wide = while_loop(lambda x: x[0] < rest, lambda x: x + 1, np.zeros(20_000, "f"), kind="lax")
    return rest, steps, wide[0]
g = jp.Graph()
g.output(y=g.call(count_down, g.input("n", shape=()), id="f"))
lanes = Lanes.stacked(jp.compile(g).compiled, {}, lanes)
batch, whole = Batch(lanes, checkpointed=True), Batch(lanes)().outputs()
with Store(tempfile.mkdtemp(dir=sys.argv[1]), write=True) as store:
    for _ in range(2):  # The second time, each loop is restored.
        result = batch(None, LaneCheckpoints(StoreKeeper(store), "abcdefghijk", "batch"))
        jax.tree.map(np.testing.assert_array_equal, result.outputs(), whole)
    assert len(store.query("SELECT DISTINCT key FROM checkpoints")) == 3

rests = jax.shard_map(
    jax.vmap(lambda n, step: program(n=n, step=step)["rest"], (0, None)),
    mesh=Mesh(jax.devices(), ("lanes",)), in_specs=(P("lanes"), P()), out_specs=P("lanes"),
    check_vma=False,
)
slope = jax.jit(jax.grad(lambda step: rests(np.arange(1.0, 16, 2), step).sum()))(2.0)
assert slope == -sum(range(1, 9)), slope

# Every device has to raise, or the others wait for the sum until XLA aborts.
mesh = Mesh(jax.devices(), ("lanes",))
total = jax.jit(lambda ns: jax.vmap(lambda n: program(n=n, step=2.0)["passes"])(ns).sum())
spread = NamedSharding(mesh, P("lanes"))
good, bad = (jax.device_put(np.float32([2, 4, n, 8]), spread) for n in (6, 99))
for context in (contextlib.nullcontext, jax.set_mesh):
    with context(mesh):
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"in lane 2\\), in 1 of 4 lanes"):
            total(bad).block_until_ready()
        assert total(good) == 10
"""


def test_lanes_shard_over_four_devices_and_their_faults_are_raised(tmp_path):
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        [sys.executable, "-c", SHARDED, tmp_path], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
