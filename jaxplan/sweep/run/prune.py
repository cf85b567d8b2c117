"""Stopping the worse half of a sweep early.

All trials run to a rung and pause there, at a checkpoint. Those that are no worse than the median
go on, in fresh batches, to the next. The verdicts depend on the stored curves and outcomes, and so
not on cores, batches or kills.
"""

import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from jaxplan.core.errors import StoreError, suggest
from jaxplan.graph.nodes import Loop
from jaxplan.graph.walk import all_nodes
from jaxplan.lowering.region import saved_loops
from jaxplan.store import checkpoints
from jaxplan.store.sweeps import Outcome, SweepFolder
from jaxplan.store.sweeps.outcomes import notes_of
from jaxplan.sweep.config.read import Config
from jaxplan.sweep.results.ranking import badness, over_seeds, score
from jaxplan.sweep.run.jobs import Ended, Pause
from jaxplan.sweep.run.recorder import Recorder
from jaxplan.sweep.trials.groups import Built, Group, Work
from jaxplan.sweep.trials.table import digests, joined_rows

_DEFAULT_SAVE_EVERY = 10
Execute = Callable[[list[Work], Recorder, Pause], None]


class Pruner:
    def __init__(self, config: Config) -> None:
        sweep = config.settings.sweep
        assert sweep.prune is not None
        self._config, self._rule = config, sweep.prune
        direction = self._rule.direction or (sweep.objective and sweep.objective.direction)
        self._sign = -1 if direction == "maximize" else 1
        self._joins_seeds = not sweep.objective or sweep.objective.over_seeds == "mean"
        self._first_rung = 0
        self._points: dict[str, Hashable] = {}

    def admit(self, groups: Iterable[Group]) -> None:
        """Check the rule against each graph, and count the trials among the peers."""
        for group in groups:
            if group.built.compiled is not None:
                self._make_prunable(group.built)
            params = [digests(column, group.rows) for column in group.trials.columns.values()]
            points = joined_rows(params) if params else [b""] * len(group.ids)
            self._points.update(zip(group.ids, points, strict=True))

    def _make_prunable(self, built: Built) -> None:
        assert built.compiled is not None
        rule, place = self._rule, self._config.place("sweep", "prune", "loop")
        # As written: the compiler drops a record that no output reads.
        live = built.compiled.by_id
        written = all_nodes(built.compiled.source.body.nodes)
        loops = {node.id: node for node in written if type(node) is Loop and node.id in live}
        if (loop := loops.get(rule.loop)) is None:
            fix = suggest(rule.loop, loops, "loops")
            raise place.error(f"the graph has no loop {rule.loop!r}.", fix)
        if not loop.has_record:
            fix = "Return jp.Next(carry, record={'val': ...}) from its body."
            raise place.error(f"the loop {rule.loop!r} records nothing.", fix)
        record = loop.body.results[2].tree()
        if isinstance(record, dict) and rule.metric not in record:
            self._check_metric(list(map(str, record)), (rule.metric or "").partition(".")[0])
        only = str(*record) if isinstance(record, dict) and len(record) == 1 else None
        self._check_direction(rule.metric or only)
        every = loop.save_every or rule.after or _DEFAULT_SAVE_EVERY
        if loop.save_every is None:
            changes: Any = {"save_every": every}
            built.compiled = built.compiled.with_nodes(
                lambda node: replace(node, **changes) if node.id == rule.loop else node
            )
        if built.compiled.is_pure and (
            why := saved_loops(built.compiled.definition.body.nodes)[1].get(loop.id)
        ):
            raise place.error(f"cannot prune at {rule.loop!r}: {why}", "Name an outermost loop.")
        self._first_rung = self._first_rung or max(1, math.ceil(rule.after / every)) * every
        if loop.max_iterations is not None and loop.max_iterations <= self._first_rung:
            logging.getLogger("jaxplan").warning(
                f"Nothing will be pruned at loop {rule.loop!r}: it takes at most "
                f"{loop.max_iterations} passes, and would first be judged at {self._first_rung}."
            )

    def _check_metric(self, names: list[str], name: str) -> None:
        if name not in names and (name or len(names) > 1):
            problem = f"records no {self._rule.metric!r}" if name else "records several values"
            raise self._config.place("sweep", "prune", "metric").error(
                f"the loop {self._rule.loop!r} {problem}.", suggest(name, names, "metrics")
            )

    def _check_direction(self, metric: str | None) -> None:
        objective = self._config.settings.sweep.objective
        if not self._rule.direction and not (objective and objective.output == metric):
            what = f"the metric {metric!r}" if metric else f"the record of {self._rule.loop!r}"
            raise self._config.place("sweep", "prune").error(
                f"{what} is not the objective, so nothing says whether lower or higher is better.",
                "Add direction: minimize or direction: maximize to prune.",
            )

    def run(
        self, folder: SweepFolder, work: list[Work], execute: Execute, recorder: Recorder
    ) -> None:
        rung = self._first_rung
        while work:
            recorder.paused = {}
            execute(work, recorder, Pause(self._rule.loop, rung))
            paused = {trial: self._paused(ended) for trial, ended in recorder.paused.items()}
            worse = self._worse(folder, rung, paused).intersection(paused) if paused else set()
            note = {"pruned": {"passes": rung, "by": self._rule.model_dump()}}
            recorder.deliver([x._replace(notes=x.notes | note) for x in map(paused.pop, worse)])
            left = [Work(x.group, x.members[[id in paused for id in x.ids]]) for x in work]
            work, rung = [item for item in left if len(item.members)], 2 * rung

    def _paused(self, ended: Ended) -> Ended:
        """The loop that it was stopped in has not ended, and so is not unfinished."""
        others = [loop for loop in ended.notes.get("capped", ()) if loop != self._rule.loop]
        return ended._replace(notes=ended.notes | {"capped": others} if others else {})

    def upheld(self, folder: SweepFolder, trials: list[str]) -> set[str]:
        """Those of `trials` pruned earlier that this rule, objective and set of peers prune too."""
        by_rung: dict[int, set[str]] = defaultdict(set)
        for outcome in folder.find_outcomes(trials):
            if outcome.status == "pruned" and outcome.codec.is_intact(outcome.outputs):
                with suppress(StoreError):  # If it is damaged, it runs again.
                    verdict = outcome.codec.decode(outcome.notes)["pruned"]
                    if verdict["by"] == self._rule.model_dump():
                        by_rung[verdict["passes"]].add(outcome.trial)
        return {t for rung, own in by_rung.items() for t in own & self._worse(folder, rung, {})}

    def _unsound(self, folder: SweepFolder, paused: Mapping[str, Ended]) -> set[str]:
        """The trials that have failed, or left a loop unfinished or an objective not finite."""
        objective = self._config.settings.sweep.objective

        def is_unsound(outcome: Outcome) -> bool:
            try:
                if outcome.status == "completed" and objective:
                    return math.isnan(score(outcome.codec, outcome, objective.output))
                notes = notes_of(outcome.codec, outcome.notes)
                return outcome.status == "failed" or "capped" in notes
            except StoreError:  # It is damaged, and about to run again.
                return False

        stored = folder.find_outcomes([trial for trial in self._points if trial not in paused])
        running = {trial for trial, ended in paused.items() if "capped" in ended.notes}
        return running | {outcome.trial for outcome in stored if is_unsound(outcome)}

    def _worse(self, folder: SweepFolder, rung: int, paused: Mapping[str, Ended]) -> set[str]:
        """A trial that ended earlier counts with its last value, or the bar would only rise.

        Curves may turn upwards, so the best of those that came furthest is never worse. A trial
        that cannot be ranked is the worst. What befell it after the rung does not count, since
        the verdict has to be the same when it is taken again.
        """
        joins = self._joins_seeds and len(set(self._points.values())) > 1
        values: dict[Hashable, dict[str, float]] = defaultdict(dict)
        reached: dict[Hashable, int] = defaultdict(int)
        unsound = self._unsound(folder, paused)
        for trial, point in self._points.items():
            if found := self._metric(checkpoints.curves(folder.store, trial), rung):
                passes, value, went_on = found
                is_worst = trial in unsound and (trial in paused or not went_on)
                unit = point if joins else trial
                reached[unit] = max(reached[unit], passes)
                values[unit][trial] = math.inf if is_worst else badness(value, self._sign)
        means = {point: over_seeds(list(own.values()), "mean") for point, own in values.items()}
        finite = {unit: mean for unit, mean in means.items() if mean < math.inf}
        if not finite:
            return set()
        leader = min(finite, key=lambda unit: (-reached[unit], finite[unit]))
        bar = max(min(statistics.median(means.values()), max(finite.values())), finite[leader])
        return {trial for point, mean in means.items() if mean > bar for trial in values[point]}

    def _metric(self, curves: dict[str, Any], rung: int) -> tuple[int, float, bool] | None:
        """The pass and the value of the last record before `rung`, and whether others follow."""
        if not (records := dict(curves.get(self._rule.loop, {}))):
            return None
        passes = records.pop("pass")
        last = np.flatnonzero(passes < rung)[-1]
        name = "record" if list(records) == ["record"] else self._rule.metric or ""
        self._check_metric(list(records), name)
        value = records[name or next(iter(records))][last]
        return int(passes[last]), float(np.mean(value, dtype=float)), bool(passes[-1] >= rung)
