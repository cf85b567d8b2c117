"""Looking at a config's programs without running a trial: their inputs, and loops' backends."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxplan.control.explain import explain
from jaxplan.core.values import split
from jaxplan.graph import nodes
from jaxplan.graph.walk import all_nodes
from jaxplan.lowering.compiled import CompiledGraph
from jaxplan.lowering.region import LoweredRegion
from jaxplan.program import Program
from jaxplan.sweep.config.read import Config
from jaxplan.sweep.run.batches import Batcher
from jaxplan.sweep.run.jobs import jax_settings
from jaxplan.sweep.run.lanes import Threads, take
from jaxplan.sweep.trials import experiment
from jaxplan.sweep.trials.experiment import imported, locate
from jaxplan.sweep.trials.groups import Group, Grouper, Work
from jaxplan.sweep.trials.space import TrialSpace


class Example(NamedTuple):
    program: Program
    inputs: dict[str, Any]
    params: dict[str, Any]
    """As written."""
    group: Group


@contextmanager
def examples(config: Config, first_graph_only: bool = False) -> Iterator[list[Example]]:
    """The first trial of each group. The config's precision holds inside the block."""
    space = TrialSpace(config)
    trials, source, mode = space.all_trials(), locate(config), jax_settings(config.settings)
    with config.secrets.hiding(), mode.entered(), imported(source) as target:
        found = []
        for group in Grouper(config, space, source, target).groups(trials, first_graph_only):
            built, trial = group.built, group.trial(0)
            if built.compiled is None:
                raise built.refusal(config)
            params = {name: param.written for name, param in trial.params.items()}
            found.append(Example(Program(built.compiled.graph), group.bindings(), params, group))
        yield found


def describe_loops(config: Config, group: Group) -> str:
    """The table of `jp.explain`, and a line for each loop that cannot be traced without a run.

    It is empty if there is no loop. Nothing is run, and what tracing raises becomes a line too.
    """
    compiled = group.built.compiled
    assert compiled is not None
    try:
        if compiled.is_pure:
            return str(_in_a_batch(config, compiled, group) or "")
        return "\n".join(_beside_effects(compiled, group.bindings()))
    except Exception as error:  # The plan is still worth seeing, and may show the cause.
        return f"The loops cannot be explained: {experiment.explain(error)}"


def _in_a_batch(config: Config, compiled: CompiledGraph, group: Group) -> Any:
    """The first job has the sweep's own width, and tells which inputs the lanes share."""
    batcher = Batcher(config, experiment.locate(config))
    job = next(batcher.jobs([Work(group, np.arange(len(group.ids)))], Threads(batcher.graphs)))
    shared, width = job.spec.shared, job.width
    columns, skeleton = split(take(job, range(1), width))

    def one_lane(row: list[Any]) -> Any:
        prepared, arguments = compiled.prepare(compiled.bind(shared | skeleton.fill(row)), True)
        return prepared.run(arguments)

    return explain(jax.vmap(one_lane, axis_size=width), list(columns))


def _beside_effects(compiled: CompiledGraph, bindings: dict[str, Any]) -> list[str]:
    """Such trials run one by one. Only what needs no effect has types before the run."""
    body = compiled.definition.body
    values, seed = compiled.bind(bindings)
    effectful, pure = compiled.effectful, compiled.early_nodes()
    rest = [node for node in body.nodes if node not in pure]

    lines = []
    if pure:
        region = LoweredRegion.for_outputs(pure)
        prepared, arguments = region.prepare(compiled.on_device(values), seed)
        if records := explain(prepared.run, arguments):
            lines.append(str(records))
    for node in all_nodes(rest):
        if isinstance(node, nodes.Loop) and node.id in effectful:
            lines.append(f"Loop {node.id!r} holds an effect, so Python runs its passes.")
        elif isinstance(node, nodes.Loop):
            lines.append(
                f"Loop {node.id!r} gets its backend during the run: it follows an effect, or is "
                "in a node that holds one."
            )
    return lines
