"""Derive the polynomials and constants of the native kernels' maths, and write them as literals.

    python experiments/coefficients.py

Each polynomial is the shortest that meets its tolerance. It is a minimax fit, by Lawson's
reweighted least squares on Chebyshev nodes. Its coefficients are rounded from the lowest up, and
the higher ones make up for each rounding (Babai's nearest-plane method).
"""

import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mpmath import mp

TARGET = Path(__file__).parents[1] / "jaxplan/control/native/maths/coefficients.py"
PRECISIONS = {"F32": 24, "F64": 53}
WORKING_BITS = 400
"""The normal equations of a fit in powers of x lose most of these."""
NODES = 160
REWEIGHTINGS = 12

Real = Any
"""A number of mpmath's, or one that it accepts."""


class Fit(NamedTuple):
    """A polynomial P(v) for v from `low` to `high`, such that a result is `known + factor * P`."""

    name: str
    meaning: str
    low: Real
    high: Real
    terms: Callable[[Real], tuple[Real, Real, Real]]
    """From v, to the exact result, `known` and `factor`."""
    tolerance: float
    """The result's relative error, in units of one rounding's: 2**-24 or 2**-53."""


def rounded(x: Real, bits: int, direction: str = "n") -> Real:
    return mp.fadd(x, 0, prec=bits, rounding=direction)


def odd(fn: Callable[[Real], Real]) -> Callable[[Real], tuple[Real, Real, Real]]:
    """The terms of fn(x) = x + x**3 P(x**2)."""
    return lambda z: (fn(mp.sqrt(z)), mp.sqrt(z), z * mp.sqrt(z))


def exponentials(bits: int) -> Iterator[Fit]:
    half = mp.ln2 / 2 * 1.001
    ln2, two_over_ln2 = rounded(mp.ln2, bits), 2 / mp.ln2
    ratio = (3 - 2 * mp.sqrt(2)) ** 2 * 1.001  # The largest s², for s = (m - 1) / (m + 1).

    def log2(z: Real) -> Real:
        return two_over_ln2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z)

    yield Fit("EXP", "exp(r) = 1 + r + r² P(r)", -half, half, lambda r: (mp.expm1(r), r, r**2), 0.4)
    yield Fit(
        "EXP2",
        "2**r = 1 + r LN2[0] + r² P(r)",
        -0.506,
        0.506,
        lambda r: (2**r, 1 + r * ln2, r**2),
        0.1,
    )
    yield Fit("TANH", "tanh(r) = r + r³ P(r²)", 0, (half / 2) ** 2, odd(mp.tanh), 0.3)
    if bits == 24:
        low, high = mp.sqrt(0.5) - 1, mp.sqrt(2) - 1
        meaning = "log(1 + f) = f + f² P(f)"
        yield Fit("LOG", meaning, low, high, lambda f: (mp.log1p(f), f, f**2), 0.6)
    else:
        meaning = "2 atanh(s) = 2 s + s³ P(s²)"
        yield Fit("LOG", meaning, 0, ratio, lambda z: (log2(z) * mp.ln2, 2, z), 0.3)
    yield Fit("LOG2", "2 atanh(s) / log(2) = s P(s²)", 0, ratio, lambda z: (log2(z), 0, 1), 0.5)
    # A power multiplies this one's error by up to the logarithm of the largest float.
    yield Fit(
        "LOG2_LONG",
        "2 atanh(s) / log(2) = 2 s / log(2) + s³ P(s²)",
        0,
        ratio,
        lambda z: (log2(z), two_over_ln2, z),
        0.4 / (88 if bits == 24 else 709),
    )


def trigonometry(bits: int) -> Iterator[Fit]:
    reach = (mp.pi / 4 * (1.02 if bits == 24 else 1.001)) ** 2  # The quadrant's number is inexact.
    yield Fit("SIN", "sin(r) = r + r³ P(r²)", 0, reach, odd(mp.sin), 0.3)
    yield Fit("COS", "cos(r) = 1 + r² P(r²)", 0, reach, lambda z: (mp.cos(mp.sqrt(z)), 1, z), 0.8)
    yield Fit("ASIN", "asin(x) = x + x³ P(x²)", 0, 0.25, odd(mp.asin), 0.3)
    yield Fit("ATAN", "atan(x) = x + x³ P(x²)", 0, 1, odd(mp.atan), 0.4)


def error_functions(bits: int) -> Iterator[Fit]:
    single = bits == 24
    middle, tail = (2.5, 3) if single else (3, 4.25)

    def far_erf(v: Real) -> tuple[Real, Real, Real]:
        # To first order, an error e in the exponent is one of e log(2) erfc(x) in the result.
        slope = mp.ln2 * mp.erfc(v + 1)
        return 1, 1 - slope * mp.log(mp.erfc(v + 1), 2), slope

    def erfc(t: Real) -> tuple[Real, Real, Real]:
        x = 2 * (1 + t) / (1 - t)
        return (1 + 2 * x) * mp.exp(x**2) * mp.erfc(x), 1, x / (x + 2)

    def inverse(w: Real) -> Real:
        x = mp.sqrt(-mp.expm1(-w))
        return mp.erfinv(x) / x

    yield Fit(
        "ERF", "erf(x) = x + x P(x²)", 0, 1, lambda z: (mp.erf(mp.sqrt(z)) / mp.sqrt(z), 1, 1), 0.5
    )
    yield Fit("ERF_FAR", "erf(x) = 1 - 2**P(x - 1)", 0, 3 if single else 5, far_erf, 0.3)
    meaning = "(1 + 2 x) exp(x²) erfc(x) = 1 + P((x - 2) / (x + 2)) x / (x + 2)"
    yield Fit("ERFC", meaning, -1, 0.68 if single else 0.87, erfc, 0.4)
    yield Fit(
        "ERF_INV",
        f"erf_inv(x) / x = √π / 2 + w P(w - {middle}), for w = -log(1 - x²)",
        -middle,
        middle,
        lambda v: (inverse(v + middle), rounded(mp.sqrt(mp.pi) / 2, bits), v + middle),
        0.5,
    )
    yield Fit(
        "ERF_INV_FAR",
        f"erf_inv(x) / x = √w + P(√w - {tail})",
        mp.sqrt(2 * middle) - tail,
        mp.sqrt((bits - 1) * mp.ln2) - tail,
        lambda v: (inverse((v + tail) ** 2), v + tail, 1),
        0.5,
    )


def gamma_functions(bits: int) -> Iterator[Fit]:
    root, slope = digamma_root(), rounded(1 - mp.euler, bits)

    def stirling(z: Real) -> tuple[Real, Real, Real]:
        x = 1 / mp.sqrt(z)
        return mp.loggamma(x), (x - 0.5) * mp.log(x) - x + mp.log(2 * mp.pi) / 2, 1 / x

    def digamma(v: Real) -> tuple[Real, Real, Real]:
        return mp.digamma(v + root), 0, v / (v + root)

    def far_digamma(z: Real) -> tuple[Real, Real, Real]:
        x = 1 / mp.sqrt(z)
        return mp.digamma(x), mp.log(x) - 0.5 / x, z

    def trigamma(z: Real) -> tuple[Real, Real, Real]:
        x = 1 / mp.sqrt(z)
        return mp.psi(1, x), 1 / x + z / 2, z / x

    def cotangent(z: Real) -> tuple[Real, Real, Real]:
        d = mp.sqrt(z)  # The function has a zero, so the error is relative to its first term.
        return 1 / d, 2 / d - mp.pi * mp.cot(mp.pi * d), d

    def cosecant(z: Real) -> tuple[Real, Real, Real]:
        return (mp.pi / mp.sinpi(mp.sqrt(z))) ** 2, 1 / z, 1

    meaning = "lgamma(2 + t) = (1 - γ) t + t² P(t)"
    yield Fit("LGAMMA", meaning, -0.7, 0.3, lambda t: (mp.loggamma(2 + t), slope * t, t**2), 0.4)
    meaning = "lgamma(x) = (x - ½) log(x) - x + log(2 π) / 2 + P(1 / x²) / x"
    yield Fit("LGAMMA_FAR", meaning, 0, 6.29**-2, stirling, 0.2)
    meaning = "digamma(x) = (x - root) P(x - root) / x"
    yield Fit("DIGAMMA", meaning, 1 - root, 2.5 - root, digamma, 0.4)
    meaning = "digamma(x) = log(x) - 1 / 2x + P(1 / x²) / x²"
    yield Fit("DIGAMMA_FAR", meaning, 0, 6.5**-2, far_digamma, 0.2)
    meaning = "trigamma(x) = 1 / x + 1 / 2x² + P(1 / x²) / x³"
    yield Fit("TRIGAMMA_FAR", meaning, 0, 4**-2, trigamma, 0.3)
    meaning = "sin(π d) / π = d + d³ P(d²)"
    yield Fit("SIN_PI", meaning, 0, 0.25, odd(lambda d: mp.sinpi(d) / mp.pi), 0.3)
    yield Fit("COTANGENT", "π cot(π d) = 1 / d + d P(d²)", 0, 0.25, cotangent, 0.5)
    yield Fit("COSECANT", "(π / sin(π d))² = 1 / d² + P(d²)", 0, 0.25, cosecant, 0.3)


def digamma_root() -> Real:
    return mp.findroot(mp.digamma, 1.5)


def constants(bits: int) -> Iterator[tuple[str, str, list[Real]]]:
    """Numbers that one float does not hold closely enough, each as a sum of floats."""

    def parts(x: Real, count: int, direction: str = "n") -> list[Real]:
        first = rounded(x, bits, direction)
        return [first, *parts(x - first, count - 1, direction)] if count > 1 else [first]

    yield "LN2", "log(2)", parts(mp.ln2, 2)
    yield "TWO_OVER_LN2", "2 / log(2)", parts(2 / mp.ln2, 2)
    yield "HALF_PI", "π / 2", parts(mp.pi / 2, 2)
    yield "HALF_PI_LONG", "π / 2, in parts that are all positive", parts(mp.pi / 2, 3, "d")
    yield "DIGAMMA_ROOT", "The positive root of digamma", parts(digamma_root(), 2)


def least_squares(nodes: list[Real], values: list[Real], weights: list[Real], count: int) -> Any:
    """A triangular system for the coefficients, in which row i involves only the first i + 1."""
    moments, right, column = [], [], weights
    for power in range(2 * count - 1):
        moments.append(mp.fsum(column))
        if power < count:
            right.append(mp.fdot(column, values))
        column = [c * v for c, v in zip(column, nodes, strict=True)]
    rows = [[right[i], *moments[i : i + count]] for i in range(count)]
    for last in reversed(range(count)):
        for i in range(last):
            ratio = rows[i][-1] / rows[last][-1]
            rows[i] = [a - ratio * b for a, b in zip(rows[i][:-1], rows[last], strict=False)]
    return rows


def solved(rows: Any, bits: int) -> list[Real]:
    coefficients: list[Real] = []
    for right, *lower, diagonal in rows:
        coefficients.append(rounded((right - mp.fdot(lower, coefficients)) / diagonal, bits))
    return coefficients


def fitted(fit: Fit, bits: int) -> tuple[list[Real], float]:
    """The coefficients from the constant up, and the error that they leave, in roundings."""
    middle, radius = mp.mpf(fit.high + fit.low) / 2, mp.mpf(fit.high - fit.low) / 2
    nodes = [middle + radius * mp.cospi((i + mp.mpf(0.5)) / NODES) for i in range(NODES)]
    terms = [fit.terms(v) for v in nodes]
    values = [(exact - known) / factor for exact, known, factor in terms]
    scales = [mp.ldexp(abs(factor / mp.mpf(exact)), bits) for exact, _, factor in terms]

    def errors(coefficients: list[Real]) -> list[Real]:
        return [
            scale * abs(mp.polyval(coefficients, v, asc=True) - value)
            for v, value, scale in zip(nodes, values, scales, strict=True)
        ]

    for count in range(2, 40):
        weights = [scale**2 for scale in scales]
        for _ in range(REWEIGHTINGS):
            rows = least_squares(nodes, values, weights, count)
            left = errors(solved(rows, WORKING_BITS))
            if max(left) > 10 * fit.tolerance:  # Reweighting never gains that much.
                break
            weights = [w * e for w, e in zip(weights, left, strict=True)]
        if max(left) <= fit.tolerance:
            coefficients = solved(rows, bits)
            return coefficients, float(max(errors(coefficients)))
    raise ValueError(f"no polynomial for {fit.name} meets its tolerance")


def literal(numbers: list[Real], bits: int) -> str:
    # A float32 is written with the fewest digits that give it back.
    text = ", ".join(str(np.float32(x) if bits == 24 else float(x)) for x in numbers)
    lines = textwrap.wrap(f"{text},", 92, break_on_hyphens=False)
    if len(text) < 88:
        return f"({text})"
    return "(\n" + textwrap.indent("\n".join(lines), " " * 8) + "\n    )"


def source() -> str:
    entries: dict[str, list[str]] = {}
    meanings: dict[str, dict[str, str]] = {}
    for key, bits in PRECISIONS.items():
        derived = list(constants(bits))
        for family in (exponentials, trigonometry, error_functions, gamma_functions):
            for fit in family(bits):
                coefficients, error = fitted(fit, bits)
                print(f"{fit.name:12} {key}: {len(coefficients):2} terms, {error:.2g} roundings")
                derived.append((fit.name, fit.meaning, coefficients))
        for name, meaning, numbers in derived:
            lines, said = entries.setdefault(name, []), meanings.setdefault(name, {})
            if meaning not in said.values():
                lines.append(f"    # {meaning}")
            said[key] = meaning
            lines.append(f"    {key}: {literal(numbers, bits)},")
    with mp.workprec(1300):
        digits = textwrap.wrap(f"{int(mp.ldexp(2 / mp.pi, 1216)):x}", 80)
    return "\n".join(
        [
            '"""Written by experiments/coefficients.py. Change that script, and not this file.',
            "",
            "A polynomial P is its coefficients from the constant up. A number is a sum of parts.",
            '"""',
            "",
            "from jaxplan.control.native.ir.values import F32, F64",
            "",
            "# fmt: off",
            *("\n".join([f"{name} = {{", *lines, "}"]) for name, lines in entries.items()),
            "# The hexadecimal digits of 2 / π, from the point on",
            "TWO_OVER_PI = (",
            *(f'    "{line}"' for line in digits),
            ")\n",
        ]
    )


if __name__ == "__main__":
    with mp.workprec(WORKING_BITS):
        TARGET.write_text(source(), encoding="utf-8")
