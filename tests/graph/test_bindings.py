import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan as jp


def echo(value, **declared):
    g = jp.Graph()
    g.output(x=g.input("x", **declared))
    return jp.Executor().execute(g, {"x": value})["x"]


def refused(graph, bindings):
    with pytest.raises(jp.ExecutionError) as caught:
        jp.Executor().execute(graph, bindings)
    return type(caught.value), caught.value.node


@pytest.fixture
def graph():
    g = jp.Graph()
    t, y = g.input("t", shape=("n",)), g.input("y", shape=("n", 2))
    g.input("unused")
    g.output(z=g.call(pytest.fail, "work began", t, y, id="work"))
    return g, t


def test_duplicates_come_before_every_other_error(graph):
    g, t = graph
    bindings = [("nope", 1), ("t", 1.0), (t, np.ones(2))]
    assert refused(g, bindings) == (jp.DuplicateBinding, "t")


def test_other_errors_come_binding_by_binding(graph):
    g, _ = graph
    wrong = [("nope", 1), ("work", 1), ("t", 1.0)]
    errors = [jp.InvalidBindingNode, jp.BindingToNonInputNode, jp.InputShapeMismatch]
    for i, error in enumerate(errors):
        assert refused(g, wrong[i:] + wrong[:i]) == (error, wrong[i][0])


def test_an_unused_input_is_still_needed(graph):
    assert refused(graph[0], {"t": [1.0], "y": [[1, 2]]}) == (jp.MissingInput, "unused")


def test_refs_that_are_not_this_graphs_inputs_are_refused(graph):
    g, t = graph
    assert refused(g, [(-t, 1)]) == (jp.BindingToNonInputNode, "neg")
    assert refused(g, [(jp.Graph().input("t"), 1)]) == (jp.InvalidBindingNode, "t")
    assert refused(g, 3) == (jp.InvalidBindingNode, None)


def test_one_computed_node_bound_twice_is_a_duplicate(graph):
    g, t = graph
    assert refused(g, [(-t, 1), ("neg", 2)]) == (jp.DuplicateBinding, "neg")


def test_named_dims_must_agree(graph):
    message = r"input 'y' has shape \(20, 2\), but its dim 'n' is 21 in input 't'"
    with pytest.raises(jp.InputShapeMismatch, match=message):
        jp.Executor().execute(graph[0], {"t": np.ones(21), "y": np.ones((20, 2))})


def test_inputs_bind_by_name_by_ref_or_by_default():
    g = jp.Graph()
    a, b, c = g.input("a"), g.input("b", id="other"), g.input("c", default=None)
    g.output(all=(a, b, c))
    assert jp.Executor().execute(g, {"a": 1, b: 2})["all"] == (1, 2, None)


def test_an_input_without_a_shape_takes_any_pytree():
    found = echo({"b": [1, "text"], "a": jnp.tanh})
    assert list(found.items()) == [("a", jnp.tanh), ("b", [1, "text"])]


def test_values_convert_to_the_declared_dtype():
    assert echo(2, shape=(), dtype=float).dtype == jnp.float32
    assert echo([1.0, 2.0], shape=(2,), dtype=jnp.bfloat16).dtype == jnp.bfloat16
    assert not jax.typeof(echo(2.0)).weak_type


def test_inputs_follow_the_precision_in_use(x64):
    assert echo(1 + 2**-30, dtype=float) - 1 == 2**-30


@pytest.mark.parametrize(
    ("value", "declared"),
    [
        (1.5, {"dtype": int}),
        (300, {"dtype": np.int8}),
        (2**40, {}),
        (2**80, {}),
        ("text", {"shape": ()}),
        ([[1], [1, 2]], {"shape": (2, 2)}),
        (np.ones(3), {"shape": (2,)}),
        ({1: 0, "a": 0}, {}),
    ],
)
def test_a_value_that_does_not_fit_is_refused(value, declared):
    with pytest.raises(jp.InputShapeMismatch, match="input 'x'"):
        echo(value, **declared)


@pytest.mark.parametrize("seed", [1.5, True, "a", np.arange(2), 2**64])
def test_a_seed_is_one_integer_or_key(seed):
    assert refused(jp.Graph(), {"seed": seed}) == (jp.InputShapeMismatch, "seed")
