"""Data files as a config's parameters. tests/tables has the reader itself."""

import numpy as np
import pytest

import jaxplan as jp
from jaxplan.sweep.config.document import parse
from jaxplan.sweep.config.origin import Origin
from jaxplan.sweep.trials.params import Loader

AS_INPUT = """
import jaxplan as jp

def build():
    g = jp.Graph("steps")
    g.output(step=g.call(lambda data: data[1, 0] - data[0, 0], g.input("data")))
    return g
"""
AS_ARGUMENT = AS_INPUT.replace("build()", "build(data)").replace('g.input("data")', "data")


def load(folder, text):
    place = Origin("here", folder)
    return Loader().param(parse(text, lambda line: place)[0], place).value


def test_the_keys_beside_a_file_reach_the_reader(tmp_path):
    (tmp_path / "t.txt").write_text("9:9\n0:1\n1,5:NA\n2,5:20\n7:7\n")
    keys = "separator: ':', decimal: ',', header: 2, skip_rows: [5-], missing: nan, columns: [2, 1]"
    found = load(tmp_path, f"{{file: t.txt, {keys}}}")
    np.testing.assert_array_equal(found, [[np.nan, 1.5], [20, 2.5]])


@pytest.mark.parametrize("name", ["bad.npy", "bad.xlsx", "bad.csv.gz"])
def test_a_file_that_is_not_what_its_extension_says_is_named(tmp_path, name):
    (tmp_path / name).write_text("t,y\n1,2\n")
    with pytest.raises(jp.ConfigError, match=rf"cannot read .*{name}"):
        load(tmp_path, f"{{file: {name}}}")


@pytest.mark.parametrize("experiment", [AS_INPUT, AS_ARGUMENT], ids=["input", "argument"])
def test_unix_times_need_float64(project, tmp_path, experiment):
    (tmp_path / "t.csv").write_text("time,y\n1700000000,1\n1700000010,2\n1700000020,3\n")
    run = project(experiment, "params: {data: {file: t.csv}}")
    with pytest.raises(jp.ConfigError, match=r"column 'time'.*\n.*precision: float64"):
        run()
    assert run("precision=float64").table()["step"].tolist() == [10]
