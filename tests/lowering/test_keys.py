import jax
import jax.numpy as jnp
import numpy as np

import jaxplan as jp
from tests.support import assert_close, by_lane, compiled, program_and_oracle


def bits(g, key):
    return g.call(jax.random.key_data, key)


def draws(g, n):
    inner = jp.Graph("inner")
    inner.output(bits=bits(inner, inner.key()))

    def body(i):
        rows = g.map(lambda _: bits(g, g.key()), jnp.arange(2))
        record = g.call(
            jnp.vstack, [rows, bits(g, g.key()), g.call(inner).bits, g.call(inner).bits]
        )
        return jp.Next(i + 1, until=i + 1 >= n, record=record)

    return g.loop(body, 0, max_iterations=20).history


def test_a_key_is_the_same_by_the_reference_compiled_and_on_lanes():
    run, oracle = program_and_oracle(draws, "n")
    counts, seeds = np.int32([1, 18, 3]), np.int32([0, 5, -1])
    expected = by_lane(lambda n, seed: oracle(n, seed=int(seed)), counts, seeds)
    assert_close(by_lane(lambda n, seed: run(n, seed=int(seed)), counts, seeds), expected)
    assert_close(jax.vmap(lambda n, seed: run(n, seed=seed))(counts, seeds), expected)


def test_no_key_repeats_another_or_a_split_of_another():
    run = compiled(draws, "n")
    keys = jax.random.wrap_key_data(jnp.stack([run(20), run(20, seed=1)]).reshape(-1, 2))
    splits = jax.vmap(lambda key: jax.random.split(key, 20))(keys).ravel()
    everything = jax.random.key_data(jnp.concatenate([keys, splits]))
    assert len(np.unique(everything, axis=0)) == len(everything) == 200 * 21


def test_a_key_follows_its_id_and_not_the_nodes_around_it():
    def draw(id, before):
        return compiled(lambda g: [bits(g, g.key(id=name)) for name in (*before, id)])()[-1]

    assert (draw("noise", ()) == draw("noise", ("other",))).all()
    assert (draw("noise", ()) != draw("dropout", ())).all()
