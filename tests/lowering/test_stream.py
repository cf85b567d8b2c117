import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxplan as jp
from tests.support import assert_close, by_lane, compiled, difference, program_and_oracle


def total(state, chunk):
    return state + chunk.sum(), None


def running(state, chunk):
    sums = state + jnp.cumsum(chunk)
    return sums[-1], sums


def pipeline(size):
    def build(g, x, w):
        stages = [
            jp.FixedState(lambda w, chunk: jnp.sin(w * chunk), w),
            jp.Evolving(running, w),
            jp.Barrier(lambda rows: rows[::-1] - rows.sum()),
            lambda chunk: jnp.repeat(chunk, 2),
            jp.Barrier("tanh"),
            jp.Evolving(running, 0),
        ]
        return tuple(g.stream(x, stages, size))

    return build


def by_hand(x, w):
    first = w + np.cumsum(np.sin(w * x))
    second = np.cumsum(np.tanh(np.repeat(first[::-1] - first.sum(), 2)))
    return second, [np.append(w, first)[-1], np.append(0.0, second)[-1]]


@settings(max_examples=5)
@given(rows=st.integers(0, 9), size=st.integers(1, 11))
def test_results_do_not_depend_on_the_chunk_size(rows, size):
    with jax.enable_x64(True):
        x = np.linspace(-1, 1, rows)
        assert_close(compiled(pipeline(size), "x", "w")(x, 0.7), by_hand(x, 0.7))


@pytest.mark.parametrize("rows", [0, 5])
def test_the_reference_gives_the_same_types_and_values(x64, rows):
    x = np.linspace(-1, 1, rows)
    for fn in program_and_oracle(pipeline(2), "x", "w"):
        assert_close(fn(x, 0.7), by_hand(x, 0.7))


def test_a_short_last_chunk_arrives_unpadded():
    seen = []

    def note(chunk):
        seen.append(len(chunk))
        return chunk

    program = compiled(lambda g, x: g.stream(x, [note, jp.Evolving(total, 0.0)], 4).states, "x")
    assert program(jnp.arange(1.0, 11)) == [55]
    assert seen == [4, 2]


def test_derivatives_in_both_modes_and_lanes_are_right(x64):
    program = compiled(pipeline(2), "x", "w")
    point, direction = (jnp.linspace(-1, 1, 5), 0.7), (jnp.arange(5.0), 1.0)

    def loss(args):
        output, states = program(*args)
        return (output**2).sum() + states[0]

    expected = difference(loss, point, direction)
    np.testing.assert_allclose(jax.jvp(loss, (point,), (direction,))[1], expected, rtol=1e-6)
    dx, dw = jax.grad(loss)(point)
    np.testing.assert_allclose(dx @ direction[0] + dw, expected, rtol=1e-6)
    ws = jnp.array([0.1, 0.7])
    assert_close(
        jax.vmap(program, (None, 0))(point[0], ws), by_lane(lambda w: by_hand(point[0], w), ws)
    )


def test_a_stream_works_in_a_ragged_loop_under_a_jacobian(x64):
    def build(g, x, w):
        def grow(w):
            def body(v):
                stages = [jp.FixedState(jnp.multiply, v), jp.Evolving(total, 0.0)]
                (v,) = g.stream(x, stages, 2).states
                return jp.Next(v, until=v > 20)

            return g.loop(body, w, max_iterations=9).carry

        return g.jacobian(grow, w), g.value_and_grad(grow, w)[1]

    found = jax.vmap(compiled(build, "x", "w"), (None, 0))(jnp.ones(5), jnp.array([1.0, 5.0]))
    np.testing.assert_allclose(found, [[25, 5]] * 2)


def test_sources_states_and_stages_may_be_pytrees_and_modules():
    layer = eqx.nn.Lambda(lambda chunk: chunk["x"] * chunk["y"][:, None])

    def count(state, chunk):
        return {"n": state["n"] + len(chunk), "name": state["name"]}, (chunk, chunk.max())

    def build(g, x, y):
        return g.stream({"x": x, "y": y}, [layer, jp.Evolving(count, {"n": 0, "name": "a"})], 2)

    for fn in program_and_oracle(build, "x", "y"):
        (rows, maxima), (state,) = fn(jnp.ones((5, 3)), jnp.arange(5.0))
        assert (rows[:, 0].tolist(), maxima.tolist()) == ([0, 1, 2, 3, 4], [1, 3, 4])
        assert state == {"n": 5, "name": "a"}


def test_what_a_barrier_reduces_goes_on_whole():
    stages = [jp.Barrier(jnp.sum), jnp.negative]
    for fn in program_and_oracle(lambda g, x: g.stream(x, stages, 2).output, "x"):
        assert_close(fn(jnp.ones(5)), np.float32(-5))


def test_an_unused_output_is_not_built():
    g = jp.Graph()
    wide = jp.Evolving(lambda s, chunk: (s + chunk.sum(), jnp.outer(chunk, jnp.ones(77))), 0.0)
    g.output(y=g.stream(g.input("x"), [wide, jp.Barrier(jnp.sort)], 4, id="s").states[0])
    program = jp.compile(g)
    assert program.plan == jp.plan.Stream(["s", "lambda"], 4)
    assert [d.node for d in program.diagnostics] == ["sort"]
    assert "x4x77" not in program.lower(x=jnp.ones(40)).as_text()


def test_inlining_decides_whether_a_stream_is_an_effect():
    inner = jp.Graph("inner")
    inner.output(y=inner.stream(inner.input("x", host=True), [jp.Evolving(total, 0)], 2).states[0])
    for host in (False, True):
        g = jp.Graph()
        g.output(y=g.call(inner, x=g.input("x", host=host)).y)
        assert jp.compile(g).is_pure is not host
        assert jp.Executor().execute(g, {"x": np.ones(5)}) == {"y": 5}


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([jp.Evolving(lambda s, c: s, 0.0)], "Return a pair"),
        ([jp.Evolving(total, 0.0), jnp.sin], "'total'.* not the last stage"),
        ([jp.Evolving(lambda s, c: ([c], c), [0.0])], r"stage 'lambda', state\[0\] goes in"),
        ([lambda c: jnp.outer(c, c)], "cannot join"),
        ([lambda c: c.nothing], "'lambda' failed"),
    ],
)
def test_a_wrong_stage_is_named(stages, message):
    for fn in program_and_oracle(lambda g, x: g.stream(x, stages, 2), "x"):
        with pytest.raises(jp.JaxplanError, match=message):
            fn(jnp.ones(5))


@pytest.mark.parametrize(
    ("stages", "size", "message"),
    [(jnp.sin, 2, "list of stages"), ([3], 2, "stage 0"), ([jnp.sin], 0, "chunk_size=0")],
)
def test_wrong_arguments_are_refused_while_building(stages, size, message):
    g = jp.Graph()
    with pytest.raises(jp.GraphError, match=message):
        g.stream(g.input("x"), stages, size)
