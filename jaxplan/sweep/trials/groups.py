"""Sorting trials into groups that one executable can run, with every check made before any work."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxplan.core.errors import ExecutionError, suggest
from jaxplan.core.identity.hashes import hash_text
from jaxplan.core.values import describe
from jaxplan.graph.builder import Graph
from jaxplan.graph.nodes import Marker
from jaxplan.lowering.compiled import CompiledGraph
from jaxplan.sweep.config.flags import guarded_arguments
from jaxplan.sweep.config.read import Config
from jaxplan.sweep.trials.experiment import explain
from jaxplan.sweep.trials.identity import code_digest, draws_from_seed, integer_types, trace_digest
from jaxplan.sweep.trials.inputs import Keys, conformed, located
from jaxplan.sweep.trials.space import Trial, TrialSpace
from jaxplan.tables.precision import check_precision


class BoundTrial(NamedTuple):
    trial: Trial
    inputs: dict[str, Any]
    """Trials with the same value of an input hold the same object."""

    @property
    def bindings(self) -> dict[str, Any]:
        return self.inputs | {"seed": self.trial.seed}


@dataclass
class Built:
    """What the experiment's function gave for some arguments: a program, or an error."""

    arguments: dict[str, Any]
    graph: Graph | None = None
    compiled: CompiledGraph | None = None
    code: str = "unbuilt"
    error: str | None = None

    def refusal(self, config: Config) -> Exception:
        problem = f"cannot build {config.settings.experiment}: {self.error}"
        return config.place("experiment").error(problem)


class Group(NamedTuple):
    """Trials whose inputs agree in structure, shape and dtype."""

    built: Built
    members: list[BoundTrial]


class Work(NamedTuple):
    """Those members of a group that have to run."""

    group: Group
    members: list[BoundTrial]


def build_graph(build: Callable[..., Any], arguments: dict[str, Any]) -> Graph:
    graph = build(**_own_copy(arguments))
    if not isinstance(graph, Graph):
        raise TypeError(f"it must return a Graph, but returned {type(graph).__name__}")
    return graph


class Grouper:
    """Builds each distinct graph once, however many rounds of trials need it."""

    def __init__(self, config: Config, space: TrialSpace, build: Callable[..., Any]) -> None:
        self._config, self._space, self._build = config, space, build
        self._built: dict[Hashable, Built] = {}

    def groups(self, trials: list[Trial], first_graph_only: bool = False) -> list[Group]:
        """Check the trials' parameters and bindings, and give every trial its id.

        With `first_graph_only`, trials that need another graph than the first's are left out.
        """
        config, names = self._config, list(trials[0].params)
        named, arguments = _arguments(config, self._build, names)
        takes_seed = "seed" in named and "seed" not in names
        alike: dict[Hashable, list[Trial]] = defaultdict(list)
        if takes_seed:
            _give_own_seeds(trials)
        for trial in trials:
            given = ((p.digest, p.paths) for p in map(trial.params.__getitem__, arguments))
            alike[takes_seed and trial.seed, *given].append(trial)
        groups: list[Group] = []
        for key, same in list(alike.items())[: 1 if first_graph_only else None]:
            if key not in self._built:
                if config.settings.precision == "float32":
                    check_precision(t for name in arguments for t in same[0].params[name].tables)
                values = {name: same[0].params[name].value for name in arguments}
                values = guarded_arguments(self._build, values, config.place_of_param)
                self._built[key] = self._make(
                    values | {"seed": same[0].seed} if takes_seed else values
                )
            built = self._built[key]
            if built.compiled and draws_from_seed(built.compiled):
                _give_own_seeds(same)
            groups += _by_shape(config, built, same, named, self._space.floats)
        for group in groups:
            if group.built.compiled is None:
                _identify(config, group)

        graphs = [built.compiled for built in self._built.values() if built.compiled]
        if not graphs and any(axis.key[0] in arguments for axis, _ in self._space.searched):
            return groups  # The arguments of a later round may build.
        self.check_built()
        declared = {item.name for compiled in graphs for item in compiled.definition.inputs}
        for name in names:
            if (
                name not in declared
                and name not in arguments
                and name not in self._space.referenced
            ):
                fix = suggest(name, [*named, *sorted(declared)], "parameters")
                raise config.place_of_param(name).error(
                    f"unknown parameter {name!r}: it is neither an argument of the experiment's "
                    "function nor an input of its graph.",
                    "Write seed at the top level." if name == "seed" else fix,
                )
        for group in groups:
            if group.built.compiled is not None:
                _check_bindings(config, group)
                _retype_integers(group)
                _identify(config, group)
        return groups

    def check_built(self) -> None:
        if not any(built.compiled for built in self._built.values()):
            raise next(iter(self._built.values())).refusal(self._config)

    def _make(self, arguments: dict[str, Any]) -> Built:
        try:
            graph = build_graph(self._build, arguments)
            compiled = CompiledGraph(graph)
        except (Exception, SystemExit) as error:
            return Built(arguments, error=explain(error))
        _check_objective(self._config, compiled)
        return Built(arguments, graph, compiled, code_digest(compiled))


def _arguments(config: Config, build: Any, names: list[str]) -> tuple[list[str], list[str]]:
    """The arguments that `build` names, and the parameters that go to it."""
    parameters = inspect.signature(build).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    known = [p.name for p in named]
    for parameter in named:
        if parameter.default is parameter.empty and parameter.name not in (*names, "seed"):
            given = suggest(parameter.name, set(names).difference(known), "other parameters given")
            raise config.place("params").error(
                f"{config.settings.experiment} needs the argument {parameter.name!r}.",
                f"Add it under params. {given.replace('Did you mean', 'Is it misspelt as')}",
            )
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
    return known, [name for name in names if takes_all or name in known]


def _own_copy(value: Any) -> Any:
    """What one build() does to its argument must not reach another."""
    if isinstance(value, dict):
        return {key: _own_copy(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_own_copy(item) for item in value]
    return value if isinstance(value, np.memmap) else copy.copy(value)


def _give_own_seeds(trials: list[Trial]) -> None:
    for trial in trials:
        trial.seed = trial.seed if trial.own_seed is None else trial.own_seed


def _identify(config: Config, group: Group) -> None:
    """An integer counts with its dtype, which the other values of its axis may have changed."""
    first, compiled = group.members[0], group.built.compiled
    code = group.built.code + (trace_digest(compiled, first.bindings) if compiled else "")
    names = sorted(first.trial.params)
    types = [describe(x) for x in jax.tree.leaves(first.inputs) if isinstance(x, np.ndarray)]
    stem = ascii((code, str(config.settings.precision), names, types))
    for trial, _ in group.members:
        content = " ".join([stem, str(trial.seed), *(trial.params[name].digest for name in names)])
        trial.code = code
        trial.id = hash_text(content, 10)


def _check_objective(config: Config, compiled: CompiledGraph) -> None:
    objective, outputs = config.settings.sweep.objective, compiled.definition.outputs
    if objective and objective.output not in outputs:
        raise config.place("sweep", "objective", objective.direction).error(
            f"the objective {objective.output!r} is not an output of the graph.",
            suggest(objective.output, outputs, "outputs"),
        )


def _by_shape(
    config: Config, built: Built, trials: list[Trial], named: list[str], floats: Keys
) -> Iterable[Group]:
    columns = {
        declared.name: conformed(
            config, declared, [t.params[declared.name] for t in trials], floats
        )
        for declared in (built.compiled.definition.inputs if built.compiled else ())
        # An argument of build() is an input as well only if the input has no other value.
        if declared.name in trials[0].params
        and (declared.name not in named or declared.default is Marker.REQUIRED)
    }
    groups: dict[Hashable, Group] = defaultdict(lambda: Group(built, []))
    for trial in trials:
        found = {name: column[trial.params[name].digest] for name, column in columns.items()}
        wide_seed = None if abs(trial.seed) < 2**31 else trial.seed  # Lanes hold int32 seeds.
        group = groups[wide_seed, *(kind for _, kind in found.values())]
        group.members.append(BoundTrial(trial, {name: value for name, (value, _) in found.items()}))
    return groups.values()


def _check_bindings(config: Config, group: Group) -> None:
    if (compiled := group.built.compiled) is None:
        return
    try:
        compiled.bind(group.members[0].inputs)
    except ExecutionError as error:
        names = {item.id: item.name for item in compiled.definition.inputs}
        raise located(config, error, names.get(error.node or "", error.node or "")) from error


def _retype_integers(group: Group) -> None:
    (built, members), first = group, group.members[0]
    plain = [name for name in first.inputs if type(first.trial.params[name].value) is int]
    names = [name for name in plain if np.result_type(first.inputs[name]).kind == "i"]
    if built.compiled is None or not names:
        return
    for name, kind in integer_types(built.compiled, first.bindings, names).items():
        retyped: dict[int, Any] = {}
        for _, inputs in members:
            inputs[name] = retyped.setdefault(int(inputs[name]), kind(inputs[name]))
