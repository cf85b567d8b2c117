"""A Merkle hash over a graph of objects, which may be deep, shared and cyclic."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jaxplan.core.identity.captures import Captured
from jaxplan.core.identity.content import Content, Reader, atom


def fingerprint(*objects: Any, captured: Captured = "all") -> str:
    """A hash of what `objects` hold and do. See `Hasher`."""
    return Hasher(captured=captured)(*objects)


@dataclass(slots=True)
class _Visit:
    id: int
    content: Content
    rest: Iterator[Any]
    order: int
    low: int


class Hasher:
    """Fingerprints with a memo. It reads each object once, so it does not see later mutation.

    A function counts with its defaults, its closure and the globals that it reads, but without its
    name, place and docstring. Installed libraries count by name and version. An object that cannot
    be seen into equals only itself, or with `opaque_by_type` any of its class. A class may define
    `__fingerprint__(self)` to return what stands for an instance. `captured` says how much of
    what a function captures counts.
    """

    def __init__(self, captured: Captured = "all", opaque_by_type: bool = False) -> None:
        self._reader = Reader(captured, opaque_by_type)
        self._digests: dict[int, bytes] = {}
        self._alive: list[Any] = []  # An id is unique only while its object lives.

    def __call__(self, *objects: Any) -> str:
        self._walk(objects)
        return self._digests[id(objects)].hex()

    def _walk(self, root: Any) -> None:
        """Tarjan's algorithm, without recursion: a component is hashed after all that it holds."""
        digests = self._digests
        path: list[_Visit] = []
        waiting: list[_Visit] = []
        orders: dict[int, int] = {}

        def enter(obj: Any, content: Content) -> None:
            order = orders[id(obj)] = len(waiting)
            visit = _Visit(id(obj), content, iter(content.parts), order, order)
            path.append(visit)
            waiting.append(visit)

        self._alive.append(root)
        enter(root, self._reader.read(root))
        while path:
            visit = path[-1]
            for part in visit.rest:
                if (key := id(part)) in digests:
                    continue
                if key in orders:
                    visit.low = min(visit.low, orders[key])
                    continue
                self._alive.append(part)
                if (text := atom(part)) is not None:
                    digests[key] = _hash(text)
                elif (content := self._reader.read(part)).parts:
                    enter(part, content)
                    break
                else:
                    digests[key] = self._combine(content)
            else:
                path.pop()
                if visit.low < visit.order:
                    path[-1].low = min(path[-1].low, visit.low)
                else:
                    self._finish(waiting[visit.order :])
                    del waiting[visit.order :]

    def _finish(self, component: list[_Visit]) -> None:
        """Hash objects that all reach each other, alike whichever of them was reached first."""
        digests = self._digests
        for visit in component:
            digests[visit.id] = bytes(_SIZE)
        if len(component) == 1:
            digests[visit.id] = self._combine(visit.content)
            return
        # Refine until no more members can be told apart. The hashes then describe the whole cycle.
        distinct = 0
        while True:
            refined = {visit.id: self._combine(visit.content) for visit in component}
            digests |= refined
            if len(kinds := set(refined.values())) == distinct:
                break
            distinct = len(kinds)
        whole = _hash(b"".join(sorted(kinds)))
        digests |= {key: _hash(whole + digest) for key, digest in refined.items()}

    def _combine(self, content: Content) -> bytes:
        parts = list(map(self._digests.__getitem__, map(id, content.parts)))
        if not content.ordered:
            parts.sort()
        return _hash(b"%d:%b%b" % (len(parts), b"".join(parts), content.label.encode()))


_SIZE = 16


def _hash(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=_SIZE).digest()
