from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxplan as jp
from jaxplan.sweep.config.read import read_config
from jaxplan.sweep.trials.space import TrialSpace


@pytest.fixture
def trials(tmp_path):
    def trials(text, *overrides):
        (tmp_path / "c.yaml").write_text("experiment: e.py:build\n" + text)
        found = TrialSpace(read_config(tmp_path / "c.yaml", overrides)).all_trials()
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


def test_zip_moves_together_and_multiplies_with_the_grid(trials):
    found = trials("sweep: {grid: {a: [1, 2]}, zip: {b: [3, 4], o.c: [5, 6]}}")
    assert [params for params, _ in found] == [
        {"a": a, "b": b, "o": {"c": c}} for a in (1, 2) for b, c in ((3, 5), (4, 6))
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("range(3)", "[0, 1, 2]"), ("range(5,1,-2)", "[5, 3]"), ("range(.2,.4,.1)", "[0.2, 0.3]")],
)
def test_a_range_is_an_axis(trials, text, expected):
    assert repr([params["a"] for params, _ in trials("", f"a={text}")]) == expected
    assert trials(f"sweep:\n grid:\n  a: {text}") == trials("", f"a={text}")


def test_a_reference_follows_its_parameter_through_the_sweep(trials):
    text = "params:\n o: {a: [0, 1], b: '${o.a.1}'}\n p: ${o}\n s: ${p.b}-\\${x}"
    assert [params for params, _ in trials(text, "o.a.1=5,6")] == [
        {"o": {"a": [0, n], "b": n}, "p": {"a": [0, n], "b": n}, "s": f"{n}-${{x}}"} for n in (5, 6)
    ]


RANDOM = """sweep:
  random:
    samples: 2000
    space:
      lr: {log_uniform: [1e-4, 1]}
      u: {uniform: [-1, 3]}
      n: {int_uniform: [1, 4]}
      o.m: {int_log_uniform: [1, 3]}
      c: {choice: [a, [1]]}
"""


def test_random_samples_follow_their_distributions(trials):
    found = [params for params, _ in trials(RANDOM)]

    def share(test):
        return pytest.approx(sum(map(test, found)) / len(found), abs=0.04)

    assert all(1e-4 <= p["lr"] <= 1 and -1 <= p["u"] <= 3 for p in found)
    assert {p["n"] for p in found} == {1, 2, 3, 4}
    assert share(lambda p: p["lr"] < 1e-3) == 0.25
    assert share(lambda p: p["n"] == 4) == 0.25
    assert share(lambda p: p["o"]["m"] == 1) == 0.5
    assert share(lambda p: p["u"] < 1 and p["c"] == [1]) == 0.25


def test_more_samples_or_parameters_keep_the_earlier_draws(trials):
    def rates(*overrides):
        return [params["lr"] for params, _ in trials(RANDOM, "sweep.random.samples=3", *overrides)]

    assert rates("sweep.random.samples=5", "u=0", "sweep.random.space.z.uniform=0,1")[:3] == rates()
    assert rates("seed=1") != rates() == rates("seed=1", "sweep.random.seed=0")


def test_an_override_is_never_hidden_by_an_axis(trials):
    text = "sweep:\n grid: {o: [{a: 1, b: 2}]}\n zip: {x: [1], y: [2]}\n"
    text += " random: {samples: 9, space: {r: {uniform: [0, 1]}}}"
    [(params, _)] = trials(text, "o.a=7", "+x=8", "r=9", "~y")
    assert params == {"o": {"a": 7, "b": 2}, "x": 8, "r": 9}


def test_a_star_makes_an_axis_of_the_files_that_it_matches(trials, tmp_path, monkeypatch):
    (tmp_path / "d[1]").mkdir()
    for n in (10, 2):
        (tmp_path / f"d[1]/t{n}.csv").write_text(f"x\n{n}")
    found = trials("params: {d: {file: 'd[1]/*.csv'}}\nsweep: {grid: {a: [0, 1]}}")
    assert [(p["d"].item(), p["a"]) for p, _ in found] == [(2, 0), (2, 1), (10, 0), (10, 1)]
    found = trials("sweep: {zip: {d: [{file: '**/t*.csv'}], a: [0, 1]}}")
    assert [(p["d"].item(), p["a"]) for p, _ in found] == [(2, 0), (10, 1)]
    monkeypatch.chdir(tmp_path / "d[1]")
    for override in ("p.path=t*", "p.path=t2.csv,t1*", "sweep.grid.p.path=t*"):
        found = trials("params: {p: {path: 'none*'}}", override)
        assert [params["p"].name for params, _ in found] == ["t2.csv", "t10.csv"]


def test_a_chain_of_configs_merges_and_each_path_stays_with_its_file(trials, tmp_path):
    (tmp_path / "lib/deep").mkdir(parents=True)
    (tmp_path / "lib/deep/t.csv").write_text("x,y\n1,2")
    (tmp_path / "lib/deep/root.yaml").write_text(
        "params: {d: {file: t.csv}, o: {a: 1, b: 1}}\n"
        "sweep: {grid: {p: [1, 2], q: [1, 2], r: [1, 2]}, objective: {minimize: x}}"
    )
    (tmp_path / "lib/base.yaml").write_text("extends: deep/root.yaml\nparams: {o: {b: 2}, p: 3}")
    (tmp_path / "seed.yaml").write_text("seed: 4\nsweep:\n # seeds: 2")
    [(params, seed)] = trials(
        "extends: [lib/base.yaml, seed.yaml]\nparams: {d: {columns: [y]}}\n"
        "sweep: {zip: {q: [5]}, grid: {r: null}, objective: {maximize: y}}"
    )
    assert (params.pop("d").tolist(), seed) == ([[2]], 4)
    assert params == {"o": {"a": 1, "b": 2}, "p": 3, "q": 5}
    assert trials("extends: lib/base.yaml", f"extends={tmp_path}/seed.yaml") == [({}, 4)]


@pytest.mark.parametrize(
    ("base", "message"),
    [
        ("\nextends: c.yaml", "b.yaml:2: .* cycle: c.yaml extends b.yaml extends c.yaml"),
        ("\n\nprecison: float64", "b.yaml:3: unknown key 'precison'.\n  Did you mean 'precision'"),
        ("extends: [3]", "b.yaml:1: 'extends' is 3"),
    ],
)
def test_a_mistake_in_a_base_names_that_file(trials, tmp_path, base, message):
    (tmp_path / "b.yaml").write_text(base)
    with pytest.raises(jp.ConfigError, match=message):
        trials("extends: b.yaml")


SPACE = "sweep:\n random:\n  samples: 2\n  space:\n   a: "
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
        ("sweep: {grid: {a: 1}}", [], "'sweep.grid.a' is 1, but it should be a list"),
        ("sweep: {objective: {}}", [], "one of minimize and maximize"),
        ("sweep: {seeds: 1000000000000}", [], "limit is 1,000,000"),
        ("params:\n  d: {file: c.yml}", [], r"c.yaml:3: .*c.yml' does not exist.\n.*'c.yaml'"),
        ("params: {d: {file: c.yaml, colums: [a]}}", [], "Did you mean 'columns'"),
        ("a: " + "[" * 99, [], "may nest 32 deep"),
        ("a0: &a0 1\n" + BOMB, [], "2,000,000 values"),
        ("extend: b.yaml", [], "Did you mean 'extends'"),
        ("seed: '3'", [], "valid integer.\n  Write it without quotes"),
        ("seed: ${oc.env:SEED}", [], "References work only in parameters"),
        ("grid: {}", [], "Indent it under sweep"),
        ("sweep:\n zip:\n  a: [1]\n  b: [1, 2]", [], "c.yaml:5: in zip, 'b' has 2 values"),
        ("sweep:\n zip: {a: [1]}\n grid: {a: [1]}", [], "c.yaml:3: 'a' is swept twice.\n.*yaml:4"),
        ("params:\n d: {file: '*.csv'}", [], "c.yaml:3: no file matches"),
        (SPACE + "{loguniform: [1, 2]}", [], "c.yaml:6: unknown key.*\n.*mean 'log_uniform'"),
        (SPACE + "{log_uniform: [0, 2]}", [], "c.yaml:6: .*should be positive"),
        (SPACE + "{uniform: [2, 1]}", [], "the lower one first"),
        (SPACE + "{uniform: [2]}", [], "it should have at least 2 items"),
        (SPACE + "[1, 2]", [], "Write {uniform"),
        (SPACE + "{choice: [1]}", ["sweep.random.samples=10_000_000_000"], "limit is 1,000,000"),
        (SPACE.replace("random", "search") + "{choice: [1]}", [], "c.yaml:3: .*needs an objective"),
        ("sweep: {random: {space: {a: {choice: [1]}}}}", [], "'sweep.random.samples' is missing"),
        ("sweep: {prune: {loop: a, rule: medain}}", [], "Did you mean 'median'"),
        ("", ["a=range(1000)", "b=range(1e999)"], "limit is 1,000,000"),
        ("", ["a=choice(1,2)"], "comma within parentheses.\n  For an axis, write key=1,2,3"),
        ("", ["a=range(1,2,0)"], "gives no values"),
        ("params: {rate: 1}", ["~rat"], "no 'rat' to remove.\n  Did you mean 'rate'"),
        ("params:\n rate: 1\n b: ${rat}", [], "c.yaml:4: .*no parameter.\n  Did you mean 'rate'"),
        ("params:\n a: ${b}\n b: ${a}", [], "in a circle, or too far: b → a → b"),
        ("", ["rate"], "override 'rate': an override needs a key and a value"),
        ("", ["sweep.sedes=2"], "override 'sweep.sedes=2': unknown key"),
        ("", ["a=[1"], r"override 'a=\[1': this is not valid YAML"),
        ("", ["seed=a,b"], "seeds are 64-bit integers"),
    ],
)
def test_a_mistake_names_its_place_and_cause(trials, text, overrides, message):
    with pytest.raises(jp.ConfigError, match=message):
        trials(text, *overrides)


NAMES = (
    "sweep params grid zip random search space seed seeds samples choice a o 0 file path extends"
)
VALUES = ["1", "1,2", "null", "[]", "[[1]]", "{}", "{a: 1}", "a", "*", "range(2)", "${o}", "''"]
OVERRIDE = st.builds(
    lambda sign, names, value: f"{sign}{'.'.join(names)}={value}",
    st.sampled_from(["", "", "", "~"]),
    st.lists(st.sampled_from([*NAMES.split(), "sweep.grid", "sweep.random.space"]), max_size=3),
    st.sampled_from(VALUES),
)


@given(st.lists(OVERRIDE, min_size=1, max_size=3))
def test_any_override_gives_trials_or_a_config_error(trials, tmp_path, monkeypatch, overrides):
    monkeypatch.chdir(tmp_path)
    text = (
        "params: {o: [1]}\nsweep: {grid: {a: [1]}, random: {samples: 1, space: {r: {choice: [1]}}}}"
    )
    with suppress(jp.ConfigError):
        assert trials(text, *overrides)


def test_an_override_may_write_a_mapping_without_spaces_as_in_hydra(trials):
    [(params, _)] = trials("", "b={lr:3e-4,name:'{a:1,b:2}',sizes:[1,2],in:{x:y}}")
    assert params["b"] == {"lr": 3e-4, "name": "{a:1,b:2}", "sizes": [1, 2], "in": {"x": "y"}}
    [(params, _)] = trials("", "b={on:[cuda:0,cuda:1], at: s3://x, to:s3://y}")
    assert params["b"] == {"on": ["cuda:0", "cuda:1"], "at": "s3://x", "to": "s3://y"}
    with pytest.raises(jp.ConfigError, match="space after the colon"):
        trials("params: {a: {k:1}}")


@pytest.mark.parametrize("text", ["params: {opt: {lr: 1}}", "sweep: {grid: {opt.lr: [1]}}"])
def test_a_misspelt_key_within_a_parameter_is_refused_unless_added_on_purpose(trials, text):
    with pytest.raises(jp.ConfigError, match=r"no key 'lrr'.*\n.*Did you mean 'lr'"):
        trials(text, "opt.lrr=1,2")
    assert trials(text, "+opt.lrr=2", "opt.decay=3") == [
        ({"opt": {"lr": 1, "lrr": 2, "decay": 3}}, 0)
    ]


def test_a_key_that_differs_by_its_number_is_no_misspelling(trials):
    assert trials("params: {a: {beta1: 1}}", "a.beta2=2") == [({"a": {"beta1": 1, "beta2": 2}}, 0)]


@pytest.mark.parametrize(
    ("text", "overrides", "key"),
    [
        ("extends: base.yaml", [], "experiment"),
        ("extends: base.yaml\nfunction: e.py:f", [], "function"),
        ("extends: base.yaml", ["function=e.py:f"], "function"),
        ("function: e.py:g", ["experiment=e.py:f"], "experiment"),
    ],
)
def test_the_last_of_function_and_experiment_is_kept(tmp_path, text, overrides, key):
    (tmp_path / "base.yaml").write_text("experiment: e.py:f")
    (tmp_path / "c.yaml").write_text(text)
    settings = read_config(tmp_path / "c.yaml", overrides).settings
    assert (settings.target_key, settings.target) == (key, "e.py:f")


def test_a_config_has_exactly_one_of_function_and_experiment(trials):
    with pytest.raises(jp.ConfigError, match=r"c\.yaml:2: .* are both set"):
        trials("function: e.py:f")
    with pytest.raises(jp.ConfigError, match="'function' or 'experiment' is missing"):
        trials("", "~experiment")
