import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from experiments import strd


def test_every_nist_model_gives_its_certified_residual(reference_data, x64):
    paths = sorted((reference_data / "nist_nonlinear").glob("*.dat"))
    formulas, values, certified = [], [], []
    for path in paths:
        text, problem = path.read_text(), strd.read_regression(path)
        table = np.loadtxt(re.findall(r"^ *b\d+ *=(.*)", text, re.MULTILINE))
        assert list(problem.starts.values()) == table[:, :2].tolist()
        formulas.append(problem.residual)
        values.append(problem.values | dict(zip(problem.starts, table[:, 2], strict=True)))
        certified.append(float(re.search(r"Residual Sum of Squares:(.*)", text)[1]))
    residuals = jax.jit(lambda values: list(map(strd.evaluate, formulas, values)))(values)
    assert len(paths) == 27
    # Lanczos1's residual is smaller than the rounding of its certified parameters.
    assert_allclose(
        [np.sum(np.square(np.array(r))) for r in residuals], certified, rtol=1e-8, atol=1e-19
    )


def test_powers_bind_tighter_than_signs_and_from_the_right():
    formula = strd.parse("-x**2 + 2^3^2 / sqrt[4]\n - .5E1", ["x"])
    assert strd.evaluate(formula, {"x": -3.0}) == -9 + 256 - 5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("b1 * z", "cannot read 'z'"),
        ("print(b1)", r"cannot read 'print\(b1\)'"),
        ("b1.real", "cannot read 'b1.real'"),
        ("exp(b1, b1)", "cannot read 'exp"),
        ("b1 * (1 +", "cannot read the formula"),
        ("b1 + " * 300 + "1", "the limit is 1000"),
    ],
)
def test_anything_but_arithmetic_on_known_names_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        strd.parse(text, ["b1"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("Model:", "", "has no model"), ("Data:", "", "has no table"), ("   8.0", "", "for each of")],
)
def test_a_damaged_file_names_what_it_lacks(configs, tmp_path, old, new, message):
    path = tmp_path / "damaged.dat"
    path.write_text((configs / "nist_synthetic.dat").read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        strd.read_regression(path)
