import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan as jp
from tests.support import assert_close, by_lane, compiled, program_and_oracle

ARMS = {"a": lambda x: x + 1, "b": lambda x: x * x, "c": lambda x: -x}


def three_arms():
    return compiled(lambda g, i, x: g.branch(i, ARMS, x, id="pick"), "i", "x")


@pytest.mark.parametrize("labels", [("default", "true", "b"), ("a", "default", "false")])
@pytest.mark.parametrize("selector", [-1, 0, 1, 2, np.uint8(200), True, False, "b", "zzz"])
def test_a_selector_picks_the_arm_that_the_reference_picks(labels, selector):
    arms = dict(zip(labels, ARMS.values(), strict=True))
    run, oracle = program_and_oracle(lambda g, i, x: g.branch(i, arms, x), "i", "x")
    assert run(selector, 3.0) == oracle(selector, 3.0)


@pytest.mark.parametrize("selector", [-1, 3, True, "d"])
def test_a_selector_with_no_arm_is_never_clamped(selector):
    with pytest.raises(jp.BranchError, match=f"selector {selector!r}") as caught:
        three_arms()(selector, 1.0)
    assert caught.value.node == "pick"


def test_an_integer_selector_needs_no_implicit_promotion():
    with jax.numpy_dtype_promotion("strict"):
        assert three_arms()(jnp.int32(1), 3.0) == 9


def test_a_selector_that_wraps_to_an_arm_in_32_bits_has_no_arm(x64):
    with pytest.raises(jp.BranchError):
        three_arms()(2**32, 1.0)


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad, jax.hessian])
def test_a_fault_is_raised_under_transformations_and_names_the_lane(transform):
    run = transform(lambda x, i: three_arms()(i, x))
    with pytest.raises(jp.BranchError, match=r"selector 7 \(in lane 1\)"):
        jax.vmap(run)(jnp.ones(3), jnp.array([0, 7, 9]))


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad])
def test_under_the_callers_jit_a_fault_still_gives_its_message(transform):
    run = jax.jit(transform(lambda x, i: three_arms()(i, x)))
    assert np.isfinite(run(1.0, 0))
    with pytest.raises(Exception, match="branch 'pick' has no arm for selector 3"):
        jax.block_until_ready(run(1.0, 3))


def test_an_exported_program_shows_a_fault_as_nan():
    exported = jax.export.export(jax.jit(jax.vmap(three_arms())))(np.int32([0, 0]), jnp.ones(2))
    np.testing.assert_array_equal(exported.call(np.int32([0, 3]), jnp.ones(2)), [2, np.nan])


def test_a_fault_names_its_pass_and_row_and_stops_the_loops_that_depend_on_it():
    def build(g, limits):
        def row(limit):
            def body(i):
                step = g.branch(i // limit, {"only": lambda _: 1}, id="pick")
                g.loop(lambda n: jp.Next(n + step, until=n > 3), 0)
                return jp.Next(
                    i + g.loop(lambda n: jp.Next(n + step, until=n >= 0), -1).carry, until=i > 5
                )

            return g.loop(body, 0).carry

        return g.map(row, limits)

    with pytest.raises(jp.BranchError, match="in pass 3, lane 1 of its map"):
        compiled(build, "limits")(np.int32([9, 3]))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda x: (x, x > 0), r"result\[1\] is float32\[\] in arm 'a', but bool\[\] in arm 'b'"),
        (lambda x: x, "the result is"),
    ],
)
def test_arms_that_disagree_are_an_error_that_names_the_leaf(other, message):
    with pytest.raises(jp.BranchError, match=message):
        compiled(lambda g, x: g.branch(0, {"a": lambda x: (x, x), "b": other}, x), "x")(1.0)


def test_a_number_in_one_arm_takes_the_type_of_the_others():
    arms = {"true": lambda x: (0, "tag"), "false": lambda x: (x, "tag")}
    value, tag = compiled(lambda g, x: g.branch(x > 0, arms, x), "x")(jnp.bfloat16(1))
    assert (value, value.dtype, tag) == (0, jnp.bfloat16, "tag")


def experts(g, i, x, weights):
    def expert(k):
        return lambda x: g.call(lambda x, w: jnp.tanh(x @ w) @ w.T, x, weights[k])

    return g.branch(i, {str(k): expert(k) for k in range(4)}, x)


def test_shared_weights_are_not_copied_for_each_lane():
    choice, xs, weights = np.zeros(4096, int), np.ones((4096, 128)), [np.ones((128, 128))] * 4
    run = jax.vmap(compiled(experts, "i", "x", "weights"), (0, 0, None))
    for fn in (run, jax.grad(lambda *args: (run(*args) ** 2).sum(), 2)):
        memory = jax.jit(fn).lower(choice, xs, weights).compile().memory_analysis()
        assert memory.temp_size_in_bytes < 4096 * 128 * 128 * 4 / 10


def test_lanes_of_lanes_match_single_runs():
    run, choices, xs = three_arms(), np.int32([0, 2, 1, 1]), np.float32([1, 2, 3])
    expected = by_lane(lambda i: by_lane(lambda x: run(i, x), xs), choices)
    assert_close(jax.vmap(jax.vmap(run, (None, 0)), (0, None))(choices, xs), expected)
    assert_close(jax.vmap(jax.vmap(run, (0, None)), (None, 0))(choices, xs), expected.T)


@pytest.mark.parametrize("transform", [jax.grad, jax.jacfwd, jax.hessian])
def test_a_derivative_under_jit_reports_a_constant_selector_with_no_arm(transform):
    pick = three_arms()
    with pytest.raises(Exception, match="branch 'pick'"):
        jax.block_until_ready(jax.jit(transform(lambda x: pick(7, x) + x))(1.1))


@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.parametrize("passes", [0, 2])
def test_a_jacobian_goes_through_a_branch_that_has_no_default(x64, mode, passes):
    def build(g, i, x):
        def pick(x):
            return g.branch(i, ARMS, x)

        return g.jacobian(lambda x: g.loop(pick, x, passes).carry if passes else pick(x), x, mode)

    run, oracle = program_and_oracle(build, "i", "x")
    choices, xs = np.array([1, 2, 0]), np.arange(6.0).reshape(3, 2)
    assert_close(run(1, xs[1]), oracle(1, xs[1]))
    assert_close(jax.vmap(run)(choices, xs), by_lane(oracle, choices, xs))
