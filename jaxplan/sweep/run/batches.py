"""Cutting groups into jobs of one width and of about equal cost."""

import itertools
import math
import secrets
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxplan.core.identity.hashes import hash_text
from jaxplan.core.values import PyTree, describe, is_array, split
from jaxplan.lowering.compiled import CompiledGraph
from jaxplan.store.resuming.layouts import LaidOut, Layouts
from jaxplan.sweep.config.layers import param_key
from jaxplan.sweep.config.read import Config
from jaxplan.sweep.results.ranking import is_scalar
from jaxplan.sweep.run.jobs import BatchSpec, Job, Pause, Runner, jax_settings
from jaxplan.sweep.trials.experiment import Source
from jaxplan.sweep.trials.groups import Group, Work, check_objective_name
from jaxplan.sweep.trials.identity import Likeness, output_types
from jaxplan.sweep.trials.table import Column, with_leaves

_ROOMY = 256
"""Lanes enough to keep a ragged loop's slots refilled."""
_LANES_ON_CPU = 8, 1024
_LANES_ON_ACCELERATOR = 4096, 16384
_MANY_JOBS, _WIDEST = 16, 16384
"""A slot with more jobs than this gets wider ones, since each costs a commit."""
_JOB_BYTES = 1 << 27
"""The most that one job's inputs and outputs may take."""


def check_objective(config: Config, outputs: dict[str, Any] | None) -> None:
    """`outputs` are one trial's, or their types."""
    if not (objective := config.settings.sweep.objective) or not outputs:
        return
    check_objective_name(config, outputs)
    if not is_scalar(value := outputs[objective.output]):
        raise config.place("sweep", "objective", objective.direction).error(
            f"the objective {objective.output!r} is {describe(value)}, but it must be one real "
            "number.",
            "Name a scalar output, or add one.",
        )


class Batcher:
    """Makes jobs. Groups that differ only in their lanes' values get the same spec.

    Args:
        layouts: where the jobs are recorded, so that a resumed sweep has the same ones.
    """

    def __init__(
        self,
        config: Config,
        source: Source,
        layouts: Layouts | None = None,
        is_remote: bool = False,
        keeps_records: bool = False,
    ) -> None:
        self._config, self._source, self._layouts = config, source, layouts
        self._is_remote, self._keeps_records = is_remote, keeps_records
        search = config.settings.sweep.search
        self._searched = {param_key(name)[0] for name in search.space} if search else set()
        self._specs: dict[str, tuple[BatchSpec, int]] = {}
        """Each with how many of its lanes fit in a job."""
        self._search_widths: dict[str, int] = {}
        self.graphs: dict[str, CompiledGraph] = {}
        """By spec, for a runner in this process."""

    def jobs(
        self, work: Iterable[Work], runner: Runner, pause: Pause | None = None
    ) -> Iterator[Job]:
        """Groups take turns, so that their compiles overlap."""
        waiting = (self._jobs(item, runner, pause) for item in work)
        turns = deque(itertools.islice(waiting, runner.slots))
        while turns:
            if job := next(turn := turns.popleft(), None):
                turns.append(turn)
                yield job
            else:
                turns.extendleft(itertools.islice(waiting, 1))

    def _jobs(self, work: Work, runner: Runner, pause: Pause | None) -> Iterator[Job]:
        group, (spec, room) = work.group, self._spec(work.group)
        stage, is_missing = pause.passes if pause else 0, np.zeros(len(group.ids), bool)
        is_missing[work.members] = True
        jobs = self._layouts.resumed(group.ids, is_missing, stage) if self._layouts else []
        is_new = is_missing.copy()
        for job in jobs:
            is_new[job.members] = False
        if len(members := np.flatnonzero(is_new)):
            width = self._width(len(members), room, runner)
            if self._searched:  # Its rounds share one compile, however many trials each lacks.
                width = self._width(len(group.ids), room, runner)
                width = self._search_widths.setdefault(spec.key, width)
            dealt = _dealt(members, width, _abreast(runner))
            jobs += [LaidOut(secrets.token_hex(8), width, chosen) for chosen in dealt]
        if self._layouts:
            self._layouts.record(group.ids, jobs, stage)
        for name, width, chosen in jobs:
            trials, ended = Work(group, chosen).ids, Work(group, chosen[~is_missing[chosen]]).ids
            lanes = _lanes(group, chosen, spec.shared)
            yield Job(spec, name, trials, lanes, width, frozenset(ended), pause)

    def _spec(self, group: Group) -> tuple[BatchSpec, int]:
        """What is shared follows the whole group, so a resumed sweep has the same executable."""
        built, first, seeds = group.built, group.bindings(), group.seeds
        assert built.compiled is not None
        shared = {
            name: first[name]
            for name, column in group.inputs.items()
            if column.is_constant and name not in self._searched
        }
        if (seeds == seeds[0]).all():
            shared["seed"] = first["seed"]
        params = group.trial(0).params
        fixed = {n: params[n].digest if n in params else ascii(x) for n, x in shared.items()}
        data, skeleton = split({name: x for name, x in first.items() if name not in shared})
        content = (
            group.code,
            fixed,
            shared.get("seed"),
            skeleton,
            [describe(x) for x in data if is_array(x)],
        )
        if (key := hash_text(ascii(content), 10)) not in self._specs:
            outputs = output_types(built.compiled, first)
            check_objective(self._config, outputs)
            leaves = [leaf for leaf in jax.tree.leaves([data, outputs]) if hasattr(leaf, "dtype")]
            room = _JOB_BYTES // max(1, sum(leaf.size * leaf.dtype.itemsize for leaf in leaves))
            likeness = None
            if self._is_remote:
                likeness = Likeness.of(built.compiled, shared, _lanes(group, np.arange(1), shared))
            mode = jax_settings(self._config.settings)
            spec = BatchSpec(
                key, self._source, built.arguments, mode, shared, likeness, self._keeps_records
            )
            self._specs[key], self.graphs[key] = (spec, room), built.compiled
        return self._specs[key]

    def _width(self, count: int, room: int, runner: Runner) -> int:
        """Each slot gets the same number of jobs: two, or four if that leaves them roomy.

        With fewer the progress bar would stand still.
        """
        least, most = _LANES_ON_ACCELERATOR if runner.accelerators else _LANES_ON_CPU
        share = count / _abreast(runner)
        most = max(most * max(1, runner.accelerators), min(int(share / _MANY_JOBS), _WIDEST))
        wanted = math.ceil(max(share / 4, min(share / 2, _ROOMY), least))
        widest = max(1, min(wanted, self._config.settings.sweep.lanes or most, room))
        return math.ceil(share / math.ceil(share / widest))


def _abreast(runner: Runner) -> int:
    """How many jobs are made to run side by side. One core gets the jobs that two would."""
    return max(runner.slots, 1 if runner.accelerators else 2)


def _dealt(members: np.ndarray, width: int, abreast: int) -> Iterator[np.ndarray]:
    """Neighbours in a sweep cost alike, and lanes that cost alike run fastest together.

    So jobs that run side by side share one stretch of the sweep, at random, and end together.
    """
    shuffler = np.random.RandomState(0)
    for start in range(0, len(members), width * abreast):
        stretch = shuffler.permutation(members[start : start + width * abreast])
        count = math.ceil(len(stretch) / width)
        yield from (np.sort(stretch[first::count]) for first in range(count))


def _lanes(group: Group, members: np.ndarray, shared: dict[str, PyTree]) -> dict[str, PyTree]:
    own = {name: column for name, column in group.inputs.items() if name not in shared}
    lanes = {name: _stacked(column.take(members)) for name, column in own.items()}
    if "seed" not in shared:
        lanes["seed"] = group.trials.seeds[group.rows[members]].astype(np.int32)
    return lanes


def _stacked(column: Column[PyTree]) -> PyTree:
    def stack(*leaves: Any) -> Any:
        return np.array(leaves)[column.index] if is_array(leaves[0]) else leaves[0]

    return with_leaves(jax.tree.map(stack, *column.values), column.leaves)
