import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxplan.core.keys import derive_key, root_key, salt


def words(key):
    return tuple(jax.random.key_data(key).tolist())


@pytest.mark.parametrize("seed", [0, 7, -1, 2**31 - 1])
def test_a_seed_gives_one_key_whatever_its_type_and_the_precision(seed):
    expected = divmod(seed % 2**64, 2**32)
    assert words(root_key(seed)) == words(jax.jit(root_key)(np.int32(seed))) == expected
    with jax.enable_x64(True):
        assert words(root_key(jnp.int64(seed))) == expected


def test_large_seeds_keep_their_high_bits_and_keys_pass_through():
    assert words(root_key(2**40 + 1)) == (2**8, 1)
    assert root_key(jax.random.key(3)) == jax.random.key(3)


def test_keys_and_their_splits_never_meet_another_places_key():
    keys = [
        derive_key(seed, salt(node), position)
        for seed in (0, 1)
        for node, positions in (("a", [()]), ("b", [(0,), (1,)]), ("c", [(0, 1), (1, 0)]))
        for position in positions
    ]
    keys += [part for key in keys for part in jax.random.split(key)]
    assert len(set(map(words, keys))) == len(keys)


def test_batching_does_not_change_a_key():
    batched = jax.vmap(lambda i: derive_key(3, salt("k"), [i]))(jnp.arange(3))
    assert list(map(words, batched)) == [words(derive_key(3, salt("k"), [i])) for i in range(3)]
