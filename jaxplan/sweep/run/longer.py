"""Training longer: a trial goes on from one that differs only in a smaller cap of a saved loop.

Such trials have one lineage. It is a hash of all that the saved loops depend on but their caps, so
a learning rate that is scheduled by the number of epochs makes another lineage.
"""

from collections.abc import Iterable
from dataclasses import replace

import jax

from jaxplan.core.identity.reads import changed
from jaxplan.graph import nodes
from jaxplan.graph.template import Template, Use
from jaxplan.graph.walk import all_nodes, ancestors, needs, rewrite
from jaxplan.lowering.compiled import CompiledGraph
from jaxplan.store.origins import load_reads
from jaxplan.store.resuming.lineages import add_lineages, carry_on, has_state, relatives
from jaxplan.store.resuming.states import gather_state
from jaxplan.store.sweeps import SweepFolder
from jaxplan.sweep.trials.groups import Group, Work
from jaxplan.sweep.trials.identity import code_digest, trace_digest

Caps = dict[str, int]


def saved_caps(compiled: CompiledGraph) -> Caps:
    """The cap of each loop with `save_every` that is in no other loop."""

    def outermost(body: nodes.Body) -> Caps:
        caps: Caps = {}
        for node in body.nodes:
            if not isinstance(node, nodes.Loop):
                caps |= {id: cap for inner in node.bodies for id, cap in outermost(inner).items()}
            elif node.save_every and node.max_iterations is not None:
                caps[node.id] = node.max_iterations
        return caps

    return outermost(compiled.definition.body) if compiled.saves else {}


def go_on_from_shorter(folder: SweepFolder, work: Work, afresh: set[str]) -> None:
    """Give the trials of `work` the checkpoints of shorter ones, unless they are `afresh`."""
    group, compiled = work.group, work.group.built.compiled
    if compiled is None or not (caps := saved_caps(compiled)):
        return
    if not (stem := _lineage_stem(group, compiled, caps)):
        return
    columns = group.trials.columns
    # The other parameters are arguments of the graph, and count through what it is.
    names = [n for n, c in columns.items() if n in group.inputs or any(p.paths for p in c.values)]
    lineages, store = group.hashes(stem, names, work.members), folder.store
    known = relatives(folder, lineages)
    add_lineages(store, zip(lineages, work.ids, strict=True), caps)
    shorter = {
        trial: [(old, own) for old, own in known.get(lineage, {}).items() if _is_shorter(own, caps)]
        for trial, lineage in zip(work.ids, lineages, strict=True)
        if trial not in afresh and not has_state(store, trial)
    }
    olds = {old for candidates in shorter.values() for old, _ in candidates}
    gather_state(folder, olds.__contains__)
    for trial, candidates in shorter.items():
        for old, own in sorted(candidates, key=lambda pair: -sum(pair[1].values())):
            if has_state(store, old) and not changed(load_reads(store, old)):
                grown = {loop for loop in caps if caps[loop] > own[loop]}
                carry_on(store, old, trial, _unaffected(compiled, caps, grown))
                break


def _is_shorter(old: Caps, new: Caps) -> bool:
    return old != new and old.keys() == new.keys() and all(old[loop] <= new[loop] for loop in new)


def _leading_to(body: nodes.Body, loops: Caps) -> list[nodes.Node]:
    """The nodes that hold one of `loops`, and those that they come from."""
    holders = [n.id for n in body.nodes if any(inner.id in loops for inner in all_nodes([n]))]
    return ancestors(body, Template.of(list(map(Use, holders))), bool)


def _lineage_stem(group: Group, compiled: CompiledGraph, caps: Caps) -> str:
    """Empty if what leads to the loops cannot be traced with other caps."""

    def uncapped(node: nodes.Node) -> nodes.Node:
        is_saved = isinstance(node, nodes.Loop) and node.id in caps
        return replace(node, max_iterations=1) if is_saved else node  # type: ignore[call-arg]

    members = _leading_to(compiled.definition.body, caps)
    results = tuple(Template.of(Use(node.id)) for node in members)
    body = rewrite(nodes.Body((), tuple(members), results), uncapped)
    source = replace(compiled.definition, body=body, outputs=tuple(n.id for n in members))
    part = CompiledGraph(compiled.graph, compiled.registry, source=source)
    trace = trace_digest(part, group.bindings())
    if part.is_pure and not trace:
        return ""
    return f"{code_digest(part)} {trace} {jax.enable_x64.value}"


def _unaffected(compiled: CompiledGraph, caps: Caps, grown: set[str]) -> set[str]:
    """The nodes up to the saved loops whose stored work still holds: none follows a grown loop."""
    affected, kept = set[str](), set[str]()

    def visit(members: Iterable[nodes.Node]) -> None:
        for node in members:
            if any(use.node in affected for use in needs(node)):
                affected.update(inner.id for inner in all_nodes([node]))
            elif isinstance(node, nodes.Loop):
                kept.update(inner.id for inner in all_nodes([node]))
            else:
                kept.add(node.id)
                for body in node.bodies:
                    visit(body.nodes)
            if any(inner.id in grown for inner in all_nodes([node])):
                affected.add(node.id)

    visit(_leading_to(compiled.definition.body, caps))
    return kept
