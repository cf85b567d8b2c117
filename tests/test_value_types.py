"""Arrays of unusual types go wherever ordinary ones do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan as jp
from tests.support import assert_close, by_lane, difference, program_and_oracle
from tests.support.shell import through_host


def signs(x):
    """Its result is weakly typed, though it is no scalar."""
    return jnp.where(x > 0, 1.0, -1.0)


def total(state, chunk):
    return state + chunk.sum(0), None


def streamed(g, x, host):
    rows = g.input("rows", host=host, default=np.ones((5, 3)))
    return g.stream(rows, [jp.Evolving(total, jnp.full(3, 2.0))], 2).states[0] * x


WEAK = {
    "literal init": lambda g, x: g.loop(lambda c: c * x, jnp.full(3, 1.0), 3).carry,
    "computed init": lambda g, x: g.loop(lambda c: c * x, g.call(signs, x), 3).carry,
    "weak throughout": lambda g, x: x * g.loop(lambda c: c / 2, jnp.full(3, 1.0), 3).carry,
    "arms": lambda g, x: (
        x
        * g.branch(
            x[0] > 0, {"true": lambda x: g.call(signs, x), "false": lambda _: jnp.full(3, 2.0)}, x
        )
    ),
    "rows": lambda g, x: g.map(lambda row: g.loop(lambda c: c * row, jnp.full(2, 1.0), 2).carry, x),
    "stream": lambda g, x: streamed(g, x, False),
    "host stream": lambda g, x: streamed(g, x, True),
    "shell loop": lambda g, x: g.loop(lambda c: c + g.call(through_host, x), 0.0, 3).carry,
    "cached": lambda g, x: g.call(jp.kernel(cache=True)(signs), x),
    "remote": lambda g, x: g.remote(lambda x: g.call(signs, x), x, worker="w"),
    "saved loop": lambda g, x: g.loop(lambda c: c * x, jnp.full(3, 1.0), 3, save_every=2).carry,
}


@pytest.mark.parametrize("case", WEAK)
def test_a_weakly_typed_array(case, x64, tmp_path):
    g = jp.Graph()
    g.output(y=WEAK[case](g, g.input("x")))
    program, x = jp.compile(g), np.array([0.5, -1.5, 2.0])

    def oracle(x):
        return jp.Executor().execute(g, {"x": x})

    for run_id in "aab":
        assert_close(program.run({"x": x}, tmp_path, run_id).outputs, oracle(x))
    if program.is_pure:
        assert_close(jax.vmap(program)(xs := np.stack([x, -x])), by_lane(oracle, xs))
        assert_close(jax.jacrev(program)(x)["y"] @ x, difference(oracle, x, x)["y"], rtol=1e-6)


@pytest.mark.parametrize("host", [False, True])
def test_an_array_in_the_other_byte_order(host):
    swapped = np.dtype(np.float32).newbyteorder()
    g = jp.Graph()
    rows = g.input("rows", host=host)
    g.output(y=g.stream(rows, [jp.Evolving(total, np.ones(2, swapped))], 2).states[0])
    inputs = {"rows": np.arange(6).reshape(3, 2).astype(swapped)}
    assert jp.compile(g)(**inputs)["y"].tolist() == [7, 10]
    assert jp.Executor().execute(g, inputs)["y"].tolist() == [7, 10]


def test_a_weakly_typed_array_survives_json():
    g = jp.Graph()
    g.output(y=g.input("x") + jnp.full(3, 1.0))
    found = jp.compile(jp.Graph.from_json(g.to_json()))(x=jnp.ones(3, jnp.bfloat16))["y"]
    assert (found.dtype, found.tolist()) == (jnp.bfloat16, [2, 2, 2])


@pytest.mark.parametrize(
    "build",
    [
        lambda g, x: g.loop(lambda c, row: c * row, x, over=jnp.full(3, 0.5)).carry,
        lambda g, x: g.stream(jnp.full(5, 0.5), [jp.FixedState(jnp.multiply, x[0])], 2).output,
        lambda g, x: g.loop(lambda c, row: (c + row) * np.float32(1), 0.0, over=x).carry,
    ],
    ids=["weak rows", "weak chunks", "a Python number that the body makes float32"],
)
def test_weak_and_narrow_types_meet_as_in_the_reference(build):
    run, oracle = program_and_oracle(build, "x")
    x = jnp.ones(300, jnp.bfloat16)
    found, expected = run(x), oracle(x)
    assert (found.dtype, found.tolist()) == (expected.dtype, expected.tolist())
