"""Joining a running Ray cluster, listing its machines, and starting a process on one."""

import logging
import os
import socket
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from jaxplan.core.errors import ConfigError
from jaxplan.core.threads.signals import handlers_restored

NODE_LABEL = "ray.io/node-id"
_MOST_REQUESTS = 100_000
"""How many an actor takes at once. At Ray's 1,000, replies could queue behind waiting calls."""
_PROBE_SECONDS = 5.0
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_SETTINGS_FRAME = b"\x04"
_FIX = "Give the HOST:PORT that `ray start --head` printed, or auto. jaxplan does not start Ray."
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


@contextmanager
def joined(address: str) -> Iterator[None]:
    """A connection to the cluster. One that the caller made is used as it is, and left open.

    The address is probed first: given a bad one, Ray retries for minutes or starts its own.
    """
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    if address != "auto":
        _probe(address)
    if ray.is_initialized():
        yield
        return
    try:
        try:
            with handlers_restored():  # Ray's handler of SIGTERM would exit without a word.
                ray.init(address, logging_level=logging.ERROR)
        except Exception as error:
            raise _refused(address, gist(error)) from error
        yield
    finally:
        ray.shutdown()


def _probe(address: str) -> None:
    """Ray speaks gRPC, whose servers open with an HTTP/2 settings frame (RFC 9113, 3.4)."""
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        host, port = url.hostname, url.port or (10001 if url.scheme == "ray" else None)
        if not (host and port) or url.scheme not in ("", "ray"):
            raise ValueError("expected a host and a port")
        with socket.create_connection((host, port), _PROBE_SECONDS) as connection:
            if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
                return
            connection.sendall(_HTTP2_GREETING)
            with connection.makefile("rb") as answer:
                if answer.read(4)[3:] != _SETTINGS_FRAME:
                    raise ValueError("something else answers there, perhaps the dashboard")
    except (OSError, ValueError) as error:
        raise _refused(address, getattr(error, "strerror", None) or str(error)) from error


def _refused(address: str, cause: str) -> ConfigError:
    return ConfigError(f"cannot join a Ray cluster at {address!r}: {cause}.", _FIX)


class Machine(NamedTuple):
    """A Ray node. In jaxplan, "node" is taken."""

    id: str
    address: str
    labels: dict[str, str]
    cpus: int
    gpus: int

    @property
    def slots(self) -> int:
        """How many tasks that compute it runs at once. One takes all of its GPUs."""
        return 1 if self.gpus else self.cpus

    def __str__(self) -> str:
        return f"{self.id[:8]} at {self.address}"


def machines() -> list[Machine]:
    """Those that are alive."""
    return [
        Machine(
            node["NodeID"],
            node["NodeManagerAddress"],
            {key: value for key, value in node["Labels"].items() if key != NODE_LABEL},
            *(int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU")),
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def spawn(cls: type, machine: Machine, gpus: int, *args: Any) -> Any:
    """An actor, which ends with its handle.

    It reserves `gpus`, and sees no others. It is pinned by id and reserves no CPU: Ray would wait
    for ever for a label that no node has, or for a CPU that something else holds. A caller that
    will keep CPUs busy makes a `Reservation`.
    """
    pin = NodeAffinitySchedulingStrategy(machine.id, soft=False)
    actor: Any = ray.remote(cls)
    options = {"scheduling_strategy": pin, "runtime_env": {"env_vars": _ENVIRONMENT}}
    actor = actor.options(num_cpus=0, num_gpus=gpus, max_concurrency=_MOST_REQUESTS, **options)
    return actor.remote(*args)


def is_lost(error: BaseException) -> bool:
    """Whether a call failed because its process or machine is gone."""
    return isinstance(error, _LOSSES) or isinstance(getattr(error, "cause", None), _LOSSES)


def gist(error: BaseException) -> str:
    """The end of Ray's long account, which is where the cause is."""
    line = str(error).strip().rpartition("\n")[2]
    return textwrap.shorten(line, 200).rstrip(".")
