"""What the store keeps about a run, beside its trials."""

import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxplan.compiler.statuses import status_outputs
from jaxplan.core.identity.hashes import short_name
from jaxplan.core.threads.cores import BUDGET
from jaxplan.core.values import describe, is_array
from jaxplan.graph.nodes import Loop
from jaxplan.graph.template import Access
from jaxplan.lowering.compiled import CompiledGraph
from jaxplan.plan import Empty
from jaxplan.store.sweeps import AskedTrials, ParamColumn
from jaxplan.sweep.config.layers import param_key
from jaxplan.sweep.config.read import Config
from jaxplan.sweep.results.trial import short_code
from jaxplan.sweep.trials.experiment import Source
from jaxplan.sweep.trials.groups import Group
from jaxplan.sweep.trials.space import TrialSpace
from jaxplan.sweep.trials.table import Trials

_LIBRARIES = ("jaxplan", "jax", "jaxlib", "numpy", "equinox", "optax", "optuna", "ray")
MAX_DRAWN = 300
"""A plan of more nodes is kept as text only."""


def describe_run(
    config: Config, source: Source, space: TrialSpace, experiment: str, groups: list[Group]
) -> dict[str, Any]:
    """`experiment` is a hash of the function that built `groups`."""
    compiled = next((group.built.compiled for group in groups if group.built.compiled), None)
    spaces = config.settings.sweep.random.space if config.settings.sweep.random else {}
    drawn = {".".join(param_key(name)): short_name(repr(x)) for name, x in spaces.items()}
    settings, objective = config.settings, config.settings.sweep.objective
    plan, name = (compiled.plan, compiled.definition.name) if compiled else (Empty(), "graph")
    text = config.redact(str(plan))
    is_drawn = plan.node_count() <= MAX_DRAWN and text == str(plan)
    return {
        "name": config.redact(name) if name != "graph" else config.path.stem,
        "config": str(config.path.absolute()),
        "overrides": list(config.overrides),
        "working_folder": str(Path.cwd()),
        "experiment": str(settings.target),
        "objective": objective and {k: str(v) for k, v in objective if v is not None},
        "trials": space.count,
        "drawn": drawn,
        "swept": [name for name in space.varying if name not in drawn],
        "statuses": {
            short_code(group.code): status_outputs(group.built.compiled.definition)
            for group in groups
            if group.built.compiled
        },
        "code": {
            "experiment": experiment,
            "graphs": _graphs(config, groups),
            "files": _files(groups),
        },
        "provenance": provenance(str(settings.precision), source.folders[0]),
        "plan": text,
        "picture": plan.to_graph().to_svg() if is_drawn else None,
        "histories": _histories(compiled) if compiled else {},
    }


def asked_trials(
    trials: Trials, groups: list[Group], ids: list[str], rows: np.ndarray
) -> AskedTrials:
    """These rows of `trials`, whose ids are `ids`, as the store records them."""
    which = np.empty(len(trials), np.intp)
    for number, group in enumerate(groups):
        which[group.rows] = number
    params = {}
    for name, whole in trials.columns.items():
        column = whole.take(rows)
        params[name] = ParamColumn([p.written for p in column.values], column.index, column.leaves)
    codes = ParamColumn([group.code for group in groups], which[rows], {})
    return AskedTrials(rows, ids, trials.seeds[rows], params, codes)


def _graphs(config: Config, groups: list[Group]) -> dict[str, str]:
    """The code of each graph, by a hash of how it was asked for."""
    codes = {}
    for group in (group for group in groups if group.built.compiled):
        params, inputs = group.trial(0).params, group.bindings()
        del inputs["seed"]
        asked = group.built.arguments  # Those of a plain function leave out what is traced.
        if not config.settings.function:
            asked = {
                name: params[name].written if name in params else x for name, x in asked.items()
            }
        types = [describe(x) if is_array(x) else repr(x) for x in jax.tree.leaves(inputs)]
        codes[short_name(repr(asked), str(config.settings.precision), *types)] = group.code
    return codes


def _files(groups: list[Group]) -> dict[str, str]:
    """The contents of each parameter that names a file, by a hash of how it was written."""
    return {
        short_name(name, repr(param.written)): param.digest
        for name, column in groups[0].trials.columns.items()
        for param in column.values
        if param.paths or param.tables
    }


def _histories(compiled: CompiledGraph) -> dict[str, int]:
    """The outputs that hold a loop's history, each with the passes between its records."""
    body = compiled.definition.body
    loops = {node.id: node for node in body.nodes if isinstance(node, Loop)}
    return {
        name: loops[use.node].record_every
        for name, template in zip(compiled.definition.outputs, body.results, strict=True)
        for use in template.uses()
        if use.node in loops and use.path[:1] == (Access("field", "history"),)
    }


def provenance(precision: str, folder: Path) -> dict[str, Any]:
    """`folder` holds the experiment. Of the libraries, those that are loaded are listed."""
    loaded = [name for name in _LIBRARIES if name in sys.modules]
    return {
        "versions": {"python": platform.python_version()}
        | {name: str(sys.modules[name].__version__) for name in loaded},
        "backend": jax.default_backend(),
        "device": jax.local_devices()[0].device_kind,
        "devices": jax.local_device_count(),
        "cores": BUDGET.cores,
        "system": f"{platform.system()} {platform.machine()}",
        "precision": precision,
        "git": _git(folder),
    }


def _git(folder: Path) -> dict[str, Any] | None:
    """The commit, and whether a tracked file differs from it."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    lines = done.stdout.decode(errors="replace").splitlines()
    commit = next((line.split()[2] for line in lines if line.startswith("# branch.oid")), "")
    dirty = not all(line.startswith("#") for line in lines)
    return {"commit": commit, "dirty": dirty} if commit.isalnum() else None
