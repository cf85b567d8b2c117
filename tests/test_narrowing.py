"""No value wraps, overflows, vanishes or loses its mask in silence."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan as jp

host = jp.kernel(host=True)
TIMES = np.array([1700000000.0, 1700000010.0, 1700000020.0])
MISFITS = {
    "wraps": np.array([3_000_000_000]),
    "overflows": np.array([1.0, 2e40]),
    "vanishes": np.array([1e-60]),
    "masked": np.ma.array([1.0, 2.0, -9999.0], mask=[0, 0, 1]),
}


def runs(build, **inputs):
    """The compiled program and the reference executor, as functions that build and run."""

    def graph():
        g = jp.Graph()
        g.output(y=build(g))
        return g

    yield lambda: jp.compile(graph())(**inputs)["y"]
    yield lambda: jp.Executor().execute(graph(), inputs)["y"]


def returning(value):
    return value
    yield


def adding(total, chunk):
    return total + chunk.sum(), None


ROUTES = {
    "literal": lambda g, x: g.input("one", default=1) + x,
    "default": lambda g, x: g.input("x", default=x),
    "kernel result": lambda g, x: g.call(lambda: x),
    "host result": lambda g, x: g.call(host(lambda: x)) + 1,
    "host output": lambda g, x: g.call(host(lambda: x)),
    "step": lambda g, x: g.step(lambda: returning(x)) + 1,
    "stream": lambda g, x: g.stream(g.input("x", host=True, default=x), [abs], 2).output,
    "chunks": lambda g, x: g.stream(g.input("x", host=True, default=[x]), [abs], 2).output,
    "host stage": lambda g, x: g.stream(np.ones(1), [host(lambda _: x)], 2).output,
    "state": lambda g, x: (
        g.stream(g.input("x", host=True, default=np.ones(2)), [jp.Evolving(adding, x)], 2).states
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_value_that_does_not_fit_is_an_error(route):
    for kind, value in MISFITS.items():
        if kind == "vanishes" and route in ("stream", "chunks"):  # A chunk is only a part.
            continue
        for run in runs(lambda g, value=value: ROUTES[route](g, value)):
            with pytest.raises(jp.JaxplanError, match=r"does not fit in|masked array"):
                run()


@pytest.mark.parametrize("number", [2e40, 1e-60, np.int64(3_000_000_000), np.float64(-2e40)])
def test_a_scalar_that_does_not_fit_is_an_error(number):
    for run in runs(lambda g: g.call(jnp.add, 1.0, number)):
        with pytest.raises(jp.InputShapeMismatch, match="jax_enable_x64"):
            run()


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        (1.0, 2e40),
        (1.0, 1e-60),
        (np.float64(1), np.float64(2e40)),
        (np.ones(2), MISFITS["overflows"]),
        (np.ones(1), MISFITS["vanishes"]),
        (np.ma.array([1.0] * 3), MISFITS["masked"]),
        (np.ma.ones(3, np.float32), MISFITS["masked"].astype(np.float32)),
    ],
)
def test_an_input_is_checked_on_every_call(good, bad):
    g = jp.Graph()
    g.output(y=g.input("x") * 2)
    program = jp.compile(g)
    assert np.all(program(x=good)["y"] == 2)
    with pytest.raises(jp.InputShapeMismatch, match="input 'x'"):
        program(x=bad)

    def spawning():
        yield jp.Spawn([jp.Child(g, x=good), jp.Child(g, x=bad)])

    with pytest.raises(jp.InputShapeMismatch, match="child 1"):
        next(runs(lambda parent: parent.step(spawning)))()


def test_rounding_and_infinity_itself_are_no_error():
    values = np.array([0.1, 1e-60, np.inf])
    for run in runs(lambda g: g.input("x") + values, x=values):
        assert run().tolist() == [np.float32(0.2), 0, np.inf]


def test_a_jax_array_does_not_wrap_into_a_declared_dtype():
    for run in runs(lambda g: g.input("x", dtype=np.int8), x=jnp.array([300])):
        with pytest.raises(jp.InputShapeMismatch, match="300"):
            run()


@pytest.mark.parametrize("dtype", ["float64", jnp.float64, np.int64])
def test_64_bits_by_name_need_x64(dtype):
    g = jp.Graph()
    g.output(y=g.input("x", dtype=dtype) + g.input("z", dtype=int, default=0))
    for graph in (g, jp.Graph.from_json(g.to_json())):
        with pytest.raises(jp.InputShapeMismatch, match=r"input 'x'(.|\n)*jax_enable_x64"):
            jp.compile(graph)(x=1)
    with jax.enable_x64(True):
        assert jp.Executor().execute(g, {"x": 2**40})["y"] == 2**40


same = host(lambda x: x)
HANDOVERS = {
    "direct": lambda g, x: x,
    "literal": lambda g, x: TIMES,
    "items": lambda g, x: [x[0], x[1], x[2]],
    "floats": lambda g, x: g.call(host(np.ndarray.tolist), x),
    "large integers": lambda g, x: g.call(host(lambda x: [int(t) + 2**40 for t in x]), x),
    "step": lambda g, x: g.step(returning, x),
    "loop": lambda g, x: g.loop(lambda c: g.call(same, c), x, 2).carry,
    "history": lambda g, x: (
        g.loop(lambda c, row: jp.Next(c, record=g.call(same, row)), 0, over=x).history
    ),
    "branch": lambda g, x: g.branch(True, {"true": lambda x: g.call(same, x)}, x),
    "map": lambda g, x: g.map(lambda row: g.call(same, row), x),
    "stream": lambda g, x: g.stream(g.input("t", host=True, default=TIMES), [same, same], 2).output,
    "state": lambda g, x: g.stream(
        np.ones(2), [jp.Evolving(host(lambda state, _: (state, None)), x)], 1
    ).states[0],
}


@pytest.mark.parametrize("way", HANDOVERS)
def test_64_bits_go_unchanged_from_host_code_to_host_code(way, tmp_path):
    g = jp.Graph()
    g.output(y=g.call(host(np.diff), HANDOVERS[way](g, g.call(host(TIMES.copy)))))
    program = jp.compile(g)
    stored = [program.run({}, tmp_path, "run").outputs for _ in range(2)]
    for outputs in (*stored, jp.Executor().execute(g)):
        assert isinstance(outputs["y"], jax.Array)
        assert outputs["y"].tolist() == [10, 10]


def test_a_loop_that_resumes_from_a_checkpoint_keeps_64_bits(tmp_path):
    def body(now):
        later = g.call(host(lambda now: float(now) + 10), now)
        return jp.Next(later, record=later)

    g = jp.Graph()
    times = g.loop(body, g.call(host(lambda: TIMES[0])), 3, save_every=2).history
    g.output(y=g.call(host(np.diff), times))
    for _ in range(2):
        assert jp.compile(g).run({}, tmp_path, "run").outputs["y"].tolist() == [10, 10]


def test_a_chunk_that_rounds_to_zero_beside_others_is_no_error():
    def build(g):
        return g.stream(g.input("x", host=True), [same, jnp.abs], 1).output

    for run in runs(build, x=np.array([1.0, 1e-60])):
        assert run().tolist() == [1, 0]


def test_a_python_float_from_host_code_takes_the_precision_of_what_it_meets():
    for run in runs(lambda g: g.call(host(lambda: 0.5)) * jnp.ones(1, jnp.bfloat16)):
        assert run().dtype == jnp.bfloat16
    for run in runs(
        lambda g: g.loop(lambda _: g.call(host(lambda: 0.5)), jnp.bfloat16(1), 2).carry
    ):
        assert run().dtype == jnp.bfloat16
