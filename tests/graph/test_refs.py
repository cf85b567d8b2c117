import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan as jp

GRID = np.arange(12.0, dtype=np.float32).reshape(4, 3)
BINARY = "add sub mul truediv floordiv mod pow matmul and_ or_ xor lt le gt ge eq ne"


def through_graph(fn, value):
    g = jp.Graph()
    g.output(y=fn(g.input("x")))
    return jp.Executor().execute(g, {"x": value})["y"]


@pytest.mark.parametrize("name", BINARY.split())
def test_operators_work_on_either_side_of_any_array(name):
    op = getattr(operator, name)
    x, other = np.array([1, 2, 3], np.int32), np.array([3, 2, 2], np.int32)
    for literal in (other, jnp.asarray(other), *([] if name == "matmul" else [2, np.int32(2)])):
        found = through_graph(lambda r, literal=literal: (op(r, literal), op(literal, r)), x)
        np.testing.assert_allclose(found, (op(x, literal), op(literal, x)), rtol=1e-6)


def test_unary_operators():
    assert through_graph(lambda r: (-r, +r, abs(r), ~(r < 0)), -2.0) == (2, -2, 2, False)


def test_a_ref_works_on_the_right_of_a_tracer():
    assert jax.grad(lambda w: through_graph(lambda r: w * r, 3.0))(2.0) == 3


@pytest.mark.parametrize(
    "key",
    [
        -1,
        np.s_[1:3, 0],
        np.s_[::-1],
        np.s_[-2:99],
        np.s_[3:1],
        np.s_[..., None, 1],
        [2, 0],
        GRID > 6,
    ],
    ids=str,
)
def test_indexing_follows_numpy(key):
    np.testing.assert_array_equal(through_graph(lambda r: r[key], GRID), GRID[key], strict=True)


def test_a_ref_indexes_another():
    assert through_graph(lambda r: r["grid"][r["i"], 1], {"grid": GRID, "i": 2}) == 7


def test_fields_keys_and_unpacking_reach_into_a_value():
    def pick(r):
        first, second = r["pair"].unpack(2)
        return first, second.inner, r.grid.T[0, 1], r.grid.sum(axis=0)[0]

    assert through_graph(pick, {"pair": (1, {"inner": 2}), "grid": GRID}) == (1, 2, 3, 18)


@pytest.mark.parametrize(
    "take",
    [
        lambda r: r[4],
        lambda r: r[:, 3],
        lambda r: r[0, 0, 0],
        lambda r: r.unpack(3),
        lambda r: r.missing,
    ],
)
def test_taking_what_is_not_there_fails_and_is_not_clamped(take):
    with pytest.raises(jp.KernelExecutionFailed):
        through_graph(take, GRID)


@pytest.mark.parametrize(
    ("misuse", "advice"),
    [
        (bool, "g.branch"),
        (lambda r: 0 < r < 1, "& | ~"),
        (float, "g.call"),
        (list, "unpack"),
        (np.sin, "g.call"),
        (np.asarray, "g.call"),
        (jnp.sin, "g.call"),
        (jnp.sum, "g.call"),
        (jnp.asarray, "g.call"),
        (jnp.zeros_like, "g.call"),
        (jax.nn.sigmoid, "g.call"),
        (lambda r: jnp.stack([r]), "g.call"),
        (lambda r: jnp.array([r, r]), "g.call"),
        (lambda r: jnp.where(r > 0, r, 0.0), "g.call"),
        (lambda r: jnp.dot(jnp.ones(2), r), "g.call"),
        (lambda r: r[r:], "dynamic_slice"),
        (lambda r: r[1.5], "integers"),
    ],
)
def test_misusing_a_ref_says_what_to_write(misuse, advice):
    with pytest.raises(jp.GraphError) as caught:
        misuse(jp.Graph().input("x"))
    assert advice in str(caught.value)


def test_a_ref_cannot_leave_its_scope_or_its_graph():
    g, leaked = jp.Graph(), []
    x = g.input("x")
    g.map(lambda row: leaked.append(g.call(jnp.sin, row)), x, id="rows")
    for use in (lambda r: r + 1, lambda r: g.output(y=r[0]), lambda r: g.map(lambda _: r, x)):
        with pytest.raises(jp.GraphError, match="made inside 'rows'") as caught:
            use(leaked[0])
        assert caught.value.node == "sin"
    with pytest.raises(jp.GraphError, match="belongs to graph"):
        jp.Graph("other").call(jnp.sin, x)


@pytest.mark.parametrize("primitive", [jax.lax.exp, jax.nn.relu])
def test_a_bare_primitive_refuses_a_ref(primitive):
    with pytest.raises((TypeError, jp.GraphError), match="Ref"):
        primitive(jp.Graph().input("x"))


def test_a_kernel_that_closes_over_a_ref_is_told_to_take_it_as_an_argument():
    g = jp.Graph()
    x = g.input("x")
    g.output(y=g.call(lambda v: v * x, 2.0, id="scale"))
    with pytest.raises(jp.KernelExecutionFailed, match=r"g.call\(kernel, ref\)") as caught:
        jp.Executor().execute(g, {"x": 1.0})
    assert caught.value.node == "scale"
    assert repr(x * 2) == "Ref(mul)"


def test_a_kernel_may_build_and_run_a_graph_of_its_own():
    g = jp.Graph()
    g.output(y=g.call(lambda v: through_graph(lambda r: r * r, v), 3.0))
    assert jp.Executor().execute(g, {})["y"] == 9


def test_a_ref_has_a_length_only_where_its_structure_is_known():
    g = jp.Graph()
    x = g.input("x")
    assert len(g.loop(lambda pair: pair, (x, x), 1).carry) == 2
    with pytest.raises(jp.GraphError, match=r"g\.call\(len, ref\)"):
        len(x)
    g.output(n=g.call(len, x))
    assert jp.compile(g)(x=np.ones(3))["n"] == 3
