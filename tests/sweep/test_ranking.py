import csv
import io
import json
import math
import sqlite3
from contextlib import closing

import numpy as np
import pytest

import jaxplan as jp
from jaxplan.cli.display import show_summary
from jaxplan.core.status import Unfinished
from jaxplan.store.sweeps import AskedTrials, Outcome, ParamColumn, SweepFolder
from jaxplan.sweep.results import export
from jaxplan.sweep.results.load import has_no_best, ranking
from jaxplan.sweep.results.ranking import score, unfinished_notes


def stored(folder, losses, direction="minimize", over_seeds="mean", code=None, prefix=""):
    """A run with a loss for each name and seed. In a tuple, unfinished loops follow the loss."""
    trials = [
        (f"{prefix}{name}{seed}", {"name": name}, seed)
        for name in losses
        for seed in range(len(losses[name]))
    ]
    settings = {"objective": {direction: "loss", "over_seeds": over_seeds}, "code": code}
    ids, points, seeds = zip(*trials, strict=True)
    rows = np.arange(len(ids))
    names, codes = (
        ParamColumn([x["name"] for x in points], rows, {}),
        ParamColumn([""], 0 * rows, {}),
    )
    with SweepFolder(folder, write=True) as writer:
        asked = AskedTrials(rows, list(ids), np.array(seeds), {"name": names}, codes)
        writer.start_run(settings, asked, prefix)
        encode, outcomes = writer.store.codec.encode, []
        for id, params, seed in trials:
            found = losses[params["name"]][seed]
            loss, *loops = found if isinstance(found, tuple) else (found,)
            outputs, notes = encode({"loss": np.array(loss)}), encode(unfinished_notes(loops))
            outcomes.append(Outcome(id, "completed", outputs, notes))
        writer.save_outcomes(outcomes)
    return jp.load(folder)


@pytest.mark.parametrize(
    ("direction", "over_seeds", "best"),
    [
        ("minimize", "mean", "steady1"),
        ("minimize", "best", "lucky0"),
        ("maximize", "mean", "lucky1"),
    ],
)
def test_seeds_are_ranked_by_their_mean_or_their_best(tmp_path, direction, over_seeds, best):
    losses = {
        "lucky": [0, 9],
        "steady": [3, 2],
        "diverges": [math.nan, 1],
        "falls": [-math.inf, 1],
        "rises": [math.inf, 1],
        "stalls": [(-50, "solve"), 1],
        "soars": [(50, "solve"), 1],
    }
    results = stored(tmp_path, losses, direction, over_seeds)
    assert results.best().id == best
    last = {entry.trial.id for entry in ranking(results)[-5:]}
    assert last == {"diverges0", "falls0", "rises0", "stalls0", "soars0"}


def test_what_ranks_last_is_marked_everywhere_and_gives_a_search_no_score(tmp_path, capsys):
    results = stored(
        tmp_path, {"a": [(0, Unfinished("solve", (1, 1000)))], "b": [-math.inf], "c": [5]}
    )
    marks = [
        "loop 'solve' is unfinished (capped or failed) in 1 of 1000 rows",
        "objective 'loss' is -inf",
        None,
    ]
    assert [trial.unranked for trial in results] == marks
    assert list(results.table()["unranked"][:2]) == marks[:2]
    assert [row["unranked"] for row in json.loads(export.to_json(results))] == marks
    rows = csv.DictReader(io.StringIO(export.to_csv(results).decode()))
    assert [row["unranked"] or None for row in rows] == marks
    show_summary(results, 3, False)
    out, err = capsys.readouterr()
    assert all(mark in out for mark in marks[:2])
    assert "in 1 of 3 trials, in 1 of 1000 rows" in err
    with SweepFolder(tmp_path) as folder:
        scores = [score(x.codec, x, "loss") for x in folder.find_outcomes(["a0", "b0", "c0"])]
    np.testing.assert_array_equal(scores, [math.nan, math.nan, 5])
    assert not has_no_best(results)


def test_there_is_no_best_of_trials_that_cannot_be_ranked(tmp_path):
    results = stored(tmp_path, {"a": [math.nan], "b": [(1, "solve")]})
    assert has_no_best(results)
    with pytest.raises(jp.StoreError, match="no trial can be ranked"):
        results.best()


def code(experiment, graphs, **files):
    return {"experiment": experiment, "graphs": graphs, "files": files}


@pytest.mark.parametrize(
    ("earlier", "is_current"),
    [
        (code("new", {"wide": "w"}), True),
        (code("new", {"narrow": "n"}), True),
        (code("edited elsewhere", {"wide": "w"}), True),
        (code("old", {"narrow": "n"}), False),
        (code("new", {"wide": "old"}), False),
        (code("new", {"wide": "w"}, data="old"), False),
        (None, False),
    ],
)
def test_over_all_runs_only_the_latest_code_is_ranked(tmp_path, earlier, is_current):
    stored(tmp_path, {"a": [1], "b": [0]}, code=earlier, prefix="first-")
    stored(tmp_path, {"b": [2]}, code=code("new", {"wide": "w"}, data="d"), prefix="second-")
    results = jp.load(tmp_path, all_runs=True)
    assert results.best().id == ("first-a0" if is_current else "second-b0")
    assert [bool(trial.unranked) for trial in results] == [not is_current, True, False]


def changed(folder, *statements):
    with closing(sqlite3.connect(folder / "store.sqlite")) as connection, connection:
        for statement in statements:
            connection.execute(statement)


@pytest.mark.parametrize(
    ("change", "left"),
    [
        ("outcomes SET status = 'completee' WHERE trial = 'a0'", ["b0"]),
        ("outcomes SET status = 'pruned' WHERE trial = 'a0'", ["b0"]),
        ("outcomes SET trial = 'a1' WHERE trial = 'a0'", ["b0"]),
        ("outcomes SET outputs = (SELECT outputs FROM outcomes WHERE trial = 'b0')", ["b0"]),
        ("sweep_trials SET trial = 'a1' WHERE trial = 'a0'", ["a0", "b0"]),
        ("sweep_trials SET seed = '1' WHERE trial = 'a0'", ["a0", "b0"]),
        ("sweep_trials SET sweep = 3 WHERE trial = 'a0'", ["a0", "b0"]),
    ],
)
def test_a_changed_row_is_an_error_to_read_and_is_mended_by_running_again(tmp_path, change, left):
    losses = {"a": [1], "b": [2]}
    stored(tmp_path, losses)
    changed(tmp_path, f"UPDATE {change}")
    for all_runs in (False, True):
        with pytest.raises(jp.StoreError, match="damaged"):
            jp.load(tmp_path, all_runs)
    with SweepFolder(tmp_path) as folder:
        assert [outcome.trial for outcome in folder.find_outcomes(["a0", "b0"])] == left
    assert stored(tmp_path, losses).best().id == "a0"


def test_a_store_from_before_rows_had_checksums_opens_whole_and_takes_more_runs(tmp_path):
    stored(tmp_path, {"a": [1], "b": [2]})
    changed(tmp_path, "DROP TABLE sweep_checksums", "DROP TABLE outcome_checksums")
    assert [trial.output("loss") for trial in jp.load(tmp_path)] == [1, 2]
    stored(tmp_path, {"c": [3]})
    assert [trial.output("loss") for trial in jp.load(tmp_path, all_runs=True)] == [1, 2, 3]
