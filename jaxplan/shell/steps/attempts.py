"""Where a step's turns are in the journal, once it has ended in an error after a recorded failure.

Replaying that failure would end the step in the same way for ever, so it is tried again. The step
may then go another way. From there on, a turn is found by what it asks for and not by its number,
so that no effect of an earlier attempt is repeated.
"""

from collections import Counter
from itertools import count
from typing import NamedTuple

from jaxplan.core.identity.data import digest
from jaxplan.core.requests import Effect, Request, Spawn
from jaxplan.core.values import function_name
from jaxplan.shell.context import RunContext
from jaxplan.store.replay import JournalEntry


class _Turn(NamedTuple):
    label: str
    asked: str
    """A hash of its requests."""


class Attempts:
    def __init__(self, context: RunContext, node: str) -> None:
        self._context, self._node = context, node
        self._dropped: Counter[str] = Counter()
        self._spare: dict[str, list[str]] = {}
        self._turns: list[_Turn] = []
        self._failures: list[tuple[str, Exception, int]] = []
        self._is_astray = False
        self._label = ""
        for self._number in count():
            if not (entry := self._entry()).is_filled:
                break
            dropped, turns = entry.load()
            self._dropped.update(dropped)
            for label, asked in turns:
                if label not in (spare := self._spare.setdefault(asked, [])):
                    spare.append(label)
        self._kept = 0
        """How many of the turns came before the step could go another way."""

    def _entry(self) -> JournalEntry:
        return self._context.entry(self._node, "an attempt", None, f"#~{self._number}")

    def begin(self, turn: int, requests: list[Request]) -> str:
        """What the keys of this turn start with."""
        if not self._is_astray and self._label in self._dropped:
            self._is_astray, self._kept = True, len(self._turns)
        self._label = f"#{turn}"
        if self._is_astray or (self._failures and self._context.session.journal):
            asked = digest(list(map(_content, requests)))
            if self._is_astray:
                spare = self._spare.get(asked)
                self._label = spare.pop(0) if spare else f"#{turn}~{self._number}"
            self._turns.append(_Turn(self._label, asked))
        return self._label

    @property
    def failure_key(self) -> str:
        return f"{self._label}!{self._dropped[self._label] or ''}"

    def failed(self, error: Exception) -> None:
        self._failures.append((self._label, error, len(self._turns)))

    def give_up(self, error: BaseException) -> None:
        """Drop the failures that led to `error`, or if it names none, the latest."""
        chain: set[int] = set()
        link: BaseException | None = error
        while link is not None and id(link) not in chain:
            chain.add(id(link))
            link = link.__cause__ or link.__context__
        if (
            causes := [each for each in self._failures if id(each[1]) in chain]
            or self._failures[-1:]
        ):
            first = min(causes[0][2], self._kept) if self._is_astray else causes[0][2]
            turns = list(map(tuple, self._turns[first:]))
            self._entry().save(([label for label, _, _ in causes], turns))


def _content(request: Request) -> object:
    if isinstance(request, Effect):
        return function_name(request.fn), request.args, request.kwargs
    if isinstance(request, Spawn):
        return [child.inputs for child in request.children]
    return (request.prompt,)
