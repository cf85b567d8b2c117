import errno
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import jaxplan as jp
from jaxplan.store import Store
from jaxplan.store.values import arrays

WRITER = """
import sys
from jaxplan.store import Store
with Store(sys.argv[1], write=True) as store, store.transaction() as connection:
    connection.execute("INSERT INTO t VALUES (2)")
    print("writing", flush=True)
    input()
"""


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "odd ?#% name"
    with Store(folder, write=True) as store, store.transaction() as connection:
        connection.execute("CREATE TABLE t (x)")
        connection.execute("INSERT INTO t VALUES (1)")
    return folder


def test_a_live_writer_admits_only_readers_and_a_killed_one_blocks_nobody(folder):
    command = [sys.executable, "-c", WRITER, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        try:
            assert writer.stdout.readline().strip() == b"writing"
            with pytest.raises(jp.StoreError, match=f"being written by .*{writer.pid}"):
                Store(folder, write=True)
            with Store(folder) as reader:
                assert reader.query("SELECT x FROM t") == [(1,)]
        finally:
            writer.kill()
    with Store(folder, write=True) as store:
        assert store.query("SELECT x FROM t") == [(1,)]
        assert store.query("PRAGMA journal_mode") == [("delete",)]


def test_threads_share_a_store_and_a_failed_transaction_leaves_nothing(folder):
    def add(i):
        with store.transaction() as connection:
            [(x,)] = store.query("SELECT x FROM t")
            connection.execute("UPDATE t SET x = ?", (x + 1,))
            if i % 2:
                raise KeyError

    with Store(folder, write=True) as store, Store(folder, write=True) as twin:
        with ThreadPoolExecutor(4) as pool:
            for i in range(20):
                pool.submit(add, i)
        assert twin.query("SELECT x FROM t") == [(11,)]


@pytest.mark.parametrize(
    ("change", "message"),
    [("user_version = 3", "format version 3.*version 2"), ("application_id = 7", "not a jaxplan")],
)
def test_a_newer_or_foreign_database_is_refused(folder, change, message):
    with closing(sqlite3.connect(folder / "store.sqlite")) as connection:
        connection.execute(f"PRAGMA {change}")
    for write in (False, True):
        with pytest.raises(jp.StoreError, match=message):
            Store(folder, write)


def test_a_missing_or_damaged_store_is_named(folder):
    with pytest.raises(jp.StoreError, match="no store in"):
        Store(folder / "none")
    assert not (folder / "none").exists()
    (folder / "store.sqlite").write_bytes(b"nonsense" * 100)
    with pytest.raises(jp.StoreError, match="damaged"):
        Store(folder)


def test_a_full_disk_is_named_and_loses_nothing(folder, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with Store(folder, write=True) as store:
        store.query("PRAGMA max_page_count = 3")
        with pytest.raises(jp.StoreError, match="disk is full"), store.transaction() as connection:
            connection.execute("INSERT INTO t VALUES (zeroblob(100000))")
        monkeypatch.setattr(arrays, "sync_file", full)
        with pytest.raises(jp.StoreError, match="disk is full"):
            store.codec.encode(np.zeros(10_000))
        assert store.query("SELECT x FROM t") == [(1,)]
    assert not list((folder / "arrays").iterdir())
