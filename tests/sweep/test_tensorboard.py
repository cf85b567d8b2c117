import os
import socket
import sys
import threading

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

import jaxplan as jp
from jaxplan.sweep.results.tensorboard import TensorBoard


def read(folder):
    """By TensorBoard's own reader: for each run and tag, the steps and their values."""
    reader = EventMultiplexer().AddRunsFromDirectory(str(folder / "tensorboard")).Reload()
    return {
        run: {tag: [(x.step, x.value) for x in reader.Scalars(run, tag)] for tag in tags["scalars"]}
        for run, tags in reader.Runs().items()
    }


def segment(*passes, scale=1.0):
    return {"pass": np.array(passes), "loss": scale * np.array(passes)}


def test_each_segment_can_be_read_at_once_and_nothing_is_contacted(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "socket", lambda *_, **__: pytest.fail("It opened a socket."))
    with TensorBoard(tmp_path, {"opt.rate"}) as board:
        board("aa", {"opt": {"rate": 0.5}, "token": "hunter2"}, "train", segment(0, 1))
        assert read(tmp_path) == {"opt.rate=0.5 aa": {"train/loss": [(0, 0), (1, 1)]}}
        board("aa", {"opt": {"rate": 0.5}}, "train", segment(2))
        board("aa", {"opt": {"rate": 0.5}}, "tune", {"pass": [0], "record": [7]})
        board("bb", {"opt": {"rate": 0.5}}, "train", segment(4, scale=2))
    assert read(tmp_path) == {
        "opt.rate=0.5 aa": {"train/loss": [(0, 0), (1, 1), (2, 2)], "tune": [(0, 7)]},
        "opt.rate=0.5 bb": {"train/loss": [(4, 8)]},
    }


def test_a_column_with_further_axes_becomes_several_curves(tmp_path):
    records = {
        "pass": np.array([3]),
        "pair": np.array([[1, 2]], jax.numpy.bfloat16),
        "wide": np.arange(25).reshape(1, 5, 5),
        "z": np.array([1 + 2j]),
        "done": np.array([True]),
        "huge": np.array([1e300]),
        "key": jax.random.split(jax.random.key(0), 1),
    }
    TensorBoard(tmp_path)("aa", {}, "f", records)
    expected = {"pair/0": 1, "pair/1": 2, "wide/min": 0, "wide/mean": 12, "wide/max": 24}
    expected |= {"z/real": 1, "z/imag": 2, "done": 1, "huge": np.inf}
    assert read(tmp_path) == {"aa": {f"f/{tag}": [(3, x)] for tag, x in expected.items()}}


def test_a_resumed_trial_goes_on_in_its_run_and_a_fresh_one_replaces_it(tmp_path):
    TensorBoard(tmp_path, {"a"})("aa", {"a": 1}, "f", segment(0, 1))
    [file] = tmp_path.glob("tensorboard/*/*")
    file.write_bytes(file.read_bytes() + b"\x20\0\0")  # The writer was killed in a write.
    TensorBoard(tmp_path, {"b"})("aa", {"a": 1, "b": 2}, "f", segment(2))
    assert read(tmp_path) == {"a=1 aa": {"f/loss": [(0, 0), (1, 1), (2, 2)]}}
    TensorBoard(tmp_path)("aa", {"a": 1}, "f", segment(0, 1, scale=3))
    assert read(tmp_path) == {"a=1 aa": {"f/loss": [(0, 0), (1, 3)]}}


def test_shards_share_the_folder_and_hold_no_thread_or_file(tmp_path):
    shards = [TensorBoard(tmp_path), TensorBoard(tmp_path)]
    threads, files = threading.active_count(), len(os.listdir("/dev/fd"))
    for trial in range(40):
        shards[trial % 2](f"t{trial}", {}, "f", segment(trial))
    assert threading.active_count() <= threads
    assert len(os.listdir("/dev/fd")) <= files
    assert read(tmp_path) == {f"t{n}": {"f/loss": [(n, n)]} for n in range(40)}


def test_text_in_a_parameter_cannot_name_another_folder(tmp_path):
    board = TensorBoard(tmp_path, {"data"})
    for trial, text in (("aa", "../../x\n"), ("bb", "é" * 300)):
        board(trial, {"data": text}, "f", segment(0))
    assert read(tmp_path).keys() == {"data=.._.._x_ aa", f"data={'é' * 77} bb"}


def test_without_tensorboardx_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(jp.ConfigError, match=r"jaxplan\[tensorboard\]"):
        TensorBoard(tmp_path)
