import collections
import functools
import struct
import zlib
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxplan as jp
from jaxplan.store import Codec


@pytest.fixture
def codec(tmp_path):
    return Codec(tmp_path)


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (300, 300)])
@pytest.mark.parametrize(
    "dtype", ["bool", "uint64", ">f4", "complex128", "U2", jnp.bfloat16, jnp.float8_e4m3fn]
)
def test_arrays_come_back_bit_for_bit(codec, dtype, shape):
    array = np.asarray(np.random.default_rng(0).uniform(0, 9, shape)).astype(dtype).T
    back = codec.decode(codec.encode(array))
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.shape, array.tobytes())
    assert back.flags.writeable


plain = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.complex_numbers()
    | st.text(st.characters(), max_size=4)
    | st.binary(max_size=4)
    | st.sampled_from([2**200, jp.Status.NAN, Path("a"), np.float32(1), ["list"], {1}]),
    lambda inner: (
        st.lists(inner) | st.tuples(inner) | st.dictionaries(st.integers() | st.text(), inner)
    ),
    max_leaves=6,
)


@given(plain)
def test_python_values_keep_their_types_and_order(value):
    codec = Codec(Path("unused"))
    assert repr(codec.decode(codec.encode(value))) == repr(value)


def test_a_nan_keeps_its_bits(codec):
    bits = bytes.fromhex("fff8000000000123")
    assert struct.pack(">d", codec.decode(codec.encode(struct.unpack(">d", bits)[0]))) == bits


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_a_key_draws_the_same_numbers(codec, impl):
    key = jax.random.key(3, impl=impl)
    assert jax.random.bits(codec.decode(codec.encode(key))) == jax.random.bits(key)


def test_jax_arrays_keep_their_precision_and_weakness(codec):
    with jax.enable_x64(True):
        blob = codec.encode(jnp.array([1 + 2.0**-40]))
    assert np.asarray(codec.decode(blob))[0] == 1 + 2.0**-40
    assert jax.typeof(codec.decode(codec.encode(jnp.asarray(2.0)))).weak_type


def test_named_tuples_keep_their_class_or_else_their_fields(codec):
    state = optax.ScaleByAdamState(1, 2.0, 3.0)
    assert type(codec.decode(codec.encode(state))) is type(state)
    local = collections.namedtuple("Local", "a b")(1, 2)
    assert codec.decode(codec.encode(local)).b == 2
    assert type(codec.decode(codec.encode(local), like=local)) is type(local)


def test_a_module_is_rebuilt_into_its_skeleton(codec):
    def network(seed, width=2):
        return eqx.nn.MLP(1, 1, width, 1, key=jax.random.key(seed))

    blob = codec.encode({"net": network(0)})
    assert eqx.tree_equal(codec.decode_item(blob, "net", like=network(1)), network(0))
    assert codec.decode(blob)["net"]["layers"][0]["bias"].shape == (2,)
    with pytest.raises(jp.StoreError, match=r"float32\[2,1\] where like= has float32\[3,1\]"):
        codec.decode_item(blob, "net", like=network(1, width=3))


class Gate(eqx.Module):
    weight: np.ndarray
    mode: object = eqx.field(static=True)


def scaled(factor):
    return lambda x: factor * x


@pytest.mark.parametrize(
    "holder", [lambda part: Gate(np.ones(2), part), eqx.nn.Lambda], ids=["static field", "leaf"]
)
@pytest.mark.parametrize(
    ("stored", "same", "other"),
    [
        (jax.nn.relu, jax.nn.relu, jnp.tanh),
        (lambda x: x * 2, lambda y: y * 2, lambda x: x + 2),
        (lambda x: jnp.sin(x), eval("lambda x: jnp.sin(x)"), lambda x: jnp.cos(x)),
        (scaled(2), scaled(2), scaled(3)),
        tuple(functools.partial(jax.nn.leaky_relu, negative_slope=x) for x in (0.1, 0.1, 0.2)),
    ],
)
def test_a_skeleton_with_another_function_is_refused(codec, holder, stored, same, other):
    blob = codec.encode(holder(stored))
    assert codec.decode(blob, like=holder(same)) is not None
    with pytest.raises(jp.StoreError, match="where like= has"):
        codec.decode(blob, like=holder(other))


def test_a_skeleton_with_another_setting_or_class_is_refused(codec):
    class Other(Gate):
        pass

    blob = codec.encode(Gate(np.ones(2), "sum"))
    assert codec.outline(blob) == {"weight": [1, 1]}
    with pytest.raises(jp.StoreError, match="mode = 'sum' where like= has 'mean'"):
        codec.decode(blob, like=Gate(np.ones(2), "mean"))
    with pytest.raises(jp.StoreError, match="a Gate"):
        codec.decode(blob, like=Other(np.ones(2), "sum"))


def test_a_function_that_was_stored_by_its_name_alone_is_checked_by_that(codec):
    text = b'["node","equinox.nn._sequential:Lambda",["fn",["static","<relu>"]]]'
    blob = b"%08x%b" % (zlib.crc32(text), text)
    assert codec.decode(blob, like=eqx.nn.Lambda(jax.nn.relu)).fn is jax.nn.relu
    with pytest.raises(jp.StoreError, match="<relu> where like= has <tanh>"):
        codec.decode(blob, like=eqx.nn.Lambda(jnp.tanh))


def test_what_cannot_be_kept_is_refused(codec):
    endless = []
    endless.append(endless)
    for value in (object(), print, np.array([{}]), endless):
        with pytest.raises(jp.StoreError, match="cannot store"):
            codec.encode([value])


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-8],
        lambda data: data[:-1] + b"\1",
        lambda data: data.replace(b"<f8", b"<i8"),
        lambda data: b"",
    ],
)
def test_a_damaged_array_file_is_an_error(codec, damage):
    blob = codec.encode([np.zeros(10_000)])
    [file] = codec.outline(blob)
    assert codec.is_intact(blob)
    assert np.load(file).shape == (10_000,)
    file.write_bytes(damage(file.read_bytes()))
    assert not codec.is_intact(blob)
    with pytest.raises(jp.StoreError, match=f"damaged.*{file.name}"):
        codec.decode(blob)


def test_a_changed_value_is_an_error(codec):
    with pytest.raises(jp.StoreError, match="checksum"):
        codec.decode(codec.encode(1.25).replace(b"1.25", b"1.35"))
