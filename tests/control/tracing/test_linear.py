"""A linear map with a given transpose, against the products with a matrix that it stands for."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxplan.control.tracing.linear import LinearMap
from jaxplan.control.tracing.staging import type_of
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("x64", "unoptimised")


def product(residuals, vector):
    return [residuals[0] @ vector[0]]


def transposed_product(residuals, vector):
    return [residuals[0].T @ vector[0]]


def applied(matrix, x, forward=product, backward=transposed_product):
    return LinearMap(forward, backward, ())([matrix], [x], [type_of(x, matrix.shape[:1])])[0]


def transposed(fn, like):
    return lambda ct: jax.linear_transpose(fn, like)(ct)[0]


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
def test_lanes_of_a_map_and_their_transposes_and_tangents_are_those_of_its_matrix(axes):
    def everything(fn, matrix, x, ct):
        batch = jax.vmap(fn, axes)
        once = transposed(functools.partial(batch, matrix), x)
        tangent = jax.jvp(batch, (matrix, x), (matrix**2, x**2))[1]
        return batch(matrix, x), once(ct), transposed(once, ct)(x), tangent

    ours, oracle = (jax.jit(functools.partial(everything, fn)) for fn in (applied, jnp.matmul))
    leading = [() if axis is None else (4,) for axis in axes]

    @settings(max_examples=5)
    @given(st.integers(0, 2**32 - 1))
    def check(seed):
        shapes = (*leading[0], 2, 3), (*leading[1], 3), (4, 2)
        args = list(map(np.random.default_rng(seed).standard_normal, shapes))
        assert_close(ours(*args), oracle(*args))

    check()


def test_only_the_direction_that_is_used_is_traced():
    def refuse(*_):
        raise AssertionError("it was traced")

    matrix, x = np.arange(6.0).reshape(2, 3), jnp.ones(3)
    assert_close(applied(matrix, x, backward=refuse), matrix.sum(1))
    pull = transposed(lambda x: applied(matrix, x, forward=refuse), x)
    assert_close(pull(jnp.ones(2)), matrix.sum(0))


def test_a_zero_stays_symbolic_so_that_an_infinite_entry_makes_no_nan():
    def scaled(residuals, vector):
        return [None if x is None else r * x for r, x in zip(residuals, vector, strict=True)]

    scale, residuals, one = LinearMap(scaled, scaled, ()), [2.0, np.inf], jnp.ones(())
    assert scale(residuals, [one, None], [one, one]) == [2, 0]
    assert scale(residuals, [None, None], [one, one]) == [None, None]
    first = jax.linear_transpose(lambda *xs: scale(residuals, xs, xs)[0], one, one)
    assert first(one) == (2, 0)
