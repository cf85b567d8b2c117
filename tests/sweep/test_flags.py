"""Text such as `no` is never taken for a bool."""

import pytest

import jaxplan as jp
from jaxplan.sweep.run.answers import read_answer

EXPERIMENT = """
import jaxplan as jp

def build({signature}):
    g = jp.Graph()
    g.output(y={result})
    return g
"""


@pytest.mark.parametrize(
    ("signature", "result", "value"),
    [
        ("augment: bool = False", "1.0", "no"),
        ("augment=False", "1.0", "'false'"),
        ("augment: 'bool | None' = None", "1.0", "Off"),
        ("augment", "1.0 if augment else 0.0", "no"),
        ("augment: dict[str, bool]", "1.0", "{flip: no}"),
        ("**rest", "1.0 if rest['augment']['flip'] else 0.0", "{flip: no}"),
        ("", "g.input('augment', default=True)", "no"),
    ],
)
def test_text_for_a_bool_is_refused(project, signature, result, value):
    experiment = EXPERIMENT.format(signature=signature, result=result)
    with pytest.raises(jp.ConfigError, match="Write false"):
        project(experiment, f"params: {{augment: {value}}}")()


@pytest.mark.parametrize(
    ("signature", "result"), [("country: str", "country or 'none'"), ("country", "country")]
)
def test_no_is_text_where_text_is_wanted(project, signature, result):
    experiment = EXPERIMENT.format(signature=signature, result=result)
    (trial,) = project(experiment, "params: {country: no}")()
    assert trial.output("y") == "no"


@pytest.mark.parametrize("text", ["no", "No", "n", "off", "{dose: 1, approve: no}"])
def test_an_answer_of_no_is_refused(text):
    with pytest.raises(jp.ConfigError, match="Write false"):
        read_answer(text)


def test_an_answer_in_quotes_is_text():
    assert list(map(read_answer, ['"no"', "false", "no thanks"])) == ["no", False, "no thanks"]


@pytest.mark.parametrize(
    "config",
    [
        "sweep: {grid: {x: [1.0, 2e40]}}",
        "sweep: {grid: {x: [1700000000.0, 1700000010.0]}}",
        "params: {x: {times: [1700000000.0, 1700000010.0, 1700000020.0]}}",
    ],
)
def test_values_that_float32_would_spoil_are_refused(project, config):
    experiment = EXPERIMENT.format(signature="", result="g.input('x')")
    with pytest.raises(jp.ConfigError, match="precision: float64"):
        project(experiment, config)()
