"""The workers of a whole cluster, taken for calls that compute, with what they have reserved."""

import logging
import math
import time
from collections import Counter
from concurrent.futures import Future

from jaxplan.cluster import pool
from jaxplan.cluster.files import Files
from jaxplan.cluster.machines import Machine, gist
from jaxplan.cluster.pool import ATTEMPTS, WorkerCall, WorkerHandle
from jaxplan.cluster.reservation import Reservation
from jaxplan.core.errors import ConfigError, ExecutionError
from jaxplan.core.threads.cancelling import POLL_SECONDS

CENSUS_SECONDS = 0.5
"""How often Ray is asked for new machines and CPUs, while a call waits for room."""
BLOCKED_SECONDS = 120.0
"""How long a call waits when other work holds everything. Ray itself would wait for ever."""
_GRANT_SECONDS = 0.25
"""How long a new reservation is waited for. Ray grants CPUs that are free in about 0.01 s."""
_QUIET_SECONDS = 1.0
"""A shorter wait for a CPU is not mentioned: Ray takes a moment to see that one is free."""
_START_SECONDS = 30.0
"""How long the first call waits for every worker, so that the work is spread from the start."""
_log = logging.getLogger("jaxplan")


class Fleet:
    """Nothing is started or reserved until a call needs room. Machines may come and go."""

    def __init__(self) -> None:
        self.files = Files()
        self._workers: dict[str, WorkerHandle] = {}
        self._reservations: dict[str, Reservation] = {}
        """Like `_workers`, by the id of their machine. One outlasts a worker that is replaced."""
        self._false_starts: Counter[str] = Counter()
        self._last_loss = "none of its nodes has a CPU or a GPU"
        self._next_census = 0.0
        self._start_deadline = self._blocked_since = math.inf
        self._has_warned = False
        if not self.usable():
            raise ConfigError(f"the Ray cluster cannot run trials: {self._last_loss}.", "Add one.")

    def usable(self) -> list[Machine]:
        """Those with GPUs, if there are any: a job's width suits one kind of machine."""
        alive = [machine for machine in pool.alive() if self._false_starts[machine.id] < ATTEMPTS]
        return [m for m in alive if m.gpus] or [m for m in alive if m.cpus]

    def starting(self) -> list[Future[None]]:
        """A future for each worker that is on its way."""
        workers = self._workers.values()
        return [w.started for w in workers if not (w.started.done() or w.is_retired)]

    def assign(self, call: WorkerCall) -> bool:
        """Assign `call` to the least busy worker, and say whether any had room for it.

        Raises `ExecutionError` if no machine is left, or nothing has been free for too long.
        """
        if time.monotonic() >= self._next_census:
            self._take_census()
        if self.starting() and time.monotonic() < self._start_deadline:
            return False
        self._start_deadline = 0.0
        if not (free := [w for w in self._workers.values() if self._has_room(w, call)]):
            return False
        worker = min(free, key=lambda worker: len(worker.calls) / self._slots(worker))
        call.assign(worker, cpus=0 if worker.gpus else self._slots(worker))
        return True

    def lose(self, worker: WorkerHandle, how: str, warns: bool = True) -> None:
        """The next census replaces the worker, if its machine is still there."""
        if self._workers.get(worker.machine.id) is worker:
            del self._workers[worker.machine.id]
            self._last_loss = f"the worker on Ray node {worker.machine} {how}"
            if warns:
                _log.warning("%s. The sweep goes on without it.", self._last_loss)

    def close(self) -> None:
        try:
            pool.leave(list(self._workers.values()), self.files)
        finally:
            while self._reservations:
                self._reservations.popitem()[1].release()

    def _slots(self, worker: WorkerHandle) -> int:
        """How many calls it may run at once. One with GPUs starts only once it has them all."""
        if worker.is_retired:
            return 0
        if worker.gpus:
            return int(worker.is_ready)
        reservation = self._reservations.get(worker.machine.id)
        return reservation.cpus if reservation else 0

    def _has_room(self, worker: WorkerHandle, call: WorkerCall) -> bool:
        if not (worker.is_ready and (slots := self._slots(worker))):
            return False
        # A call's last try runs alone, so that it is known to be the one that kills its worker.
        if any(each.losses == ATTEMPTS - 1 for each in (call, *worker.calls)):
            return not worker.calls
        # A worker has a thread for each of its machine's slots. Only beyond those do calls queue.
        return len(worker.calls) < (2 * slots if slots == worker.machine.slots else slots)

    def _take_census(self) -> None:
        """Take the worker of each machine, with all of its GPUs and the CPUs that are free."""
        for worker in list(self._workers.values()):
            if worker.started.done() and (error := worker.started.exception()):
                worker.retire()
                self._false_starts[worker.machine.id] += 1
                is_final = self._false_starts[worker.machine.id] == ATTEMPTS
                self.lose(worker, f"cannot start: {gist(error)}", warns=is_final)
        machines = self.usable()
        self._workers |= {m.id: pool.worker_on(m, m.gpus) for m in machines}
        if all(worker.is_retired and not worker.calls for worker in self._workers.values()):
            raise ExecutionError(
                f"no node of the Ray cluster is left to run trials: {self._last_loss}.",
                "Each needs jaxplan. Finished trials are stored; run the command again to resume.",
            )
        self._reserve(machines)
        self._check_not_blocked()
        self._start_deadline = min(self._start_deadline, time.monotonic() + _START_SECONDS)
        self._next_census = time.monotonic() + CENSUS_SECONDS

    def _reserve(self, machines: list[Machine]) -> None:
        for id in self._reservations.keys() - {machine.id for machine in machines}:
            self._reservations.pop(id).release()
        new = [machine for machine in machines if machine.id not in self._reservations]
        for machine in new:
            self._reservations[machine.id] = Reservation(machine)
        deadline = time.monotonic() + _GRANT_SECONDS
        while True:
            for reservation in self._reservations.values():
                reservation.refresh()
            if time.monotonic() > deadline or all(self._reservations[m.id].is_whole for m in new):
                return
            time.sleep(POLL_SECONDS)

    def _check_not_blocked(self) -> None:
        workers = self._workers.values()
        if any(self._slots(worker) or (worker.is_retired and worker.calls) for worker in workers):
            self._blocked_since, self._has_warned = math.inf, False
            return
        self._blocked_since = min(self._blocked_since, time.monotonic())
        waited = time.monotonic() - self._blocked_since
        has_gpus = any(worker.gpus for worker in workers)
        lack = "no node has all of its GPUs free" if has_gpus else "no CPU is free"
        # A worker that waits for GPUs looks like one that is slow to start.
        if not self._has_warned and waited >= (_START_SECONDS if has_gpus else _QUIET_SECONDS):
            self._has_warned = True
            _log.warning(
                "On the Ray cluster, %s. The sweep waits up to %g s.", lack, BLOCKED_SECONDS
            )
        if waited >= BLOCKED_SECONDS:
            raise ExecutionError(
                f"the sweep has waited {BLOCKED_SECONDS:g} s, but on the Ray cluster {lack}.",
                "Other work has reserved them: see `ray status`. End it, or resume later.",
            )
