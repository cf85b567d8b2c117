"""What reverse mode keeps of a loop, and the passes that it repeats from that.

A kernel's own tape is tested in `native/test_loops.py`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxplan.control import tape
from jaxplan.control.iteration import COUNT, Iteration
from jaxplan.control.tracing.staging import Staged
from tests.support import assert_close, by_lane
from tests.support.loops import iterate, squaring

pytestmark = pytest.mark.usefixtures("x64", "unoptimised")


def drifting(x, rate, passes, cap):
    def step(rate, passes, x, index):
        return x + 0.01 * jnp.sin(rate * x), index + 1 >= passes

    return iterate(step, [rate, passes], [x], limit=cap).carry[0].sum()


def slope_by_hand(x, rate, passes):
    slope = np.zeros_like(x)
    for _ in range(passes):
        x, slope = x + 0.01 * np.sin(rate * x), slope + 0.01 * np.cos(rate * x) * (x + rate * slope)
    return slope.sum()


def layout_for(size, cap):
    types = jax.ShapeDtypeStruct((size,), float), COUNT
    return tape.layout_of(
        Iteration("test", Staged(lambda x, _: (-x, False), types), 0, 1, cap, True)
    )


@pytest.mark.parametrize(
    ("cap", "slots", "reach", "counts"),
    [
        (1000, 128, (32, 1000), [1, 15, 16, 17, 31, 32, 33, 64, 65, 200]),
        (1001, 1, (16, 256, 1001), [3, 255, 256, 257, 272, 512, 513, 800, 1001]),
        (None, 8, (16, 128, 1024), [1, 16, 17, 127, 128, 129, 1023, 1024, 1025, 1200]),
    ],
    ids=["checkpoints", "anchors", "no cap"],
)
def test_recomputed_passes_give_the_gradient_on_both_sides_of_every_boundary(
    in_xla, monkeypatch, cap, slots, reach, counts
):
    monkeypatch.setattr(tape, "_cheap_bytes", lambda _: 0)  # As if the carry were very large.
    monkeypatch.setattr(tape, "_SLOTS", slots)
    assert layout_for(3, cap).reach[:3] == reach
    x, counts = np.array([0.1, 0.5, 0.9]), np.array(counts)
    slope = jax.jit(jax.grad(lambda rate, passes: drifting(x, rate, passes, cap)))
    expected = by_lane(lambda passes: slope_by_hand(x, 1.5, passes), counts)
    assert_close(by_lane(lambda passes: slope(1.5, passes), counts), expected)
    if cap is not None:
        assert_close(jax.vmap(slope, (None, 0))(1.5, counts), expected)


@pytest.mark.parametrize("passes", [np.int64(40), np.array([1, 17, 40])], ids=["together", "apart"])
def test_large_lanes_have_their_gradients_whether_or_not_they_share_a_tape(each_backend, passes):
    xs = np.random.default_rng(0).uniform(size=(3, 40_000))
    batch = jax.vmap(lambda *args: drifting(*args, cap=1000), (0, None, 0 if passes.ndim else None))
    counts = np.broadcast_to(passes, 3)
    expected = by_lane(lambda x, count: slope_by_hand(x, 1.5, count), xs, counts).sum()
    assert_close(jax.jit(jax.grad(lambda *args: batch(*args).sum(), 1))(xs, 1.5, passes), expected)


@settings(max_examples=30)
@given(st.integers(1, 10**6), st.integers(1, 2**31 - 1) | st.none())
def test_the_levels_cover_the_cap_and_no_mark_falls_outside_its_level(size, cap):
    layout = layout_for(size, cap)
    assert list(layout.reach) == sorted(set(layout.reach))
    assert layout.reach[-1] == (cap or 2**31 - 1)
    for level, (marks,) in enumerate(layout.tape_types().marks, 1):
        assert layout.mark(level, np.int32(layout.reach[level] - 1)) < marks.shape[0]


def test_gradient_memory_grows_no_faster_than_the_square_root_of_the_cap(each_backend):
    def memory(cap):
        slope = jax.jit(jax.grad(functools.partial(drifting, cap=cap)))
        return slope.lower(np.ones(4096), 1.0, 5).compile().memory_analysis().temp_size_in_bytes

    assert memory(1_000_000) < 11 * (smaller := memory(10_000))
    assert smaller < 10_000 * 4096 * 8 / 10


def test_the_work_of_a_gradient_follows_the_passes_and_not_the_cap():
    calls = []

    def counted(x):
        jax.debug.callback(lambda: calls.append(1))
        return x * x

    assert jax.grad(squaring(100_000, counted))(2.0) == 1024
    jax.effects_barrier()
    assert 3 <= len(calls) <= 9
