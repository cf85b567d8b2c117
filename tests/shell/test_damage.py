"""Damage gives a clear error or the right result, and loses nothing that is sound."""

import errno
import os
import random
import shutil

import numpy as np
import pytest

import jaxplan as jp
from jaxplan.store import Store
from jaxplan.store.files import log
from tests.support.shell import Crash, graph_of, run_step


def measuring(calls, size=1):
    def measure(i):
        calls.append(i)
        return np.full(size, i + 1.0)

    def step():
        total = 0.0
        for i in range(4):
            total += (yield jp.Effect(measure, i)).mean()
        return total

    return step


def test_a_flipped_byte_in_the_database_never_gives_a_wrong_result(tmp_path):
    calls, sound = [], tmp_path / "sound"
    step = measuring(calls)

    def build(g):
        return g.loop(lambda x: jp.Next(x + 1, record=x), g.step(step), 6, save_every=2).history

    program = jp.compile(graph_of(build))
    program.run({}, sound, "r")
    data = (sound / "store.sqlite").read_bytes()
    errors, used = 0, [place for place, byte in enumerate(data) if byte]
    for place in random.Random(0).sample(used, int(os.environ.get("JAXPLAN_FLIPS", 60))):
        store = shutil.copytree(sound, tmp_path / str(place))
        flipped = data[place] ^ (1 << place % 8)
        (store / "store.sqlite").write_bytes(data[:place] + bytes([flipped]) + data[place + 1 :])
        try:
            assert program.run({}, store, "r").outputs["y"].tolist() == list(range(10, 16)), place
        except jp.StoreError:
            errors += 1
        assert calls == [0, 1, 2, 3], place
    assert errors > 10


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-9], lambda b: b[:-1] + b"\1"], ids=["cut", "flip"]
)
def test_a_damaged_array_in_the_journal_is_an_error_until_it_is_restored(tmp_path, damage):
    calls = []
    step = measuring(calls, 10_000)
    run_step(step, store=tmp_path)
    file = next(tmp_path.glob("arrays/*.npy"))
    sound = file.read_bytes()
    file.write_bytes(damage(sound))
    with pytest.raises(jp.StoreError, match=f"is damaged: .*{file.name}"):
        run_step(step, store=tmp_path)
    file.write_bytes(sound)
    assert (run_step(step, store=tmp_path).outputs["y"], calls) == (10, [0, 1, 2, 3])


@pytest.fixture
def killed(tmp_path):
    """A copy of a store whose writer had recorded three effects, its log, and the effects run."""
    calls, copy = [], tmp_path / "copy"

    def snapshot(event):
        if len(calls) == 3:
            shutil.copytree(tmp_path / "store", copy)
            raise Crash

    with pytest.raises(Crash):
        run_step(measuring(calls), store=tmp_path / "store", on_event=snapshot)
    return copy, next(copy.glob("logs/*")), calls


@pytest.mark.parametrize(
    ("tear", "again"),
    [(lambda b: b, []), (lambda b: b[:-5], [2]), (lambda b: b + bytes(40) + b"]\n", [])],
    ids=["whole", "half a line", "a hole"],
)
def test_a_killed_writers_log_counts_up_to_its_last_whole_line(killed, tear, again):
    store, file, calls = killed
    file.write_bytes(tear(file.read_bytes()))
    assert run_step(measuring(calls), store=store).outputs["y"] == 10
    assert (calls, file.exists()) == ([0, 1, 2, *again, 3], False)


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: bytes(30) + b[30:],
        lambda b: b[:30] + bytes(len(b) - 30),
        lambda b: bytes(len(b)),
        lambda b: b[:30],
        lambda b: None,
    ],
    ids=["zeros first", "zeros last", "all zeros", "cut short", "deleted"],
)
def test_a_log_that_has_lost_synced_lines_is_an_error_and_repeats_no_effect(killed, damage):
    store, file, calls = killed
    if (data := damage(file.read_bytes())) is None:
        file.unlink()
    else:
        file.write_bytes(data)
    for _ in range(2):
        with pytest.raises(jp.StoreError, match="is damaged"):
            run_step(measuring(calls), store=store)
    assert calls == [0, 1, 2]


def test_zeros_before_a_sound_line_are_damage_even_if_a_power_cut_took_the_count(killed):
    store, file, calls = killed
    shutil.rmtree(store / "counts")
    file.write_bytes(bytes(30) + file.read_bytes()[30:])
    with pytest.raises(jp.StoreError, match="is damaged"):
        run_step(measuring(calls), store=store)


def test_a_flipped_byte_in_the_log_is_an_error_and_keeps_the_log(killed):
    store, file, calls = killed
    damaged = file.read_bytes().replace(b"#1.0", b"#3.0")
    file.write_bytes(damaged)
    with pytest.raises(jp.StoreError, match="is damaged: a line of"):
        run_step(measuring(calls), store=store)
    assert (calls, file.read_bytes()) == ([0, 1, 2], damaged)


def test_a_full_disk_under_the_log_is_an_error_that_loses_no_recorded_effect(tmp_path, monkeypatch):
    calls = []

    def sync(descriptor):
        if len(calls) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(log, "sync_file", sync)
    with pytest.raises(jp.StoreError, match="the disk is full"):
        run_step(measuring(calls), store=tmp_path)
    assert run_step(measuring(calls), store=tmp_path).outputs["y"] == 10
    assert calls == [0, 1, 2, 2, 3]


def test_a_full_database_is_an_error_that_loses_no_recorded_effect(tmp_path):
    calls = []
    step = measuring(calls, 2000)
    with Store(tmp_path, write=True) as store:
        store.query("PRAGMA max_page_count = 8")
        with pytest.raises(jp.StoreError, match="the disk is full"):
            run_step(step, store=store)
    assert (run_step(step, store=tmp_path).outputs["y"], calls) == (10, [0, 1, 2, 3])
