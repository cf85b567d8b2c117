import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxplan as jp
from jaxplan_kernels import streaming_moments

pytestmark = pytest.mark.usefixtures("x64")


def graph(chunk_size, shape=(), host=False):
    g = jp.Graph()
    moments = streaming_moments(g, g.input("rows", host=host), chunk_size, shape)
    g.output(count=moments.count, mean=moments.mean, std=moments.std)
    return g


columns = jp.compile(graph(4, (2,)))


@given(st.integers(0, 2**31), st.sampled_from([0, 1, -1e6, 2.0**50]))
def test_an_offset_costs_no_digits(seed, offset):
    rows = np.random.default_rng(seed).integers(-99, 99, (11, 2))
    found = columns(rows=rows + float(offset))
    assert found["count"] == 11
    assert_allclose(found["mean"], rows.mean(axis=0) + offset, rtol=1e-15, atol=1e-13)
    assert_allclose(found["std"], rows.std(axis=0, ddof=1), rtol=1e-13)


def test_the_reference_and_a_host_stream_agree():
    rows = np.arange(1, 11)
    chunks = iter(np.split(rows, [4, 8]))
    for found in (
        jp.Executor().execute(graph(4), {"rows": rows}),
        jp.compile(graph(4, host=True))(rows=chunks),
    ):
        assert_allclose([found["count"], found["mean"], found["std"] ** 2], [10, 5.5, 55 / 6])


def test_float32_keeps_the_mean_of_a_long_drifting_series():
    rows = np.arange(10**6, dtype=np.float32)
    with jax.enable_x64(False):
        found = jp.compile(graph(10))(rows=rows)
    assert_allclose(found["mean"], 499_999.5, rtol=2e-7)
    assert_allclose(found["std"], 1e6 / np.sqrt(12), rtol=1e-5)


def test_a_count_past_32_bits_is_right_or_an_error():
    def count(rows):  # Rows of no width cost nothing.
        return jp.compile(graph(2**30, (0,)))(rows=jnp.zeros((rows, 0)))["count"]

    assert count(2**32 + 5) == 2**32 + 5
    with jax.enable_x64(False):
        assert int(count(2**31 + 5)) == 2**31 + 5
        with pytest.raises(jp.BranchError, match="precision: float64"):
            count(2**32 + 5)


def test_one_row_has_no_deviation():
    found = columns(rows=np.array([[3.0, 4.0]]))
    assert_allclose([found["mean"], found["std"]], [[3, 4], [np.nan, np.nan]])


def test_gradients_match_differences():
    jp.testing.assert_gradients(columns, {"rows": np.random.default_rng(0).normal(5, 1, (11, 2))})


def test_rows_of_another_shape_are_refused():
    with pytest.raises(jp.KernelExecutionFailed, match=r"float64\[3\].*shape=\(2,\)"):
        columns(rows=np.ones((8, 3)))
