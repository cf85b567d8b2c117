import copy
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxplan as jp
from jaxplan.lowering.batch import Batch, Lanes
from tests.support import assert_close, compiled, program_and_oracle


def countdown(on_cap="ignore"):
    g = jp.Graph("countdown")
    n, arm = g.input("n", shape=()), g.input("arm", shape=(), default=0)
    loop = g.loop(lambda n: jp.Next(n - 1, until=n <= 1), n, 5, on_cap=on_cap, id="count")
    g.output(z=g.branch(arm, {"only": lambda n: n * 2}, loop.carry, id="pick"), a="label")
    return jp.compile(g)


def test_a_call_gives_the_outputs_in_their_order_with_static_leaves_kept():
    assert list(countdown()(n=7).items()) == [("z", 4), ("a", "label")]


def test_a_pure_program_is_one_computation_with_no_callback_and_with_named_scopes(in_xla):
    text = countdown().lower(n=3).as_text(debug_info=True)
    assert text.count("func.func public") == 1
    assert "stablehlo.while" in text
    assert "stablehlo.case" in text
    assert "callback" not in countdown().lower(n=3).as_text()
    assert "/count" in text


@pytest.mark.parametrize(
    ("args", "inputs", "error"),
    [
        ((1,), {"n": 1}, jp.DuplicateBinding),
        ((1, 2, 3), {}, jp.InvalidBindingNode),
        ((), {"n": 1, "m": 1}, jp.InvalidBindingNode),
        ((), {"n": 1, "count": 1}, jp.BindingToNonInputNode),
        ((), {"n": np.ones(2)}, jp.InputShapeMismatch),
        ((), {}, jp.MissingInput),
    ],
)
def test_bindings_are_checked_on_every_call(args, inputs, error):
    program = countdown()
    program(n=1)
    with pytest.raises(error):
        program(*args, **inputs)


def test_an_unknown_kernel_is_reported_when_running_after_the_bindings():
    f = compiled(lambda g, x: g.call("rleu", x), "x")
    with pytest.raises(jp.MissingInput):
        f()
    with pytest.raises(jp.KernelNotFound, match="Did you mean 'relu'"):
        f(1.0)


def test_a_kernel_that_cannot_be_traced_is_named_even_inside_a_loop():
    def build(g, x):
        return g.loop(lambda x: g.call(lambda x: x if x > 0 else -x, x, id="pythonic"), x, 3)

    with pytest.raises(jp.KernelExecutionFailed) as caught:
        compiled(build, "x")(1.0)
    assert caught.value.node == "pythonic"
    assert isinstance(caught.value.__cause__, jax.errors.TracerBoolConversionError)


def test_a_program_works_inside_a_kernel():
    cube = compiled(lambda g, x: g.loop(lambda y: y * x, 1.0, max_iterations=3).carry, "x")
    ninth = compiled(lambda g, x: g.loop(lambda y: g.call(cube, y), x, max_iterations=2).carry, "x")
    assert jax.vmap(jax.grad(ninth))(np.float32([1, 2])).tolist() == [9, 9 * 2**8]


def test_kernels_see_dict_keys_sorted_compiled_and_by_the_reference():
    def build(g, d):
        made = g.call(lambda d: {"z": d["b"], "y": d["a"]}, d)
        return [g.call(lambda d: jnp.stack(list(d.values())), value) for value in (d, made)]

    for run in program_and_oracle(build, "d"):
        assert_close(run({"b": 2.0, "a": 1.0}), [np.float32([1, 2])] * 2)


def test_rates_of_python_and_numpy_types_cost_one_trace():
    traces = []

    def descend(x, rate):
        traces.append(1)
        return x - rate * x

    f = compiled(lambda g, rate: g.loop(lambda x: g.call(descend, x, rate), 1.0, 2).carry, "rate")
    rates = [0.5, np.float32(0.25), jnp.float32(1.0), jnp.asarray(0.0), np.float64(2)]
    assert [f(rate) for rate in rates] == [0.25, 0.5625, 0, 1, 1]
    assert len(traces) == 1


def test_literals_are_weakly_typed_and_follow_the_precision_in_use():
    f = compiled(lambda g, x: (x + 2.0**-30) - 1, "x")
    assert f(1.0) == 0
    with jax.enable_x64(True):
        assert f(1.0) == 2.0**-30
        assert f(jnp.bfloat16(1)).dtype == jnp.bfloat16


BOUND = st.none() | st.integers(-8, 8)
SLICES = st.builds(slice, BOUND, BOUND, st.sampled_from([None, 2, -1, -3]))


@settings(max_examples=40)
@given(SLICES, SLICES | st.integers(-3, 2))
def test_slices_follow_pythons_rules(rows, columns):
    x = np.arange(18, dtype=np.int32).reshape(6, 3)
    found = compiled(lambda g, x, items: (x[rows, None, columns], items[rows]), "x", "items")(
        x, "abcdef"
    )
    assert_close(found[0], x[rows, None, columns])
    assert found[1] == "abcdef"[rows]


def test_in_a_batch_a_fault_or_a_cap_belongs_to_its_own_lane():
    lanes = {"n": np.int32([1, 9, 2]), "arm": np.int32([0, 0, 4])}
    with pytest.warns(jp.LoopWarning):
        result = Batch(Lanes.stacked(countdown("warn").compiled, {}, lanes))()
    assert result.outputs()["z"][:2].tolist() == [0, 8]
    assert result.capped == {1: ("count",)}
    assert [(lane, error.node) for lane, error in result.errors.items()] == [(2, "pick")]


def test_a_repeated_call_never_skips_a_check_or_reuses_a_stale_value():
    class Scale(eqx.Module):
        weight: jax.Array
        power: int

    g = jp.Graph()
    x, m = g.input("x", shape=(2,), default=np.ones(2)), g.input("m")
    n = g.input("n", shape=(), dtype=np.int32, default=1)
    g.output(y=g.call(lambda x, m, n: (m.weight * x).sum() ** m.power * n, x, m, n), key=g.key())
    program, two = jp.compile(g), jnp.float32(2)
    calls = [
        ({"m": Scale(two, 1)}, 4),
        ({"m": Scale(two + 1, 1)}, 6),
        ({"m": Scale(two, 2)}, 16),
        ({"m": Scale(two, 1), "n": 3}, 12),
        ({"m": Scale(two, 1), "n": 5}, 20),
        ({"m": Scale(two, 1), "x": np.array([1.0, 2])}, 6),
        ({"m": Scale(two, 1), "x": jnp.array([1.0, 4])}, 10),
    ]
    for inputs, expected in calls * 2:
        assert program(**inputs)["y"] == expected
    assert program(m=Scale(two, 1), seed=1)["key"] != program(m=Scale(two, 1), seed=2)["key"]
    for wrong in ({"n": 2**40}, {"n": 1.5}, {"x": np.ones(3)}, {"x": jnp.ones(3)}):
        with pytest.raises(jp.InputShapeMismatch):
            program(m=Scale(two, 1), **wrong)
    with pytest.raises(jp.InvalidBindingNode):
        program(m=Scale(two, 1), k=3)


def test_editing_a_captured_array_never_reaches_another_graph():
    def scaled(array):
        return compiled(lambda g, x: g.call(lambda x: x * array, x, id="scale"), "x")

    edited, x = np.full(4, 13.0, np.float32), jnp.ones(4)
    first = scaled(edited)
    assert first(x)[0] == jax.jit(first)(x)[0] == 13
    edited[:] = 7
    second = scaled(np.full(4, 13.0, np.float32))
    assert jax.vmap(second)(x[None])[0, 0] == 13
    with jax.default_matmul_precision("highest"):
        assert second(x)[0] == 13


def test_a_python_integer_can_start_a_loop_of_floats():
    def build(g, a):
        return g.loop(lambda x: (x + a / x) / 2, a, max_iterations=9).carry

    for run in program_and_oracle(build, "a"):
        assert [run(4), run(9)] == [2, 3]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_program_that_has_run_can_be_copied_as_it_was_compiled(duplicate):
    g = jp.Graph("powers")
    x = g.input("x", shape=())
    g.output(y=g.loop(lambda y: g.call("add", y * x, 1.0), x, 2).carry)
    program = jp.compile(g)
    assert program(x=2.0) == {"y": 11}
    g.output(later=x + 1)
    assert duplicate(program)(x=3.0) == {"y": 31}


def test_a_dict_of_inputs_is_refused_with_the_way_to_pass_it():
    g = jp.Graph()
    g.output(y=g.input("x", shape=()) + 1)
    with pytest.raises(jp.InvalidBindingNode, match=r"program\(\*\*inputs\)"):
        jp.compile(g)({"x": 1.0})
    assert compiled(lambda g, x: x["x"] + 1, "x")({"x": 1.0}) == 2


@pytest.mark.parametrize("first", [lambda f: f, jax.grad])
def test_a_value_and_its_gradient_see_the_same_captured_values(first):
    settings = {"slope": 5.0}
    line = compiled(lambda g, x: g.call(lambda x: x * settings["slope"], x), "x")
    assert first(line)(1.0) == 5
    settings["slope"] = 7.0
    assert line(1.0) == jax.grad(line)(1.0) == jax.jit(line)(1.0) == 5


def test_a_program_is_lowered_from_types_alone():
    g = jp.Graph()
    g.output(y=g.input("x", shape=("n",)) * g.input("tree")["w"])
    vector = jax.ShapeDtypeStruct((3,), np.float32)
    assert "tensor<3xf32>" in jp.compile(g).lower(vector, tree={"w": vector}).as_text()
