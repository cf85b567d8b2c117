"""The report's sections."""

import os
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from jaxplan.store import Store
from jaxplan.store.files.failures import reporting
from jaxplan.store.results import find_sweep
from jaxplan.sweep.results.load import (
    Results,
    TrialResult,
    notes,
    objective,
    outline,
    ranking,
    settings,
)
from jaxplan.sweep.results.report import plots
from jaxplan.sweep.results.report.curves import find_curves
from jaxplan.sweep.results.report.markup import Html, join, table, tag
from jaxplan.sweep.results.report.privacy import Censor
from jaxplan.sweep.results.summary import best_table, brief, label, point, varying

_BEST = 10
_PLOTS = 12
_CURVES = 150
_LISTED = 20
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def write_report(folder: str | os.PathLike[str]) -> Path:
    """Write `report.html` in the folder, about its latest run."""
    with Store(folder) as store:
        results = Results(store)
        censor = Censor(results)
        name = censor(settings(results)["name"])
        head = join(
            tag("meta", charset="utf-8"),
            tag("meta", **{"http-equiv": "Content-Security-Policy", "content": _POLICY}),
            Html('<meta name="viewport" content="width=device-width, initial-scale=1">'),
            tag("title", f"{name} · jaxplan"),
            tag("style", Html(Path(__file__).with_name("style.css").read_text())),
        )
        body = join(
            tag("h1", name),
            _overview(results, censor),
            _best(results, censor),
            tag("div.plots", _parameters(results, censor), _curves(store, results)),
            _unranked(results, censor),
            _failures(results, censor),
            _waiting(results, censor),
            _plan(results, censor),
            _provenance(store, results, censor),
        )
    page = "<!doctype html>\n" + tag("html", tag("head", head), tag("body", body), lang="en")
    with reporting(store.folder):
        (file := store.folder / "report.html").write_text(page, "utf-8", "backslashreplace")
    return file


def _section(title: str, note: str, *content: str) -> Html:
    return tag("section", tag("h2", title), note and tag("p", note), *content)


def _overview(results: Results, censor: Censor) -> Html:
    run, counts = settings(results), Counter(trial.status for trial in results)
    counts["unfinished"] = run["trials"] - len(results)
    counts["unranked"] = sum(not entry.is_sound for entry in ranking(results))
    stats = [("", "trials", f"{run['trials']:,}")]
    order = ("completed", "unranked", "pruned", "suspended", "failed", "unfinished")
    stats += [(status, status, f"{counts[status]:,}") for status in order if counts[status]]
    if (goal := objective(results)) and (ranked := ranking(results)) and ranked[0].is_sound:
        _, value, mean, _ = ranked[0]
        name = f"best {goal[0]}" if mean is None else f"best mean {goal[0]}"
        stats.append(("best", name, brief(value if mean is None else mean, 6)))
    cards = (tag(f"div.stat {kind}", tag("b", value), name) for kind, name, value in stats)
    started = results.provenance["started"].replace("T", " ").replace("+00:00", " UTC")
    return join(tag("p", f"{censor(run['experiment'])} · {started}"), tag("div.stats", *cards))


def _best(results: Results, censor: Censor) -> str:
    header, rows = best_table(results, _BEST)
    if not rows:
        return ""
    rows = [list(map(censor, row)) for row in rows]
    if not (goal := objective(results)):
        return _section("First trials", "There is no objective.", table(header, rows))
    note = f"By {'lowest' if goal[1] > 0 else 'highest'} {goal[0]}."
    if not ranking(results)[0].is_sound:
        return _section("No trial can be ranked", note, table(header, rows))
    return _section("Best trials", note, tag("div.ranked", table(header, rows)))


def _figures(images: dict[str, str]) -> Html:
    figures = (
        tag("figure", tag("figcaption", name), tag("img", src=image, alt=f"Plot of {name}"))
        for name, image in images.items()
    )
    return tag("div.grid few" if len(images) in (1, 2, 4) else "div.grid", *figures)


def _parameters(results: Results, censor: Censor) -> str:
    """Without an objective, the first output that is a number stands in for it."""
    if not (ranked := ranking(results)):
        return ""
    if goal := objective(results):
        name, values = goal[0], [entry.value for entry in ranked]
    else:
        first = outline(ranked[0].trial)
        name = next((key for key, value in first.items() if type(value) in (int, float)), "")
        found = (outline(entry.trial).get(name) for entry in ranked)
        values = [value if type(value) in (int, float) else None for value in found]
    by_trial = {e.trial: value for e, value in zip(ranked, values, strict=True) if e.is_sound}
    drawn = [t for t in results if by_trial.get(t) is not None and plots.is_drawn(by_trial[t])]
    if not drawn:
        return ""
    points, ys = list(map(point, drawn)), np.array([by_trial[trial] for trial in drawn], float)
    names = censor.varying if len(drawn) == len(results) else varying(drawn)
    swept = [key for key in points[0] | points[-1] if key in names] or ["seed"]
    columns = {key: [own.get(key) for own in points] for key in swept}
    for xs in columns.values():
        xs[:] = (x if type(x) in (int, float) else censor(brief(x)) for x in xs)
    best = drawn.index(ranked[0].trial) if goal and ranked[0].trial in drawn else None
    note = "A dot for each completed trial." + " The best is orange." * (best is not None)
    if hidden := len(ranked) - len(drawn):
        note += f" Not drawn: {hidden:,} whose {name} is not finite or whose loops are unfinished."
    images = {key: plots.scatter(columns[key], ys, best) for key in swept}
    return _section(f"{name} against each parameter", note, _figures(images))


def _curves(store: Store, results: Results) -> str:
    ranked = ranking(results)
    trials = [entry.trial for entry in ranked]
    best = trials[0].id if trials and objective(results) and ranked[0].is_sound else None
    trials += [trial for trial in results if trial.status != "completed"]
    rows = np.linspace(0, len(trials) - 1, min(len(trials), _CURVES)).round().astype(int)
    chosen = [trials[row] for row in rows]
    if not (found := find_curves(store, chosen, settings(results)["histories"])):
        return ""
    note = "By pass, with a line for each "
    note += "trial." if chosen == trials else f"of {len(chosen)} trials, from best to worst."
    note += " The best is orange." * bool(best)
    note += " Pruned trials are grey." * any(trial.status == "pruned" for trial in chosen)
    note += " Unranked trials are red." * any(trial.unranked for trial in chosen)
    note += f" {len(found) - _PLOTS} more records are not drawn." * (len(found) > _PLOTS)
    images = {name: plots.lines(found[name], best) for name in list(found)[:_PLOTS]}
    return _section("Recorded curves", note, _figures(images))


def _unranked(results: Results, censor: Censor) -> str:
    reasons = {
        entry.trial: entry.trial.unranked for entry in ranking(results) if not entry.is_sound
    }
    return _grouped("Unranked trials", reasons, censor)


def _failures(results: Results, censor: Censor) -> str:
    errors = {trial: trial.error for trial in results if trial.status == "failed"}
    return _grouped("Failures", errors, censor)


def _grouped(title: str, messages: dict[TrialResult, str | None], censor: Censor) -> str:
    """A panel for each message, with some of its trials."""
    alike: dict[str, list[TrialResult]] = defaultdict(list)
    for trial, message in messages.items():
        alike[message or ""].append(trial)
    panels = []
    for message, trials in sorted(alike.items(), key=lambda item: -len(item[1]))[:_LISTED]:
        names = (f"{trial.id[:8]} {censor(label(trial, censor.varying))}" for trial in trials[:3])
        more = f"and {len(trials) - 3:,} more" * (len(trials) > 3)
        who = tag("div.who", *(tag("div", name) for name in names), more)
        panels.append(tag("div.panel failure", tag("pre", censor(message)[:2000]), who))
    note = f"The {_LISTED} commonest of {len(alike):,} messages." * (len(alike) > _LISTED)
    return _section(title, note, *panels) if panels else ""


def _waiting(results: Results, censor: Censor) -> str:
    rows = [
        (question.id, censor(label(trial, censor.varying)), censor(str(question.prompt)))
        for trial in [trial for trial in results if trial.status == "suspended"][:_LISTED]
        for question in trial.pending
    ]
    note = "Reply with jaxplan answer DIR ID VALUE."
    return _section("Questions", note, table(("id", "trial", "question"), rows)) if rows else ""


def _plan(results: Results, censor: Censor) -> Html:
    run = settings(results)
    text = tag("div.panel", tag("pre", censor(run["plan"])))
    if not run["picture"]:
        return _section("Plan", "Of the first trial.", text)
    picture = tag("div.panel picture", Html(censor.markup(run["picture"])))
    folded = tag("details", tag("summary", "As text"), text)
    return _section("Plan", "Of the first trial.", picture, folded)


def _provenance(store: Store, results: Results, censor: Censor) -> Html:
    """Of the latest run, and of the earlier ones whose trials it found in the store."""
    latest = find_sweep(store)
    assert latest is not None
    counts = Counter(notes(trial).get("run", 0) for trial in results)
    numbers = sorted(counts.keys() - {latest.number, 0}, reverse=True)[:_LISTED]
    tables = []
    for number, started, run in filter(None, [latest, *(find_sweep(store, n) for n in numbers)]):
        facts = [("Run", f"{number}, started {started}; it made {counts[number]:,} of the trials")]
        tables.append(table((), facts + _facts(run, censor)))
    earlier = tag("details", tag("summary", "Earlier runs"), *tables[1:]) if numbers else ""
    return _section("Provenance", "", tables[0], earlier)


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
