"""Which stored trials no longer hold, and which new results cannot be trusted."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from jaxplan.core.errors import StoreError
from jaxplan.core.identity.files import stamp
from jaxplan.core.identity.reads import Reads, changed, watching_all_threads
from jaxplan.core.identity.survey import Survey
from jaxplan.store import Store
from jaxplan.store.dependencies import texts_in
from jaxplan.store.origins import erase_runs, load_reads, owners_of_reads, replace_reads
from jaxplan.store.results import Outcome
from jaxplan.sweep.run.jobs import Lane
from jaxplan.sweep.trials.groups import Work
from jaxplan.sweep.trials.identity import calls_back
from jaxplan.sweep.trials.space import Trial, TrialSpace


def stale_trials(store: Store, outcomes: Iterable[Outcome]) -> set[str]:
    """The completed trials that read a file or an environment variable which has changed since."""
    owners = owners_of_reads(store)
    completed = (x.trial for x in outcomes if x.status == "completed" and x.trial in owners)
    return {trial for trial in completed if _is_stale(store, trial)}


def _is_stale(store: Store, trial: str) -> bool:
    try:
        return bool(changed(load_reads(store, trial)))
    except StoreError:
        return True


class Witness:
    """Sees what the trials in `work` take from outside as they run.

    A trial with effects keeps its own account. A pure one can read only through a callback.
    """

    def __init__(self, store: Store, space: TrialSpace, work: list[Work]) -> None:
        self._store, self._mapped = store, space.mapped
        self._trials = {m.trial.id: m.trial for item in work for m in item.members}
        self._reads = Reads([store.folder])
        self._surveys: list[tuple[Survey, list[str]]] = []
        self._calling: set[str] = set()
        for group, members in work:
            compiled, bindings = group.built.compiled, group.members[0].bindings
            if compiled and compiled.is_pure and calls_back(compiled, bindings):
                self._surveys.append((Survey(*compiled.code.everything()), texts_in(bindings)))
                self._calling.update(member.trial.id for member in members)

    @contextmanager
    def watching(self, is_here: bool) -> Iterator[None]:
        """`is_here`: the trials run in this process."""
        with ExitStack() as stack:
            for survey, given in self._surveys:
                survey.name_files(self._reads, given)
            if self._surveys and is_here:
                stack.enter_context(watching_all_threads(self._reads))
            yield

    def vouched(self, lanes: list[Lane]) -> list[Lane]:
        """The lanes as they should be stored. What they read is stored now."""
        if calling := [lane.trial for lane in lanes if lane.trial in self._calling]:
            for survey, given in self._surveys:
                survey.name_others(self._reads, given)
            if found := self._reads.found():
                replace_reads(self._store, calling, found)
        if not (saved := {path for path, was in self._mapped.items() if stamp(path) != was}):
            return lanes
        problems = {lane.trial: _problem(self._trials[lane.trial], saved) for lane in lanes}
        erase_runs(self._store, [trial for trial, problem in problems.items() if problem])
        return [Lane.failed(x.trial, why) if (why := problems[x.trial]) else x for x in lanes]


def _problem(trial: Trial, saved: set[Path]) -> str | None:
    """A mapped array is read as it is used, so it may no longer be what the trial's id hashed."""
    for table in (table for param in trial.params.values() for table in param.tables):
        if table.path in saved:
            return (
                f"{table.path.name} was saved again while the sweep ran, so this trial's result "
                "is not stored.\n  Run the config again."
            )
    return None
