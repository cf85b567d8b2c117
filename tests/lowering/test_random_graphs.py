import contextlib
import os
from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxplan as jp
from jaxplan.control.loop import loop_p
from jaxplan.control.tracing.primitive import without_dead_code
from jaxplan.control.tracing.staging import equations
from jaxplan.control.xla import policy
from tests.support import assert_close, by_lane, difference
from tests.support.backends import WAYS, kernel_calls, running_as
from tests.support.random_graphs import build, recipes

EXAMPLES = int(os.environ.get("JAXPLAN_EXAMPLES", "4"))


def two_slots():
    """Five lanes then have to be refilled and grouped, as thousands would."""
    return mock.patch.multiple(
        policy, _best_width=lambda _: 2, _NARROWEST=2, group_width=lambda *_: 2
    )


@pytest.mark.parametrize("way", WAYS)
@settings(max_examples=EXAMPLES)
@given(recipes(depth=2) | recipes(depth=3), st.integers(0, 1000), st.booleans())
def test_compiled_batched_and_reference_agree_and_gradients_match_differences(
    way, recipe, seed, narrow
):
    rng = np.random.default_rng(seed)
    xs, dxs = rng.normal(size=(2, 5, 2))
    p, dp, weights = rng.normal(size=(3, 2))
    ks = rng.permutation(5)
    graph = build(recipe)
    program = jp.compile(graph)

    def one(x, p, k):
        return program(x=x, p=p, k=k, seed=seed)["y"] @ weights

    def many(xs, p):
        return jax.vmap(one, (0, None, 0))(xs, p, ks)

    def singly(point):
        return by_lane(lambda x, k: one(x, point[1], k), point[0], ks)

    @jax.jit
    def transformed(xs, p):
        values, forward = jax.jvp(many, (xs, p), (dxs, dp))
        per_lane = jax.vmap(jax.grad(one, (0, 1)), (0, None, 0))(xs, p, ks)
        total = jax.grad(lambda *point: many(*point).sum(), (0, 1))(xs, p)
        return values, forward, per_lane, total

    with jax.enable_x64(True), running_as(way), two_slots() if narrow else contextlib.nullcontext():
        traced = transformed.trace(xs, p)
        lowered = traced.lower()
        has_loop = any(
            eqn.primitive is loop_p for eqn in equations(without_dead_code(traced.jaxpr)[0])
        )
        assert bool(kernel_calls(lowered)) == (has_loop and way != "xla")
        values, forward, (x_slopes, p_slopes), total = lowered.compile()(xs, p)
        reference = jp.Executor().execute(graph, {"x": xs[0], "p": p, "k": ks[0], "seed": seed})
        assert_close(values[0], reference["y"] @ weights)
        assert_close(values, singly((xs, p)))
        assert_close(forward, difference(singly, (xs, p), (dxs, dp)), rtol=1e-5, atol=1e-7)
        assert_close(forward, (x_slopes * dxs).sum(1) + p_slopes @ dp)
        assert_close(total, (x_slopes, p_slopes.sum(0)))
