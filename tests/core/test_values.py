import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxplan.core.status import Status
from jaxplan.core.values import data_mask, describe, leaf_names, normalise, split, to_jax


class Layer(eqx.Module):
    weight: np.ndarray
    rate: float


def test_arrays_and_numbers_are_data_except_numbers_in_modules():
    tree = [np.ones(1), 2, True, "text", np.array(["a"]), jnp.sin, Layer(np.ones(1), 0.5)]
    assert data_mask(tree) == [True, True, True, False, False, False, True, False]


def test_a_skeleton_is_refilled_around_its_static_leaves():
    data, skeleton = split({"b": ("text", 1.0), "a": 2})
    assert data == [2, 1.0]
    assert skeleton.fill([5, 6]) == {"a": 5, "b": ("text", 6)}


def test_skeletons_differ_by_the_type_and_value_of_static_leaves_only():
    rates = (1, 1.0, True, 0.0, -0.0, float("nan"))
    assert len({split(Layer(np.ones(n), rate))[1] for rate in rates for n in (1, 2)}) == len(rates)


def test_python_numbers_become_weakly_typed_and_numpy_ones_do_not():
    leaves = (1, 1.0, Status.NAN, np.float64(1))
    assert [jax.typeof(to_jax(leaf)).weak_type for leaf in leaves] == [True, True, True, False]


def test_a_buffer_that_is_refilled_does_not_change_its_array():
    buffer, arrays = np.zeros(1024, np.float32), []
    for value in (1, 2, 3):
        buffer[:] = value
        arrays.append(normalise(buffer))
    assert sum(arrays).sum() == 6144


def test_leaves_are_named_and_described_for_errors():
    assert leaf_names({"x": [1, Layer(2, 3)]}, "carry")[1] == "carry['x'][1].weight"
    assert describe(jnp.ones((3, 2))) == "float32[3,2]"
    assert describe(list(range(100))) == "a list"


def test_a_64_bit_integer_is_never_truncated_on_its_way_to_jax():
    assert normalise(np.int64(-(2**31))) == -(2**31)
    with pytest.raises(OverflowError, match="does not fit in int32"):
        normalise(np.array([1, 2**40 + 5]))
