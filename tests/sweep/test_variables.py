import traceback

import pytest

import jaxplan as jp
from jaxplan.sweep.config.read import read_config
from jaxplan.sweep.config.references import Resolver
from jaxplan.sweep.trials.axes import parts
from jaxplan.sweep.trials.params import Loader

SECRET = "it's a \\ p\u00e4ssword\n"


@pytest.fixture
def config(tmp_path, monkeypatch):
    for name, value in {"TOKEN": SECRET, "N": "12", "RAW": "${n}", "DATA": f"{tmp_path}/"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("UNSET", raising=False)

    def config(*lines, overrides=()):
        (tmp_path / "c.yaml").write_text("\n  ".join(["function: e.py:f\nparams:", *lines]))
        return read_config(tmp_path / "c.yaml", overrides)

    return config


def load(config, written):
    params = config.settings.params
    return Loader().param(Resolver(params, params.get).resolve(written), config.place("params"))


CASES = {
    "${oc.env:N}": "12",
    "${oc.env:N,3}": "12",
    "${oc.env:RAW}": "${n}",
    "a/${oc.env:N}/${oc.env:'N' }": "a/12/12",
    "${oc.env:UNSET,3}": "3",
    "${oc.env:UNSET, 1e-3}": "0.001",
    "${oc.env:UNSET,true}": "True",
    "${oc.env:UNSET,null}": None,
    "${oc.env:UNSET,'null'}": "null",
    "${oc.env:UNSET,''}": "",
    "${oc.env:UNSET,'a, }b'}": "a, }b",
    r"${oc.env:UNSET,a\,b}": "a,b",
    "${oc.env:UNSET,s3://a/b}": "s3://a/b",
    "${oc.env:UNSET,${oc.env:N}}": "12",
    "${oc.env:UNSET,${n}/x}": "5/x",
    "${oc.decode:${oc.env:N}}": 12,
    "${oc.decode:${oc.env:UNSET,'[1, 0.5]'}}": [1, 0.5],
    "${oc.decode:${oc.env:UNSET,null}}": None,
}


@pytest.mark.parametrize(("text", "value"), CASES.items())
def test_a_variable_gives_its_value_and_keeps_its_reference(config, text, value):
    for found in config("n: 5", f"a: {text}"), config("n: 5", overrides=[f"a={text}"]):
        param = load(found, found.settings.params["a"])
        assert (param.value, param.written) == (value, text)
        assert param.digest == load(found, value).digest


@pytest.mark.filterwarnings("ignore")
def test_omegaconf_gives_the_same_values(config):
    omegaconf = pytest.importorskip("omegaconf")
    for text, value in CASES.items():
        assert omegaconf.OmegaConf.create({"n": 5, "a": text}).a == value, text


def test_the_reference_is_kept_through_other_parameters(config):
    found = config("a:\n    - ${oc.env:N}", "b: ['${a.0}', 'x${a}', '\\${oc.env:N}']")
    param = load(found, found.settings.params["b"])
    assert param.value == ["12", "x['12']", "${oc.env:N}"]
    assert param.written == ["${oc.env:N}", "x['${oc.env:N}']", "${oc.env:N}"]


def test_a_variable_may_name_the_folder_of_a_file_or_a_pattern(config, tmp_path):
    for number in (1, 2):
        (tmp_path / f"t{number}.csv").write_text(f"x\n{number}")
    found = config("d:\n    file: ${oc.env:DATA}/t*.csv")
    [[axis]] = parts(found)
    params = [load(found, {"file": name}) for name in axis.values()]
    assert [param.value.item() for param in params] == [1, 2]
    assert params[1].written == {"file": "${oc.env:DATA}/t2.csv"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("${oc.env:UNSET}", "c.yaml:3: the environment variable 'UNSET' is not set"),
        ("${oc.env:N,a,b}", "too many arguments"),
        ("${oc.env:N", "is not closed"),
        ("${oc.env:}", "no variable's name"),
        ("${env:N}", "Did you mean 'oc.env'"),
        ("${oc.decode:'[${oc.env:TOKEN}'}", "not one value"),
        ("{file: '${oc.env:TOKEN}.csv'}", r"\${oc.env:TOKEN}.csv. does not exist"),
        ("{file: '${oc.env:UNSET,null}'}", "expected a file's name"),
    ],
)
def test_an_error_names_the_variable_and_not_its_value(config, text, message):
    found = config(f"a: {text}")
    with pytest.raises(jp.ConfigError, match=message) as caught:
        load(found, found.settings.params["a"])
    assert "ssword" not in "".join(traceback.format_exception(caught.value))


def test_values_are_redacted_however_they_are_escaped(config):
    found = config("a: ${oc.env:TOKEN}", "b: ${oc.env:UNSET,${oc.env:N}}")
    for text in SECRET, repr(SECRET), ascii(SECRET), repr(f'"{SECRET}'), str(SECRET.encode()):
        assert "${oc.env:TOKEN}" in found.redact(text)
        assert "ssword" not in found.redact(text)
    redacted = found.redact("12 of 123, a12, 0.12, 12.5 or '12'.")
    assert redacted == "${oc.env:N} of 123, a12, 0.12, 12.5 or '${oc.env:N}'."
    assert found.redact(redacted) == redacted
    assert "ssword" not in repr(found) + str(found.place_of_param("a").error(SECRET, SECRET))
