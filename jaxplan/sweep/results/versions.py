"""Which of a store's trials were made by the latest run's code."""

from collections.abc import Sequence

from jaxplan.store import Store
from jaxplan.store.results import Row, Sweep, find_sweep, is_set_aside


def outdated(store: Store, latest: Sweep, rows: Sequence[Row]) -> set[str]:
    """The trials of other code or data, and those that a later run has made again as new trials."""
    current = _current_runs(store, latest)
    newest: dict[tuple[bytes, int], int] = {}
    for row in rows:
        if row.sweep in current and not is_set_aside(row.outcome.trial):
            newest[row.params, row.seed] = max(row.sweep, newest.get((row.params, row.seed), 0))
    return {row.outcome.trial for row in rows if newest.get((row.params, row.seed)) != row.sweep}


def _current_runs(store: Store, latest: Sweep) -> set[int]:
    """A run records a hash of its experiment, and of each graph and file by how it was asked for.

    An earlier run is current if the same requests gave it the same graphs and files, and if the
    experiment that built its other graphs is unchanged. One that recorded nothing is not.
    """
    current = {latest.number}
    if not (code := latest.settings.get("code")):
        return current
    known = {part: dict(code[part]) for part in ("graphs", "files")}
    for number in range(latest.number - 1, 0, -1):
        if not (run := find_sweep(store, number)) or not (own := run.settings.get("code")):
            continue
        agrees = all(known[part].get(k, v) == v for part in known for k, v in own[part].items())
        has_other_graphs = bool(own["graphs"].keys() - known["graphs"].keys())
        if agrees and (own["experiment"] == code["experiment"] or not has_other_graphs):
            current.add(number)
            for part in known:
                known[part] |= own[part]
    return current
