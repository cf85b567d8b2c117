"""Sorting trials into groups that one executable can run, with every check made before any work."""

import copy
import difflib
import inspect
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxplan.core.errors import ExecutionError, suggest
from jaxplan.core.identity.hashes import hash_each, short_name
from jaxplan.core.identity.reads import Reads, watching
from jaxplan.core.values import PyTree, describe
from jaxplan.graph.builder import Graph
from jaxplan.graph.nodes import Marker
from jaxplan.lowering.compiled import CompiledGraph
from jaxplan.sweep.config.flags import guarded_arguments
from jaxplan.sweep.config.read import Config
from jaxplan.sweep.trials import function
from jaxplan.sweep.trials.experiment import Source, explain
from jaxplan.sweep.trials.identity import code_digest, draws_from_seed, integer_types, trace_digest
from jaxplan.sweep.trials.inputs import conformed, located
from jaxplan.sweep.trials.params import Param
from jaxplan.sweep.trials.space import TrialSpace
from jaxplan.sweep.trials.table import (
    Column,
    Trial,
    Trials,
    digests,
    grouped,
    joined_rows,
    numbered,
    param_at,
    seed_bits,
    without_leaves,
)
from jaxplan.tables.precision import check_precision

ID_BYTES = 10
_HASHED_AT_ONCE = 50_000


@dataclass
class Built:
    """What the experiment's function gave for some arguments: a compiled graph, or an error."""

    arguments: dict[str, Any]
    compiled: CompiledGraph | None = None
    code: str = "unbuilt"
    error: str | None = None

    def refusal(self, config: Config) -> Exception:
        problem = f"cannot build {config.settings.target}: {self.error}"
        return config.place(config.settings.target_key).error(problem)


@dataclass(eq=False)
class Group:
    """Trials of one graph whose inputs agree in structure, shape and dtype: its members."""

    built: Built
    trials: Trials
    rows: np.ndarray
    """Each member's row in `trials`."""
    inputs: dict[str, Column[PyTree]]
    ids: list[str] = field(default_factory=list)
    code: str = ""
    """The part of the ids that stands for the graph, and for what it traces to."""

    @property
    def seeds(self) -> np.ndarray:
        return self.trials.seeds[self.rows]

    def trial(self, member: int) -> Trial:
        return self.trials[self.rows[member]]

    def bindings(self, member: int = 0) -> dict[str, PyTree]:
        inputs = {name: column.at(member) for name, column in self.inputs.items()}
        return inputs | {"seed": int(self.trials.seeds[self.rows[member]])}

    def hashes(self, stem: str, names: Collection[str], members: np.ndarray) -> list[str]:
        """For each of `members`, a hash of `stem`, its seed, and its parameters `names`."""
        hashes: list[str] = []
        for start in range(0, len(members), _HASHED_AT_ONCE):
            rows = self.rows[members[start : start + _HASHED_AT_ONCE]]
            seeds = self.trials.seeds[rows]
            parts = [seed_bits(seeds).astype("<u8").reshape(-1, 1).view(np.uint8)]
            parts.append((seeds < 0).reshape(-1, 1).view(np.uint8))
            parts += [digests(self.trials.columns[name], rows) for name in sorted(names)]
            hashes += hash_each(joined_rows(parts), stem.encode(), ID_BYTES)
        return hashes


class Work(NamedTuple):
    """Those members of a group that have to run."""

    group: Group
    members: np.ndarray

    @property
    def ids(self) -> list[str]:
        return list(map(self.group.ids.__getitem__, self.members.tolist()))


def build_graph(source: Source, target: Callable[..., Any], arguments: dict[str, Any]) -> Graph:
    """The graph that `target`, which `source` names, builds or is."""
    if source.is_function:
        return function.graph_of(target, arguments)
    graph = target(**_own_copy(arguments))
    if not isinstance(graph, Graph):
        hint = ". For a plain JAX function, write function: in place of experiment:"
        kind = type(graph).__name__
        raise TypeError(f"it must return a Graph, but returned {kind}{hint * (kind == 'dict')}")
    return graph


class Grouper:
    """Builds each distinct graph once, however many rounds of trials need it."""

    def __init__(
        self, config: Config, space: TrialSpace, source: Source, target: Callable[..., Any]
    ) -> None:
        self._config, self._space, self._source, self._target = config, space, source, target
        self._built: dict[Hashable, Built] = {}
        self._reads = Reads()

    def groups(self, trials: Trials, first_graph_only: bool = False) -> list[Group]:
        """Check the trials' parameters and bindings, and give every trial its id.

        With `first_graph_only`, trials that need another graph than the first's are left out.
        """
        with watching(self._reads):
            return self._groups(trials, first_graph_only)

    def files_read(self) -> dict[str, str]:
        """The contents of the files that building and tracing have read, by hashes of names."""
        files = (item for item in self._reads.found().items() if item[0].startswith("file:"))
        return {short_name(key): state.partition(" ")[0] for key, state in files}

    def _groups(self, trials: Trials, first_graph_only: bool) -> list[Group]:
        config, names, is_function = self._config, list(trials.columns), self._source.is_function
        supplied = ("seed", function.KEY) if is_function else ("seed",)
        named, taken = _arguments(config, self._target, names, supplied)
        given = [*names, *(self._target.keywords if isinstance(self._target, partial) else ())]
        extras = [name for name in supplied if name in named and name not in given]
        if extras:
            trials.use_own_seeds(slice(None))
        if is_function:
            parts = {
                n: function.split_column(n, trials.columns[n], self._space.floats) for n in taken
            }
            arguments = {name: static for name, (static, _) in parts.items()}
            inputs = {name: traced for name, (_, traced) in parts.items()}
        else:
            arguments = {name: without_leaves(trials.columns[name]) for name in taken}
            inputs = trials.columns
        labels = [
            numbered([(p.digest, p.paths) for p in c.values])[c.index]
            for c in arguments.values()
            if len(c.values) > 1
        ]
        labels += [numbered(trials.seeds.tolist())] if "seed" in extras else []
        groups: list[Group] = []
        for rows in grouped(labels, len(trials))[: 1 if first_graph_only else None]:
            marks = {"seed": int(trials.seeds[rows[0]]), function.KEY: function.KEY_MARK}
            params = {name: param_at(column, rows[0]) for name, column in arguments.items()}
            built = self._build(params, {name: marks[name] for name in extras})
            if built.compiled and draws_from_seed(built.compiled):
                trials.use_own_seeds(rows)
            groups += self._by_shape(built, trials, rows, inputs, [] if is_function else named)
        graphs = [built.compiled for built in self._built.values() if built.compiled]
        # In a search, the arguments of a later round may build.
        if graphs or not any(axis.key[0] in taken for axis, _ in self._space.searched):
            self.check_built()
            declared = {item.name for graph in graphs for item in graph.definition.inputs}
            self._check_names(names, [*named, *sorted(declared)], {*declared, *taken})
        for group in groups:
            if group.built.compiled is not None:
                _check_bindings(config, group)
                _retype_integers(group)
            _identify(config, group)
        return groups

    def check_built(self) -> None:
        if not any(built.compiled for built in self._built.values()):
            raise next(iter(self._built.values())).refusal(self._config)

    def _check_names(self, names: list[str], known: list[str], used: set[str]) -> None:
        for name in names:
            if name not in used and name not in self._space.referenced:
                what = "neither an argument of the experiment's function nor an input of its graph"
                if self._source.is_function:
                    what = f"no argument of {self._config.settings.target}"
                fix = suggest(name, dict.fromkeys(known), "parameters")
                raise self._config.place_of_param(name).error(
                    f"unknown parameter {name!r}: it is {what}.",
                    "Write seed at the top level." if name == "seed" else fix,
                )

    def _build(self, params: dict[str, Param], extras: dict[str, Any]) -> Built:
        config = self._config
        key = (*extras.values(), *((param.digest, param.paths) for param in params.values()))
        if key in self._built:
            return self._built[key]
        if config.settings.precision == "float32":
            check_precision(table for param in params.values() for table in param.tables)
        values = {name: param.value for name, param in params.items()}
        arguments = guarded_arguments(self._target, values, config.place_of_param) | extras
        try:
            compiled = CompiledGraph(build_graph(self._source, self._target, arguments))
        except (Exception, SystemExit) as error:
            return self._built.setdefault(key, Built(arguments, error=explain(error)))
        if not self._source.is_function:
            check_objective_name(config, compiled.definition.outputs)
        return self._built.setdefault(key, Built(arguments, compiled, code_digest(compiled)))

    def _by_shape(
        self,
        built: Built,
        trials: Trials,
        rows: np.ndarray,
        columns: dict[str, Column[Param]],
        named: list[str],
    ) -> Iterator[Group]:
        inputs: dict[str, Column[PyTree]] = {}
        seeds, labels = trials.seeds[rows], []
        for declared in built.compiled.definition.inputs if built.compiled else ():
            name = "seed" if declared.name == "seed_" and "seed" in columns else declared.name
            if self._source.is_function and name not in columns:
                inputs[name] = function.key_column(seeds)
            # An argument of build() is an input as well only if the input has no other value.
            elif name in columns and (name not in named or declared.default is Marker.REQUIRED):
                floats = () if self._source.is_function else self._space.floats
                column = columns[name].take(rows)
                inputs[declared.name], kinds = conformed(
                    self._config, declared, column, floats, name
                )
                labels.append(kinds)
        if (is_wide := (seeds >= 2**31) | (seeds <= -(2**31))).any():  # Lanes hold int32 seeds.
            labels.append(numbered(np.where(is_wide, seeds, 0).tolist()))
        for members in grouped(labels, len(rows)):
            own = {name: column.take(members) for name, column in inputs.items()}
            yield Group(built, trials, rows[members], own)


def _arguments(
    config: Config, build: Any, names: list[str], supplied: tuple[str, ...]
) -> tuple[list[str], list[str]]:
    """The arguments that `build` names, and the parameters that go to it."""
    parameters = inspect.signature(build).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    known = [p.name for p in named]
    for parameter in named:
        if parameter.default is parameter.empty and parameter.name not in (*names, *supplied):
            others = set(names).difference(known)
            nearest = difflib.get_close_matches(parameter.name, others, n=1)
            listed = suggest(parameter.name, others, "other parameters given")
            raise config.place("params").error(
                f"{config.settings.target} needs the argument {parameter.name!r}.",
                "Add it under params. "
                + (f"Is it misspelt as {nearest[0]!r}?" if nearest else listed),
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


def _identify(config: Config, group: Group) -> None:
    """An integer counts with its dtype, which the other values of its axis may have changed."""
    compiled, bindings, names = group.built.compiled, group.bindings(), group.trials.columns
    group.code = group.built.code + (trace_digest(compiled, bindings) if compiled else "")
    types = [describe(x) for x in jax.tree.leaves(bindings) if isinstance(x, np.ndarray)]
    stem = ascii((group.code, str(config.settings.precision), sorted(names), types))
    group.ids = group.hashes(stem, names, np.arange(len(group.rows)))


def check_objective_name(config: Config, outputs: Iterable[str]) -> None:
    objective = config.settings.sweep.objective
    if objective and objective.output not in outputs:
        raise config.place("sweep", "objective", objective.direction).error(
            f"the objective {objective.output!r} is not an output of {config.settings.target}.",
            suggest(objective.output, outputs, "outputs"),
        )


def _check_bindings(config: Config, group: Group) -> None:
    compiled = group.built.compiled
    assert compiled is not None
    try:
        compiled.bind(group.bindings())
    except ExecutionError as error:
        names = {item.id: item.name for item in compiled.definition.inputs}
        raise located(config, error, names.get(error.node or "", error.node or "")) from error


def _retype_integers(group: Group) -> None:
    params, bindings = group.trial(0).params, group.bindings()
    plain = [name for name in group.inputs if name in params and type(params[name].value) is int]
    names = [name for name in plain if np.result_type(bindings[name]).kind == "i"]
    if group.built.compiled is None or not names:
        return
    for name, kind in integer_types(group.built.compiled, bindings, names).items():
        column = group.inputs[name]
        group.inputs[name] = Column(list(map(kind, column.values)), column.index, {})
