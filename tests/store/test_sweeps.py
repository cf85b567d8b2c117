import os
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

import jaxplan as jp
from jaxplan.store import Store
from jaxplan.store.sweeps import AskedTrials, Outcome, ParamColumn, SweepFolder, outcomes
from jaxplan.store.sweeps import folder as folders
from jaxplan.store.sweeps import ids as matching

IDS = [f"trial{number:02}" for number in range(6)]


@pytest.fixture(params=["rows", "blocks"])
def form(request, monkeypatch):
    if request.param == "blocks":
        monkeypatch.setattr(folders, "LARGE_RUN", 1)
        monkeypatch.setattr(folders, "FEWEST_IN_BULK", 1)
    return request.param


def start(folder, shard=(0, 1), signature="sweep"):
    positions = np.arange(len(IDS))[shard[0] :: shard[1]]
    same = np.zeros(len(positions), int)
    params = {"x": ParamColumn([None], same, {(): positions / 2})}
    ids = [IDS[position] for position in positions]
    trials = AskedTrials(positions, ids, same, params, ParamColumn(["graph"], same, {}))
    settings = {"trials": len(IDS), "objective": None}
    return folder.start_run(settings, trials, signature), ids


def write(path, shard=None, value=1.0, signature="sweep", erase=None):
    """Do as a sweep does: start a run, and complete the trials that are missing."""
    with SweepFolder(path, True, shard) as folder:
        if erase is not None:
            folder.erase(IDS[shard[0] :: shard[1]] if shard else IDS[:2], erase)
        number, ids = start(folder, shard or (0, 1), signature)
        if ids := [id for id, done in zip(ids, folder.completed(ids), strict=True) if not done]:
            folder.save_completed(ids, {"y": np.full(len(ids), value)}, number)
    return number


def values(path):
    with SweepFolder(path) as folder:
        found = {x.trial: x.codec.decode(x.outputs).get("y") for x in folder.find_outcomes(IDS)}
    return [found.get(id) for id in IDS]


def format_of(path):
    with Store(path) as store:
        return store.query("PRAGMA user_version")[0][0]


def test_ids_are_matched_exactly_even_if_their_hashes_collide(monkeypatch):
    among, ids = np.array([b"b", b"a" * 20, b"b", b"c"]), np.array([b"c", b"x", b"b", b"a" * 20])
    assert matching.find(ids, among).tolist() == [3, -1, 0, 1]
    monkeypatch.setattr(matching, "_MULTIPLIER", np.uint64(0))
    assert matching.find(ids, among).tolist() == [3, -1, 0, 1]


def test_a_store_has_format_1_until_an_older_reader_would_miss_something(tmp_path, form):
    assert [write(tmp_path), write(tmp_path, erase=True)] == [1, 2]
    assert format_of(tmp_path) == (1 if form == "rows" else 2)
    write(tmp_path, (0, 2), signature="other")
    write(tmp_path)
    assert format_of(tmp_path) == 2


def test_shards_share_a_run_and_other_sweeps_take_the_next(tmp_path, form):
    assert write(tmp_path, (0, 3)) == write(tmp_path, (1, 3)) == write(tmp_path, (1, 3)) == 1
    assert len(list((tmp_path / "shards").iterdir())) == 2
    assert values(tmp_path) == [1, 1, None] * 2
    assert write(tmp_path, (0, 3), signature="other") == 2
    assert [write(tmp_path, (2, 3), 2.0), write(tmp_path, (2, 3), 3.0)] == [1, 3]
    assert values(tmp_path) == [1, 1, 2] * 2
    assert not (tmp_path / "store.sqlite").exists()


def test_an_outcome_is_the_latest_runs_and_then_a_completed_one(tmp_path, form):
    with SweepFolder(tmp_path, True, (0, 1)) as one, SweepFolder(tmp_path, True, (0, 1)) as two:
        one.save_completed(IDS[:3], {"y": np.ones(3)}, 2)
        encode = two.store.codec.encode
        runs = zip(IDS, (1, 2, 3), strict=False)
        two.save_outcomes([Outcome(id, "failed", encode({}), encode({"run": n})) for id, n in runs])
        for folder in (one, two):
            assert folder.completed(IDS[:4]).tolist() == [True, True, False, False]
            assert [x.status for x in folder.find_outcomes(IDS[2:] * 2)] == ["failed"]


@pytest.mark.parametrize("set_aside", [False, True])
def test_erasing_hides_what_other_parts_hold_without_writing_to_them(tmp_path, form, set_aside):
    write(tmp_path)
    before = (tmp_path / "store.sqlite").read_bytes()
    with SweepFolder(tmp_path, True, (0, 2)) as folder:
        folder.erase(IDS[::2], set_aside)
        assert [folder.is_erased(folder.others[0], id) for id in IDS[:2]] == [True, False]
    assert values(tmp_path) == [None, 1] * 3
    write(tmp_path, (1, 2), 2.0, erase=set_aside)
    assert values(tmp_path) == [None, 2] * 3
    assert (tmp_path / "store.sqlite").read_bytes() == before
    write(tmp_path, value=3.0)
    assert values(tmp_path) == [3, 2] * 3
    write(tmp_path, value=4.0, erase=set_aside)
    assert values(tmp_path) == [4, 4, 3, 2, 3, 2]


def test_two_writers_that_erase_the_same_trials_do_not_hide_each_other(tmp_path, form):
    write(tmp_path)
    with SweepFolder(tmp_path, True, (0, 1)) as one, SweepFolder(tmp_path, True, (0, 1)) as two:
        for folder in (one, two):
            folder.erase(IDS, False)
        one.save_completed(IDS[:3], {"y": np.full(3, 2.0)}, 1)
        two.save_completed(IDS[3:], {"y": np.full(3, 3.0)}, 1)
    assert values(tmp_path) == [2, 2, 2, 3, 3, 3]


def test_readers_hold_no_file_open_and_pass_over_parts_that_are_being_made(tmp_path):
    write(tmp_path, (0, 2))
    for name in ("1-of-2-bare", "1-of-2-empty"):
        (tmp_path / "shards" / name).mkdir()
    (tmp_path / "shards/1-of-2-empty/store.sqlite").touch()
    before = len(os.listdir("/dev/fd"))
    with SweepFolder(tmp_path) as folder:
        assert folder.completed(IDS).tolist() == [True, False] * 3
        assert (len(folder.others), len(os.listdir("/dev/fd"))) == (3, before)
        parts = folder.others
        shutil.rmtree(parts[0].folder)
        assert parts[0].query("SELECT * FROM outcomes") == []


def test_a_commit_that_no_lock_shows_is_read_as_before_it_and_left_alone(tmp_path):
    write(tmp_path / "live")
    part = tmp_path / "seen/shards/0-of-1-far"
    with closing(sqlite3.connect(tmp_path / "live/store.sqlite")) as connection:
        connection.execute("PRAGMA cache_size = 1")  # So that changed pages reach the file.
        connection.execute("DELETE FROM outcomes")
        connection.executemany("INSERT INTO sweeps VALUES (NULL, '', ?)", [[bytes(4000)]] * 50)
        shutil.copytree(tmp_path / "live", part)
    files = {file: file.read_bytes() for file in part.iterdir()}
    assert len(files[part / "store.sqlite"]) > (tmp_path / "live/store.sqlite").stat().st_size
    assert values(tmp_path / "seen") == [1] * 6
    assert {file: file.read_bytes() for file in part.iterdir()} == files


def test_rows_that_look_lost_in_one_reading_are_read_again(tmp_path, monkeypatch):
    write(tmp_path, (0, 1))
    load_rows, torn = outcomes.load_rows, [([], IDS[:2])]

    def load_torn(part, ids):
        return torn.pop() if torn and part.has_table("outcomes") else load_rows(part, ids)

    monkeypatch.setattr(outcomes, "load_rows", load_torn)
    assert [trial.output("y") for trial in jp.load(tmp_path)] == [1] * 6
    assert not torn


def test_two_sweeps_that_take_one_number_stay_two_runs(tmp_path):
    for name in "ab":
        write(tmp_path / name, (0, 2), signature=name)
    shutil.copytree(tmp_path / "b", tmp_path / "a", dirs_exist_ok=True)
    assert [write(tmp_path / "a", (1, 2), signature=name) for name in "aba"] == [1, 1, 2]
