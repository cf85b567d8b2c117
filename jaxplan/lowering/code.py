"""The Python code in a graph, and the hashes of it that identify stored runs and cached results."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeGuard

from jaxplan.compiler.effects import is_effect
from jaxplan.core.identity import CODE, CONSTANTS, SETTINGS, Hasher, fingerprint
from jaxplan.core.identity.data import by_code, by_content, digest
from jaxplan.graph import nodes
from jaxplan.graph.kernels import Kernel
from jaxplan.graph.template import Leaf, Static
from jaxplan.graph.walk import all_nodes, rewrite


class GraphCode:
    """Each hash is taken when it is first needed, and does not follow later edits."""

    def __init__(self, definition: nodes.Definition) -> None:
        self._definition = definition
        self.cached_kernels = KernelDigests()

    @cached_property
    def digest(self) -> str:
        """A hash of the graph, without the data that its steps and effects capture."""
        hasher, definition = Hasher(CODE), self._definition

        def plain(leaf: Leaf) -> Leaf:
            return Static(digest(leaf.value, by_code)) if isinstance(leaf, Static) else leaf

        def without_data(node: Any) -> Any:
            if not _runs_on_host(node):
                return node
            name = "fn" if isinstance(node, nodes.Step) else "kernel"
            changes = {"args": tuple(arg.replace(plain) for arg in node.args)}
            return replace(node, **changes, **{name: hasher(_function(node))})  # type: ignore[arg-type]

        ids = [declared.id for declared in definition.inputs]
        body = rewrite(definition.body, without_data)
        return fingerprint(ids, body, definition.outputs, policy=SETTINGS)

    @cached_property
    def constants(self) -> str:
        """A hash of what `digest` leaves out: what steps and effects capture or take."""
        parts = self.on_host().values()
        statics = digest([static for _, *statics in parts for static in statics], by_content)
        return Hasher(CONSTANTS.portable)([fn for fn, *_ in parts], statics)

    def on_host(self) -> dict[str, list[Any]]:
        """For each step, host kernel and cached kernel: its function and its static arguments."""
        members = all_nodes(self._definition.body.nodes)
        return {node.id: _code(node) for node in members if _runs_on_host(node)}

    def everything(self) -> list[Any]:
        """The functions and the static arguments of all nodes."""
        members = all_nodes(self._definition.body.nodes)
        calls = (node for node in members if isinstance(node, nodes.Call | nodes.Step))
        return [part for node in calls for part in _code(node)]


def _runs_on_host(node: nodes.Node) -> TypeGuard[nodes.Step | nodes.Call]:
    return isinstance(node, nodes.Step | nodes.Call) and is_effect(node)


def _function(node: nodes.Step | nodes.Call) -> object:
    return node.fn if isinstance(node, nodes.Step) else node.kernel


def _code(node: nodes.Step | nodes.Call) -> list[Any]:
    leaves = (leaf for arg in node.args for leaf in arg.leaves)
    return [_function(node), *(leaf.value for leaf in leaves if isinstance(leaf, Static))]


@dataclass
class _Entry:
    kernel: Kernel
    digest: str
    as_left: str
    """What it hashed to at the end of the last run."""


class KernelDigests:
    """For each `cache=True` kernel, a hash of its code and captured values as it first ran.

    A JAX kernel is traced with those. A host kernel reads them afresh, so an edit between runs
    gives it a new digest. What a run itself changes, such as a count of calls, does not.
    """

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}

    def of(self, node: str, kernel: Kernel) -> str:
        if node not in self._entries:
            digest = fingerprint(kernel, policy=SETTINGS)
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
        return [(entry, fingerprint(entry.kernel, policy=SETTINGS)) for entry in entries]
