"""A Merkle hash over a graph of objects, which may be deep, shared and cyclic."""

from collections.abc import Iterator
from typing import Any

from jaxplan.core.identity.content import ContentReader, atom
from jaxplan.core.identity.hashes import SIZE, hash_bytes
from jaxplan.core.identity.policies import EXACT, Policy
from jaxplan.core.identity.walk import Content, walk


def fingerprint(*objects: Any, policy: Policy = EXACT) -> str:
    """A hash of what `objects` hold and do. See `Hasher`."""
    return Hasher(policy)(*objects)


class Hasher:
    """Fingerprints with a memo. It reads each object once, so it does not see later mutation.

    A function counts with its defaults, its closure and the globals that it reads, as far as the
    `policy` says, but without its name, place and docstring. Installed libraries count by name and
    version. A class may define `__fingerprint__(self)` to return what stands for an instance.
    """

    def __init__(self, policy: Policy = EXACT) -> None:
        self._reader = ContentReader(policy)
        self._digests: dict[int, bytes] = {}
        self._alive: list[Any] = []  # An id is unique only while its object lives.

    def __call__(self, *objects: Any) -> str:
        """Cycles are found by Tarjan's algorithm: each is hashed after all else that it holds."""
        digests, alive, read = self._digests, self._alive, self._reader.read
        unhashed: list[tuple[int, Content]] = []
        earliest: dict[int, int] = {}  # The first place in `unhashed` that each is known to reach.

        def visit(entry: tuple[int, Content], depth: int) -> Iterator[tuple[int, Content]]:
            key, content = entry
            place = earliest[key] = len(unhashed)
            unhashed.append(entry)
            for part in content.parts:
                if (held := id(part)) in digests:
                    continue
                if held not in earliest:
                    alive.append(part)
                    if (text := atom(part)) is not None:
                        digests[held] = hash_bytes(text)
                    elif (inner := read(part)).parts:
                        yield held, inner
                    else:
                        digests[held] = self._combine(inner)
                if held not in digests:
                    earliest[key] = min(earliest[key], earliest[held])
            if earliest[key] == place:
                self._hash_component(unhashed[place:])
                del unhashed[place:]

        alive.append(objects)
        walk((id(objects), read(objects)), visit)
        return digests[id(objects)].hex()

    def _hash_component(self, component: list[tuple[int, Content]]) -> None:
        """Hash objects that all reach each other, alike whichever of them was reached first."""
        digests = self._digests
        for key, _ in component:
            digests[key] = bytes(SIZE)
        if len(component) == 1:
            digests[key] = self._combine(component[0][1])
            return
        # Refine until no more members can be told apart. The hashes then describe the whole cycle.
        distinct = 0
        while True:
            refined = {key: self._combine(content) for key, content in component}
            digests |= refined
            if len(kinds := set(refined.values())) == distinct:
                break
            distinct = len(kinds)
        whole = hash_bytes(b"".join(sorted(kinds)))
        digests |= {key: hash_bytes(whole + digest) for key, digest in refined.items()}

    def _combine(self, content: Content) -> bytes:
        parts = list(map(self._digests.__getitem__, map(id, content.parts)))
        if not content.ordered:
            parts.sort()
        return hash_bytes(b"%d:%b%b" % (len(parts), b"".join(parts), content.label.encode()))
