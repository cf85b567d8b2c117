import math
import random
from decimal import Decimal

import numpy as np
import pytest
from scipy import stats

import jaxplan as jp
from jaxplan.sweep.config.read import read_config
from jaxplan.sweep.trials.axes import parts


@pytest.fixture
def axis(tmp_path):
    def axis(sweep):
        (tmp_path / "c.yaml").write_text(f"function: e.py:f\nsweep: {sweep}")
        [[found]] = parts(read_config(tmp_path / "c.yaml"))
        return found

    return axis


def draws(distribution, samples=5000):
    return f"{{random: {{samples: {samples}, space: {{a: {{{distribution}}}}}}}}}"


@pytest.mark.parametrize(
    ("distribution", "quantile"),
    [
        ("uniform: [-1, 3]", lambda share: -1 + share * 4),
        ("log_uniform: [1, 9]", lambda share: math.exp(share * math.log(9))),
        ("int_uniform: [-2, 2]", lambda share: math.floor(-2 + share * 5)),
        ("int_log_uniform: [1, 9]", lambda share: math.floor(math.exp(share * math.log(10)))),
        ("choice: [x, y]", lambda share: "xy"[int(share * 2)]),
    ],
)
def test_draws_are_those_of_python_s_generator(axis, distribution, quantile):
    stream = random.Random("0 a")
    expected = [quantile(stream.random()) for _ in range(5000)]
    assert repr(axis(draws(distribution)).values()) == repr(expected)


@pytest.mark.parametrize(("kind", "undo"), [("normal", np.asarray), ("log_normal", np.log)])
def test_normal_draws_have_their_distribution_and_more_keep_the_first(axis, kind, undo):
    found = axis(draws(f"{kind}: [1, 0.5]")).floats()
    assert stats.kstest(undo(found), stats.norm(1, 0.5).cdf).pvalue > 0.01
    assert axis(draws(f"{kind}: [1, 0.5]", samples=7)).values() == found[:7].tolist()


@pytest.mark.parametrize("bounds", ["0,1,0.001", "5,-3,-0.07", "1e-30,1e-28,1e-30", "1e3,1e5,1e2"])
def test_a_range_holds_the_floats_nearest_to_its_decimal_steps(axis, bounds):
    start, _, step = map(Decimal, bounds.split(","))
    found = axis(f"{{grid: {{a: 'range({bounds})'}}}}")
    assert found.floats().tolist() == [float(start + i * step) for i in range(found.size)]


@pytest.mark.parametrize(
    ("distribution", "message"),
    [
        ("normal: [0, -1]", "not negative"),
        ("normal: [.nan, 1]", "finite mean"),
        ("log_normal: [1000, 100]", "of the logarithm"),
    ],
)
def test_an_impossible_normal_is_refused(axis, distribution, message):
    with pytest.raises(jp.ConfigError, match=message):
        axis(draws(distribution))
