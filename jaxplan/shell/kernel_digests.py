"""What stands for a `cache=True` kernel in the keys of its results."""

from dataclasses import dataclass

from jaxplan.core.identity import fingerprint
from jaxplan.graph.kernels import Kernel


@dataclass
class _Entry:
    kernel: Kernel
    digest: str
    as_left: str
    """What it hashed to at the end of the last run."""


class KernelDigests:
    """Each kernel's code and captured values, as they were when its node first ran.

    A JAX kernel is traced with those. A host kernel reads them afresh, so an edit between runs
    gives it a new digest. What a run itself changes, such as a count of calls, does not.
    """

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}

    def of(self, node: str, kernel: Kernel) -> str:
        if node not in self._entries:
            digest = fingerprint(kernel, captured="read")
            self._entries[node] = _Entry(kernel, digest, digest)
        return self._entries[node].digest

    def begin_run(self) -> None:
        for entry, now in self._on_host():
            if now != entry.as_left:
                entry.digest = entry.as_left = now

    def end_run(self) -> None:
        for entry, now in self._on_host():
            entry.as_left = now

    def _on_host(self) -> list[tuple[_Entry, str]]:
        entries = [entry for entry in list(self._entries.values()) if entry.kernel.host]
        return [(entry, fingerprint(entry.kernel, captured="read")) for entry in entries]
