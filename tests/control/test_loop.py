"""The loop primitive against a Python loop, and its derivatives against differences of that."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxplan.control.nans import has_nan
from tests.support import assert_close, by_lane, difference
from tests.support.loops import directional_slopes, in_python, iterate, iterate_in_python

pytestmark = pytest.mark.usefixtures("x64", "unoptimised")

SEEDS = st.integers(0, 2**32 - 1)
LANES, CAP = 19, 20


def damped(run, stop, gain, x, signal, weights):
    """A loop with a gate, consts, two kinds of row and a record, which takes `stop` passes."""

    def step(stop, gain, x, u, w, index):
        x = gain * x[::-1] / (1 + x * x) + u * w
        return x, x.sum() * gain, index + 1 >= stop

    return run(step, [stop, gain], [x], [signal, weights], limit=CAP, every=3, gate=stop > 0)


LAYOUTS = {
    "one loop": None,
    "lanes that stop together": (None, 0, None, 0, None),
    "lanes that stop apart": (0, None, 0, 0, None),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_outputs_and_both_derivatives_are_those_of_a_python_loop(both_backends, layout):
    axes, shapes = LAYOUTS[layout], [(), (), (2,), (CAP, 2), (CAP,)]
    ours, oracle = functools.partial(damped, iterate), functools.partial(damped, iterate_in_python)
    if axes:
        ours, oracle = jax.vmap(ours, axes), in_python(oracle, axes)
        shapes = [s if axis is None else (LANES, *s) for s, axis in zip(shapes, axes, strict=True)]

    def total(fn, stop, point):
        outs = fn(stop, *point)
        return (outs.carry[0] ** 2).sum() + (outs.history[0] ** 3).sum()

    @jax.jit
    def everything(stop, point, direction):
        loss = functools.partial(total, ours, stop)
        return ours(stop, *point), *directional_slopes(loss, point, direction)

    @settings(max_examples=8)
    @given(SEEDS, st.integers(0, CAP + 3))
    @example(0, 0)
    @example(0, CAP)
    @example(0, CAP + 1)
    def check(seed, longest):
        rng = np.random.default_rng(seed)
        stop = rng.integers(0, longest + 1, shapes[0]) if shapes[0] else np.int64(longest)
        point, direction = ([rng.uniform(-1, 1, s) for s in shapes[1:]] for _ in range(2))
        outs, *slopes = everything(stop, point, direction)
        assert_close(outs, oracle(stop, *point))
        expected = difference(functools.partial(total, oracle, stop), point, direction)
        assert_close(slopes, [expected] * 2, rtol=1e-6, atol=1e-7)

    check()


@pytest.mark.parametrize("size", [3, 100, 131, 20_001])
def test_a_nan_anywhere_in_an_array_is_found_and_infinities_are_not_taken_for_one(size):
    arrays = np.tile(np.resize(np.float32([np.inf, -np.inf, 1e30]), size), (4, 1))
    arrays[[1, 2, 3], [0, size // 2, size - 1]] = np.nan
    expected = [False, True, True, True]
    assert by_lane(jax.jit(lambda x: has_nan([x])), arrays).tolist() == expected
    assert jax.jit(lambda x: has_nan([x], lanes=1))(arrays).tolist() == expected
