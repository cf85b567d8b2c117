"""The branch primitive: each lane gets its own arm's result and derivative, and runs no other."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxplan.control.arms import Arms
from jaxplan.control.switch import switch
from jaxplan.control.tracing.staging import Staged, type_of
from jaxplan.control.xla import policy
from tests.support import assert_close, difference
from tests.support.backends import running_as
from tests.support.kernels import as_loop
from tests.support.loops import directional_slopes, in_python, iterate

pytestmark = pytest.mark.usefixtures("x64", "unoptimised")


def branch(index, functions, *operands):
    types = list(map(type_of, map(jnp.asarray, operands)))
    arms = Arms(tuple(Staged(lambda *args, fn=fn: [fn(*args)], types) for fn in functions))
    return switch(arms, jnp.asarray(index, np.int32), operands)[0]


ARMS = [lambda x, w: x + w, lambda x, w: x * x * w, lambda x, w: -x / (1 + w * w)]


def pick(index, x, w):
    return branch(index, ARMS, x, w)


@pytest.mark.parametrize(
    "form", ["every arm", "one by one", "in blocks", "one arm for all", "in a kernel"]
)
def test_lanes_have_the_values_and_derivatives_of_a_python_branch(monkeypatch, form):
    if width := {"one by one": 1, "in blocks": 4}.get(form):
        monkeypatch.setattr(policy, "group_width", lambda *_: width)
    axes = None if form == "one arm for all" else 0, 0, None
    ours, oracle = jax.vmap(pick, axes), in_python(lambda i, x, w: ARMS[i](x, w), axes)
    if form == "in a kernel":
        ours = as_loop(ours)

    def total(fn, index, point):
        return (fn(index, *point) ** 2).sum()

    @jax.jit
    def everything(index, point, direction):
        loss = functools.partial(total, ours, index)
        return ours(index, *point), *directional_slopes(loss, point, direction)

    @settings(max_examples=15)
    @given(st.lists(st.integers(0, 2), min_size=11, max_size=11), st.integers(0, 2**32 - 1))
    def check(choices, seed):
        index, rng = (
            np.int32(choices[0] if axes[0] is None else choices),
            np.random.default_rng(seed),
        )
        point, direction = ([rng.normal(size=11), rng.normal()] for _ in range(2))
        values, *slopes = everything(index, point, direction)
        assert_close(values, oracle(index, *point))
        expected = difference(functools.partial(total, oracle, index), point, direction)
        assert_close(slopes, [expected] * 2, rtol=1e-6, atol=1e-7)

    with running_as("native"):
        check()


def test_grouped_lanes_with_shared_weights_match_dense_products_however_they_are_split():
    def experts(index, x, weights):
        arms = [lambda x, *ws, k=k: jnp.tanh(x @ ws[k]) @ ws[k].T for k in range(4)]
        return branch(index, arms, x, *weights)

    def by_hand(choice, xs, weights):
        return jnp.stack([jnp.tanh(xs @ w) @ w.T for w in weights])[choice, np.arange(203)]

    def with_slopes(fn):
        slopes = jax.value_and_grad(lambda *args: (fn(*args) ** 2).sum(), (1, 2))
        return jax.jit(lambda *args: (fn(*args), slopes(*args)))

    rng = np.random.default_rng(0)
    xs, weights = rng.normal(size=(203, 64)), list(rng.normal(size=(4, 64, 64)) / 8)
    ours, oracle = with_slopes(jax.vmap(experts, (0, 0, None))), with_slopes(by_hand)
    for shares in (1, 1, 1, 1), (97, 2, 0, 1), (0, 0, 0, 1):
        choice = rng.choice(4, size=203, p=np.divide(shares, sum(shares)))
        assert_close(ours(choice, xs, weights), oracle(choice, xs, weights))


@pytest.mark.parametrize("size", [2, 300])
def test_an_arm_not_taken_puts_no_nan_in_a_gradient(size):
    def f(x, w):
        return branch(x > 0, [lambda x, w: x * w, lambda x, w: jnp.sqrt(x * w)], x, w)

    xs = np.resize([4.0, -1.0, 0.0], size)
    total = jax.grad(lambda *args: jax.vmap(f, (0, None))(*args).sum(), (0, 1))
    slopes, shared = jax.jit(total)(xs, 1.0)
    assert_close(slopes, np.resize([0.25, 1, 1], size))
    assert shared == pytest.approx(np.resize([1.0, -1, 0], size).sum())
    assert_close(jax.jit(jax.vmap(jax.grad(f), (0, None)))(xs, 1.0), slopes)


def test_a_loop_in_an_arm_not_taken_does_not_hang_the_batch():
    def double(x):
        return iterate(lambda x, _: (x * 2, x * 2 >= 8), [], [x]).carry[0]

    run = jax.vmap(lambda x: branch(x > 0, [jnp.negative, double], x))
    assert run(np.float32([1, 0, -3])).tolist() == [8, 0, 3]
    assert run(np.float32([1, 0, -3] * 50)).tolist() == [8, 0, 3] * 50


def test_an_arm_sees_only_the_lanes_that_chose_it():
    seen = set()

    def spy(x):
        jax.debug.callback(lambda x: seen.add(int(x)), x)
        return x

    xs = np.arange(99)
    assert_close(jax.jit(jax.vmap(lambda x: branch(x % 5 == 0, [lambda x: x, spy], x)))(xs), xs)
    jax.effects_barrier()
    assert seen == set(range(0, 99, 5))


def test_an_arm_that_iterates_never_sees_the_operand_of_another():
    """LAPACK's SVD would not return from the infinite matrix, so the form is checked first."""
    matrices = np.ones((2, 3, 3))
    matrices[1, 0, 0] = np.inf
    run = jax.vmap(lambda m: branch(jnp.isfinite(m).all(), [jnp.sign, jnp.linalg.pinv], m))
    lowered = jax.jit(run).lower(matrices)
    assert "stablehlo.case" in lowered.as_text()
    assert_close(lowered.compile()(matrices), np.stack([np.ones((3, 3)) / 9, np.ones((3, 3))]))
