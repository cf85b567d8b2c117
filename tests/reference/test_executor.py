import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan as jp
from jaxplan.core.keys import derive_key, salt


def evaluate(build, seed=0, **inputs):
    g = jp.Graph()
    g.output(y=build(g, *map(g.input, inputs)))
    return jp.Executor().execute(g, inputs | {"seed": seed})["y"]


def test_every_node_runs_in_the_order_made_and_outputs_keep_theirs():
    g, seen = jp.Graph(), []
    for name in "cab":
        g.call(seen.append, name)
    g.output(z=1.0, a=g.input("x").ndim, text="static")
    outputs = jp.Executor().execute(g, {"x": np.ones(2)})
    assert seen == list("cab")
    assert list(outputs.items()) == [("z", 1), ("a", 1), ("text", "static")]
    assert isinstance(outputs["a"], jax.Array)


def test_an_unknown_name_fails_when_it_is_reached():
    with pytest.raises(jp.KernelNotFound, match="Did you mean 'relu'") as caught:
        evaluate(lambda g: g.call("rellu", 1.0, id="n"))
    assert caught.value.node == "n"


def test_a_failing_kernel_is_named_with_its_cause_even_under_a_gradient():
    with pytest.raises(jp.KernelExecutionFailed) as caught:
        evaluate(lambda g: g.value_and_grad(lambda x: g.call(lambda _: 1 / 0, x, id="n"), 1.0))
    assert caught.value.node == "n"
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_host_kernel_gets_numpy_values_that_it_may_change():
    @jp.kernel(host=True)
    def sort(x):
        x.sort()
        return x

    x = jnp.array([3.0, 1.0])
    result, original = evaluate(lambda g, x: (g.call(sort, x), x), x=x)
    assert isinstance(result, jax.Array)
    assert (result.tolist(), original.tolist()) == ([1, 3], [3, 1])


@pytest.mark.parametrize("mark", [{"differentiable": False}, {"host": True}])
def test_marked_kernels_stop_gradients(mark):
    square = jp.kernel(**mark)(lambda x: x * x)
    assert jax.grad(lambda x: evaluate(lambda g, x: g.call(square, x) * x, x=x))(3.0) == 9


def choose(selector, labels):
    arms = {label: lambda v, label=label: (label, v) for label in labels}
    return evaluate(lambda g, s: g.branch(s, arms, 5.0, id="pick"), s=selector)


@pytest.mark.parametrize(
    ("selector", "labels", "chosen"),
    [
        (1, ["a", "default", "b"], "b"),
        (2, ["a", "default", "b"], "default"),
        (-1, ["a", "default"], "default"),
        (True, ["false", "true"], "true"),
        (False, ["true", "default"], "default"),
        ("b", ["a", "b"], "b"),
    ],
)
def test_a_selector_picks_by_position_truth_or_label(selector, labels, chosen):
    assert choose(selector, labels) == (chosen, 5)


@pytest.mark.parametrize("selector", [-1, 3, True, "d", 1.0, np.zeros(2, int)])
def test_a_selector_is_never_clamped_or_converted(selector):
    with pytest.raises(jp.BranchError) as caught:
        choose(selector, "abc")
    assert caught.value.node == "pick"


def test_a_fault_names_its_pass_and_row():
    def build(g):
        def count(start):
            return g.loop(lambda n: g.branch(n, {"a": lambda n: n + 1}, n), start, 2, id="count")

        return g.map(count, np.array([0]), id="rows")

    with pytest.raises(jp.BranchError, match="in pass 1 of 'count', in row 0 of 'rows'"):
        evaluate(build)


def test_an_arm_not_taken_does_not_run():
    def build(g, xs):
        def double(x):
            return g.loop(lambda v: jp.Next(v * 2, until=v * 2 >= 8), x).carry

        return g.map(lambda x: g.branch(x > 0, {"true": double, "false": lambda v: -v}, x), xs)

    assert evaluate(build, xs=np.array([1.0, 0.0, -3.0])).tolist() == [8, 0, 3]


@pytest.mark.parametrize("rows", [0, 2])
def test_a_map_stacks_data_and_keeps_static_leaves(rows):
    xs = {"a": np.ones((rows, 3)), "b": np.arange(rows)}
    y, text = evaluate(lambda g, xs: g.map(lambda r: (r["a"] * r["b"], "s"), xs), xs=xs)
    np.testing.assert_array_equal(y, np.float32(xs["a"] * xs["b"][:, None]), strict=True)
    assert text == "s"


def test_a_map_needs_rows_that_agree():
    with pytest.raises(jp.GraphError, match=r"xs\[1\] is float32\[3\]"):
        evaluate(lambda g: g.map(lambda r: r, (np.ones(2), np.ones(3))))
    with pytest.raises(jp.GraphError, match="cannot stack"):
        evaluate(lambda g: g.map(lambda n: g.call(jp.kernel(host=True)(np.ones), n), np.arange(2)))


def test_a_key_comes_from_the_seed_the_id_and_the_position():
    def build(g):
        def passes(_):
            return g.loop(lambda n: jp.Next(n, record=g.key(id="k")), 0, 3).history

        return g.map(passes, np.zeros(2))

    keys = evaluate(build, seed=7)
    for i, j in np.ndindex(2, 3):
        assert keys[i, j] == derive_key(7, salt("k"), [i, j])


def test_gradients_have_none_where_there_is_no_float():
    def build(g, x):
        return g.value_and_grad(lambda x: (x["w"] ** 2 * x["n"], ("note", x["n"])), x, True)

    (value, aux), gradient = evaluate(build, x={"w": 3.0, "n": 2, "name": "s"})
    assert (value, aux) == (18, ("note", 2))
    assert gradient == {"w": 12, "n": None, "name": None}


def test_a_module_is_differentiated_as_equinox_would():
    model, x = eqx.nn.MLP(2, "scalar", 2, 1, jnp.tanh, key=jax.random.key(0)), jnp.ones(2)
    found = evaluate(lambda g, model: g.value_and_grad(lambda m: m(x), model), model=model)
    expected = eqx.filter_value_and_grad(lambda m: m(x))(model)
    assert eqx.tree_equal(found, expected, rtol=1e-6)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_a_jacobian_is_shaped_as_jax_shapes_it(mode):
    def f(x):
        return {"u": x[0] * x[1], "v": x[1] ** 2}, x[1]

    x = (jnp.arange(2.0), jnp.float32(3))
    found = evaluate(lambda g, x: g.jacobian(f, x, mode, has_aux=True), x=x)
    assert eqx.tree_equal(found, jax.jacfwd(f, has_aux=True)(x))


def test_gradients_through_loops_and_branches_match_finite_differences(x64):
    def build(g, x):
        def body(v):
            arms = {"true": lambda w: g.call(jnp.sin, w) * x, "false": lambda w: w * 1.7}
            return g.branch(v > 1, arms, v)

        return g.value_and_grad(lambda start: g.loop(body, start, 4).carry, x)[1]

    def slope(x):
        return evaluate(build, x=x)

    expected = (slope(0.8 + 1e-6) - slope(0.8 - 1e-6)) / 2e-6
    assert jax.grad(slope)(0.8) == pytest.approx(float(expected), rel=1e-6)


@pytest.mark.parametrize(
    ("fn", "x", "has_aux", "message"),
    [
        (lambda x: x * 1.0, 2, False, "no floating-point array"),
        (lambda x: x, np.ones(2), False, r"one real floating-point value, .* float32\[2\]"),
        (lambda x: x > 0, 1.0, False, "one real floating-point value"),
        (lambda x: x, 1.0, True, "Return a pair"),
    ],
)
def test_a_gradient_that_has_no_meaning_names_its_node(fn, x, has_aux, message):
    with pytest.raises(jp.GraphError, match=message) as caught:
        evaluate(lambda g: g.value_and_grad(fn, x, has_aux, id="n"))
    assert caught.value.node == "n"


def test_a_child_that_is_a_program_keeps_its_own_registry():
    registry = jp.KernelRegistry()
    registry.register("cube", lambda x: x**3)
    child = jp.Graph()
    child.output(y=child.call("cube", child.input("x")))

    def parent():
        (outputs,) = yield jp.Spawn([jp.Child(jp.compile(child, registry), x=2.0)])
        return outputs["y"]

    assert evaluate(lambda g: g.step(parent)) == 8
