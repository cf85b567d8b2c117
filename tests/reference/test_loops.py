import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan as jp


def looping(body, init=None, **options):
    """A function of `p` that runs a loop of `body(g, p, carry, ...)`, by default from `p`."""
    g = jp.Graph()
    p = g.input("p", default=1.0)
    start = p if init is None else init
    g.output(loop=g.loop(lambda *args: body(g, p, *args), start, id="it", **options))
    return lambda *p: jp.Executor().execute(g, zip("p", p, strict=False))["loop"]


def square(g, p, x):
    return jp.Next(y := x * x, until=y >= 100, record=y)


def test_a_loop_stops_after_the_pass_whose_until_fires():
    result = looping(square, max_iterations=5)(2.0)
    assert (result.carry, result.iterations, result.status) == (256, 3, jp.Status.DONE)
    assert result.history.tolist() == [4, 16, 256, 0, 0]
    assert result.history_mask.tolist() == [True, True, True, False, False]
    assert result.iterations.dtype == result.status.dtype == jnp.int32


def test_a_loop_takes_at_least_one_pass():
    assert looping(square, max_iterations=5)(100.0).iterations == 1


def test_derivatives_follow_the_passes_taken():
    run = looping(square, max_iterations=8)

    def f(x):
        return run(x).carry

    assert jax.grad(f)(2.0) == jax.jvp(f, (2.0,), (1.0,))[1] == 1024
    assert jax.hessian(f)(2.0) == 3584


@pytest.mark.parametrize(("cap", "status"), [(2, jp.Status.CAPPED), (3, jp.Status.DONE)])
def test_an_until_that_fires_on_the_last_pass_is_not_capped(cap, status):
    assert looping(square, max_iterations=cap)(2.0).status == status


def test_on_cap_raise_raises_even_if_the_status_is_used():
    run = looping(square, max_iterations=3, on_cap="raise")
    assert run(2.0).status == jp.Status.DONE
    with pytest.raises(jp.LoopError, match="met a NaN"):
        run(np.nan)
    with pytest.raises(jp.LoopError, match="cap of 3 passes") as caught:
        run(1.0)
    assert caught.value.node == "it"


def test_a_nan_stops_a_loop_with_an_until_but_infinity_does_not():
    run = looping(lambda g, p, x: jp.Next(y := g.call(jnp.log, x), until=abs(y) < 1e-6))
    assert run(0.5)[1:3] == (16, jp.Status.NAN)
    assert looping(lambda g, p, x: x, max_iterations=17)(np.nan)[1:3] == (17, jp.Status.DONE)
    assert looping(lambda g, p, x: x * 0, max_iterations=17)(np.inf)[1:3] == (17, jp.Status.NAN)
    assert looping(lambda g, p, x: x, max_iterations=1)(np.inf).status == jp.Status.DONE


@pytest.mark.parametrize(("cap", "total"), [(None, 10), (9, 10), (2, 3)])
def test_a_loop_over_rows_ends_at_the_rows_or_the_cap(cap, total):
    over = {"x": np.arange(1.0, 5.0), "name": "static"}
    run = looping(lambda g, p, s, row: s + row["x"], 0, over=over, max_iterations=cap)
    assert (run().carry, run().status, run().history) == (total, jp.Status.DONE, None)


def test_running_out_of_rows_before_the_until_fires_is_capped():
    run = looping(lambda g, p, s, row: jp.Next(s, until=row < 0), over=np.ones(2))
    assert run().status == jp.Status.CAPPED


def test_record_every_keeps_the_first_of_each_stretch():
    def count(g, p, n):
        return jp.Next(n + 1, until=n == 3, record={"n": n, "unit": "s"})

    result = looping(count, 0, max_iterations=7, record_every=3)()
    assert (result.history["n"].tolist(), result.history["unit"]) == ([0, 3, 0], "s")
    assert result.history_mask.tolist() == [True, True, False]


def test_a_cap_of_zero_takes_no_pass_but_has_the_right_types():
    def body(g, p, x):
        inner = g.loop(lambda v: jp.Next(v, until=v < 0, record=v), p, 3, on_cap="raise")
        rows = g.map(lambda v: g.branch(v > 0, {"true": lambda w: w}, v), inner.history)
        return jp.Next(x * p, until=x > 0, record=(rows, g.key()))

    result = looping(body, 7, max_iterations=0)()
    assert (result.carry, result.carry.dtype) == (7, jnp.float32)
    assert (result.iterations, result.status) == (0, jp.Status.CAPPED)
    assert (result.history[0].shape, result.history[0].dtype) == ((0, 3), jnp.float32)
    assert result.history[1].shape == result.history_mask.shape == (0,)


def test_python_scalars_take_the_type_that_the_body_gives():
    def body(g, p, carry):
        return jp.Next((carry[0] + p, carry[0], 0), record=carry[1])

    result = looping(body, (0, 0, np.float16(1)), max_iterations=1)(jnp.bfloat16(1))
    assert [leaf.dtype for leaf in result.carry] == [jnp.bfloat16, jnp.bfloat16, jnp.float16]
    assert result.history.dtype == jnp.bfloat16


class Counter(eqx.Module):
    total: float
    step: int


def test_a_number_in_a_module_is_static_unless_the_body_changes_it():
    def advance(counter, p):
        return Counter(counter.total + counter.step * p, counter.step)

    carry = looping(lambda g, p, c: g.call(advance, c, p), Counter(0, 2), max_iterations=3)().carry
    assert (carry.total, carry.total.dtype) == (6, jnp.float32)
    assert type(carry.step) is int


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({"n": np.int32(1)}, {"n": 0.5}, "carry['n'] goes in as int32[] and comes out as float32"),
        ({"n": 0.5}, {"n": np.int32(1)}, "carry['n'] goes in as float32[] and comes out as int32"),
        ([np.float16(1)], [np.float32(1)], "carry[0] goes in as float16[]"),
        ([0.0], [np.ones(2)], "carry[0] goes in as float32[] and comes out as float32[2]"),
        (["a"], ["b"], "carry[0] goes in as 'a' and comes out as 'b'"),
        ({"a": 1}, {"a": 1, "b": 2}, "carry['b'] goes in as nothing"),
        ([1], (1,), "carry goes in as PyTreeDef([*])"),
    ],
)
def test_a_real_change_of_type_names_the_leaf(before, after, message):
    with pytest.raises(jp.LoopError) as caught:
        looping(lambda g, p, _: after, before, max_iterations=1)()
    assert message in str(caught.value)


def test_a_loop_with_an_effect_may_change_shape():
    grow = jp.kernel(host=True)(lambda x: np.append(x, len(x)))
    run = looping(lambda g, p, x: g.call(grow, x), np.zeros(0), max_iterations=3)
    assert run().carry.tolist() == [0, 1, 2]


def test_an_until_must_be_one_bool():
    with pytest.raises(jp.LoopError, match="must be one bool"):
        looping(lambda g, p, x: jp.Next(x, until=x))()


def test_a_loop_started_at_its_fixed_point_has_the_implicit_derivative():
    def body(g, p, carry):
        x, _, clock = carry
        return jp.Next((y := x / 2 + p, x, clock + 1.0), until=y == x)

    run = looping(body, (2.0, 2.0, 0.0), gradient="implicit")
    assert run(1.0).iterations == 1
    assert jax.grad(lambda p: run(p).carry[0])(1.0) == 2
    assert jax.jvp(lambda p: run(p).carry, (1.0,), (1.0,))[1] == (2, 2, 0)


def test_implicit_derivatives_of_a_square_root_are_right_to_second_order():
    def newton(g, p, x):
        return jp.Next(y := (x + p / x) / 2, until=abs(y - x) < 1e-6, record=y)

    run = looping(newton, max_iterations=9, gradient="implicit")
    assert jax.hessian(lambda p: run(p).carry)(4.0) == pytest.approx(-1 / 32)
    assert np.isnan(jax.grad(lambda p: run(p).history.sum())(4.0))


def test_a_complex_fixed_point_has_the_implicit_derivative():
    run = looping(lambda g, p, z: z * 0.5j + p, 0j, max_iterations=20, gradient="implicit")
    assert jax.jvp(lambda p: run(p).carry, (1.0,), (1.0,))[1] == pytest.approx(1 / (1 - 0.5j))


def test_a_singular_fixed_point_gives_a_nan_gradient_and_keeps_its_value():
    run = looping(lambda g, p, x: x + p, 3.0, max_iterations=1, gradient="implicit")
    value, gradient = jax.value_and_grad(lambda p: run(p).carry)(0.0)
    assert value == 3
    assert np.isnan(gradient)
