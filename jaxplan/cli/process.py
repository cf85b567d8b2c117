"""What the command line, unlike the library, may change about its process."""

import codecs
import gc
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from enum import IntEnum

import typer

from jaxplan.cli.compile_cache import use_compile_cache
from jaxplan.core.errors import JaxplanError
from jaxplan.core.threads.signals import Interrupts


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    SUSPENDED = 3


def tune_process(caches_compiles: bool = True) -> None:
    """Set up a process that has not imported JAX. One that has belongs to somebody else."""
    if "jax" in sys.modules:
        return
    # Imports and trials make millions of objects that stay. Collecting them often finds nothing.
    gc.set_threshold(200_000, 20, 20)
    if caches_compiles:
        use_compile_cache()


def escape_unprintable() -> None:
    """A name such as `Δt` must not end a command whose output is ASCII, or a Windows code page."""
    if (
        isinstance(sys.stdout, io.TextIOWrapper)
        and codecs.lookup(sys.stdout.encoding).name != "utf-8"
    ):
        sys.stdout.reconfigure(errors="backslashreplace")


@contextmanager
def working() -> Iterator[None]:
    """Errors become a message and a status. What an experiment prints is progress, not a result."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except JaxplanError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        raise typer.Exit(Exit.BAD_INPUT) from error


@contextmanager
def interruptible() -> Iterator[None]:
    """SIGTERM, which is how a cluster ends a job, is taken as Ctrl-C is."""
    interrupts = Interrupts()
    try:
        with interrupts.handled():
            yield
    except KeyboardInterrupt:
        message = "Interrupted. Finished trials are stored; run the command again to resume."
        print(message, file=sys.stderr, flush=True)
        os._exit(128 + interrupts.received)  # A normal exit would wait for the batches inside XLA.
