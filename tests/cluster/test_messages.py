"""A running call that talks to its caller, on a real cluster."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

pytestmark = pytest.mark.xdist_group("ray")


class Missing(Exception):
    pass


class Shelf:
    def __init__(self):
        self.items, self.is_used = {}, threading.Event()

    def put(self, name, *, item):
        self.items[name] = item
        self.is_used.set()

    def get(self, name):
        if name not in self.items:
            raise Missing(name)
        return self.items[name]


def sent(cluster, function, shelf):
    from jaxplan.cluster import pool

    call = pool.WorkerCall("a test", function, None, served=shelf)
    call.assign_least_busy([each for each in pool.alive() if each.id == cluster.w1], most_gpus=0)
    call.send()
    return call


def test_a_call_gets_results_and_errors_from_its_caller(cluster):
    def talk(_, host):
        shelf = host.caller
        shelf.put("double", item=2 * shelf.get("large"))
        with pytest.raises(Missing, match="nothing"):
            shelf.get("nothing")
        with pytest.raises(TypeError, match="lock"):
            shelf.get("lock")
        with ThreadPoolExecutor(4) as threads:
            return list(threads.map(shelf.get, range(20)))

    shelf, large = Shelf(), np.arange(2_000_000.0)
    shelf.items = {"large": large, "lock": threading.Lock()} | {n: n * n for n in range(20)}
    assert sent(cluster, talk, shelf).collect() == [n * n for n in range(20)]
    np.testing.assert_array_equal(shelf.items["double"], 2 * large)


def test_a_cancelled_call_may_save_and_then_is_refused(cluster, tmp_path):
    from jaxplan.cluster import pool
    from jaxplan.core.threads.cancelling import Cancelled

    def save(_, host):
        host.caller.put("began", item=None)
        host.cancel.wait()
        try:
            while True:
                host.caller.put("saved", item=True)
                time.sleep(0.01)
        except Cancelled:
            (tmp_path / "refused").touch()

    shelf = Shelf()
    call = sent(cluster, save, shelf)
    assert shelf.is_used.wait(120)
    pool.cancel([call])
    assert shelf.items["saved"]
    deadline = time.monotonic() + 120
    while not (tmp_path / "refused").exists():
        assert time.monotonic() < deadline
        time.sleep(0.02)
