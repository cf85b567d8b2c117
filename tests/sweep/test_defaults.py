import pytest

import jaxplan as jp
from jaxplan.sweep.config.read import read_config
from jaxplan.sweep.trials.axes import parts, searched
from jaxplan.sweep.trials.params import Loader

FILES = {
    "model/small.yaml": "width: 4\nlayers: [1, 2]",
    "model/large.yaml": "# @package _group_\nwidth: 64\nlayers: [3, 4]",
    "model/deep.yaml": "defaults: [large]\nlayers: [5]",
    "model/1e-3.yml": "width: 0",
    "model/norm/batch.yaml": "momentum: 0.9",
    "model/norm/none.yaml": "",
    "bad/everywhere.yaml": "# About it.\n\n# @package _global_\nseed: 1",
    "bad/circle.yaml": "defaults: [circle]",
    "bad/nested.yaml": "defaults: [{norm: batch}]",
    "bad/list.yaml": "- 1",
    "data/a.yaml": "path: a.yaml",
    "base.yaml": "defaults: [{model: small}]\nsweep: {grid: {model: [small, large]}}",
}
SMALL, LARGE = {"width": 4, "layers": [1, 2]}, {"width": 64, "layers": [3, 4]}
DEFAULT = "defaults: [{model: small}]\n"


@pytest.fixture
def config(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    def config(text, *overrides):
        (tmp_path / "c.yaml").write_text("function: e.py:f\n" + text)
        return read_config(tmp_path / "c.yaml", overrides)

    return config


def loaded(axis):
    return [Loader().param(value, axis.place) for value in axis.values()]


@pytest.mark.parametrize(
    ("text", "overrides", "model"),
    [
        (DEFAULT, [], SMALL),
        (DEFAULT, ["model=large"], LARGE),
        (DEFAULT, ["model=large.yaml"], LARGE),
        (DEFAULT, ["model=1e-3"], {"width": 0}),
        (DEFAULT, ["model=deep"], {"width": 64, "layers": [5]}),
        (DEFAULT, ["model.layers.0=9", "model=large"], {"width": 64, "layers": [9, 4]}),
        (DEFAULT, ["~model.layers"], {"width": 4}),
        (DEFAULT, ["~model"], None),
        (DEFAULT, ["model=null"], None),
        (DEFAULT, ["params.model=large"], "large"),
        (DEFAULT, ["+model/norm=batch"], SMALL | {"norm": {"momentum": 0.9}}),
        (DEFAULT + "params: {model: {width: 8}}", ["model=large"], LARGE | {"width": 8}),
        (DEFAULT + "params:\n model:", [], SMALL),
        ("defaults: [_self_, model: small]\nparams: {model: {width: 8}}", [], SMALL),
        ("defaults: [_self_, model: small]", ["model.width=8"], SMALL | {"width": 8}),
        ("defaults: [model: null]", [], None),
        ("defaults: [model: '???']", ["model=large"], LARGE),
        ("defaults: [model/norm: none]", [], {"norm": {}}),
        ("", ["+model=large"], LARGE),
        ("params: {model: small}", ["model=large"], "large"),
        ("extends: base.yaml", ["model=large"], LARGE),
        ("extends: base.yaml\ndefaults: [model: null]", [], None),
        ("defaults: [model: large]\nsweep: {grid: {model: [small]}}", ["~sweep.grid"], LARGE),
        ("extends: base.yaml\ndefaults: [override model: large]", [], LARGE),
    ],
)
def test_a_group_s_file_becomes_its_parameter(config, text, overrides, model):
    found = config(text, *overrides)
    assert found.settings.params.get("model") == model
    assert parts(found) == []


@pytest.mark.parametrize(
    ("text", "overrides"),
    [
        (DEFAULT, ["model=small,large"]),
        (DEFAULT, ["sweep.grid.model=small,large"]),
        ("extends: base.yaml\n", []),
        ("defaults: [model: '???']\nsweep: {zip: {model: [small, large]}}\n", []),
        ("sweep: {grid: {model: [small, large]}}\n", []),
    ],
)
def test_a_swept_group_shows_its_option_but_does_not_pass_it(config, text, overrides):
    [[axis]] = parts(config(text + "params: {model: {width: 8}}", *overrides, "~model.layers"))
    assert [param.value for param in loaded(axis)] == [{"width": 8}] * 2
    assert [param.written["_option_"] for param in loaded(axis)] == ["small", "large"]
    assert loaded(axis)[0].digest == Loader().param({"width": 8}, axis.place).digest


def test_picking_an_option_leaves_the_axes_within_it(config):
    found = config("extends: base.yaml\nsweep: {grid: {model.width: [1, 2]}}", "model=large")
    assert [(axis.key, axis.values()) for [axis] in parts(found)] == [(("model", "width"), [1, 2])]


def test_a_nested_group_is_searched_as_a_choice(config):
    space = "space: {model/norm: {choice: [batch, none]}}"
    found = config(
        DEFAULT + f"sweep: {{objective: {{minimize: y}}, search: {{samples: 2, {space}}}}}"
    )
    [(axis, _)] = searched(found)
    assert axis.key == ("model", "norm")
    assert [param.value for param in loaded(axis)] == [{"momentum": 0.9}, {}]


def test_a_path_in_a_group_s_file_is_relative_to_that_file(config, tmp_path):
    [[axis]] = parts(config("", "+data=a,null"))
    assert [param.value for param in loaded(axis)] == [tmp_path / "data/a.yaml", None]


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("defaults:\n- _self_\n- modle: small", [], "c.yaml:4: unknown group 'modle'.*\n.*'model'"),
        ("defaults: [model: smal]", [], "no option 'smal'.*smal.yaml.*\n.*Did you mean 'small'"),
        (DEFAULT, ["model=small,lrage"], "override .*no option 'lrage'.*\n.*mean 'large'"),
        ("", ["+model=lrage"], "Did you mean 'large'"),
        (DEFAULT, ["model/nrom=batch"], "Did you mean 'model/norm'"),
        (DEFAULT, ["model=small,large", "model.widht=1"], "Did you mean 'width'"),
        (DEFAULT, ["model=[small,large]"], "takes one option's name"),
        (DEFAULT, ["model@other=large"], "not supported"),
        (DEFAULT, ["defaults=[]"], "cannot be replaced"),
        (DEFAULT + "params: {model: large}", [], "'model' is a group"),
        (DEFAULT + "sweep: {grid: {model: small}}", [], "its axis lists options"),
        (DEFAULT + "params: 3", [], "should hold keys and values"),
        ("defaults: [model: '???']", [], "needs an option"),
        ("defaults: {model: small}", [], "should be a list"),
        ("defaults: [base]", [], "write extends"),
        ("defaults: [sweep: big]", [], "cannot be called 'sweep'"),
        ("defaults: [optional model: small]", [], "not supported"),
        ("defaults: [model: small, model: large]", [], "is repeated"),
        ("", ["+bad=everywhere"], "everywhere.yaml:1: '@package _global_' is not supported"),
        ("", ["+bad=circle"], "makes a cycle"),
        ("", ["+bad=nested"], "as bad/name: option"),
        ("", ["+bad=list"], "holds keys and values"),
    ],
)
def test_a_mistake_in_a_group_names_its_cause(config, text, overrides, message):
    with pytest.raises(jp.ConfigError, match=message):
        config(text, *overrides)


def test_the_composed_config_reads_back_as_itself(config, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    text = "params: {z: ['.5e3', 'NULL', '1_0', no, 1e-7, .inf, \"a\\nb\"], t: '${oc.env:TOKEN}'}"
    found = config(DEFAULT + text, "model=small,large", "seed=3")
    assert "${oc.env:TOKEN}" in found.composed()
    assert "hunter2" not in found.composed()
    text = found.composed()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/c.yaml").write_text(text)
    assert repr(read_config(tmp_path / "elsewhere/c.yaml").settings) == repr(found.settings)


EXPERIMENT = """
import jaxplan as jp

def build(model):
    assert list(model) == ["width", "label"]
    g = jp.Graph()
    g.output(y=g.input("x", shape=()) * model["width"] * len(model["label"]))
    return g
"""


def test_results_name_each_option_and_keep_its_references(project, tmp_path, monkeypatch):
    run = project(EXPERIMENT, DEFAULT + "params: {x: 1.0}")
    (tmp_path / "model").mkdir()
    (tmp_path / "model/small.yaml").write_text("width: 4\nlabel: ${oc.env:TOKEN}")
    (tmp_path / "model/large.yaml").write_text("width: 64\nlabel: a")
    monkeypatch.setenv("TOKEN", "hunter2")
    table = run("model=small,large").table()
    assert table[["model._option_", "model.label", "y"]].values.tolist() == [
        ["small", "${oc.env:TOKEN}", 28],
        ["large", "a", 64],
    ]
    assert run()[0].id == table["id"][0]
    monkeypatch.setenv("TOKEN", "hunter3")
    assert run()[0].id != table["id"][0]
    files = [file for file in (tmp_path / "out").rglob("*") if file.is_file()]
    assert files
    assert not any(b"hunter" in file.read_bytes() for file in files)
