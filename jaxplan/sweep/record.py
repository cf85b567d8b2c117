"""What the store keeps about a run, beside its trials."""

from pathlib import Path
from typing import Any

from jaxplan.graph.nodes import Loop
from jaxplan.graph.template import Access
from jaxplan.plan import Empty
from jaxplan.program import Program
from jaxplan.sweep.config import Config
from jaxplan.sweep.experiment import Source
from jaxplan.sweep.provenance import provenance

MAX_DRAWN = 300
"""A plan of more nodes is kept as text only."""


def describe_run(
    config: Config, source: Source, program: Program | None, trials: int
) -> dict[str, Any]:
    """`program` is that of the first trial that has one."""
    settings, objective = config.settings, config.settings.sweep.objective
    plan = program.plan if program else Empty()
    return {
        "name": program.__name__ if program and program.__name__ != "graph" else config.path.stem,
        "config": str(config.path.absolute()),
        "overrides": list(config.overrides),
        "working_folder": str(Path.cwd()),
        "experiment": str(settings.experiment),
        "objective": objective and {k: str(v) for k, v in objective if v is not None},
        "trials": trials,
        "provenance": provenance(str(settings.precision), source.folders[0]),
        "plan": str(plan),
        "picture": plan.to_graph().to_svg() if plan.node_count() <= MAX_DRAWN else None,
        "histories": _histories(program) if program else {},
    }


def _histories(program: Program) -> dict[str, int]:
    """The outputs that hold a loop's history, each with the passes between its records."""
    body = program.definition.body
    loops = {node.id: node for node in body.nodes if isinstance(node, Loop)}
    return {
        name: loops[use.node].record_every
        for name, template in zip(program.definition.outputs, body.results, strict=True)
        for use in template.uses()
        if use.node in loops and use.path[:1] == (Access("field", "history"),)
    }
