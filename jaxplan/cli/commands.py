"""The commands, their arguments and their exit statuses."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from enum import IntEnum, StrEnum
from pathlib import Path
from typing import Annotated

import typer

from jaxplan import __version__
from jaxplan.core.errors import JaxplanError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


class Exit(IntEnum):
    FAILED = 1
    BAD_INPUT = 2
    INTERRUPTED = 130


class Format(StrEnum):
    JSON = "json"


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, and exit with its status."""
    app(arguments, prog_name="jaxplan")


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except JaxplanError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        raise typer.Exit(Exit.BAD_INPUT) from error


def _show_version(asked: bool) -> None:
    if asked:
        print(f"jaxplan {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Run JAX experiments from configs: compiled once, batched and resumable."""


@app.command()
def run(
    config: Annotated[Path, typer.Argument(help="A YAML config.", metavar="CONFIG")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(help="Set a key, or sweep it with key=1,2,3.", metavar="[KEY=VALUE]..."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="The folder for results.", metavar="DIR", show_default="runs/CONFIG"),
    ] = None,
) -> None:
    """Run a config's trials, except those that are already stored, and show the best."""
    from jaxplan.cli.display import ProgressBar, show_summary
    from jaxplan.sweep.config import read_config
    from jaxplan.sweep.run import run_sweep

    with _plain_errors():
        try:
            # What an experiment prints is progress, not a result.
            with redirect_stdout(sys.stderr), ProgressBar() as bar:
                results = run_sweep(read_config(config, overrides or ()), out, bar.update)
        except KeyboardInterrupt:
            message = "Interrupted. Finished trials are stored; run the command again to resume."
            print(message, file=sys.stderr, flush=True)
            os._exit(Exit.INTERRUPTED)  # A normal exit would wait for the batches inside XLA.
        show_summary(results, bar.total)
    if any(trial.status == "failed" for trial in results):
        raise typer.Exit(Exit.FAILED)


@app.command()
def results(
    folder: Annotated[Path, typer.Argument(help="The folder that a run wrote.", metavar="DIR")],
    format: Annotated[Format, typer.Option(help="How to write them.")] = Format.JSON,
) -> None:
    """Write a row for each finished trial of the latest run."""
    from jaxplan.sweep.export import write_json
    from jaxplan.sweep.results import load, settings

    with _plain_errors():
        found = load(folder)
        {Format.JSON: write_json}[format](found, sys.stdout)
    if unfinished := settings(found)["trials"] - len(found):
        print(f"{unfinished} more trials of this run have not finished.", file=sys.stderr)
