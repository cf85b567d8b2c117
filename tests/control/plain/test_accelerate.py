"""`accelerate` and `while_loop` keep the meaning of `lax`, and take what `filter_jit` takes."""

import dataclasses
import gc
import weakref
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback
from jax.sharding import AxisType, PartitionSpec

import jaxplan as jp
from jaxplan.control.iteration import Iteration
from tests.support import compiled, difference
from tests.support.backends import WAYS, running_as
from tests.support.compiles import counting_compiles

pytestmark = pytest.mark.usefixtures("x64")


def halve(x, then=lambda x: x):
    return lax.while_loop(lambda x: x > 1, lambda x: then(x) / 2, x)


def backends(fn, *args):
    return [loop.backend for loop in jp.explain(fn, *args)]


@pytest.mark.parametrize("way", WAYS)
def test_a_lane_with_no_pass_keeps_its_carry_and_spoils_no_gradient(way):
    def shrink(x, rate):
        """A pass at a negative x would have NaN for its derivatives."""
        return jp.while_loop(lambda x: x > 1, lambda x: rate * jnp.sqrt(x), x)

    def total(xs, rate):
        return jax.vmap(shrink, (0, None))(xs, rate).sum()

    xs = np.tile([-3.0, 0.0, 1.0, 2.0, 900.0, -1.0, 1e9], 40) + 0.01
    with running_as(way):
        value, slopes = jax.jit(jax.value_and_grad(total, (0, 1)))(xs, 0.5)
    expected = xs.copy()
    while (expected > 1).any():
        expected = np.where(expected > 1, np.sqrt(abs(expected)) / 2, expected)
    np.testing.assert_allclose(value, expected.sum())
    assert (slopes[0][xs < 1] == 1).all()
    np.testing.assert_allclose(slopes[1], difference(lambda r: total(xs, r), 0.5, 1.0), rtol=1e-6)


def test_nan_is_just_a_number_and_types_stay_weak():
    def count(x):
        return lax.while_loop(lambda c: c[0] < 40, lambda c: (c[0] + 1, c[1] * jnp.nan), (0, x))

    found, expected = jp.accelerate(count)(jnp.ones(2)), count(jnp.ones(2))
    assert found[0] == 40
    assert list(map(jax.typeof, found)) == list(map(jax.typeof, expected))


@pytest.mark.parametrize("way", ["xla", "native"])
def test_reverse_mode_needs_no_cap_and_repeats_passes_from_every_level_of_its_tape(way):
    def grow(x, n):
        return jp.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, c[1] * 1.0001), (0, x))[1]

    def graph(g, x, n):
        def body(c):
            return jp.Next((c[0] + 1, c[1] * 1.0001), until=c[0] + 1 >= n)

        return g.loop(body, (0, x)).carry[1]

    x = jnp.ones(1200)  # So large that few carries fit on the tape.
    for fn in grow, compiled(graph, "x", "n"):
        with running_as(way):
            slope = jax.jit(jax.grad(lambda x, n, fn=fn: (fn(x, n) ** 2).sum()))
            assert slope.lower(x, 1).compile().memory_analysis().temp_size_in_bytes < 12 << 20
            for n in 1, 16, 17, 129, 1024, 1025, 9000:
                np.testing.assert_allclose(slope(x, n), 2 * 1.0001 ** (2 * n), rtol=1e-10)


def test_a_loop_that_runs_out_of_passes_to_count_gives_nothing_plausible():
    with mock.patch.object(Iteration, "most_passes", np.int32(5)):
        found = jp.while_loop(lambda c: c[0] < 9, lambda c: (c[0] + 1, c[1]), (0, 1.0))
    assert found[0] == np.iinfo(np.int64).min


def test_it_takes_modules_keywords_and_statics_and_traces_each_kind_of_call_once():
    traces = []

    class Model(eqx.Module):
        weight: jax.Array
        squash: object

        @jp.accelerate
        def __call__(self, x, *, label, times=2):
            traces.append(times)
            y = lax.fori_loop(0, times, lambda _, x: self.squash(self.weight * x), x)
            return {"y": y, "label": label}

    model = Model(jnp.array(2.0), jnp.abs)
    assert model(jnp.array(-1.0), label="a") == {"y": 4, "label": "a"}
    assert model(jnp.array(3.0), label="a")["y"] == 12
    assert jax.vmap(lambda x: model(x, label="a")["y"])(jnp.array([1.0, 2])).tolist() == [4, 8]
    assert eqx.filter_grad(lambda m: m(jnp.ones(()), label="a", times=3)["y"])(model).weight == 12
    assert traces == [2, 2, 3]  # The batch's elements are not weakly typed.
    assert jp.accelerate(model)(jnp.array(1.0), label=None)["y"] == 4
    assert [type(jp.accelerate(lambda x: x)(x)) for x in (1, 1.0, True)] == [int, float, bool]


def test_an_argument_that_could_change_unseen_and_a_call_in_place_of_a_function_are_refused():
    @dataclasses.dataclass
    class Settings:
        rate: float

    with pytest.raises(TypeError, match=r"kwargs\['settings'\] is a Settings"):
        jp.accelerate(lambda settings: settings.rate)(settings=Settings(1))
    with pytest.raises(jp.GraphError, match="takes a function"):
        jp.accelerate(jnp.ones(2))


def test_loops_in_custom_rules_are_found_and_linear_ones_can_be_transposed():
    @jax.custom_vjp
    def backward_only(x):
        return x

    backward_only.defvjp(lambda x: (x, None), lambda _, ct: (halve(12 * ct),))
    slope = jax.grad(jp.accelerate(backward_only))
    assert (slope(1.0), backends(slope, 1.0)) == (0.75, ["native"])

    def running_sums(xs):
        sums = lax.scan(lambda a, x: (a + x, a + x), 0.0, xs)[1]
        return lax.cond(True, lambda: 2 * sums, lambda: sums)

    (column,) = jax.linear_transpose(jp.accelerate(running_sums), jnp.ones(3))(jnp.ones(3))
    assert column.tolist() == [6, 4, 2]


def test_the_passes_of_short_inner_loops_are_written_out_whatever_they_start_from():
    def stages(x):
        def one_pass(c):
            start = jnp.where(c[1] > 2, 0, 2)
            count, y = lax.while_loop(
                lambda s: s[0] < 4, lambda s: (s[0] + 1, s[1] * rates[s[0]]), (start, c[1])
            )
            return c[0] + count, lax.scan(lambda y, r: (y + r, y), y, rates[:2])[1][1]

        rates = jnp.array([0.5, 0.25, 1.0, 3.0])
        return lax.while_loop(lambda c: c[0] < 12, one_pass, (0, x))[1]

    xs, fast = np.array([0.1, 1.0, 30.0]), jp.accelerate(stages)
    with running_as("native"):
        found = jax.jit(jax.vmap(jax.value_and_grad(fast)))(xs)
    np.testing.assert_allclose(found, jax.vmap(lambda x: jax.jvp(stages, (x,), (1.0,)))(xs))


def test_a_loop_that_cannot_be_taken_stays_as_it_was_written():
    def collective(x):
        return halve(x, lambda x: lax.pmax(x, "lanes"))

    def with_ref(x):
        total = jax.new_ref(0.0)
        lax.fori_loop(0, 3, lambda i, _: total.__setitem__(..., total[...] + x), None)
        return total[...]

    def reason(fn, *args):
        (loop,) = jp.explain(fn, *args)
        assert loop.backend == "xla"
        return loop.reason

    xs, over_lanes = jnp.array([2.0, 8.0]), jax.vmap(jp.accelerate(collective), axis_name="lanes")
    assert over_lanes(xs).tolist() == jax.vmap(collective, axis_name="lanes")(xs).tolist()
    assert "collective" in reason(over_lanes, xs)
    assert jp.accelerate(with_ref)(xs[0]) == 6
    assert "jax.new_ref" in reason(jp.accelerate(with_ref), xs[0])
    with jax.set_mesh(jax.make_mesh((1,), ("x",), (AxisType.Explicit,))):
        sharded = jax.device_put(np.array([2.0, 8.0]), PartitionSpec("x"))
        assert jax.vmap(jp.accelerate(halve))(sharded).tolist() == [1, 1]
        assert "explicit sharding" in reason(jax.vmap(jp.accelerate(halve)), sharded)


@pytest.mark.parametrize("ordered", [False, True])
def test_a_callback_runs_once_for_each_real_pass_and_arm_under_derivatives_too(ordered):
    seen = []

    def note(x):
        jax.debug.callback(lambda x: seen.append(float(x)), x, ordered=ordered)
        return x

    fast = jp.accelerate(lambda x: halve(x, lambda x: lax.cond(x < 4, note, lambda x: x, x)))
    for transform in jax.grad, jax.jacfwd if ordered else jax.hessian:
        seen.clear()
        jax.block_until_ready(jax.vmap(transform(fast))(np.array([5.0, 1.0, 2.0])))
        jax.effects_barrier()
        assert sorted(seen) == [1.25, 2, 2.5]


def test_values_from_a_callback_are_not_fetched_again_for_a_derivative():
    def fetch(x):
        return x * io_callback(lambda: np.float64(0.5), jax.ShapeDtypeStruct((), float))

    fast = jp.accelerate(lambda x: halve(x, fetch))
    assert jax.vmap(fast)(np.array([0.5, 8.0])).tolist() == [0.5, 0.5]
    with pytest.raises(jp.GraphError, match="takes values from io_callback"):
        jax.grad(fast)(8.0)
    assert jax.grad(jp.accelerate(lambda x: lax.cond(x > 0, fetch, jnp.abs, x)))(8.0) == 0.5


@pytest.mark.parametrize("way", WAYS)
def test_error_if_raises_its_message_from_a_loop_that_would_never_end(way):
    def double(x):
        def step(x):
            return eqx.branched_error_if(2 * x, x > 50, (x > 0).astype(int), ["no", "over fifty"])

        return lax.while_loop(lambda x: x > 0, step, x)

    with running_as(way):
        fast = jax.vmap(jp.accelerate(double))
        assert fast(np.full(20, -99.0)).tolist() == [-99] * 20
        with pytest.raises(eqx.EquinoxRuntimeError, match="over fifty"):
            fast(np.linspace(-1, 0.01, 20))


def test_debug_nans_and_checkify_see_into_loops():
    def logs(x):
        return lax.fori_loop(0, 5, lambda _, x: jnp.log(x), x)

    def checked(x):
        checkify.check(x < 9, "{} is too large", x)
        return 2 * x

    two, fast = jnp.array(2.0), jp.accelerate(logs)
    with jax.debug_nans(True):
        assert jax.grad(jp.accelerate(halve))(two) == 0.5
        with pytest.raises(FloatingPointError, match="nan"):
            fast(two)
        with jax.disable_jit(), pytest.raises(FloatingPointError, match="in log"):
            fast(two)
    assert "primitive: log" in checkify.checkify(fast, checkify.nan_checks)(two)[0].get()
    batch = checkify.checkify(jax.vmap(jp.accelerate(halve)), checkify.all_checks)
    assert batch(np.array([1.0, 9.0, 3.0]))[0].get() is None
    plain = jp.accelerate(lambda x: lax.while_loop(lambda x: x < 99, checked, x))
    graph = compiled(lambda g, x: g.loop(lambda x: g.call(checked, x), x, 5).carry, "x")
    for fn in plain, graph:
        assert "16.0 is too large" in checkify.checkify(fn)(two)[0].get()


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_rule_that_is_no_true_derivative_decides_second_derivatives_too(kind):
    if kind == "jvp":
        step = jax.custom_jvp(lambda x: jnp.sin(x))
        step.defjvp(lambda xs, ts: (step(*xs), xs[0][::-1] ** 2 * ts[0]))
    else:
        step = jax.custom_vjp(lambda x: jnp.sin(x))
        step.defvjp(lambda x: (step(x), x), lambda x, ct: (x[::-1] ** 2 * ct,))

    def plain(x):
        return lax.fori_loop(0, 3, lambda _, x: step(x), x).prod()

    x = jnp.array([0.7, 1.2])
    expected = jax.jit(jax.jacrev(jax.grad(lambda x: step(step(step(x))).prod())))(x)
    assert not np.allclose(expected, expected.T)
    for outer in [jax.jacrev, jax.jacfwd][: 1 + (kind == "jvp")]:
        np.testing.assert_allclose(jax.jit(outer(jax.grad(jp.accelerate(plain))))(x), expected)


def test_it_exports_for_any_batch_size_and_runs_under_strict_promotion():
    xs, slopes = np.tile([0.5, 3.0], 20), [1, 0.25] * 20
    fast = jax.jit(jax.vmap(jax.grad(jp.accelerate(halve))))
    any_size = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), float)
    assert jax.export.export(fast)(any_size).call(xs).tolist() == slopes
    with jax.numpy_dtype_promotion("strict"), jp.backend("xla"):
        assert fast(xs).tolist() == slopes


def test_what_a_function_captures_is_read_as_lax_and_jit_read_it_and_is_not_kept_alive():
    class Growth:
        def step(self, x):
            return x * self.rate

    growth, found = Growth(), []
    for growth.rate in 2.0, 3.0:
        found += [jp.while_loop(lambda x: x < 10, growth.step, 1.0)]
        found += [jp.accelerate(growth.step)(jnp.ones(()))]
    assert found == [16, 2, 27, 3]

    def closing_over(data):
        return jp.accelerate(lambda x: jp.while_loop(lambda y: y > 1, lambda y: y / data[0], x))

    with jax.checking_leaks():
        assert (
            jax.jit(jax.grad(lambda k: closing_over(k)(jnp.array(3.0))))(jnp.full(1, 2.0)) == -0.75
        )
    fast = closing_over(np.full(1, 2.0))
    assert fast(jnp.array(3.0)) == 0.75
    function = weakref.ref(fast.__wrapped__)
    del fast
    gc.collect()
    assert function() is None


def test_calling_again_compiles_nothing():
    def is_large(x):
        return x > 1

    def half(x):
        return x / 2

    def both(x):
        return jp.while_loop(is_large, half, x), jp.accelerate(halve)(x)

    first, second = jnp.array(3.0), jnp.array(5.0)
    both(first)
    with counting_compiles() as compiles:
        both(second)
    assert not compiles


@pytest.mark.parametrize("wrap", [jax.jit, jp.accelerate])
def test_a_kernel_that_jax_has_traced_before_sees_what_it_captures_now(wrap):
    settings = {}
    kernel = wrap(lambda x: x * settings["rate"])
    for settings["rate"] in 3.0, 5.0:
        assert compiled(lambda g, x: g.call(kernel, x), "x")(2.0) == 2 * settings["rate"]
