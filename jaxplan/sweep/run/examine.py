"""A config's programs with their inputs, for commands that look at them and run no trial."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from jaxplan.program import Program
from jaxplan.sweep.config.read import Config
from jaxplan.sweep.run.jobs import jax_settings
from jaxplan.sweep.trials.experiment import imported, locate
from jaxplan.sweep.trials.groups import Group, Grouper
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
    trials = space.all_trials()
    with jax_settings(config.settings).entered(), imported(locate(config)) as build:
        found = []
        for group in Grouper(config, space, build).groups(trials, first_graph_only):
            built, (trial, inputs) = group.built, group.members[0]
            if built.compiled is None or built.graph is None:
                raise built.refusal(config)
            params = {name: param.written for name, param in trial.params.items()}
            found.append(
                Example(Program(built.graph), inputs | {"seed": trial.seed}, params, group)
            )
        yield found
