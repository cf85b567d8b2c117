import functools
import itertools

import jax
import numpy as np
import pytest
from mpmath import mp
from scipy import special

from jaxplan.control.native.ir.values import like
from jaxplan.control.native.maths import REAL, hypot
from tests.support.floats import (
    any_floats,
    assert_same,
    assert_within,
    flushing_subnormals,
    ulps,
    wider,
)
from tests.support.scalars import elementwise

FUNCTIONS = {**REAL, "hypot": hypot}
BINARY = {"pow", "atan2", "rem", "nextafter", "hypot"}
EXACT = {"rem": np.fmod, "nextafter": np.nextafter}
COUNT = 20_000
SLOW_COUNT = 150
"""Of each kind of point, where the reference is mpmath."""
LONG = np.longdouble

both_precisions = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def by_mpmath(fast, exact):
    """SciPy is precise enough to judge float32. Only mpmath is for float64."""

    def one(x):
        value = exact(mp.mpf(float(x)))
        mantissa, exponent = mp.frexp(value)
        return np.ldexp(LONG(float(mantissa)) + float(mantissa - float(mantissa)), exponent)

    def reference(x):
        if x.dtype == np.float64:
            return fast(x)
        with mp.workprec(140):
            return np.array([one(v) for v in x])

    reference.is_slow = True
    return reference


def mp_trigamma(x):
    return mp.zeta(2, x) if x > 0 else (mp.pi / mp.sinpi(x)) ** 2 - mp.psi(1, 1 - x)


def scipy_trigamma(x):
    mirrored = (np.pi / np.sin(np.pi * (x - np.rint(x)))) ** 2 - special.zeta(2, 1 + abs(x))
    return np.where(x > 0, special.zeta(2, abs(x)), mirrored)


# By name: the reference, the interval where it does most, the largest |x|, and the bound in ulps.
CASES = {
    "exp": (np.exp, (-3, 3), np.inf, 1.5),
    "exp2": (np.exp2, (-3, 3), np.inf, 1.5),
    "expm1": (np.expm1, (-2, 2), np.inf, 2.5),
    "logistic": (lambda x: 1 / (1 + np.exp(-x)), (-20, 20), np.inf, 3),
    "sinh": (np.sinh, (-3, 3), np.inf, 3),
    "cosh": (np.cosh, (-3, 3), np.inf, 2),
    "tanh": (np.tanh, (-2, 2), np.inf, 3),
    "log": (np.log, (0.3, 3), np.inf, 2),
    "log2": (np.log2, (0.3, 3), np.inf, 2.5),
    "log1p": (np.log1p, (-1, 2), np.inf, 2.5),
    "asinh": (np.arcsinh, (-3, 3), np.inf, 3),
    "acosh": (np.arccosh, (1, 3), np.inf, 3.5),
    "atanh": (np.arctanh, (-1, 1), 1, 3),
    "rsqrt": (lambda x: 1 / np.sqrt(x), (1, 4), np.inf, 1.5),
    "cbrt": (np.cbrt, (1, 8), np.inf, 1),
    "sin": (np.sin, (-10, 10), np.inf, 2.5),
    "cos": (np.cos, (-10, 10), np.inf, 2.5),
    "tan": (np.tan, (-10, 10), np.inf, 4),
    "asin": (np.arcsin, (-1, 1), 1, 2.5),
    "acos": (np.arccos, (-1, 1), 1, 2),
    "atan": (np.arctan, (-3, 3), np.inf, 2.5),
    "one_minus_square": (lambda x: (1 - x) * (1 + x), (-2, 2), np.inf, 0.51),
    "erf": (by_mpmath(special.erf, mp.erf), (-6, 6), 1e3, 2),
    "erfc": (by_mpmath(special.erfc, mp.erfc), (-3, 28), 1e3, 3.5),
    "erf_inv": (by_mpmath(special.erfinv, mp.erfinv), (-1, 1), 1, 3.5),
    "lgamma": (by_mpmath(special.gammaln, lambda x: mp.loggamma(x).real), (-5, 9), np.inf, 4),
    "digamma": (by_mpmath(special.digamma, mp.digamma), (-5, 9), np.inf, 4),
    "trigamma": (by_mpmath(scipy_trigamma, mp_trigamma), (-5, 9), np.inf, 4),
}


@functools.cache
def kernel(name, dtype, width=8):
    return elementwise(FUNCTIONS[name], *[dtype] * (1 + (name in BINARY)), width=width)


@functools.cache
def power_kernel(y, dtype):
    return elementwise(lambda x: REAL["pow"](x, like(y, x)), dtype)


def points(name, dtype, count, seed=0):
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    _, core, largest, _ = CASES[name]
    signs = rng.choice([-1, 1], count)
    small = signs * 2 ** rng.uniform(-info.nmant - 2, 0, count)
    ends = np.array([info.max, info.tiny, info.smallest_subnormal], np.float64)
    landmarks = [-1, 1, 2, 1.4616321449683623, *np.log(ends), *np.log2(ends)]
    kinds = [
        any_floats(rng, dtype, count),
        rng.uniform(*core, 2 * count),
        signs * 2 ** rng.uniform(-12, 11, count),
        rng.choice([-1, 1], count) * (1 - abs(small)),
        rng.choice(landmarks, count) * (1 + small / 16),
        ends,
        -ends,
    ]
    if name in ("sin", "cos", "tan"):
        kinds += [signs * 2 ** rng.uniform(10, 60, count), nearest_multiples_of_half_pi(dtype)]
    x = np.concatenate(kinds).astype(dtype)
    x = x[abs(x) < largest]
    return x[(x > 0) | (x != np.rint(x))] if "gamma" in name else x


@functools.cache
def nearest_multiples_of_half_pi(dtype):
    """For each exponent, the float that a continued fraction puts nearest to such a multiple."""
    info, found = np.finfo(dtype), []
    with mp.workprec(1400):
        scaled = int(mp.ldexp(2 / mp.pi, 1300))
    for exponent in range(-info.nmant, info.maxexp - info.nmant):
        bottom = 1 << (1300 - exponent)
        top, previous, current = scaled % bottom, 0, 1
        while (following := previous + bottom // top * current) < 2 << info.nmant:
            top, bottom, previous, current = bottom % top, top, current, following
        found.append(np.ldexp(float(current), exponent))
    return np.concatenate([found, np.arange(1, 2000) * (np.pi / 2)])


def unary_errors(name, x):
    reference, floor = CASES[name][0], 0
    if name in ("lgamma", "digamma"):  # The reflection formulas subtract.
        mirror = {"lgamma": special.gammaln, "digamma": special.digamma}[name]
        floor = np.where(x < 0, np.maximum(2, mirror(1 + abs(x.astype(np.float64)))), 0)
    return ulps(kernel(name, x.dtype.type)(x), reference(wider(x)), floor)


def power_operands(dtype, count, seed=0):
    """Pairs whose powers spread over the whole range, and a little beyond."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    near_one = 1 + rng.choice([-1, 1], count) * 2 ** rng.uniform(-info.nmant, -1, count)
    x = np.concatenate([abs(any_floats(rng, dtype, count)), rng.uniform(0.5, 2, count), near_one])
    x = x.astype(dtype)
    y = rng.uniform(info.minexp - info.nmant - 3, info.maxexp + 3, len(x)) / np.log2(x)
    x = np.concatenate([x, rng.uniform(0, 10, count), rng.uniform(-10, 0, count)])
    y = np.concatenate([y, rng.uniform(-5, 5, count), rng.integers(-40, 40, count)])
    return x.astype(dtype), y.astype(dtype)


def pairs(dtype, count, seed=0):
    """Of unrelated sizes, of like sizes anywhere in the range, and near 1."""
    rng = np.random.default_rng(seed)
    x, y, z = (any_floats(rng, dtype, count) for _ in range(3))
    first = np.concatenate([x, z * rng.uniform(-1, 1, count), rng.normal(size=count)])
    return first.astype(dtype), np.concatenate([y, z, rng.normal(size=count)]).astype(dtype)


def operands(name, dtype, count):
    if name in BINARY:
        return (power_operands if name == "pow" else pairs)(dtype, count)
    return (points(name, dtype, count),)


def edges(dtype):
    sizes = np.array([0, 0.5, 1, 2, 3, 2.5, 2.0**60, np.inf, np.nan], dtype)
    return np.concatenate([sizes, -sizes])


@both_precisions
@pytest.mark.parametrize("name", CASES)
def test_a_function_keeps_to_its_bound_over_its_whole_range(name, dtype):
    reference, _, _, bound = CASES[name]
    is_slow = hasattr(reference, "is_slow") and dtype == np.float64
    x = points(name, dtype, SLOW_COUNT if is_slow else COUNT)
    assert_within(unary_errors(name, x), bound, x)


@both_precisions
@pytest.mark.parametrize(
    ("name", "reference", "bound"),
    [("pow", np.power, 1.5), ("atan2", np.arctan2, 2.5), ("hypot", np.hypot, 1.5)],
)
def test_a_function_of_two_numbers_keeps_to_its_bound(name, reference, bound, dtype):
    x, y = operands(name, dtype, COUNT)
    assert_within(ulps(kernel(name, dtype)(x, y), reference(wider(x), wider(y))), bound, x, y)


KNOWN_EXPONENTS = [0, 1, 2, 3, 4, -1, -2, -3, 0.5, -0.5, 1.5, -1.5, -0.2, -1 / 3, 5 / 6, 2.4, 7, -8]


@both_precisions
@pytest.mark.parametrize("y", KNOWN_EXPONENTS)
def test_a_known_exponent_keeps_the_accuracy_and_the_special_cases(y, dtype):
    x = np.concatenate([points("log", dtype, COUNT // 10), edges(dtype)])
    got, exact = power_kernel(y, dtype)(x), np.power(wider(x), wider(np.full_like(x, y)))
    assert_within(ulps(got, exact), 3, x)
    assert (np.signbit(got) == np.signbit(exact))[~np.isnan(exact)].all()


@both_precisions
@pytest.mark.parametrize("name", EXACT)
def test_remainders_and_neighbours_are_exact(name, dtype):
    x, y = pairs(dtype, COUNT)
    multiples = y * np.random.default_rng(1).integers(1, 1000, len(y)).astype(dtype)
    x, y = np.concatenate([x, multiples]), np.concatenate([y, y])
    assert_same(kernel(name, dtype)(x, y), EXACT[name](x, y), x, y)


def from_jax(name, *args):
    others = {
        "hypot": jax.numpy.hypot,
        "log2": jax.numpy.log2,
        "one_minus_square": lambda x: (1 - x) * (1 + x),
        "trigamma": lambda x: jax.lax.polygamma(np.ones_like(x), x),
    }
    expected = np.array((others.get(name) or getattr(jax.lax, name))(*args))
    if name == "lgamma":  # In float32, JAX 0.10 misses this root by 5e-7.
        return np.where(args[0] == 1, 0, expected)
    # These are the limits, which JAX 0.12 gives. JAX 0.10 has NaN for them.
    if name == "digamma":
        return np.where(args[0] == 0, -1 / args[0], expected)
    return np.where(args[0] == np.inf, 0, expected) if name == "trigamma" else expected


@both_precisions
@pytest.mark.parametrize("name", FUNCTIONS)
def test_zeros_infinities_poles_and_nans_are_as_in_jax(name, dtype, x64):
    grid = itertools.product(edges(dtype), repeat=1 + (name in BINARY))
    args = np.array(list(grid)).T.copy()
    got, expected = kernel(name, dtype)(*args), from_jax(name, *args)
    is_ordinary = np.isfinite(got) & (got != 0) & np.isclose(got, expected, rtol=1e-5, atol=0)
    assert_same(np.where(is_ordinary, expected, got), expected, *args)


@both_precisions
def test_results_that_a_float_holds_are_exact(dtype):
    info = np.finfo(dtype)
    for name, x in {"exp": 0, "cos": 0, "cosh": 0, "erfc": 0, "erf": np.inf, "tanh": 30}.items():
        assert kernel(name, dtype)([x]) == 1, name
    for name, x in [("log", 1), ("acos", 1), ("acosh", 1), ("lgamma", 1), ("lgamma", 2)]:
        assert kernel(name, dtype)([x]) == 0, name
    n = np.arange(info.minexp - info.nmant, info.maxexp)
    assert_same(kernel("exp2", dtype)(n), np.ldexp(1.0, n), n)
    assert_same(kernel("log2", dtype)(np.ldexp(1.0, n)), n, n)
    roots = np.arange(1.0, 2 ** (info.nmant // 3))
    assert_same(kernel("cbrt", dtype)(roots**3), roots, roots)
    assert kernel("hypot", dtype)([3], [4]) == 5


@both_precisions
def test_whole_powers_and_first_powers_are_exact(dtype):
    power, limit = kernel("pow", dtype), 2 << np.finfo(dtype).nmant
    cases = [(x, y, x**y) for x in range(-300, 3000) for y in range(40) if abs(x) ** y < limit]
    x, y, expected = np.array(cases, dtype).T.copy()
    assert_same(power(x, y), expected, x, y)
    x = points("log", dtype, COUNT)
    assert_same(power(x, np.ones_like(x)), x, x)


@both_precisions
@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "erf", "logistic"])
def test_a_bounded_function_never_passes_one(name, dtype):
    x = np.concatenate([points(name, dtype, COUNT), np.linspace(0, 40, COUNT, dtype=dtype)])
    assert abs(kernel(name, dtype)(x)).max() <= 1


@both_precisions
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_width_of_a_vector_changes_no_bit(name, dtype):
    args = [np.concatenate([x, edges(dtype)]) for x in operands(name, dtype, 500)]
    assert_same(kernel(name, dtype, 1)(*args), kernel(name, dtype)(*args), *args)


@both_precisions
@pytest.mark.parametrize("name", FUNCTIONS)
def test_flushing_subnormals_spoils_no_normal_result(name, dtype):
    args, run, tiny = operands(name, dtype, COUNT), kernel(name, dtype), np.finfo(dtype).tiny
    kept = run(*args)
    with flushing_subnormals():
        flushed = run(*args)
    is_normal = np.all([abs(x) > tiny for x in (*args, kept)], axis=0)
    assert_within(np.where(is_normal, ulps(flushed, kept), 0), 0 if name in EXACT else 1, *args)
