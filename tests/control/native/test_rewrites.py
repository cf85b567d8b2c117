"""Each rewrite, in a kernel, against the primitive that it stands for, in XLA."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.lax import linalg

from jaxplan.core.errors import GraphError
from tests.support.kernels import in_kernel, in_lanes

pytestmark = pytest.mark.usefixtures("x64")

# Up to 32 elements are scalars in a kernel, and more are in memory.
MATRICES = [
    ((3, 3), "f4"),
    ((48, 6), "f8"),
    ((2, 5), "f8"),
    ((2, 3, 2), "c16"),
    ((5, 9), "c8"),
    ((1, 1), "c16"),
    ((3, 0), "f4"),
    ((0, 2, 2), "f4"),
]
matrices = pytest.mark.parametrize(("shape", "dtype"), MATRICES, ids=str)


def normal(shape, dtype="f8", seed=0):
    real, imag = np.random.default_rng(seed).normal(size=(2, *shape))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def any_bits(shape, dtype, seed=0):
    count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(seed).bytes(count), dtype).reshape(shape)


def assert_agrees(fn, *args, roundings=0, has_lanes=False):
    """Floats may differ by so many `roundings` of an array's largest finite element."""
    found = jax.tree.leaves((in_lanes if has_lanes else in_kernel)(fn, *args))
    quickly = {"xla_backend_optimization_level": 0}
    reference = jax.jit(jax.vmap(fn) if has_lanes else fn, compiler_options=quickly)
    expected = jax.tree.leaves(reference(*args))
    for i, (a, b) in enumerate(zip(found, expected, strict=True)):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype), i
        if roundings and b.dtype.kind in "fc":
            bound = roundings * np.finfo(b.dtype).eps * abs(b[np.isfinite(b)]).max(initial=0)
            np.testing.assert_allclose(a, b, rtol=0, atol=bound, err_msg=f"result {i}")
        else:
            np.testing.assert_array_equal(a, b, err_msg=f"result {i}")
            if b.dtype.kind == "f":
                assert (np.signbit(a) == np.signbit(b))[b == 0].all(), i


def reflections(a):
    """The primitive `geqrf`."""
    stored, taus = jnp.linalg.qr(a, mode="raw")
    return stored.mT, taus


@matrices
def test_qr_has_lapacks_signs(shape, dtype):
    def fn(a):
        full = linalg.qr(a, full_matrices=True) if shape[-2] < 10 else None
        return linalg.qr(a, full_matrices=False), full

    assert_agrees(fn, normal(shape, dtype), roundings=30)


@pytest.mark.parametrize("rows", [3, 12])
def test_qr_takes_zero_columns_triangles_extreme_scales_and_nans(rows):
    a = normal((7, rows, 3), "f4")
    a[0, :, 1], a[1], a[2], a[3, 0, 0], a[4, 2, 1] = 0, np.triu(a[1]), 0, -0.0, np.nan
    scales = np.array([1, 1, 1, 1, 1, 2.0**110, 2.0**-110], "f4")[:, None, None]

    def fn(a, scales):
        q, r = linalg.qr(a * scales, full_matrices=False)
        return jnp.where(jnp.isnan(q).any(), np.nan, q), r / scales

    assert_agrees(fn, a, scales, roundings=30, has_lanes=True)


@pytest.mark.parametrize(("shape", "dtype"), [((1, 3, 2), "c16"), ((9, 4), "f4")], ids=str)
def test_stored_reflections_multiply_from_either_side(shape, dtype):
    def fn(a, c):
        stored, taus = reflections(a)
        products = [
            linalg.ormqr(stored, taus, c if left else c.mT, left=left, transpose=transpose)
            for left, transpose in itertools.product([True, False], repeat=2)
        ]
        return stored, taus, linalg.householder_product(stored, taus[..., :-1]), products

    assert_agrees(fn, normal(shape, dtype), normal((*shape[:-1], 2), dtype, 1), roundings=30)


@matrices
def test_lu_has_lapacks_pivots(shape, dtype):
    assert_agrees(linalg.lu, normal(shape, dtype), roundings=30)


@pytest.mark.parametrize("n", [3, 6])
def test_lu_goes_on_past_a_zero_pivot_and_takes_the_first_of_equal_ones(n):
    a = np.stack([normal((n, n)), np.zeros((n, n)), np.ones((n, n)), 2 * np.eye(n) - np.tri(n)])
    a[0, :, 1] = 0
    assert_agrees(linalg.lu, a, roundings=30, has_lanes=True)


@pytest.mark.parametrize("n", [3, 8])
def test_each_lane_has_its_own_pivots_and_its_own_nans(n):
    a = normal((21, n, n)) + 8 * np.eye(n)[normal((21, n), seed=1).argsort()]
    a[0, 0, 0] = a[1, 2, 1] = np.nan

    def fn(a, b):  # How far a NaN spreads depends on the build of LAPACK.
        x = jnp.linalg.solve(a, b)
        return jnp.where(jnp.isnan(x).any(), np.nan, x)

    assert_agrees(fn, a, normal((21, n)), roundings=300, has_lanes=True)


@pytest.mark.parametrize("size", [4, 40])
def test_pivots_become_a_permutation(size):
    pivots = np.array([[3, 1, 3], [0, 0, 2]], "i4")
    assert_agrees(lambda p: linalg.lu_pivots_to_permutation(p, size), pivots)


@pytest.mark.parametrize(("n", "dtype"), [(0, "f4"), (3, "f4"), (2, "c16"), (7, "c16")])
def test_cholesky_reads_one_triangle_and_fails_with_nans(n, dtype):
    root = normal((3, n, 2 * n), dtype)
    a = np.where(np.tri(n, dtype=bool), root @ root.conj().mT, 99)
    a[1, -1:, -1:], a[2, :1, :1] = -1, 0
    assert_agrees(partial(linalg.cholesky, symmetrize_input=False), a, roundings=30)


@pytest.mark.parametrize(
    ("batch", "n", "count", "dtype"),
    [((), 3, 2, "c16"), ((2,), 7, 5, "f4"), ((), 20, 1, "f8"), ((), 2, 0, "f4")],
)
def test_a_triangular_solve_reads_one_triangle(batch, n, count, dtype):
    def fn(a, b):
        found = []
        for i, (left, lower, transpose) in enumerate(itertools.product([True, False], repeat=3)):
            is_unit = i % 3 == 0
            is_read = np.tri(n, k=-is_unit, dtype=bool)
            solve = partial(linalg.triangular_solve, left_side=left, lower=lower)
            triangle = jnp.where(is_read if lower else is_read.T, a, np.nan)
            flags = {"transpose_a": transpose, "conjugate_a": i < 5, "unit_diagonal": is_unit}
            found.append(solve(triangle, b if left else b.mT, **flags))
        return found

    a = normal((*batch, n, n), dtype) / n + 2 * np.eye(n, dtype=dtype)
    assert_agrees(fn, a, normal((*batch, n, count), dtype, 1), roundings=30)


@pytest.mark.parametrize(("n", "dtype"), [(1, "f8"), (4, "c16"), (40, "f8")])
def test_a_tridiagonal_solve_pivots_and_fails_with_nans(n, dtype):
    below, diagonal, above = normal((3, 3, n), dtype)
    diagonal[1, 0] = diagonal[2, 0] = below[2, 1:2] = 0
    b = normal((3, n, 2), dtype, 1)
    assert_agrees(linalg.tridiagonal_solve, below, diagonal, above, b, roundings=1000)


@pytest.mark.parametrize(("batch", "is_partitionable"), [((2, 1), True), ((2,), False)])
def test_keys_and_random_bits_are_exactly_jaxs(batch, is_partitionable):
    def fn(seed):
        key = jax.random.fold_in(jax.random.key(seed), seed.astype("u4"))
        keys = [key, jax.random.key(seed.astype("i4")), jax.random.split(key, (3, 1))]
        draws = [((), "u4"), ((5,), "u1"), ((3,), "u2"), ((5, 7), "u4"), ((3,), "u8"), ((0,), "u4")]
        return (
            [jax.random.key_data(x) for x in keys],
            [jax.random.bits(jax.random.clone(key), *draw) for draw in draws],
            # These two take several streams of bits at once, where JAX has those.
            [jax.random.randint(key, (2,), -5, 10**6, dtype) for dtype in ("i4", "i8")],
        )

    for _ in batch:
        fn = jax.vmap(fn)
    with jax.threefry_partitionable(is_partitionable):
        assert_agrees(fn, -abs(any_bits(batch, "i8")))


def test_one_key_takes_many_messages_and_many_keys_take_one():
    def fn(data):
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(1), data)
        return jax.random.key_data(jax.vmap(jax.random.fold_in, (0, None))(keys, 7))

    assert_agrees(fn, any_bits((3,), "u4"))


def assert_draws_agree(sampler, parameters, **options):
    def fn(seed, parameters):
        return sampler(jax.random.key(seed), parameters)

    assert_agrees(fn, np.arange(200), np.tile(parameters, (200, 1)), has_lanes=True, **options)


@pytest.mark.parametrize("sampler", [jax.random.gamma, jax.random.loggamma])
def test_gamma_draws_are_jaxs(sampler):
    shapes = np.array([0, 0.1, 0.9, 1, 1.5, 20, -0.5, -3, np.inf, np.nan])
    assert_draws_agree(sampler, shapes, roundings=30)


def test_poisson_draws_are_jaxs():
    if "random_poisson" not in str(jax.make_jaxpr(jax.random.poisson)(jax.random.key(0), 1.0)):
        pytest.skip("this JAX has no such primitive")
    assert_draws_agree(jax.random.poisson, np.array([0, 0.3, 9.9, 10, 500, -1, np.nan], "f4"))


def with_ties(shape, dtype, seed=0):
    choices = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1, -1, 2.5, -2.5]
    return np.random.default_rng(seed).choice(choices, shape).astype(dtype)


@pytest.mark.parametrize(("shape", "axis"), [((1,), 0), ((3, 2), 0), ((2, 0), 1)])
def test_a_sort_is_stable_and_orders_zeros_and_nans_as_xla_does(shape, axis):
    def fn(x, y, n):
        several = lax.sort((n > 0, lax.complex(y, x), n), axis, num_keys=2)
        return lax.sort((x, n), axis), several, lax.sort(n.astype("u4"), axis)

    assert_agrees(fn, with_ties(shape, "f4"), with_ties(shape, "f4", 1), any_bits(shape, "i4"))


def test_each_lane_sorts_its_own_long_array():
    x = np.where(normal((3, 101)) > 1, with_ties((3, 101), "f8"), normal((3, 101), seed=1).round(1))
    assert_agrees(jnp.argsort, x, has_lanes=True)


@pytest.mark.parametrize(("shape", "k"), [((6,), 6), ((17, 2), 12), ((3,), 0)], ids=str)
def test_top_k_gives_the_first_of_equal_elements(shape, k):
    def fn(*xs):
        return [lax.top_k(x, k, axis=0) for x in xs]

    assert_agrees(fn, with_ties(shape, "f4"), with_ties(shape, "f8"), any_bits(shape, "i1") // 64)


@pytest.mark.parametrize("dtype", ["f8", "i4"])
def test_windows_take_strides_padding_and_dilation(dtype):
    def fn(x):
        least, most = (-np.inf, np.inf) if dtype == "f8" else np.array([-(2**31), 2**31 - 1], dtype)
        return [
            lax.reduce_window(x, 0 * x.dtype.type(), lax.add, (2, 3), (1, 2), "SAME"),
            lax.reduce_window(x, least, lax.max, (2, 2), (2, 1), ((1, 0), (-1, 2)), (1, 2), (2, 1)),
            lax.reduce_window(x, most, lax.min, (1, 4), (1, 1), "VALID"),
            lax.reduce_window(x, most, lax.min, (6, 1), (1, 1), "VALID"),
        ]

    assert_agrees(fn, (100 * normal((5, 8))).astype(dtype), roundings=4)


def test_convolutions_take_layouts_groups_and_dilation():
    def fn(x, weights, z):
        layouts = "NHWC", "HWIO", "WCNH"
        options = (2, 1), ((1, 1), (0, 2)), (1, 2), (2, 1), layouts
        grouped = lax.conv_general_dilated(x, weights, *options, feature_group_count=2)
        return grouped, jnp.convolve(z, z[:3])

    args = normal((2, 4, 2, 4)), normal((2, 2, 2, 4), seed=1), normal((6,), "c8")
    assert_agrees(fn, *args, roundings=10)


@pytest.mark.parametrize(("wide", "narrow"), [("f8", "u4"), ("i4", "i1"), ("u8", "f4")])
def test_bits_move_between_types_of_unequal_sizes(wide, narrow):
    def fn(x):
        pieces = lax.bitcast_convert_type(x, narrow)
        return pieces, lax.bitcast_convert_type(pieces[..., ::-1], wide)

    assert_agrees(fn, any_bits((3,), wide))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_reduced_precision_rounds_to_even_and_overflows(dtype):
    def fn(x):
        return [lax.reduce_precision(x, *bits) for bits in [(5, 10), (8, 7), (2, 1), (11, 52)]]

    halves = np.arange(-80, 80, dtype=dtype) / 16
    x = [any_bits((200,), dtype), with_ties((30,), dtype), halves, normal((50,), dtype) ** 15]
    assert_agrees(fn, np.concatenate(x))


@pytest.mark.parametrize("dtype", ["i1", "u4", "i8", "u8"])
def test_the_upper_half_of_a_product_is_exact(dtype):
    ends = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1], dtype)
    x = np.concatenate([ends, any_bits((20,), dtype)])
    assert_agrees(lax.mulhi, *np.meshgrid(x, x))


def test_tiles_and_running_sums_of_exponentials():
    def fn(x):
        sums = lax.cumlogsumexp(x, 0), lax.cumlogsumexp(x, 1, reverse=True)
        return jnp.tile(x, (2, 3)), jnp.tile(x, (0, 1)), sums

    x = 500 * normal((4, 3))
    x[0, :2], x[1, 0], x[2, 1], x[3, 2] = -np.inf, -np.inf, np.inf, np.nan
    assert_agrees(fn, x, roundings=4)


def test_rewrites_need_neither_x64_nor_implicit_promotion():
    def fn(a, seed):
        keys = jax.random.split(jax.random.key(seed))
        factors = linalg.lu(a), linalg.qr(a), linalg.cholesky(a @ a.conj().T)
        return factors, lax.sort(a), jax.random.bits(keys[1], (2,))

    with (
        jax.enable_x64(False),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        assert_agrees(fn, normal((2, 3), "c8"), np.int32(-3), roundings=30)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (partial(linalg.qr, pivoting=True), "QR with pivoting"),
        (lambda a: jax.random.bits(jax.random.key(a[0, 0].astype(int), impl="rbg")), "rbg"),
    ],
)
def test_what_a_rewrite_does_not_cover_is_refused_with_the_reason(fn, reason):
    with pytest.raises(GraphError, match=reason):
        in_kernel(fn, normal((3, 3)))
