"""Running one call on a machine that has a label, and waiting for its answer."""

from collections.abc import Callable
from typing import Any

from jaxplan.cluster.machines import Machine
from jaxplan.cluster.pool import ATTEMPTS, Lost, WorkerCall, alive, cancel
from jaxplan.core.errors import ExecutionError
from jaxplan.core.threads.cancelling import CancelScope

GPU_SECONDS = 120.0
"""How long a new worker waits for a GPU. Ray itself would wait for ever."""


def run_labelled(
    call: WorkerCall, label: str, value: str, scope: CancelScope, on_retry: Callable[[str], None]
) -> Any:
    """What `call.collect` gives, on the least busy machine whose `label` is `value`."""
    while True:
        # The call runs on JAX's default device, so it has no use for a second GPU.
        call.assign_least_busy(_labelled(call, label, value), most_gpus=1)
        call.worker.stays = True
        try:
            return _answer(call, scope)
        except Lost as loss:
            problem = f"{call.name} lost its worker on Ray node {call.worker.machine}"
            if call.losses == ATTEMPTS:
                fix = "Check that it has jaxplan and enough memory. Ray's logs there say more."
                raise ExecutionError(f"{problem}: {loss}.", fix) from loss.__cause__
        finally:
            cancel([call])
        on_retry(f"{problem}, and is tried again")


def _answer(call: WorkerCall, scope: CancelScope) -> Any:
    worker = call.worker
    if worker.gpus and not scope.wait(worker.started, GPU_SECONDS):
        worker.retire()
        raise ExecutionError(
            f"{call.name} has waited {GPU_SECONDS:g} s for a GPU on Ray node {worker.machine}.",
            "Other work has reserved them all: see `ray status`. End it, or run later.",
        )
    call.send()
    while True:
        scope.wait(call.future)
        if (answer := call.collect()) is not None:
            return answer


def _labelled(call: WorkerCall, label: str, value: str) -> list[Machine]:
    machines = alive()
    if fitting := [machine for machine in machines if machine.labels.get(label) == value]:
        return fitting
    listing = ""
    for machine in machines:
        labels = ", ".join(map("=".join, sorted(machine.labels.items())))
        listing += f"\n    {machine}: {labels or 'no labels'}"
    raise ExecutionError(
        f"{call.name} needs a Ray node labelled {label}={value}, but the cluster has:{listing}",
        f"Start one with `ray start --labels {label}={value} ...`, or name another target.",
    )
