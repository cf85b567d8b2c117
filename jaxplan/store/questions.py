"""What suspended runs have asked, and the answers that they have been given."""

from collections.abc import Collection
from typing import Any, NamedTuple

from jaxplan.core.errors import StoreError, suggest
from jaxplan.core.secrets import hidden, redacted
from jaxplan.store.database import Store
from jaxplan.store.files.failures import damaged
from jaxplan.store.values.exact import ExactCodec

_TABLE = "questions (id TEXT PRIMARY KEY, run TEXT NOT NULL, prompt BLOB NOT NULL, answer BLOB)"


class Question(NamedTuple):
    """What a step asked with `jp.Suspend`: its `prompt`, and the `id` to answer it by."""

    id: str
    prompt: Any


def ask(store: Store, run: str, question: Question) -> tuple[Any] | None:
    """The answer, in a tuple. If there is none, the question is pending from now on."""
    store.create(_TABLE)
    for (blob,) in store.query("SELECT answer FROM questions WHERE id = ?", (question.id,)):
        if blob is not None:
            owner, value = ExactCodec(store.folder).decode(blob)
            if owner != question.id:
                raise damaged(store.folder, f"question {question.id} has another's answer")
            return (value,)
    row = (
        question.id,
        run,
        store.codec.encode(redacted(question.prompt, hidden().redact), statics=True),
    )
    with store.transaction() as connection:
        connection.execute("INSERT OR REPLACE INTO questions VALUES (?, ?, ?, NULL)", row)
    return None


def pending(store: Store, run: str | None = None) -> list[tuple[str, Question]]:
    """Each unanswered question, of one run or of all, with its run's id."""
    rows = _select(store, "run, id, prompt", run, "answer IS NULL")
    return [(run, Question(id, store.codec.decode(prompt))) for run, id, prompt in rows]


def answer(store: Store, id: str, value: Any, run: str | None = None) -> bool:
    """Keep an answer for when its run resumes. False if it is ignored, for not being the first."""
    answered = dict(_select(store, "id, answer IS NOT NULL", run))
    if id not in answered:
        waiting = [id for id, is_answered in answered.items() if not is_answered]
        raise StoreError(
            f"{'the store' if run is None else f'run {run!r}'} has no question with id {id!r}.",
            suggest(id, waiting, "pending questions"),
        )
    if not answered[id]:
        blob = ExactCodec(store.folder).encode([id, value])
        with store.transaction() as connection:
            connection.execute("UPDATE questions SET answer = ? WHERE id = ?", (blob, id))
    return not answered[id]


def withdraw(store: Store, run: str, but: Collection[str]) -> None:
    """Drop the unanswered questions that the run no longer waits for."""
    if stale := [row for row in _select(store, "id", run, "answer IS NULL") if row[0] not in but]:
        with store.transaction() as connection:
            connection.executemany("DELETE FROM questions WHERE id = ?", stale)


def _select(store: Store, columns: str, run: str | None, condition: str = "1") -> list[Any]:
    if not store.has_table("questions"):
        return []
    where = f"{condition} AND run = coalesce(?, run)"
    return store.query(f"SELECT {columns} FROM questions WHERE {where} ORDER BY rowid", (run,))
