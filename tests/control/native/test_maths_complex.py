import functools
import itertools

import jax
import numpy as np
import pytest

from jaxplan.control.native.ir.pairs import Complex, parts
from jaxplan.control.native.maths import COMPLEX
from tests.support.floats import any_floats, assert_within, flushing_subnormals, wider
from tests.support.scalars import elementwise

BINARY = {"div", "pow"}
COUNT = 2000

both_precisions = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def joined(real, imag=0):
    """Unlike `real + 1j * imag`, this keeps infinities and the signs of zeros."""
    z = np.empty(len(real), np.result_type(real, np.complex64))
    z.real, z.imag = real, imag
    return z


def exp2(z):
    ln2 = np.log(z.real.dtype.type(2))
    return np.exp(joined(z.real * ln2, z.imag * ln2))


def expm1(z):
    near = np.expm1(z.real) * np.cos(z.imag) - 2 * np.sin(z.imag / 2) ** 2
    return joined(np.where(z.real < 1, near, np.exp(z).real - 1), np.exp(z).imag)


def log1p(z):
    near = np.log1p(z.real * (2 + z.real) + z.imag**2) / 2
    return joined(np.where(abs(z) < 0.5, near, np.log(1 + z).real), np.arctan2(z.imag, 1 + z.real))


def logistic(z):
    far = np.where(z.real > 0, 1 / (1 + np.exp(-z)), np.exp(z) / (1 + np.exp(z)))
    return np.where(abs(z.real) < 1, (1 + np.tanh(z / 2)) / 2, far)


# By name: the reference, and the bound in ulps of the result's modulus.
CASES = {
    "div": (np.divide, 3),
    "abs": (abs, 1.5),
    "sign": (lambda z: z / abs(z), 2.5),
    "sqrt": (np.sqrt, 2),
    "rsqrt": (lambda z: 1 / np.sqrt(z), 3.5),
    "one_minus_square": (lambda z: (1 - z) * (1 + z), 3),
    "exp": (np.exp, 3),
    "exp2": (exp2, 3),
    "expm1": (expm1, 4),
    "logistic": (logistic, 5),
    "log": (np.log, 2.5),
    "log2": (np.log2, 3),
    "log1p": (log1p, 3.5),
    "pow": (np.power, 4),
    "sin": (np.sin, 3.5),
    "cos": (np.cos, 3.5),
    "tan": (np.tan, 5),
    "sinh": (np.sinh, 3.5),
    "cosh": (np.cosh, 3.5),
    "tanh": (np.tanh, 5),
    "asin": (np.arcsin, 4),
    "acos": (np.arccos, 4),
    "atan": (np.arctan, 3),
    "asinh": (np.arcsinh, 4),
    "acosh": (np.arccosh, 4),
    "atanh": (np.arctanh, 3),
}


@functools.cache
def kernel(name, dtype):
    def of_parts(*values):
        return parts(COMPLEX[name](*map(Complex, values[::2], values[1::2])))

    run = elementwise(of_parts, *[dtype] * (4 if name in BINARY else 2))
    return lambda *numbers: joined(*run(*(x for z in numbers for x in (z.real, z.imag))))


def points(rng, dtype, count):
    """Of any size and direction, near the unit circle, and near 0 and the branch points."""

    def sizes(low, high):
        return rng.choice([-1, 1], count) * 2 ** rng.uniform(low, high, count)

    turns = np.exp(1j * rng.uniform(-np.pi, np.pi, count))
    kinds = [
        joined(*rng.uniform(-3, 3, (2, count))),
        joined(any_floats(rng, dtype, count), any_floats(rng, dtype, count)),
        any_floats(rng, dtype, count) * turns,
        joined(sizes(-12, 11), sizes(-12, 11)),
        turns * (1 + sizes(-55, 0)),
        rng.choice([0, 1, -1, 1j, -1j], count) + joined(sizes(-55, 0), sizes(-55, 0)),
    ]
    return np.concatenate(kinds).astype(np.result_type(dtype, np.complex64))


def operands(name, dtype, count):
    rng = np.random.default_rng(0)
    return [points(rng, dtype, count) for _ in range(1 + (name in BINARY))]


def ulps(got, exact):
    """A part that overflows in both has no error."""
    info, rounded = np.finfo(got.dtype), exact.astype(got.dtype)
    gaps = [
        np.where(np.isinf(part(got)) & (part(got) == part(rounded)), 0, part(got) - part(exact))
        for part in (np.real, np.imag)
    ]
    exponent = np.frexp(np.maximum(abs(exact), info.tiny))[1]
    error = np.ldexp(np.hypot(*gaps), info.nmant + 1 - exponent)
    return np.where(np.isnan(error), np.inf, error)


def errors(name, args):
    wide = [joined(wider(z.real), wider(z.imag)) for z in args]
    exact, dtype = CASES[name][0](*wide) + 0j, args[0].real.dtype.type
    found, is_judged = ulps(kernel(name, dtype)(*args), exact), np.isfinite(exact)
    # These two round the argument of an exponential, which magnifies that error by its size.
    if name in ("exp2", "pow"):
        size = abs(wide[0].imag if name == "exp2" else wide[1] * np.log(wide[0]))
        found, is_judged = found / (1 + size), is_judged & (size < 2**18)
    if name in ("pow", "one_minus_square"):  # A product that overflows may have a NaN part.
        is_judged &= abs(exact) < np.finfo(dtype).max
    return np.where(is_judged, found, 0)


@both_precisions
@pytest.mark.parametrize("name", COMPLEX)
def test_a_function_keeps_to_its_bound_over_the_whole_plane(name, dtype):
    args = operands(name, dtype, COUNT)
    assert_within(errors(name, args), CASES[name][1], *args)


@both_precisions
@pytest.mark.parametrize("name", COMPLEX)
def test_flushing_subnormals_spoils_no_result_that_is_clear_of_them(name, dtype):
    args, run, info = operands(name, dtype, COUNT), kernel(name, dtype), np.finfo(dtype)
    kept = run(*args)
    with flushing_subnormals():
        flushed = run(*args)
    is_clear = np.all([abs(x) > info.tiny for z in args for x in (z.real, z.imag)], axis=0)
    is_clear &= np.isfinite(kept) & (abs(kept) > 4 * info.tiny / info.eps)
    if name == "pow":  # A large exponent can magnify an angle that is itself subnormal.
        is_clear &= abs(args[1]) < info.eps / info.tiny
    assert_within(np.where(is_clear, ulps(flushed, kept), 0), 1, *args)


def grid(name, sizes):
    edges = [sign * x for x in sizes for sign in (1, -1)]
    columns = np.array(list(itertools.product(edges, repeat=4 if name in BINARY else 2))).T
    return [joined(*pair) for pair in zip(columns[::2], columns[1::2], strict=True)]


def from_jax(name, *args):
    others = {"log2": jax.numpy.log2, "one_minus_square": CASES["one_minus_square"][0]}
    return np.array((others.get(name) or getattr(jax.lax, name))(*args)).astype(complex)


def is_close(got, expected):
    return np.isclose(got, expected, rtol=1e-12, atol=1e-14, equal_nan=True)


@pytest.mark.parametrize("name", COMPLEX)
def test_poles_branch_cuts_and_the_signs_of_zeros_are_as_in_jax(name, x64):
    args = grid(name, [0.0, 1.0, 2.5])
    got, expected = kernel(name, np.float64)(*args), from_jax(name, *args)
    for a, b in ((got.real, expected.real), (got.imag, expected.imag)):
        is_flipped = (a == 0) & (b == 0) & (np.signbit(a) != np.signbit(b))
        if name == "exp2":  # Versions of JAX differ in these signs.
            is_flipped = False
        wrong = ~is_close(a, b) | is_flipped
        assert not wrong.any(), [z[wrong][:5] for z in (*args, got, expected)]


@pytest.mark.parametrize("name", COMPLEX)
def test_infinities_and_nans_are_as_in_jax_or_in_c(name, x64):
    args = grid(name, [0.0, 1.0, 2.5, np.inf, np.nan])
    got = kernel(name, np.float64)(*args)
    answers = [from_jax(name, *args), CASES[name][0](*args) + 0j]
    if name == "sinh":  # C leaves the sign of some infinities open, and this function is odd.
        answers.append(np.where(np.isfinite(args[0].imag), answers[1], -answers[1]))
    for part in (np.real, np.imag):
        wrong = ~np.any([is_close(part(got), part(z)) for z in answers], axis=0)
        assert not wrong.any(), [z[wrong][:5] for z in (*args, got, *answers)]
