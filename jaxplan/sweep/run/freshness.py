"""What running trials read from outside, and which of their results cannot be trusted."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import jax
import numpy as np

from jaxplan.core.identity.files import stamp
from jaxplan.core.identity.reads import Reads, watching_all_threads
from jaxplan.core.identity.survey import Survey
from jaxplan.core.values import is_array
from jaxplan.store import Store
from jaxplan.store.dependencies import texts_in
from jaxplan.store.origins import erase_runs, replace_reads
from jaxplan.sweep.run.jobs import Ended
from jaxplan.sweep.trials.groups import Work
from jaxplan.sweep.trials.identity import calls_back
from jaxplan.sweep.trials.space import TrialSpace
from jaxplan.sweep.trials.table import Trial


class Witness:
    """Sees what the trials in `work` take from outside as they run.

    A trial with effects keeps its own account. A pure one can read only through a callback.
    """

    def __init__(self, store: Store, space: TrialSpace, work: list[Work], folder: Path) -> None:
        self._store, self._mapped, self._work = store, space.mapped, work
        self._reads = Reads([folder.absolute()])
        self._surveys: list[tuple[Survey, list[str]]] = []
        self._calling: set[str] = set()
        for item in work:
            compiled, bindings = item.group.built.compiled, item.group.bindings()
            if compiled and compiled.is_pure and calls_back(compiled, bindings):
                texts = texts_in([bindings, item.group.built.arguments])
                self._surveys.append((Survey(*compiled.code.everything()), texts))
                self._calling.update(item.ids)

    @contextmanager
    def watching(self, is_here: bool) -> Iterator[None]:
        """`is_here`: the trials run in this process."""
        with ExitStack() as stack:
            for survey, texts in self._surveys:
                survey.name_files(self._reads, texts)
            if self._surveys and is_here:
                stack.enter_context(watching_all_threads(self._reads))
            yield

    def vouched(self, ended: list[Ended]) -> list[Ended]:
        """The trials as they should be stored. What they read is stored now."""
        if calling := self._calling and [t for x in ended for t in x.trials if t in self._calling]:
            for survey, texts in self._surveys:
                survey.name_others(self._reads, texts)
            if states := self._reads.found():
                replace_reads(self._store, calling, states)
        if not (saved := {path for path, was in self._mapped.items() if stamp(path) != was}):
            return ended
        problems = {
            item.group.ids[member]: _problem(item.group.trial(member), saved)
            for item in self._work
            for member in item.members
        }
        spoilt = [trial for item in ended for trial in item.trials if problems[trial]]
        erase_runs(self._store, spoilt)
        failures = [Ended.failed([trial], problems[trial] or "") for trial in spoilt]
        return failures + [part for item in ended if (part := _without(item, set(spoilt))).trials]


def _without(ended: Ended, trials: set[str]) -> Ended:
    rows = np.array([row for row, trial in enumerate(ended.trials) if trial not in trials], int)
    outputs = ended.outputs
    if ended.is_stacked:
        outputs = {
            n: jax.tree.map(lambda x: x[rows] if is_array(x) else x, v) for n, v in outputs.items()
        }
    return ended._replace(trials=[ended.trials[row] for row in rows], outputs=outputs)


def _problem(trial: Trial, saved: set[Path]) -> str | None:
    """A mapped array is read as it is used, so it may no longer be what the trial's id hashed."""
    for table in (table for param in trial.params.values() for table in param.tables):
        if table.path in saved:
            return (
                f"{table.path.name} was saved again while the sweep ran, so this trial's result "
                "is not stored.\n  Run the config again."
            )
    return None
