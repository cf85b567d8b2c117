import pytest

import jaxplan as jp
from jaxplan.sweep.config import read_config
from jaxplan.sweep.trials import expand


@pytest.fixture
def trials(tmp_path):
    def trials(text, *overrides):
        (tmp_path / "c.yaml").write_text("experiment: e.py:build\n" + text)
        found = expand(read_config(tmp_path / "c.yaml", overrides))
        return [({k: p.value for k, p in t.params.items()}, t.seed) for t in found]

    return trials


def test_scalars_are_read_as_yaml_1_2(trials):
    [(params, _)] = trials("params: {a: [3e-4, no, .5e3, 2024-01-01, 010, '1', True, ~, 1:30]}")
    assert repr(params["a"]) == "[0.0003, 'no', 500.0, '2024-01-01', 10, '1', True, None, '1:30']"


def test_no_break_spaces_and_empty_sections_are_harmless(trials):
    assert trials("params:\n\u00a0\u00a0a:\u00a01\nsweep:\n  # seeds: 3") == [({"a": 1}, 0)]


def test_an_override_changes_one_use_of_an_anchor(trials):
    [(params, _)] = trials("params:\n a: &x {k: 1, j: 2}\n b: *x\n c: {<<: *x, j: 3}", "a.k=5")
    assert params == {"a": {"k": 5, "j": 2}, "b": {"k": 1, "j": 2}, "c": {"k": 1, "j": 3}}


def test_axes_and_seeds_multiply(trials):
    found = trials("seed: 5\nparams: {o: {b: 0}}\nsweep: {grid: {o.a: [1, 2]}, seeds: 2}", "c=x,y")
    assert found == [
        ({"o": {"b": 0, "a": a}, "c": c}, seed) for a in (1, 2) for c in "xy" for seed in (5, 6)
    ]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("a=7", [(7, 0)]),
        ("params.a=7,8", [(7, 0), (8, 0)]),
        ("a=[7,8]", [([7, 8], 0)]),
        ("a='7,8'", [("7,8", 0)]),
        ("sweep.grid.a=[7]", [(7, 0)]),
        ("seed=3,9", [(1, 3), (1, 9), (2, 3), (2, 9)]),
        ("sweep.seeds=4,2", [(1, 4), (1, 2), (2, 4), (2, 2)]),
    ],
)
def test_overrides_pin_replace_or_add_axes(trials, override, expected):
    found = trials("sweep: {grid: {a: [1, 2]}}", override)
    assert [(params["a"], seed) for params, seed in found] == expected


def test_paths_are_relative_to_the_config_and_in_overrides_to_the_working_folder(
    trials, tmp_path, monkeypatch
):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    (tmp_path / "t.csv").write_text("x,y\n1,2")
    (tmp_path / "work/t.csv").write_text("x,y\n3,4")
    text = "params: {d: {file: t.csv, columns: [y]}, p: {path: t.csv}}"
    [(params, _)] = trials(text)
    assert (params["d"].tolist(), params["p"]) == ([[2]], tmp_path / "t.csv")
    found = trials(text, "d.file=t.csv,../t.csv", "d.columns=y,x")
    assert [params["d"].tolist() for params, _ in found] == [[[4, 3]], [[2, 1]]]


BOMB = "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(9))


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("sweep:\n  seed: 2", [], r"c.yaml:3: unknown key 'sweep.seed'.\n  Did you mean 'seeds'"),
        ("params:\n  a: 1\n  a: 2", [], r"c.yaml:4: the key 'a' is repeated"),
        ("params:\n\ta: 1", [], r"c.yaml:3: this is not valid YAML"),
        ("params: !!python/object:os.system {}", [], r"c.yaml:2: the tag"),
        ("precision: double", [], r"c.yaml:2: 'precision' is 'double', but .*'float64'"),
        ("precision:", [], "'precision' is None"),
        ("sweep: {seeds: 0}", [], "at least 1"),
        ("sweep: {grid: {a: 1}}", [], "'sweep.grid.a' is 1, but it should be a valid list"),
        ("sweep: {objective: {}}", [], "one of minimize and maximize"),
        ("sweep: {seeds: 1000000000000}", [], "limit is 1,000,000"),
        ("params:\n  d: {file: c.yml}", [], r"c.yaml:3: .*c.yml' does not exist.\n.*'c.yaml'"),
        ("params: {d: {file: c.yaml, colums: [a]}}", [], "Did you mean 'columns'"),
        ("a: " + "[" * 99, [], "may nest 32 deep"),
        ("a0: &a0 1\n" + BOMB, [], "2,000,000 values"),
        ("", ["rate"], "override 'rate': an override needs a key and a value"),
        ("", ["sweep.sedes=2"], "override 'sweep.sedes=2': unknown key"),
        ("", ["a=[1"], r"override 'a=\[1': this is not valid YAML"),
        ("", ["seed=a,b"], "seeds are 64-bit integers"),
    ],
)
def test_a_mistake_names_its_place_and_cause(trials, text, overrides, message):
    with pytest.raises(jp.ConfigError, match=message):
        trials(text, *overrides)
