"""The report's page, and its sections about runs."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from jaxplan.store.files.failures import reporting
from jaxplan.store.sweeps import Sweep, SweepFolder
from jaxplan.sweep.results.load import Results, leaders, load, objective, settings
from jaxplan.sweep.results.report import figures, tables
from jaxplan.sweep.results.report.columns import Columns
from jaxplan.sweep.results.report.markup import Html, join, section, table, tag
from jaxplan.sweep.results.report.privacy import Censor
from jaxplan.sweep.results.summary import brief
from jaxplan.sweep.results.trial import notes

_CODES = 3
"""A run with more graphs than this has their number in place of their hashes."""
_MOST_COUNTED = 100_000
"""Finding which run made each trial takes an object for each, so more are not counted."""
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def write_report(
    folder: str | os.PathLike[str], all_runs: bool = False, running: bool = False
) -> Path:
    """Write `report.html` in a sweep's folder, and give its path.

    Args:
        folder: the store that `jaxplan run` or `jp.run_config` wrote.
        all_runs: cover every run into it, and not only the latest.
        running: include the trials that are running, with their curves so far.
    """
    results = load(folder, all_runs, running)
    with SweepFolder(results.folder) as opened:
        runs = opened.latest_runs(1 + tables.LISTED)
    trials = results.table()
    censor = Censor(results, trials)
    columns = Columns(results, trials, censor)
    name = censor(settings(results)["name"])
    head = join(
        tag("meta", charset="utf-8"),
        tag("meta", **{"http-equiv": "Content-Security-Policy", "content": _POLICY}),
        Html('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        tag("title", f"{name} · jaxplan"),
        tag("style", Html(Path(__file__).with_name("style.css").read_text())),
    )
    best, summary = tables.best(columns, censor, all_runs), tables.summary(columns, censor)
    histograms = figures.distributions(columns)
    plots = tag("div.plots", figures.against_parameters(columns), figures.curves(columns))
    findings = [best, plots, summary, histograms]
    if histograms and not objective(results):  # No one trial of an ensemble matters much.
        findings = [summary, histograms, plots, best]
    body = join(
        tag("h1", name),
        _overview(columns, censor, all_runs),
        _runs(columns, runs) if all_runs else "",
        tables.running(columns),
        *findings,
        tables.older(columns, censor),
        tables.grouped("Unranked trials", columns, "unranked", columns.is_unranked, censor),
        tables.grouped("Failures", columns, "error", columns.has_status("failed"), censor),
        tables.waiting(columns, censor),
        _plan(results, censor),
        _provenance(results, runs, censor),
    )
    page = "<!doctype html>\n" + tag("html", tag("head", head), tag("body", body), lang="en")
    with reporting(results.folder):
        (file := results.folder / "report.html").write_text(page, "utf-8", "backslashreplace")
    return file


def _overview(columns: Columns, censor: Censor, all_runs: bool) -> Html:
    results, run = columns.results, settings(columns.results)
    counts = {status: columns.has_status(status).sum() for status in ("completed", "running")}
    counts["unranked"] = columns.is_unranked.sum()
    counts |= {s: columns.has_status(s).sum() for s in ("pruned", "suspended", "failed")}
    counts["of older code"] = columns.is_older.sum()
    counts["unfinished"] = unfinished = 0 if all_runs else max(0, run["trials"] - len(results))
    stats = [("", "trials", f"{len(results) + unfinished:,}")]
    stats += [(name.split()[0], name, f"{count:,}") for name, count in counts.items() if count]
    if columns.best is not None and (goal := objective(results)):
        [(_, value, mean, _)] = leaders(results, 1)
        name = f"best {goal[0]}" if mean is None else f"best mean {goal[0]}"
        stats.append(("best", name, brief(value if mean is None else mean, 6)))
    cards = (tag(f"div.stat {kind}", tag("b", value), name) for kind, name, value in stats)
    when = "all runs, the latest at " * all_runs + _time(results.provenance["started"])
    return join(tag("p", f"{censor(run['experiment'])} · {when}"), tag("div.stats", *cards))


def _time(text: str) -> str:
    return text.replace("T", " ").replace("+00:00", " UTC")


def _plan(results: Results, censor: Censor) -> Html:
    run = settings(results)
    text = tag("div.panel", tag("pre", censor(run["plan"])))
    if not run["picture"]:
        return section("Plan", "Of the first trial.", text)
    picture = tag("div.panel picture", Html(censor.markup(run["picture"])))
    folded = tag("details", tag("summary", "As text"), text)
    return section("Plan", "Of the first trial.", picture, folded)


def _runs(columns: Columns, runs: list[Sweep]) -> Html:
    numbers, rows = columns.table["run"].to_numpy(), []
    goal = [columns.goal] if columns.goal else []
    for run in runs:
        own = np.flatnonzero(numbers == run.number)
        codes = columns.table["code"].iloc[own].dropna().unique()
        code = ", ".join(codes) if len(codes) <= _CODES else f"{len(codes):,} graphs"
        older = columns.is_older[own].sum()
        age = "" if not older else "older code" if older == len(own) else f"{older:,} of older code"
        best = [columns.outputs[y][columns.best_first(columns.drawn(y, own))[:1]] for y in goal]
        cells = ["".join(brief(value, 6) for value in values) for values in best]
        rows.append([str(run.number), _time(run.started), code, f"{len(own):,}", *cells, age])
    header = ["run", "started", "code", "trials", *(f"best {name}" for name in goal), ""]
    note = "A trial counts for the latest run that asked for it."
    note += f" Runs before {runs[-1].number} are not listed." * (runs[-1].number > 1)
    return section("Runs", note, table(header, rows))


def _provenance(results: Results, runs: list[Sweep], censor: Censor) -> Html:
    """Earlier runs are folded. They may have made trials that the latest found in the store."""
    is_counted = len(results) <= _MOST_COUNTED
    counts = Counter(notes(trial).get("run") for trial in (results if is_counted else ()))
    latest, *earlier = (
        table((), [("Run", f"{number}, started {_time(started)}{made}"), *_facts(run, censor)])
        for number, started, run in runs
        for made in [f"; it made {counts[number]:,} of the trials" * is_counted]
    )
    folded = tag("details", tag("summary", "Earlier runs"), *earlier) if earlier else ""
    return section("Provenance", "", latest, folded)


def _facts(run: dict[str, Any], censor: Censor) -> list[tuple[str, str]]:
    made = run["provenance"]
    git, device = made["git"], f"{made['devices']} × {made['device']} ({made['backend']})"
    return [
        ("Config", censor(run["config"]) + ", with overrides" * bool(run["overrides"])),
        ("Git commit", git["commit"] + ", with changes" * git["dirty"] if git else "none"),
        ("Device", f"{device}; {made['cores']} cores; {made['system']}"),
        *[("Cluster", "Ray")] * bool(run["ray"]),
        ("Precision", made["precision"]),
        ("Versions", ", ".join(map(" ".join, made["versions"].items()))),
    ]
