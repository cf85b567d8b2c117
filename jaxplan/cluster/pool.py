"""The caller's side of the pool: one worker for each machine, and calls of what it keeps."""

import hashlib
import itertools
import threading
import types
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ray

from jaxplan.cluster.actor import Actor, Function, Terms
from jaxplan.cluster.files import Files, Upload
from jaxplan.cluster.machines import Machine, gist, is_lost, machines, spawn
from jaxplan.cluster.messages import Reply, Server
from jaxplan.cluster.pickling import pack, unpack
from jaxplan.cluster.setup import Setup
from jaxplan.core.errors import ExecutionError, JaxplanError
from jaxplan.core.lru import LRU
from jaxplan.core.settings import JaxSettings
from jaxplan.core.threads.cancelling import Cancelled
from jaxplan.core.threads.cores import GRACE_SECONDS
from jaxplan.core.threads.waiting import start

ATTEMPTS = 3
"""How many workers may die under one call."""
_FUNCTIONS_KEPT = 64
"""A worker keeps this many, and two more for each slot: the one that runs there, and the next."""
_REMOVE_SECONDS = 2.0

_workers: dict[str, "WorkerHandle"] = {}
"""By the id of their machine."""
_lock = threading.RLock()
"""It guards `_workers`, and the calls of each."""
_numbers = itertools.count()


class Lost(Exception):
    """A call's worker is gone. The message is Ray's reason."""


class _Sent(NamedTuple):
    """A function that a worker was sent."""

    number: int
    arrival: Any
    """A method that takes this as an argument waits until the function is there."""
    code: list[Any]


class WorkerHandle:
    """A machine's worker, what it has been sent, and what it is doing."""

    def __init__(self, machine: Machine, gpus: int) -> None:
        self.machine, self.gpus, self.job = machine, gpus, _job()
        self.capacity = _FUNCTIONS_KEPT + 2 * machine.slots
        self.actor = spawn(Actor, machine, gpus, max(1, machine.slots), self.capacity)
        self.started: Future[None] = self.actor.ready.remote().future()
        self.calls: frozenset[WorkerCall] = frozenset()
        self.is_retired = False
        self.stays = False
        """Whether a caller wants it for the life of the connection."""
        self.sent: LRU[Hashable, _Sent] = LRU(self.capacity)
        self.sending = threading.Lock()
        self._written: dict[tuple[str, Path], list[Any]] = {}

    @property
    def is_ready(self) -> bool:
        return self.started.done() and not (self.started.exception() or self.is_retired)

    def keep(self, key: Hashable, data: bytes, code: list[Any], upload: Upload | None) -> _Sent:
        """Send a pickled function, after those of its files that the worker lacks."""
        name, after = None, []
        if upload:
            name, write = upload.files.name, self.actor.write.remote
            for path in upload.paths:
                if (name, path) not in self._written:
                    blocks = upload.files.blocks(path)
                    self._written[name, path] = [write(name, path, *block) for block in blocks]
                after += self._written[name, path]
        number, setup = next(_numbers), Setup.here(map(_module_of, code))
        arrival = self.actor.keep.remote(number, data, setup, name, *after)
        return self.sent.put(key, _Sent(number, arrival, code))

    def retire(self) -> None:
        """Take it out of the pool. Its process ends once it has no calls."""
        with _lock:
            self.is_retired = True
            if _workers.get(self.machine.id) is self:
                del _workers[self.machine.id]
            if not self.calls:
                ray.kill(self.actor)


def alive() -> list[Machine]:
    """The cluster's machines. Workers on any others, or of an earlier connection, are forgotten."""
    job, found = _job(), {machine.id: machine for machine in machines()}
    with _lock:
        for id, worker in list(_workers.items()):
            if id not in found or worker.job != job:
                _workers.pop(id).is_retired = True
    return list(found.values())


def worker_on(machine: Machine, gpus: int) -> WorkerHandle:
    """The machine's worker. One that has reserved fewer than `gpus` makes way for a new one."""
    with _lock:
        if (worker := _workers.get(machine.id)) and worker.gpus < gpus:
            worker.retire()
        if machine.id not in _workers:
            _workers[machine.id] = WorkerHandle(machine, gpus)
        return _workers[machine.id]


def leave(workers: Sequence[WorkerHandle], files: Files) -> None:
    """Remove the copies of `files`, and end the workers that hold GPUs or that nobody wants."""
    workers = [worker for worker in workers if not worker.is_retired]
    try:
        if removed := [worker.actor.remove.remote(files.name) for worker in workers]:
            ray.wait(removed, num_returns=len(removed), timeout=_REMOVE_SECONDS)
    finally:
        for worker in workers:
            if worker.gpus or not worker.stays:
                worker.retire()


class WorkerCall:
    """`function(argument, host)`, to be run by a worker, and by another if that one is lost.

    `assign` it, `send` it, and once its `future` is done, `collect` it. `name` begins its errors.
    A worker is sent the function once for each `key`, which by default is the hash of its pickle.
    The user's code goes in the pickles, unless it is in an `upload`.

    The function may call the methods of `served` through `host.caller`. They run in this process,
    in order, on a thread that the call has to itself, and all have ended when `future` is done.
    """

    worker: WorkerHandle

    def __init__(
        self,
        name: str,
        function: Function,
        argument: Any,
        key: Hashable = None,
        upload: Upload | None = None,
        settings: JaxSettings | None = None,
        served: object = None,
    ) -> None:
        self.name, self._function, self._upload, self._served = name, function, upload, served
        self._key = key or hashlib.sha256(self._pack(function)[0]).digest()
        self._argument = self._pack(argument)[0]
        self._settings = settings or JaxSettings.portable()
        self.losses = 0
        self.future: Future[bytes | None] = Future()
        self.future.set_result(None)  # There is nothing to wait for until it is sent.
        self.on_sent: Callable[[int], None] = lambda size: None
        """It is told the number of bytes whenever the function has to be sent."""
        self._running: Any = None
        self._server: Server | None = None

    def assign(self, worker: WorkerHandle, cpus: int = 0) -> None:
        """With `cpus`, the worker's kernels use only so many of its machine's."""
        with _lock:
            self.worker, self._cpus = worker, cpus or worker.machine.cpus
            worker.calls |= {self}

    def assign_least_busy(self, among: Sequence[Machine], most_gpus: int) -> None:
        """Of idle machines, one that has a worker already comes first."""

        def load(machine: Machine) -> tuple[int, bool]:
            worker = _workers.get(machine.id)
            return (len(worker.calls), False) if worker else (0, True)

        with _lock:
            machine = min(among, key=load)
            self.assign(worker_on(machine, min(machine.gpus, most_gpus)))

    def send(self) -> None:
        worker, data = self.worker, None
        with worker.sending:
            if (sent := worker.sent.get(self._key)) is None:
                data, code = self._pack(self._function)
                sent = worker.keep(self._key, data, code, self._upload)
        mailbox = None if self._served is None else next(_numbers)
        terms = Terms(self._settings, self._cpus, mailbox)
        self._running = worker.actor.call.remote(sent.number, self._argument, terms, sent.arrival)
        self._sent, self.future = sent, self._running.future()
        if mailbox is not None:
            self._server = Server(partial(worker.actor.exchange.remote, mailbox))
            self.future = start(partial(self._server.serve, self._answer, self.future))
        if data is not None:
            self.on_sent(len(data))

    def _answer(self, message: bytes) -> bytes:
        """The pickle of what the served object's method returns or raises."""
        code, by_value = self._sent.code, self._upload is None
        with self._settings.entered():
            try:
                method, args, kwargs = unpack(message, code)[0]
                value = getattr(self._served, method)(*args, **kwargs)
                return pack(Reply(value), code, by_value)[0]
            except (Exception, Cancelled) as error:
                with suppress(Exception):
                    return pack(Reply(None, error), code, by_value)[0]
                return pack(Reply(None, RuntimeError(f"{type(error).__name__}: {error}")))[0]

    def collect(self) -> Any:
        """What the function returned, or a `JaxplanError` for what it raised.

        The result is None if the worker had dropped the function, so the call was sent again.
        Raises `Lost` if the worker has died, and `ExecutionError` if it fails in another way.
        """
        worker = self.worker
        if error := self.future.exception():
            self._unassign()
            worker.retire()
            self.losses += 1
            if is_lost(error):
                raise Lost(gist(error)) from error
            raise ExecutionError(
                f"{self.name} failed with its worker on Ray node {worker.machine}: {gist(error)}.",
                "Check that node's temporary folder, and its versions of Python and jaxplan.",
            ) from error
        if (data := self.future.result()) is None:
            with worker.sending:
                if worker.sent.get(self._key) is self._sent:
                    worker.sent.discard(self._key)
            self.send()
            return None
        self._unassign()
        answer = unpack(data, self._sent.code)[0]
        if not isinstance(answer, Exception) or isinstance(answer, JaxplanError):
            return answer
        failure = ExecutionError(
            f"{self.name} failed on Ray node {worker.machine}: {type(answer).__name__}: {answer}",
            "A worker needs the same libraries as its caller, and results that pickle.",
        )
        failure.__cause__ = answer
        return failure

    def _unassign(self) -> None:
        with _lock:
            self._running = self._server = None
            self.worker.calls -= {self}
            if self.worker.is_retired:
                self.worker.retire()

    def _pack(self, value: Any) -> tuple[bytes, list[Any]]:
        try:
            return pack(value, by_value=self._upload is None)
        except Exception as error:
            raise ExecutionError(
                f"{self.name} cannot be sent to a worker: {error}.",
                "What its kernels use must pickle. Open files and make locks inside them.",
            ) from error


def cancel(calls: Sequence[WorkerCall]) -> None:
    """Give up those that have not been collected. See `Actor.call` for what follows.

    This waits, for at most `GRACE_SECONDS`, for those that are served an object to end.
    """
    calls = [call for call in calls if call in call.worker.calls]
    try:
        for call in calls:
            if call._running is not None:
                ray.cancel(call._running)
        wait([call.future for call in calls if call._server], GRACE_SECONDS)
    finally:
        for call in calls:
            if call._server:
                call._server.close()
            call._unassign()


def _job() -> str:
    return ray.get_runtime_context().get_job_id()


def _module_of(code: Any) -> str:
    is_module = isinstance(code, types.ModuleType)
    return code.__name__ if is_module else str(getattr(code, "__module__", ""))
