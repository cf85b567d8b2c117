"""Trials that differ only in their loops' caps, and starting one from another's checkpoints."""

import re
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from urllib.parse import unquote

from jaxplan.core.errors import StoreError
from jaxplan.store import checkpoints
from jaxplan.store.database import Store
from jaxplan.store.journal import open_journal
from jaxplan.store.origins import load_reads, replace_reads
from jaxplan.store.sweeps import SweepFolder

_LINEAGES = "lineages (lineage TEXT, trial TEXT, caps BLOB NOT NULL, PRIMARY KEY (lineage, trial))"
_NODE = re.compile(r"[^[#@>]*")
"""The start of a key, which is the id of a node outside any child."""


def add_lineages(store: Store, trials: Iterable[tuple[str, str]], caps: dict[str, int]) -> None:
    """Note each `(lineage, trial)`. Trials of one lineage differ only in their loops' caps."""
    blob = store.codec.encode(caps)
    store.create(_LINEAGES)
    with store.transaction() as connection:
        rows = ((lineage, trial, blob) for lineage, trial in trials)
        connection.executemany("REPLACE INTO lineages VALUES (?, ?, ?)", rows)


def relatives(folder: SweepFolder, lineages: Sequence[str]) -> dict[str, dict[str, dict[str, int]]]:
    """For each of these lineages that any part knows, its trials and their caps."""
    wanted, found = set(lineages), defaultdict[str, dict[str, dict[str, int]]](dict)
    for part in (folder.store, *folder.others):
        with suppress(StoreError):
            for lineage, trial, caps in part.rows("lineages"):
                if lineage in wanted:
                    found[lineage][trial] = part.codec.decode(caps)
    return found


def has_state(store: Store, run: str) -> bool:
    """Whether a loop of the run has a checkpoint."""
    select = "SELECT 1 FROM checkpoints WHERE run = ? LIMIT 1"
    return store.has_table("checkpoints") and bool(store.query(select, (run,)))


def carry_on(store: Store, old: str, new: str, nodes: Collection[str]) -> None:
    """Start the run `new` from what `old` has stored for `nodes`: effects, states and records."""

    def is_kept(key: str) -> bool:
        return unquote(_NODE.match(key)[0], errors="surrogatepass") in nodes  # type: ignore[index]

    if store.has_table("runs") and store.query("SELECT 1 FROM runs WHERE run = ?", (old,)):
        with open_journal(store, old) as before, open_journal(store, new) as journal:
            # With a name of its own, its later effects have ids of their own.
            journal.identify(
                journal.identity or (before.identity or {}) | {"name": uuid.uuid4().hex}
            )
            journal.record(
                [x for x in before.entries() if is_kept(x.key) and not journal.get(x.key)]
            )
    if reads := load_reads(store, old):
        replace_reads(store, [new], reads)
    keeper, states = checkpoints.StoreKeeper(store), []
    for (key,) in store.query("SELECT DISTINCT key FROM checkpoints WHERE run = ?", (old,)):
        if is_kept(key) and (saved := keeper.load([old], key).get(old)):
            records = checkpoints.joined(saved.records)
            states.append(checkpoints.State(new, key, saved.done, saved.state, records))
    if states:
        keeper.save(states)
