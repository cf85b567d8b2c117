"""One trial's result."""

import math
from contextlib import suppress
from functools import lru_cache
from typing import Any

from jaxplan.core.errors import ConfigError, StoreError, suggest
from jaxplan.core.identity.hashes import short_name
from jaxplan.core.status import Unfinished
from jaxplan.store.questions import Question
from jaxplan.store.sweeps import Outcome
from jaxplan.store.sweeps.blocks import row_of
from jaxplan.store.sweeps.listing import STATUS_NAMES, Listing
from jaxplan.store.sweeps.outcomes import notes_of
from jaxplan.sweep.results.cells import as_plain
from jaxplan.sweep.results.ranking import objective_value

OUTDATED = "made by older code or data"
_CODE_BYTES = 4


class TrialResult:
    """One trial of a sweep, as it is stored: what it was given, how it ended, and its outputs."""

    __slots__ = ("_goal", "_is_outdated", "_listing", "_row")

    def __init__(self, listing: Listing, row: int, goal: str | None, is_outdated: bool) -> None:
        self._listing, self._row, self._goal, self._is_outdated = listing, row, goal, is_outdated

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TrialResult):
            return NotImplemented
        return self._listing is other._listing and self._row == other._row

    def __hash__(self) -> int:
        return hash((self._listing, self._row))

    @property
    def id(self) -> str:
        """A hash of its code, parameters, seed and settings."""
        return self._listing.ids[self._row].decode()

    @property
    def params(self) -> dict[str, Any]:
        """Its parameters, nested and written as in the config."""
        asked, row = self._listing.source(self._listing.first_asked[self._row])
        return asked.params_at(row)

    @property
    def seed(self) -> int:
        """The seed that its PRNG keys came from."""
        asked, row = self._listing.source(self._listing.first_asked[self._row])
        return int(asked.seeds[row])

    @property
    def run(self) -> int:
        """The number of the latest run that asked for it. The shards of a sweep share one."""
        return self._listing.sweeps[self._listing.runs[self._row]].number

    @property
    def code(self) -> str | None:
        """A short hash of its graph and kernels. None if the run that asked for it kept none."""
        asked, row = self._listing.source(self._listing.last_asked[self._row])
        return short_code(asked.codes.at(row))

    @property
    def status(self) -> str:
        """`"completed"`, `"failed"`, `"suspended"`, `"pruned"` or `"running"`."""
        return STATUS_NAMES[self._listing.statuses[self._row]]

    @property
    def error(self) -> str | None:
        """Why it failed, or None if it did not."""
        return notes(self).get("error") if self.status == "failed" else None

    @property
    def capped(self) -> tuple[Unfinished, ...]:
        """The ids of the loops that ended unfinished. In a map, an id's `rows` counts the rows."""
        own = notes(self)
        rows = {loop: tuple(counts) for loop, counts in own.get("rows", {}).items()}
        return tuple(Unfinished(loop, rows.get(loop)) for loop in own.get("capped", ()))

    @property
    def unranked(self) -> str | None:
        """Why the trial's outputs cannot be the best, if its `status` does not say. Else None."""
        if self._is_outdated:
            return OUTDATED
        reasons = [
            f"loop {loop!r} is unfinished (capped or failed)"
            + (" in {} of {} rows".format(*loop.rows) if loop.rows else "")
            for loop in self.capped
        ]
        if self._goal and self.status == "completed" and (outcome := self._outcome()):
            with suppress(ConfigError):  # An objective that is no number is for `best()` to refuse.
                if not math.isfinite(value := objective_value(outcome.codec, outcome, self._goal)):
                    shown = value if self._goal in outline(self) else "missing"
                    reasons.append(f"objective {self._goal!r} is {shown}")
        return "; ".join(reasons) or None

    @property
    def pending(self) -> list[Question]:
        """What a suspended trial has asked: each question has an `id` and a `prompt`."""
        return [Question(*question) for question in notes(self).get("pending", ())]

    @property
    def outputs(self) -> dict[str, Any]:
        """All its outputs by name, with NumPy arrays. A module is a dict of its fields."""
        outcome = self._outcome()
        return outcome.codec.decode(outcome.outputs) if outcome else {}

    def output(self, name: str, like: Any = None) -> Any:
        """One output. A module is a dict of its fields, unless `like` is a skeleton for it.

        Raises:
            StoreError: if `like` differs from what was stored in a shape or in a static part, such
                as an activation function.
        """
        if outcome := self._outcome():
            with suppress(KeyError):
                return outcome.codec.decode_item(outcome.outputs, name, like)
        fix = suggest(name, outline(self), "outputs")
        if self.status != "completed":
            fix = f"It failed: {self.error}" if self.error else f"It is {self.status}."
        raise StoreError(f"trial {self.id} has no output {name!r}.", fix)

    def curves(self) -> dict[str, dict[str, Any]]:
        """What each loop that was saved has recorded so far: columns by name, and their `pass`."""
        return self._listing.curves.curves(self.id, self._listing.lanes.get(self.id, []))

    def _outcome(self) -> Outcome | None:
        return self._listing.outcomes.at(self._row, self.id)

    def __repr__(self) -> str:
        status = f"{self.status} ({why})" if (why := self.unranked) else self.status
        return f"<trial {self.id}: {status}, params={self.params}, seed={self.seed}>"


@lru_cache(maxsize=64)
def short_code(text: str | None) -> str | None:
    return short_name(text, size=_CODE_BYTES) if text else None


def notes(trial: TrialResult) -> dict[str, Any]:
    """Not to be changed: most trials of a run share theirs."""
    if (source := trial._listing.outcomes.source(trial._row)) is None:
        return {}
    return (
        notes_of(source.codec, source.notes)
        if isinstance(source, Outcome)
        else {"run": source[0].run}
    )


def outline(trial: TrialResult, weights: bool = True) -> dict[str, Any]:
    """The outputs in plain values, with large arrays as the paths of their files."""
    source = trial._listing.outcomes.source(trial._row)
    if weights and source is not None and not isinstance(source, Outcome):
        return as_plain(row_of(source[0].outputs, source[1]))
    outcome = trial._outcome()
    return outcome.codec.outline(outcome.outputs, weights) if outcome else {}
