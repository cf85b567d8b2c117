"""File systems and operating systems other than this one, by mocks."""

import errno
import os
import shutil
import socket
import stat
import time
from contextlib import closing

import numpy as np
import pytest

import jaxplan as jp
from jaxplan.store import Store
from jaxplan.store.files import lock
from jaxplan.store.files.log import Log

fcntl = pytest.importorskip("fcntl")


def write_everything(folder):
    with Store(folder, write=True) as store, closing(Log(folder, "logs/a")) as log:
        log.append(b"line")
        assert store.codec.decode(store.codec.encode(np.ones(10_000))).sum() == 10_000
        assert log.read() == [b"line"]
        return store.query("PRAGMA fullfsync")


def refuse_folders(monkeypatch, number):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))

    monkeypatch.delattr(fcntl, "F_FULLFSYNC", raising=False)
    monkeypatch.setattr(os, "fsync", fsync)


def test_a_folder_that_cannot_be_synced_is_no_failure_but_a_failing_disk_is(tmp_path, monkeypatch):
    refuse_folders(monkeypatch, errno.EINVAL)
    write_everything(tmp_path / "a")
    refuse_folders(monkeypatch, errno.EIO)
    with pytest.raises(jp.StoreError, match="Input/output error"):
        write_everything(tmp_path / "b")


def test_on_macos_every_sync_empties_the_drives_cache(tmp_path, monkeypatch):
    flushed = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda fd, what: flushed.append(os.fstat(fd).st_ino))
    for name in ("fsync", "fdatasync"):
        monkeypatch.setattr(os, name, pytest.fail, raising=False)
    assert write_everything(tmp_path) == [(1,)]
    files = [tmp_path / "logs/a", tmp_path / "logs", *(tmp_path / "arrays").iterdir()]
    assert {file.stat().st_ino for file in files} <= set(flushed)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_keep_the_lock(tmp_path):
    from_child, to_parent = os.pipe()
    from_parent, to_child = os.pipe()
    with Store(tmp_path, write=True):
        if not (child := os.fork()):
            os.write(to_parent, b"1")
            os.read(from_parent, 1)
            os._exit(0)
        os.read(from_child, 1)
    try:
        with Store(tmp_path, write=True) as store:
            assert store.query("PRAGMA user_version") == [(1,)]
    finally:
        os.write(to_child, b"1")
        os.waitpid(child, 0)
        for descriptor in (from_child, to_parent, from_parent, to_child):
            os.close(descriptor)


@pytest.fixture
def move(monkeypatch):
    """Each machine has its own locks. Gives a function that makes this process another machine."""
    monkeypatch.setattr(fcntl, "flock", lambda descriptor, operation: None)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.3)
    return lambda name: monkeypatch.setattr(socket, "gethostname", lambda: name)


def test_a_second_machine_is_refused_where_locks_are_local(tmp_path, move, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 3.0)
    move("one")
    with Store(tmp_path, write=True):
        move("two")
        with pytest.raises(jp.StoreError, match=rf"being written by .*{os.getpid()} on one"):
            lock.WriterLock(tmp_path)


def test_a_reader_does_not_roll_back_another_machines_commit(tmp_path, move):
    move("one")
    with Store(tmp_path / "live", write=True) as store:
        store.query("PRAGMA cache_size = 1")
        with store.transaction() as connection:
            connection.execute("CREATE TABLE t AS SELECT zeroblob(1000000)")
            seen = shutil.copytree(store.folder, tmp_path / "seen")  # The files, with no locks.
    move("two")
    with pytest.raises(jp.StoreError, match="middle of a commit"):
        Store(seen)
    os.utime(seen / "writer.lease", (0, 0))
    with Store(seen) as reader:
        assert not reader.has_table("t")


@pytest.mark.parametrize("is_empty", [False, True])
def test_the_lease_of_a_machine_that_died_lapses(tmp_path, move, is_empty):
    move("one")
    with Store(tmp_path, write=True):
        left = (tmp_path / "writer.lease").read_bytes()
    (tmp_path / "writer.lease").write_bytes(b"" if is_empty else left)
    move("two")
    with Store(tmp_path, write=True):
        assert "two" in (tmp_path / "writer.lease").read_text()


def test_a_writer_whose_lease_was_taken_over_writes_no_more(tmp_path, move):
    def write_for(seconds):
        for _ in range(100 * seconds):
            with store.transaction():
                time.sleep(0.01)

    with Store(tmp_path, write=True) as store:
        (tmp_path / "other").write_text("another machine's")
        (tmp_path / "other").replace(tmp_path / "writer.lease")
        with pytest.raises(jp.StoreError, match="no longer the writer"):
            write_for(30)
    assert (tmp_path / "writer.lease").read_text() == "another machine's"
