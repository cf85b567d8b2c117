"""The machines of a connected Ray cluster, and starting a worker process on one."""

import textwrap
from typing import Any, NamedTuple

import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_ENVIRONMENT = {
    # A driver may be using the GPU outside Ray, and JAX would ask for most of its memory at once.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    # Ray shows a worker only the GPUs that it has reserved, but by default all if that is none.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",
}
_LOSSES = (
    exceptions.RayActorError,
    exceptions.ActorUnschedulableError,
    exceptions.ObjectLostError,
    exceptions.OutOfMemoryError,
    exceptions.NodeDiedError,
    exceptions.LocalRayletDiedError,
    exceptions.WorkerCrashedError,
)
"""These have no common base but `RayError`, which a failure of the worker's own code has too."""


class Machine(NamedTuple):
    """A Ray node. In jaxplan, "node" is taken."""

    id: str
    address: str
    labels: dict[str, str]
    cpus: int
    gpus: int

    def __str__(self) -> str:
        return f"{self.id[:8]} at {self.address}"


def machines() -> list[Machine]:
    """Those that are alive."""
    return [
        Machine(
            node["NodeID"],
            node["NodeManagerAddress"],
            {key: value for key, value in node["Labels"].items() if key != "ray.io/node-id"},
            *(int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU")),
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def spawn(cls: type, machine: Machine, *args: Any, gpus: int | None = None) -> Any:
    """An actor, which ends with its handle.

    It reserves `gpus`, by default all of the machine's, and sees no others. It is pinned by id and
    reserves no CPU: Ray would wait for ever for a label that no node has, or for a CPU that
    something else holds.
    """
    pin = NodeAffinitySchedulingStrategy(machine.id, soft=False)
    actor: Any = ray.remote(cls)
    options = {"scheduling_strategy": pin, "runtime_env": {"env_vars": _ENVIRONMENT}}
    reserved = machine.gpus if gpus is None else gpus
    return actor.options(num_cpus=0, num_gpus=reserved, **options).remote(*args)


def is_lost(error: exceptions.RayError) -> bool:
    """Whether a call failed because its process or machine is gone."""
    return isinstance(error, _LOSSES) or isinstance(getattr(error, "cause", None), _LOSSES)


def gist(error: Exception) -> str:
    """The end of Ray's long account, which is where the cause is."""
    line = str(error).strip().rpartition("\n")[2]
    return textwrap.shorten(line, 200).rstrip(".")
