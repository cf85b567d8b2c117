"""`function:` sweeps a plain JAX function, with no graph."""

from pathlib import Path

import jax
import numpy as np
import pytest

import jaxplan as jp
from jaxplan.cli import main

SOURCE = """
import jax, jax.numpy as jnp

def halvings(x, base=2, style="plain"):
    print("traced", base, style)
    assert isinstance(x, jax.Array) and type(base) is int
    end, count = jax.lax.while_loop(lambda s: s[0] > 1, lambda s: (s[0] / base, s[1] + 1), (x, 0))
    return {"count": count, "end": end if style == "plain" else -end}

def noisy(key, scale, seed=None):
    return {"noise": scale * jax.random.normal(key), "seed": seed}

def keyed(key, scale):
    return {"noise": scale * jax.random.normal(key)}

def nested(model, weights, widths):
    assert list(model) == ["rate", "depth"] and widths == [3, 4]
    return {"y": model["rate"] * jnp.ones(model["depth"]).sum() + weights.sum() * sum(widths)}

def bare(x):
    return x

def branching(x):
    return {"y": 1.0 if x > 0 else 0.0}
"""


@pytest.fixture
def run(project):
    project("")
    Path("f.py").write_text(SOURCE)

    def run(name, *overrides):
        Path("c.yaml").write_text(f"function: f.py:{name}")
        return jp.run_config("c.yaml", overrides, out="out")

    return run


def test_floats_are_lanes_of_one_trace_and_all_else_makes_groups(run, capsys):
    table = run("halvings", "x=3,20.0,100", "base=2,10", "style=plain,signed").table()
    assert len(capsys.readouterr().out.splitlines()) == 4
    assert list(table.columns[-4:-2]) == ["count", "end"]
    count = np.ceil(np.log(table["x"] * 0.999) / np.log(table["base"]))
    assert table["count"].tolist() == count.tolist()
    sign = np.where(table["style"] == "plain", 1, -1)
    np.testing.assert_allclose(table["end"], sign * table["x"] / table["base"] ** count, rtol=1e-6)


def test_the_function_is_accelerated_and_an_edit_to_it_runs_it_again(run, capsys):
    [before] = run("halvings", "x=3.0")
    with pytest.raises(SystemExit, match="0"):
        main(["plan", "c.yaml", "x=3.0,4.0"])
    assert "while in halvings  native" in capsys.readouterr().out
    Path("f.py").write_text(SOURCE.replace("s[0] > 1", "s[0] > 2"))
    [after] = run("halvings", "x=3.0")
    assert (before.output("count"), after.output("count")) == (2, 1)


@pytest.mark.parametrize("name", ["keyed", "noisy"])
def test_key_is_that_of_the_trials_seed_and_each_draw_has_its_own(run, name):
    results = run(name, "sweep.random={samples: 3, space: {scale: {uniform: [1, 2]}}}")
    assert [trial.seed for trial in results] == [0, 1, 2]
    for trial in results:
        expected = trial.params["scale"] * jax.random.normal(jax.random.key(trial.seed))
        np.testing.assert_allclose(trial.output("noise"), expected, rtol=1e-5)
        assert trial.outputs.get("seed", trial.seed) == trial.seed


def test_floats_in_a_mapping_and_lists_of_floats_are_traced(run):
    given = "model={rate: 1.0, depth: 2}", "model.rate=0.5,1.5", "weights=[1,0.5]", "widths=[3,4]"
    assert [trial.error or trial.output("y") for trial in run("nested", *given)] == [11.5, 13.5]


def test_a_functions_error_is_its_own_and_speaks_of_no_graph(run):
    assert run("bare", "x=1.0")[0].error.startswith("TypeError: bare must return a dict of named")
    kind, hint, place = run("branching", "x=1.0")[0].error.splitlines()
    assert kind.startswith("TracerBoolConversionError")
    assert ("jnp.where" in hint, place.endswith("in branching.")) == (True, True)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "f.py:halvings needs the argument 'x'"),
        (["x=???"], "so it must be given"),
        (["x=1.0", "bas=2"], "unknown parameter 'bas'.*\n  Did you mean 'base'"),
        (["x=1.0", "sweep.objective.minimize=cont"], "Did you mean 'count'"),
    ],
)
def test_a_mistake_is_reported_before_any_work(run, overrides, message):
    with pytest.raises(jp.ConfigError, match=message):
        run("halvings", *overrides)
    assert not Path("out").exists()


MORE = """
import dataclasses, functools, numpy as np
from pathlib import Path

def species(x):
    return dict(zip(Path("species.txt").read_text().split(), [x, 100 * x]))

def offset(x, n):
    return {"y": x + n + np.load("offset.npy")}

def doubled(x, z=0.0):
    return {"y": x * 2, "a.b": z, "a": {"b": -z}}

fixed = functools.partial(noisy, key=jax.random.key(7), seed=42)
Record = dataclasses.make_dataclass("Record", ["x"])

def record(x):
    return {"r": Record(x)}
"""


@pytest.fixture
def more(run):
    Path("f.py").write_text(SOURCE + MORE)
    return run


def test_the_names_of_outputs_count_in_a_trials_id(more):
    for names in (["prey", "predator"], ["predator", "prey"]):
        Path("species.txt").write_text(" ".join(names))
        assert more("species", "x=1.0")[0].outputs == dict(zip(names, [1, 100], strict=True))


def test_a_run_that_read_other_data_is_not_ranked_though_it_shares_no_graph(more):
    for n, offset in ((1, 0.0), (2, 10.0), (3, 10.0)):
        np.save("offset.npy", offset)
        more("offset", "x=0.0", f"n={n}", "sweep.objective.minimize=y")
    assert jp.load("out", all_runs=True).best().output("y") == 12


def test_a_key_or_seed_that_partial_has_bound_stays(more):
    [trial] = more("fixed", "scale=1.0")
    assert trial.output("seed") == 42
    np.testing.assert_allclose(trial.output("noise"), jax.random.normal(jax.random.key(7)), 1e-5)


def test_an_axis_of_lists_with_any_float_is_of_arrays_and_no_column_hides_another(more):
    table = more("doubled", "x=[0,1],[0.5,1]", "z=3.0").table()
    assert table["y"].tolist() == [[0, 2], [1, 2]]
    assert table[["a.b", "outputs.a.b"]].to_numpy().tolist() == [[3, -3]] * 2


def test_a_summary_pools_the_draws_of_one_distribution_and_nothing_else(more):
    more("doubled", "x=1000.0,2000.0")
    draws = "sweep.random={samples: 5, space: {x: {normal: [0, 1]}}}"
    assert more("doubled", draws, "z=${x}").summary().loc["y", "count"] == 5
    summary = jp.load("out", all_runs=True).summary().xs("y", level="output")
    assert summary.index.get_level_values("x").tolist() == [1000, 2000, "drawn in run 2"]
    assert summary["count"].tolist() == [1, 1, 5]


def test_an_output_that_is_no_pytree_is_named(more):
    assert "['r'] is a Record, which is no pytree" in more("record", "x=1.0")[0].error
