"""The commands, their arguments and their exit statuses."""

import atexit
import gc
import sys
from collections.abc import Container, Sequence
from contextlib import chdir
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxplan import __version__
from jaxplan.cli.process import Exit, escape_unprintable, interruptible, tune_process, working
from jaxplan.core.errors import ConfigError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

ConfigFile = Annotated[Path, typer.Argument(help="A YAML config.", metavar="CONFIG")]
Folder = Annotated[Path, typer.Argument(help="The folder that a run wrote.", metavar="DIR")]
AllRuns = Annotated[bool, typer.Option("--all", help="The trials of every run.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(help="Set a key, or sweep it with key=1,2,3.", metavar="[KEY=VALUE]..."),
]


class TableFormat(StrEnum):
    JSON = "json"
    CSV = "csv"
    PARQUET = "parquet"


class PlanFormat(StrEnum):
    TEXT = "text"
    JSON = "json"
    MERMAID = "mermaid"
    DOT = "dot"
    SVG = "svg"
    HLO = "hlo"


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, and exit with its status."""
    atexit.register(gc.freeze)  # Python would otherwise walk every object once more.
    app(arguments, prog_name="jaxplan")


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
    escape_unprintable()


def _exit_for(statuses: Container[str]) -> typer.Exit:
    if "failed" in statuses:
        return typer.Exit(Exit.FAILED)
    return typer.Exit(Exit.SUSPENDED if "suspended" in statuses else Exit.OK)


def _write(data: bytes) -> None:
    if not hasattr(sys.stdout, "buffer"):  # As in a notebook.
        print(data.decode(errors="backslashreplace"), end="")
        return
    sys.stdout.flush()
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(help="Where to write them.", metavar="DIR")],
) -> None:
    """Write a starter experiment, its data and its config."""
    files = [file for file in Path(__file__).with_name("starter").iterdir() if file.is_file()]
    with working():
        try:
            if taken := [file.name for file in files if (folder / file.name).exists()]:
                raise ConfigError(f"{folder / taken[0]} already exists.", "Give a new folder.")
            folder.mkdir(parents=True, exist_ok=True)
            for file in files:
                (folder / file.name).write_bytes(file.read_bytes())
        except OSError as error:
            problem = f"cannot write to {folder}: {error.strerror}."
            raise ConfigError(problem, "Give a folder that you may write to.") from error
    print(f"Wrote {', '.join(sorted(file.name for file in files))}. Next:")
    print(f"  jaxplan run {folder / 'config.yaml'} --out {folder / 'runs'}")
    print(f"  jaxplan report {folder / 'runs'}")


@app.command()
def run(
    config: ConfigFile,
    overrides: Overrides = None,
    out: Annotated[
        Path | None,
        typer.Option(help="The folder for results.", metavar="DIR", show_default="runs/CONFIG"),
    ] = None,
    ray: Annotated[
        str | None, typer.Option(help="Run the batches on this Ray cluster.", metavar="ADDRESS")
    ] = None,
    rerun: Annotated[
        bool, typer.Option("--rerun", help="Run every trial afresh, even if it is stored.")
    ] = False,
    shard: Annotated[
        str | None,
        typer.Option(help="Run share I of N, from 0. Shards may share a folder.", metavar="I/N"),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the config and what would run. Write nothing.")
    ] = False,
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="Write loops' records to DIR/tensorboard.")
    ] = False,
) -> None:
    """Run a config's trials, except those that are already stored, and show the best."""
    tune_process(caches_compiles=not dry_run)
    from jaxplan.cli.display import ProgressBar, show_forecast, show_summary
    from jaxplan.sweep.api import forecast, run_sweep
    from jaxplan.sweep.config.read import read_config
    from jaxplan.sweep.results.load import counts, has_no_best
    from jaxplan.sweep.run.driver import RunOptions, read_shard

    with working(), interruptible():
        options = RunOptions(ray, rerun, share := read_shard(shard), None, tensorboard)
        read = read_config(config, overrides or ())
        if dry_run:
            expected = forecast(read, out, options)
        else:
            with ProgressBar(sys.stderr.isatty()) as bar:
                found = run_sweep(read, out, bar, options)
            found = found.share(*share) if share else found
            # What one shard lacks, another may have.
            is_failure = has_no_best(found) and not share
    if dry_run:
        return show_forecast(read.composed(), expected)
    show_summary(found, bar.done, is_failure)
    raise typer.Exit(Exit.FAILED) if is_failure else _exit_for(counts(found))


@app.command()
def results(
    folder: Folder,
    format: Annotated[TableFormat, typer.Option(help="How to write them.")] = TableFormat.JSON,
    all_runs: AllRuns = False,
    running: Annotated[
        bool, typer.Option("--running", help="Also the trials that are still running.")
    ] = False,
) -> None:
    """Write a row for each trial of the latest run."""
    from jaxplan.cli.display import show_questions
    from jaxplan.sweep.results import export
    from jaxplan.sweep.results.load import load, settings, with_problems

    is_terminal = sys.stdout.isatty()
    with working():
        if format is TableFormat.PARQUET and is_terminal:
            raise ConfigError("Parquet is not text.", "Add > results.parquet to the command.")
        found = load(folder, all_runs, running)
        data = getattr(export, f"to_{format}")(found)
    _write(data)
    show_questions(with_problems(found), found, folder)
    if not all_runs and (unfinished := settings(found)["trials"] - len(found)):
        print(f"{unfinished} more trials of this run have not finished.", file=sys.stderr)


@app.command()
def report(folder: Folder, all_runs: AllRuns = False) -> None:
    """Write DIR/report.html: plots, the best trials, failures, the plan and provenance."""
    from jaxplan.sweep.results.report import write_report

    with working():
        file = write_report(folder, all_runs, running=True)
    print(file)


@app.command()
def plan(
    config: ConfigFile,
    overrides: Overrides = None,
    format: Annotated[PlanFormat, typer.Option(help="How to write it.")] = PlanFormat.TEXT,
) -> None:
    """Show the plan of a config's first trial, the backend of each loop, and diagnostics."""
    from jaxplan.sweep.config.read import read_config
    from jaxplan.sweep.run.examine import describe_loops, examples

    with working():
        read = read_config(config, overrides or ())
    with working(), examples(read, first_graph_only=True) as found:
        program, inputs, _, group = found[0]
        writers: dict[str, Any] = {
            PlanFormat.TEXT: lambda: (
                f"{str(program.plan).rstrip()}\n\n{describe_loops(read, group)}"
            ),
            PlanFormat.JSON: program.plan.to_json,
            PlanFormat.MERMAID: program.plan.to_mermaid,
            PlanFormat.DOT: lambda: program.plan.to_graph().to_graphviz(),
            PlanFormat.SVG: lambda: program.plan.to_graph().to_svg(),
            PlanFormat.HLO: lambda: program.lower(**inputs).as_text(),
        }
        text, diagnostics = writers[format](), program.diagnostics
    # In the formats that programs read, a short number is as likely to be a size or a position.
    secrets = read.secrets if format == "text" else read.secrets.without_short_numbers()
    text = secrets.redact(text)
    _write(f"{text.rstrip()}\n".encode(errors="backslashreplace"))
    for diagnostic in diagnostics:
        print(
            read.redact(f"Warning: {diagnostic}"),
            file=sys.stdout if format == "text" else sys.stderr,
        )


@app.command()
def gradcheck(
    config: ConfigFile,
    overrides: Overrides = None,
    wrt: Annotated[
        list[str] | None,
        typer.Option(help="An input to differentiate by.", metavar="NAME", show_default="all"),
    ] = None,
) -> None:
    """Compare derivatives with finite differences, at the first trial of each graph."""
    tune_process()
    from jaxplan.gradcheck import check_gradients
    from jaxplan.sweep.config.read import read_config
    from jaxplan.sweep.run.examine import examples

    stdout, verdicts = sys.stdout, set()
    with working(), examples(read_config(config, overrides or ())) as found:
        for program, inputs, params, _ in found:
            if len(found) > 1:
                print(f"With {params}:", file=stdout)
            checked = check_gradients(program, inputs, wrt or None)
            print(checked, file=stdout, flush=True)
            verdicts.add(checked.verdict)
    raise typer.Exit(Exit.OK if verdicts <= {"pass"} else Exit.FAILED)


@app.command(context_settings={"ignore_unknown_options": True})  # So that VALUE may be -1.
def answer(
    folder: Folder,
    id: Annotated[str, typer.Argument(help="A trial's id, or a question's.", metavar="ID")],
    value: Annotated[str, typer.Argument(help="Read as in an override.", metavar="VALUE")],
) -> None:
    """Reply to a suspended trial, and let it go on."""
    tune_process()
    from jaxplan.cli.display import ProgressBar, show_problems
    from jaxplan.sweep.api import run_sweep
    from jaxplan.sweep.config.read import read_config
    from jaxplan.sweep.results.load import load
    from jaxplan.sweep.run.answers import keep_answer, read_answer
    from jaxplan.sweep.run.driver import RunOptions

    folder, went_on = folder.absolute(), []
    with working():
        if kept := keep_answer(folder, id, reply := read_answer(value)):
            (number, _, settings), trial = kept
            print(f"Answered {reply!r}.")
            try:
                with chdir(settings["working_folder"]), interruptible(), ProgressBar(False) as bar:
                    config = read_config(settings["config"], settings["overrides"])
                    run_sweep(
                        config, folder, bar, RunOptions(settings["ray"], only=(number, trial))
                    )
            except (ConfigError, OSError) as error:
                print(f"The answer is kept, but the trial cannot go on from here: {error}")
            else:
                if bar.done:
                    went_on = [found for found in load(folder, True) if found.id == trial][:1]
                else:
                    print("The answer is kept, but the config no longer makes this trial.")
    show_problems(went_on, went_on, folder)
    for found in went_on:
        print(f"Trial {found.id} is {found.status}.")
    raise _exit_for([found.status for found in went_on])
