import csv
import io
import json
import math
import pickle

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxplan as jp
import jaxplan_kernels as kernels
from jaxplan.compiler.statuses import status_outputs
from jaxplan.graph.builder import definition
from jaxplan.store.checkpoints import ROWS_BY_LANE, State, StoreKeeper
from jaxplan.store.sweeps import AskedTrials, Outcome, ParamColumn, SweepFolder
from jaxplan.store.sweeps import folder as folders
from jaxplan.sweep.results import export
from jaxplan.sweep.results.load import counts, leaders, unranked_count, with_problems
from jaxplan.sweep.results.summary import best_table, varying
from jaxplan.sweep.results.trial import short_code

LOSSES = np.array([4, 2, math.nan, 6, 1, 2, 3, 4], np.float32)
ROWS = np.arange(8)


def use_blocks(monkeypatch):
    monkeypatch.setattr(folders, "LARGE_RUN", 1)
    monkeypatch.setattr(folders, "FEWEST_IN_BULK", 1)


@pytest.fixture(params=["rows", "blocks"])
def form(request, monkeypatch):
    if request.param == "blocks":
        use_blocks(monkeypatch)


def start(folder, rows=ROWS, code="first", drawn=False, arms=("a", "b")):
    """Two arms of four seeds, or of four draws."""
    same = np.zeros(len(rows), int)
    floats = {("rate",): rows / 8} if drawn else {}
    params = {
        "arm": ParamColumn(list(arms), rows // 4, {}),
        "opt": ParamColumn([{"rate": 0.5, "sizes": [1, 2]}], same, floats),
    }
    ids = [f"{code}{row}" for row in rows]
    settings = {
        "trials": len(ROWS),
        "objective": {"minimize": "loss", "over_seeds": "mean"},
        "code": {"experiment": code, "graphs": {"graph": code}, "files": {}},
        "drawn": {"opt.rate": "uniform"} if drawn else {},
        "swept": ["arm"],
        "statuses": {short_code(code): ["fit.status", "pair.1", "each"]},
    }
    trials = AskedTrials(rows, ids, rows % 4, params, ParamColumn([code], same, {}))
    return folder.start_run(settings, trials, code), ids


def outputs(rows, shift=0):
    status = np.int32(rows % 3)
    return {
        "loss": LOSSES[rows] + shift,
        "vector": np.stack([rows, rows], 1),
        "fit": {"status": status, "steps": np.int32(rows), "w": np.ones((len(rows), 2))},
        "layers": [{"w": np.ones((len(rows), 2, 2))}],
        "pair": (rows / 2, status),
        "each": np.stack([status, status * 0], 1),
    }


def sweep(path, shard=None, shift=0, erase=None, **how):
    rows = ROWS[shard[0] :: shard[1]] if shard else ROWS
    with SweepFolder(path, True, shard) as folder:
        if erase is not None:
            folder.erase([f"first{row}" for row in rows], erase)
        number, ids = start(folder, rows, **how)
        for some in filter(len, np.array_split(np.flatnonzero(~folder.completed(ids)), 2)):
            folder.save_completed([ids[i] for i in some], outputs(rows[some], shift), number)
    return jp.load(path)


def end(folder, id, status, **notes):
    encode = folder.store.codec.encode
    folder.save_outcomes([Outcome(id, status, encode({}), encode(notes))])


@pytest.mark.parametrize("drawn", [False, True])
def test_rows_blocks_and_shards_read_alike(tmp_path, monkeypatch, drawn):
    rows = sweep(tmp_path / "rows", drawn=drawn)
    use_blocks(monkeypatch)
    blocks = sweep(tmp_path / "blocks", drawn=drawn)
    shards = [sweep(tmp_path / "shards", (i, 3), drawn=drawn) for i in (2, 0, 1)][-1]
    for other in (blocks, shards, pickle.loads(pickle.dumps(shards))):
        pd.testing.assert_frame_equal(other.table(), rows.table())
        pd.testing.assert_frame_equal(other.summary(), rows.summary())
        for write in (export.to_json, export.to_csv, export.to_parquet):
            assert write(other) == write(rows)
        assert best_table(other, 5) == best_table(rows, 5)
        assert repr(other[-1].outputs) == repr(rows[-1].outputs)
        assert varying(other) == varying(list(rows)) == {"arm", "seed", *["opt.rate"] * drawn}
    assert rows.best() == rows[4]
    assert [trial.id for trial in shards.share(1, 3)] == ["first1", "first4", "first7"]
    assert [entry.mean for entry in leaders(blocks, 1)] == [None if drawn else 2.5]


def test_tables_leave_out_weights_and_name_statuses(tmp_path, form):
    results = sweep(tmp_path)
    row = results.table().iloc[1].to_dict()
    assert list(row)[-8:-2] == ["loss", "vector", "fit.status", "fit.steps", "pair", "each"]
    assert (row["vector"], row["fit.status"], row["pair"]) == ([1, 1], "CAPPED", [0.5, "CAPPED"])
    assert (row["each"], row["run"], row["code"]) == (["CAPPED", "DONE"], 1, results[1].code)
    rows = csv.DictReader(io.StringIO(export.to_csv(results).decode()))
    assert [row["fit.status"] for row in rows][:3] == ["DONE", "CAPPED", "NAN"]
    header, [best] = best_table(results, 1)
    assert "layers" not in header
    assert best[header.index("fit")] == "{status: CAPPED, steps: 4}"
    whole = json.loads(export.to_json(results))[1]["outputs"]
    assert (whole["fit"]["status"], whole["layers"]) == (1, [{"w": [[1, 1], [1, 1]]}])


def test_a_bare_matrix_of_weights_shows_as_its_shape_and_a_trajectory_stays(tmp_path, form):
    weights = np.arange(8 * 640, dtype=np.float32).reshape(8, 64, 10)
    with SweepFolder(tmp_path, True) as folder:
        number, ids = start(folder)
        folder.save_completed(ids, {"loss": LOSSES, "w": weights, "ys": weights[..., :3]}, number)
    results = jp.load(tmp_path)
    table = results.table()
    rows = list(csv.DictReader(io.StringIO(export.to_csv(results).decode())))
    parquet = pd.read_parquet(io.BytesIO(export.to_parquet(results)))
    header, [best] = best_table(results, 1)
    cells = {*table["w"], *parquet["w"], *(row["w"] for row in rows), best[header.index("w")]}
    assert cells == {"<64x10 array>"}
    assert table["ys"].iloc[2] == json.loads(rows[2]["ys"]) == weights[2, :, :3].tolist()
    assert json.loads(export.to_json(results))[2]["outputs"]["w"] == weights[2].tolist()
    np.testing.assert_array_equal(results[2].output("w"), weights[2])


class Model(eqx.Module):
    weight: np.ndarray
    size: int


def test_a_module_is_an_output_but_no_column(tmp_path, form):
    with SweepFolder(tmp_path, True) as folder:
        number, ids = start(folder)
        folder.save_completed(ids, {"loss": LOSSES, "model": Model(np.eye(8), 8)}, number)
    results = jp.load(tmp_path)
    assert not [name for name in results.table() if "model" in name]
    assert results[2].output("model")["weight"].argmax() == 2


def test_a_summary_has_a_row_for_each_point_and_counts_what_it_leaves_out(tmp_path, form):
    summary = sweep(tmp_path / "two", drawn=True).summary()
    assert summary.index.tolist() == [(arm, name) for arm in "ab" for name in ("loss", "fit.steps")]
    columns = ["count", "mean", "std", "min", "25%", "50%", "max", "not_finite", "unranked"]
    assert summary.loc[("a", "loss"), columns].tolist() == [3, 4, 2, 2, 3, 4, 6, 1, 0]
    assert summary.loc[("a", "fit.steps"), ["count", "max", "unranked"]].tolist() == [3, 3, 1]
    one = sweep(tmp_path / "one", drawn=True, arms=("a", "a")).summary()
    assert one.loc["loss", "mean"] == pytest.approx(22 / 7)


def test_over_all_runs_trials_have_their_run_and_code_and_only_the_latest_rank(tmp_path, form):
    for code, shift in (("first", 0), ("first", 0), ("edited", 10)):
        sweep(tmp_path, shift=shift, code=code)
    results = jp.load(tmp_path, all_runs=True)
    table = results.table()
    assert table["run"].tolist() == [trial.run for trial in results] == [2] * 8 + [3] * 8
    assert table.groupby("run")["code"].nunique().tolist() == [1, 1]
    assert results[0].code != results[8].code
    assert results.best().id == "edited4"
    assert results.summary().loc[("b", "loss"), ["mean", "unranked"]].tolist() == [12.5, 4]


@pytest.mark.parametrize("shard", [None, (0, 1)])
def test_earlier_runs_keep_what_was_set_aside(tmp_path, form, shard):
    sweep(tmp_path)
    sweep(tmp_path, code="edited")
    assert sweep(tmp_path, shard, 10, erase=True).best().output("loss") == 11
    for _ in range(2):  # An unsharded writer applies the others' erasures to its own part.
        results = jp.load(tmp_path, all_runs=True)
        assert [(x.id, x.output("loss")) for x in results[::8]] == [
            ("first0~2", 4),
            ("edited0", 4),
            ("first0", 14),
        ]
        assert results.best().output("loss") == 11
        sweep(tmp_path)


@pytest.mark.parametrize("shard", [None, (0, 1)])
def test_a_damaged_block_is_an_error_to_read_and_runs_again(tmp_path, monkeypatch, shard):
    use_blocks(monkeypatch)
    monkeypatch.setattr("jaxplan.store.values.arrays.INLINE_BYTES", 0)
    sweep(tmp_path, shard)
    files = {file: np.load(file) for file in tmp_path.rglob("*.npy")}
    [file] = [file for file, array in files.items() if np.array_equal(array, LOSSES[4:])]
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.raises(jp.StoreError, match="damaged"):
        jp.load(tmp_path)
    assert sweep(tmp_path, shard, 10).table()["loss"].tolist()[3:5] == [6, 11]


def test_asking_for_a_large_run_again_stores_no_new_array(tmp_path, monkeypatch):
    use_blocks(monkeypatch)
    monkeypatch.setattr("jaxplan.store.values.arrays.INLINE_BYTES", 0)
    sweep(tmp_path, drawn=True)
    files = set(tmp_path.rglob("*.npy"))
    assert sweep(tmp_path, drawn=True)[3].params["opt"] == {"rate": 3 / 8, "sizes": [1, 2]}
    assert set(tmp_path.rglob("*.npy")) == files


def test_running_trials_have_their_curves_so_far_and_no_rank(tmp_path, form):
    def record(folder, id, passes):
        records = {"pass": np.arange(passes), "record": np.ones(passes)}
        StoreKeeper(folder.store).save([State(id, "fit", passes, 0, records)])

    with SweepFolder(tmp_path, True) as folder:
        _, ids = start(folder)
        end(folder, ids[1], "failed", run=1, error="earlier")
        record(folder, ids[1], 2)
        start(folder, code="edited")
    with SweepFolder(tmp_path, True, (0, 1)) as folder:
        number, ids = start(folder)
        folder.note_running({"over": ids[4:]})
        folder.note_running({"batch": ids[:4]})
        folder.save_completed(ids[:1], outputs(ROWS[:1]), number)
        end(folder, ids[3], "failed", run=number, error="now")
        results = jp.load(tmp_path, running=True)
        assert [trial.status for trial in results] == ["completed", "running", "running", "failed"]
        assert (results[1].outputs, results[1].error, results.best().id) == ({}, None, ids[0])
        assert results[1].curves()["fit"]["pass"].tolist() == [0, 1]
        record(folder, ids[1], 3)
        assert results[1].curves()["fit"]["pass"].tolist() == [0, 1, 2]
        lanes = {"pass": ROWS[:2], "record": ROWS.reshape(2, 4), ROWS_BY_LANE: np.full(4, 2)}
        StoreKeeper(folder.store).save([State("batch", "fit", 2, 0, lanes)])
        assert results[2].curves()["fit"]["record"].tolist() == [2, 6]
    assert results.table()["loss"].isna().tolist() == [False, True, True, True]
    assert counts(results) == {"completed": 1, "running": 2, "failed": 1}
    assert (with_problems(results), unranked_count(results)) == ([results[3]], 0)
    assert [trial.error for trial in jp.load(tmp_path)] == [None, "earlier", "now"]


def test_a_run_with_no_outcome_yet_is_empty(tmp_path, form):
    with SweepFolder(tmp_path, True) as folder:
        start(folder)
    results = jp.load(tmp_path)
    assert results.table().empty
    assert results.summary().empty
    assert (json.loads(export.to_json(results)), best_table(results, 3)) == ([], ([], []))
    assert export.to_csv(results).startswith(b"id,")
    assert (varying(results), unranked_count(results)) == (set(), 0)


def test_the_outputs_that_are_statuses_are_found_through_maps_and_solvers():
    g = jp.Graph()
    x = g.input("x")

    def halve(start):
        return g.loop(lambda v: jp.Next(v / 2, until=v < 1), start, max_iterations=9)

    loop, root = halve(x), kernels.newton(g, lambda v: v * v - 2, x)
    mapped = g.map(lambda row: {"how": halve(row).status, "row": row}, jnp.ones(2))
    g.output(own=loop.status, whole=loop, pair=(x, loop.status), solved=root.status, mapped=mapped)
    g.output(rows=g.map(halve, jnp.ones(2)).status, count=loop.iterations, sum=loop.status + 1)
    names = ["own", "whole.status", "pair.1", "solved", "mapped.how", "rows"]
    assert status_outputs(definition(g)) == names


def test_only_the_graph_whose_output_is_a_status_has_it_named(project):
    source = """
import jaxplan as jp

def build(loops):
    g = jp.Graph()
    loop = g.loop(lambda x: jp.Next(x, until=x > 0), g.input("x"), 2)
    g.output(s=loop.status if loops else g.input("one", default=1))
    return g
"""
    assert project(source)("x=1.0", "loops=false,true").table()["s"].tolist() == [1, "DONE"]
