"""Levenberg-Marquardt against NIST's certified nonlinear regressions."""

import re

import jax
import numpy as np
from jax.numpy import arctan, cos, exp, pad, pi, polyval, sin

import jaxplan as jp
from jaxplan_kernels import levenberg_marquardt


def saturation(b, x):
    return b[0] * (1 - exp(-b[1] * x))


def chwirut(b, x):
    return exp(-b[0] * x) / (b[1] + b[2] * x)


def gauss(b, x):
    peaks = (b[i] * exp(-(((x - b[i + 1]) / b[i + 2]) ** 2)) for i in (2, 5))
    return b[0] * exp(-b[1] * x) + sum(peaks)


def lanczos(b, x):
    return sum(b[i] * exp(-b[i + 1] * x) for i in (0, 2, 4))


def rational(b, x):
    split = (len(b) + 1) // 2
    return polyval(b[:split][::-1], x) / (1 + x * polyval(b[split:][::-1], x))


def enso(b, x):
    waves = ((12, b[1], b[2]), b[3:6], b[6:9])
    return b[0] + sum(c * cos(2 * pi * x / p) + s * sin(2 * pi * x / p) for p, c, s in waves)


MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": saturation,
    "Chwirut1": chwirut,
    "Chwirut2": chwirut,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-(((x - b[2]) / b[1]) ** 2) / 2),
    "Gauss1": gauss,
    "Gauss2": gauss,
    "Gauss3": gauss,
    "Hahn1": rational,
    "Kirby2": rational,
    "Lanczos1": lanczos,
    "Lanczos2": lanczos,
    "Lanczos3": lanczos,
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1a": saturation,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x1, x2: b[0] - b[1] * x1 * exp(-b[2] * x2),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
    "Thurber": rational,
}


def read(path):
    """The two starts, the certified parameters, the response and the predictors."""
    text = path.read_text()
    *starts, certified, _ = np.loadtxt(re.findall(r"^\s*b\d+ *=(.*)", text, re.MULTILINE)).T
    y, *xs = np.loadtxt(text.rpartition("Data:")[2].splitlines()[1:]).T
    return starts, certified, np.log(y) if path.stem == "Nelson" else y, xs


def test_all_54_fits_reach_six_certified_digits(reference_data, x64):
    # For one compile, each problem is an arm of a branch, padded to 9 parameters and 250 rows.
    problems = {name: read(reference_data / "nist_nonlinear" / f"{name}.dat") for name in MODELS}
    g = jp.Graph()

    def arm(name):
        _, certified, y, xs = problems[name]

        def padded(b):
            return pad(MODELS[name](b[: len(certified)], *xs) - y, (0, 250 - len(y)))

        return lambda b: g.call(padded, b)

    which, arms = g.input("which"), {name: arm(name) for name in MODELS}
    g.output(fit=levenberg_marquardt(g, lambda b: g.branch(which, arms, b), g.input("start")))
    program = jp.compile(g)
    for index, (name, (starts, certified, _, _)) in enumerate(problems.items()):
        for start in starts:
            fit = jax.device_get(program(which=index, start=np.pad(start, (0, 9 - len(start)))))[
                "fit"
            ]
            assert fit.status == jp.Status.DONE, name
            np.testing.assert_allclose(fit.x[: len(start)], certified, rtol=1e-6, err_msg=name)
