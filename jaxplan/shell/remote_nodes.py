"""The machines of a connected Ray cluster, and starting a worker process on one."""

import textwrap
from typing import Any, NamedTuple

import ray
from ray.exceptions import ActorUnschedulableError, ObjectLostError, RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_ENVIRONMENT = {
    # Several workers may share a GPU, and JAX would give the first of them most of its memory.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    # A worker reserves no GPU, and Ray may be set to hide them all from such a process.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}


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


def spawn(cls: type, machine: Machine, *args: Any) -> Any:
    """An actor, which ends with its handle.

    It is pinned by id and reserves nothing: Ray would wait for ever for a label that no node has,
    or for a CPU that something else holds.
    """
    pin = NodeAffinitySchedulingStrategy(machine.id, soft=False)
    actor: Any = ray.remote(cls)
    options = {"scheduling_strategy": pin, "runtime_env": {"env_vars": _ENVIRONMENT}}
    return actor.options(num_cpus=0, **options).remote(*args)


def is_lost(error: RayError) -> bool:
    """Whether a call failed because its process or machine is gone."""
    kinds = RayActorError, ActorUnschedulableError, ObjectLostError
    return isinstance(getattr(error, "cause", None) or error, kinds) or isinstance(error, kinds)


def gist(error: Exception) -> str:
    """The end of Ray's long account, which is where the cause is."""
    line = str(error).strip().rpartition("\n")[2]
    return textwrap.shorten(line, 200).rstrip(".")
