"""A kernel against XLA: each primitive at its edges, and random bodies with their derivatives."""

import contextlib
import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from tests.support import random_bodies as bodies
from tests.support.backends import running_as, without_avx512
from tests.support.kernels import as_loop, in_lanes

pytestmark = pytest.mark.usefixtures("x64")
EXAMPLES = int(os.environ.get("JAXPLAN_EXAMPLES", "8"))


def assert_same(found, expected, zeros_too=False):
    for i, (a, b) in enumerate(zip(*map(jax.tree.leaves, (found, expected)), strict=True)):
        np.testing.assert_array_equal(a, b, strict=True, err_msg=f"result {i}")
        if zeros_too and a.dtype.kind == "f":
            np.testing.assert_array_equal(
                np.signbit(a) & (a == 0), np.signbit(b) & (b == 0), f"{i}"
            )


def assert_near(found, expected):
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        # Any value may have passed through float32.
        scale = np.abs(b)[np.isfinite(b)].max(initial=1)
        np.testing.assert_allclose(a, b, rtol=2e-5, atol=2e-5 * scale, strict=True)


@pytest.mark.parametrize("dtype", bodies.DTYPES)
def test_operations_and_conversions_agree_with_xla_on_every_pair_of_edge_values(dtype):
    kind = np.dtype(dtype).kind

    def everything(a, b):
        unary = [fn(a) for kinds, fns in bodies.UNARY.items() if kind in kinds for fn in fns]
        binary = [fn(a, b) for kinds, fns in bodies.BINARY.items() if kind in kinds for fn in fns]
        targets = bodies.COMPLEX if kind == "c" else bodies.DTYPES
        more = [lax.div(a, b), lax.rem(a, b), lax.nextafter(a, b)] if kind == "f" else []
        return unary, binary, more, [lax.convert_element_type(a, t) for t in targets]

    a, b = map(np.array, zip(*itertools.product(bodies.edge_values(dtype), repeat=2), strict=True))
    assert_same(in_lanes(everything, a, b), jax.jit(jax.vmap(everything))(a, b), kind == "f")


def run_as(way, fn, types):
    """`fn` of stacked arguments, in a kernel. The last argument is shared where lanes are."""
    if way == "one loop":
        return lambda *args: lax.map(lambda own: as_loop(fn)(*own, args[-1]), args[:-1])
    return jax.vmap(as_loop(fn), (*[0] * (len(types) - 1), None))


def arguments(seed, types, has_edges, lanes=11):
    rng = np.random.default_rng(seed)
    own = [bodies.sample(rng, (lanes, *shape), dtype, has_edges) for shape, dtype in types[:-1]]
    return *own, bodies.sample(rng, *types[-1], has_edges)


@contextlib.contextmanager
def target_for(way):
    host = without_avx512() if way == "AVX2" else contextlib.nullcontext()
    with running_as("threads" if way == "GPU" else "native"), host:
        yield


WAYS = st.sampled_from(["lanes", "AVX2", "GPU", "one loop"])


def check_values(seed, way):
    fn, types = bodies.random_body(seed)
    args = arguments(seed, types, has_edges=True)
    with target_for(way):
        exact, rounded = jax.jit(run_as(way, fn, types))(*args)
    expected = jax.jit(lambda *xs: lax.map(lambda own: fn(*own, xs[-1]), xs[:-1]))(*args)
    assert_same(exact, expected[0])
    assert_near(rounded, expected[1])


def check_derivatives(seed, way):
    fn, types = bodies.random_body(seed, steps=3)
    x, other, shared = arguments(seed, types, has_edges=False)
    direction = arguments(seed + 1, types, has_edges=False)[::2]

    def total(x, other, shared):
        terms = [
            y.real.sum() for y in jax.tree.leaves(fn(x, other, shared)) if y.dtype.kind in "fc"
        ]
        return sum(term.astype(float) for term in terms)

    def derivatives(batched):
        def of(x, shared):
            return batched(x, other, shared) @ jnp.arange(1.0, len(x) + 1)

        forward = jax.jvp(of, (x, shared), direction)[1]
        has_while = "while" in str(jax.make_jaxpr(total)(x[0], other[0], shared))
        return forward, () if has_while else jax.grad(of, (0, 1))(x, shared)

    with target_for(way):
        found = jax.jit(lambda: derivatives(run_as(way, total, types)))()
    plain = lambda *xs: lax.map(lambda own: total(*own, xs[-1]), xs[:-1])  # noqa: E731
    assert_near(found, jax.jit(lambda: derivatives(plain))())


@settings(max_examples=EXAMPLES)
@given(st.integers(0, 10**6), WAYS)
def test_random_bodies_give_xlas_values(seed, way):
    check_values(seed, way)


@settings(max_examples=EXAMPLES // 2)
@given(st.integers(0, 10**6), WAYS)
def test_random_bodies_give_xlas_derivatives(seed, way):
    check_derivatives(seed, way)
