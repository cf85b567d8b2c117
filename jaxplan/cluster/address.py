"""Joining a running Ray cluster. Given a bad address, Ray retries for minutes or starts its own."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

import ray

from jaxplan.cluster.machines import gist
from jaxplan.core.errors import ConfigError
from jaxplan.core.threads.signals import handlers_restored

_PROBE_SECONDS = 5.0
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_SETTINGS_FRAME = b"\x04"
_FIX = "Give the HOST:PORT that `ray start --head` printed, or auto. jaxplan does not start Ray."


@contextmanager
def joined(address: str) -> Iterator[None]:
    """A connection that the caller made is used as it is, and left open."""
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
