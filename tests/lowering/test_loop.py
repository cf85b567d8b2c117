import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxplan as jp
from tests.support import assert_close, by_lane, compiled, program_and_oracle


def halving(g, x, **options):
    def body(x):
        return jp.Next(x / 2, until=x < 2, record={"x": x} if options else None)

    return g.loop(body, x, id="halve", **options)


def test_newtons_method_finds_a_root_its_derivative_and_a_batch_of_them():
    g = jp.Graph("sqrt")
    a = g.input("a", shape=())

    def refine(x):
        y = g.call(lambda x, a: (x + a / x) / 2, x, a)
        return jp.Next(y, until=abs(y - x) < 1e-5)

    g.output(root=g.loop(refine, a, max_iterations=50).carry)
    program = jp.compile(g)
    values = jnp.arange(1.0, 1000.0)
    assert program(a=2.0)["root"] == pytest.approx(2**0.5)
    assert jax.grad(lambda a: program(a=a)["root"])(2.0) == pytest.approx(8**-0.5)
    np.testing.assert_allclose(jax.vmap(program)(a=values)["root"], values**0.5, rtol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_iterations": 0},
        {"max_iterations": 1},
        {"max_iterations": 4},
        {"max_iterations": 40, "record_every": 3},
    ],
)
def test_every_field_of_a_result_matches_the_reference_alone_and_on_lanes(options):
    run, oracle = program_and_oracle(lambda g, x: halving(g, x, **options), "x")
    xs = np.float32([1, 15, 16, np.nan, 2**30, 3, *2.0 ** np.arange(20)])
    expected = by_lane(oracle, xs)
    assert_close(by_lane(run, xs), expected)
    assert_close(jax.vmap(run)(xs), expected)


def test_a_loop_over_rows_stops_at_the_shorter_of_its_rows_its_cap_and_its_until():
    def build(g, rows, stop):
        def body(total, row):
            return jp.Next(total + row, until=total + row > stop, record=total)

        return [g.loop(body, 0, over=rows, max_iterations=cap) for cap in (None, 2, 9)]

    run, oracle = program_and_oracle(build, "rows", "stop")
    rows, stops = np.float32([[1, 2, 3, 4], [5, 1, 1, 1], [0, 0, 0, 0]]), np.float32([5, 5, 5])
    assert [int(loop.iterations) for loop in run(rows[0], 5.0)] == [3, 2, 3]
    assert_close(jax.vmap(run)(rows, stops), by_lane(oracle, rows, stops))
    assert_close(run(rows[0, :0], 5.0), oracle(rows[0, :0], 5.0))


def test_a_nan_does_not_pass_for_convergence_and_ends_a_loop_with_no_cap():
    def build(g, x):
        return g.loop(lambda x: jp.Next(g.call(jnp.log, x), until=abs(x) < 1e-9), x)

    run = compiled(build, "x")
    assert (run(0.5).status, run(0.5).iterations) == (jp.Status.NAN, 16)
    assert jax.vmap(run)(np.float32([0.5, 1])).status.tolist() == [jp.Status.NAN, jp.Status.DONE]


def test_a_nan_that_is_only_passed_on_also_ends_the_loop():
    def build(g, x):
        return g.loop(lambda c: jp.Next((c[0] + 1, c[1]), until=c[0] > c[1]), (0.0, x))

    run, oracle = program_and_oracle(build, "x")
    assert_close(run(np.nan), oracle(np.nan))


def test_infinities_of_both_signs_are_not_a_nan():
    def build(g, x):
        return g.loop(lambda c: jp.Next((c[0] * 2, c[1] + 1), until=c[1] > 40), (x, 0))

    result = compiled(build, "x")(jnp.tile(jnp.array([jnp.inf, -jnp.inf]), 5000))
    assert (result.status, result.iterations) == (jp.Status.DONE, 42)


def test_a_cap_raises_when_asked_to_and_names_the_loop_and_the_lane():
    run = compiled(lambda g, x: halving(g, x, max_iterations=3, on_cap="raise").carry, "x")
    assert run(4.0) == 0.5
    with pytest.raises(jp.LoopError, match="cap of 3 passes") as caught:
        run(100.0)
    assert caught.value.node == "halve"
    with pytest.raises(jp.LoopError, match="lane 2"):
        jax.vmap(run)(np.float32([1, 2, 100]))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32, jnp.complex64])
def test_python_numbers_in_init_take_the_type_that_the_body_gives(x64, dtype):
    def build(g, x):
        return g.loop(lambda c: (c[0] + x, c[1] + c[0], 0), (0, 0.0, x), max_iterations=3).carry

    run, oracle = program_and_oracle(build, "x")
    x = jnp.ones((), dtype)
    assert [(leaf.dtype, leaf) for leaf in run(x)] == [(dtype, 3), (dtype, 3), (dtype, 0)]
    assert [leaf.dtype for leaf in oracle(x)] == [dtype] * 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: {**c, "n": c["n"] + 0.5}, r"carry\['n'\] goes in as int32\[\] .* float32\[\]"),
        (lambda c: {**c, "x": c["x"][:1]}, r"carry\['x'\] goes in as float32\[2\] .* float32\[1\]"),
        (lambda c: {**c, "tag": "b"}, r"carry\['tag'\] goes in as 'a' and comes out as 'b'"),
        (lambda c: c["x"], "the carry goes in as"),
    ],
)
def test_a_carry_that_changes_type_is_an_error_that_names_the_leaf(change, message):
    init = {"n": jnp.int32(0), "x": jnp.ones(2), "tag": "a"}
    with pytest.raises(jp.LoopError, match=message):
        compiled(lambda g: g.loop(change, init, max_iterations=2))()


def test_an_until_must_be_one_bool():
    with pytest.raises(jp.LoopError, match=r"one bool, but is bool\[2\]"):
        compiled(lambda g, x: g.loop(lambda x: jp.Next(x, until=x > 0), x), "x")(jnp.ones(2))


def test_a_module_and_an_optimiser_state_are_carried_and_trained():
    optimiser = optax.adam(1e-2)
    model = eqx.nn.Sequential([eqx.nn.MLP(1, 1, 4, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.1)])

    def update(model, state, slope):
        updates, state = optimiser.update(slope, state)
        return eqx.apply_updates(model, updates), state

    def build(g, model):
        def step(carry):
            def loss(model):
                return ((model(jnp.ones(1), key=g.key()) - 3) ** 2).sum()

            value, slope = g.value_and_grad(loss, carry[0])
            return jp.Next(g.call(update, *carry, slope), record=value)

        state = g.call(lambda model: optimiser.init(eqx.filter(model, eqx.is_array)), model)
        return g.loop(step, (model, state), max_iterations=5)

    run, oracle = program_and_oracle(build, "model")
    found, expected = run(model), oracle(model)
    assert found.carry[0].layers[0].activation is model.layers[0].activation
    assert found.history[-1] < found.history[0]
    assert_close(*(eqx.filter(r, eqx.is_array) for r in (found, expected)), rtol=1e-4, atol=1e-6)


def test_a_number_in_a_module_becomes_data_only_if_the_body_changes_it():
    class Counter(eqx.Module):
        count: int
        stride: int

    def tick(c):
        return Counter(c.count + len(range(c.stride)), c.stride)

    final = compiled(lambda g: g.loop(lambda c: g.call(tick, c), Counter(0, 2), 3).carry)()
    assert (final.count, final.stride, type(final.stride)) == (6, 2, int)


def test_a_key_can_be_carried_and_recorded_on_lanes_and_in_reverse_mode():
    def build(g, x):
        def body(carry):
            key, use = g.call(jax.random.split, carry[0]).unpack(2)
            x = carry[1] * g.call(jax.random.uniform, use)
            return jp.Next((key, x), until=x < 0.1, record=use)

        loop = g.loop(body, (g.key(), x), max_iterations=20)
        return loop.carry[1] + 0 * g.call(jax.random.uniform, loop.history[0])

    run, oracle = program_and_oracle(build, "x")
    xs = np.float32([0.05, 10, 100])
    assert_close(jax.vmap(run)(xs), by_lane(oracle, xs), rtol=1e-6)
    assert_close(jax.jit(jax.vmap(jax.grad(run)))(xs), by_lane(jax.grad(oracle), xs), rtol=1e-6)


def test_a_nan_anywhere_in_a_carry_stops_a_loop_with_no_cap_and_infinities_do_not():
    size = 131

    def build(g, x):
        loop = g.loop(lambda c: jp.Next((c[0] + 1, x * 1.0), until=c[0] > 38), (0, np.zeros(size)))
        return loop.iterations, loop.status

    run, sound = compiled(build, "x"), np.resize(np.float32([np.inf, -np.inf, 1e30]), size)
    assert run(sound) == (40, jp.Status.DONE)
    for place in 0, size // 2, size - 1:
        assert run(jnp.asarray(sound).at[place].set(np.nan)) == (16, jp.Status.NAN)
