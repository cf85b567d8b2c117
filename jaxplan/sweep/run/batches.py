"""Cutting groups into jobs of one width and of about equal cost."""

import itertools
import math
import random
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxplan.core.identity.hashes import hash_text
from jaxplan.core.values import describe, is_array, split
from jaxplan.lowering.compiled import CompiledGraph
from jaxplan.sweep.config.layers import param_key
from jaxplan.sweep.config.read import Config
from jaxplan.sweep.results.ranking import is_scalar
from jaxplan.sweep.run.jobs import BatchSpec, Job, Runner, jax_settings
from jaxplan.sweep.trials.experiment import Source
from jaxplan.sweep.trials.groups import BoundTrial, Group, Work
from jaxplan.sweep.trials.identity import Likeness, output_types

_ROOMY = 256
"""Lanes enough to keep a ragged loop's slots refilled."""
_LANES_ON_CPU = 8, 1024
_LANES_ON_ACCELERATOR = 4096, 16384
_JOB_BYTES = 1 << 27
"""The most that one job's inputs and outputs may take."""


def check_objective(config: Config, outputs: dict[str, Any] | None) -> None:
    if not (objective := config.settings.sweep.objective) or not outputs:
        return
    value = outputs[objective.output]
    if not is_scalar(value):
        raise config.place("sweep", "objective", objective.direction).error(
            f"the objective {objective.output!r} is {describe(value)}, but it must be one real "
            "number.",
            "Name a scalar output, or add one to the graph.",
        )


class Batcher:
    """Makes jobs. Groups that differ only in their lanes' values get the same recipe."""

    def __init__(self, config: Config, source: Source, is_remote: bool = False) -> None:
        self._config, self._source, self._is_remote = config, source, is_remote
        search = config.settings.sweep.search
        self._searched = {param_key(name)[0] for name in search.space} if search else set()
        self._specs: dict[str, BatchSpec] = {}
        self.graphs: dict[str, CompiledGraph] = {}
        """By recipe, for a runner in this process."""

    def jobs(self, work: Iterable[Work], runner: Runner) -> Iterator[Job]:
        """Groups take turns, so that their compiles overlap."""
        waiting = (self._jobs(group, members, runner) for group, members in work)
        turns = deque(itertools.islice(waiting, runner.slots))
        while turns:
            if job := next(turn := turns.popleft(), None):
                turns.append(turn)
                yield job
            else:
                turns.extendleft(itertools.islice(waiting, 1))

    def _jobs(self, group: Group, members: list[BoundTrial], runner: Runner) -> Iterator[Job]:
        spec = self._spec(group, len(members), runner)
        for chosen in _dealt(members, spec.width, _abreast(runner)):
            lanes = _lanes(chosen, spec.shared)
            yield Job(spec, [member.trial.id for member in chosen], lanes)

    def _spec(self, group: Group, missing: int, runner: Runner) -> BatchSpec:
        """The layout is that of the whole group, so a resumed sweep has the same executable."""
        (built, members), first = group, group.members[0]
        assert built.compiled is not None
        shared = {
            name: value
            for name, value in first.inputs.items()
            if name not in self._searched and all(m.inputs[name] is value for m in members)
        }
        data, skeleton = split({k: v for k, v in first.inputs.items() if k not in shared})
        fixed = {name: first.trial.params[name].digest for name in shared}
        if all(member.trial.seed == first.trial.seed for member in members):
            shared["seed"], fixed["seed"] = first.trial.seed, str(first.trial.seed)
        content = built.code, first.trial.code, fixed, skeleton, list(map(describe, data))
        key = hash_text(ascii(content), 10)
        if key not in self._specs:
            outputs = output_types(built.compiled, first.bindings)
            check_objective(self._config, outputs)
            leaves = [leaf for leaf in jax.tree.leaves([data, outputs]) if hasattr(leaf, "dtype")]
            room = _JOB_BYTES // max(1, sum(leaf.size * leaf.dtype.itemsize for leaf in leaves))
            width = self._width(len(members), room, runner)
            if missing < width * runner.slots and not self._searched:  # A search has more to come.
                width = min(width, self._width(missing, room, runner))
            mode = jax_settings(self._config.settings)
            likeness = None
            if self._is_remote:
                likeness = Likeness.of(built.compiled, shared, _lanes([first], shared))
            self._specs[key] = BatchSpec(
                key, self._source, built.arguments, mode, shared, width, likeness
            )
            self.graphs[key] = built.compiled
        return self._specs[key]

    def _width(self, count: int, room: int, runner: Runner) -> int:
        """Each slot gets the same number of jobs: two, or four if that leaves them roomy.

        With fewer the progress bar would stand still, and a kill would lose much.
        """
        least, most = _LANES_ON_ACCELERATOR if runner.accelerators else _LANES_ON_CPU
        most = self._config.settings.sweep.lanes or most * max(1, runner.accelerators)
        share = count / _abreast(runner)
        wanted = math.ceil(max(share / 4, min(share / 2, _ROOMY), least))
        widest = max(1, min(wanted, most, room))
        return math.ceil(share / math.ceil(share / widest))


def _abreast(runner: Runner) -> int:
    """How many jobs are made to run side by side. One core gets the jobs that two would."""
    return max(runner.slots, 1 if runner.accelerators else 2)


def _dealt(members: list[BoundTrial], width: int, abreast: int) -> Iterator[list[BoundTrial]]:
    """Neighbours in a sweep cost alike, and lanes that cost alike run fastest together.

    So jobs that run side by side share one stretch of the sweep, at random, and end together.
    """
    shuffler = random.Random(0)
    for start in range(0, len(members), width * abreast):
        shuffler.shuffle(stretch := members[start : start + width * abreast])
        count = math.ceil(len(stretch) / width)
        yield from (stretch[first::count] for first in range(count))


def _lanes(members: list[BoundTrial], shared: dict[str, Any]) -> dict[str, Any]:
    lanes = {
        name: jax.tree.map(_stack, *(member.inputs[name] for member in members))
        for name in members[0].inputs
        if name not in shared
    }
    if "seed" not in shared:
        lanes["seed"] = np.array([member.trial.seed for member in members], np.int32)
    return lanes


def _stack(*leaves: Any) -> Any:
    return np.array(leaves) if is_array(leaves[0]) else leaves[0]
