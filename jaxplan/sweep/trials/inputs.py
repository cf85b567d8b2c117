"""From the values that a config gives a parameter to what the graph's input takes."""

from collections.abc import Collection
from functools import reduce
from operator import getitem
from typing import Any

import jax
import numpy as np

from jaxplan.core.errors import ExecutionError, MissingInput
from jaxplan.core.values import PyTree, is_number, split
from jaxplan.graph.nodes import Input
from jaxplan.graph.semantics.bindings import conform
from jaxplan.sweep.config.flags import guarded, is_bool
from jaxplan.sweep.config.read import Config
from jaxplan.sweep.trials.params import Param
from jaxplan.sweep.trials.table import Column, numbered, with_leaves, without_leaves
from jaxplan.tables.precision import check_listed, check_precision

Keys = Collection[tuple[str, ...]]


def conformed(
    config: Config, declared: Input, column: Column[Param], floats: Keys, name: str
) -> tuple[Column[PyTree], np.ndarray]:
    """The parameter `name` as the input declares it, and for each trial, its kind of shape."""
    column = without_leaves(column) if declared.host else column
    numbers = numbered([param.digest for param in column.values])
    distinct = list({param.digest: param for param in column.values}.values())
    values = [param.value for param in distinct]
    # An axis of floats may be long. Its extremes stand for all of it in the checks.
    values += [
        with_leaves(values[0], {key: extreme})
        for key, axis in column.leaves.items()
        for extreme in _extremes(axis)
    ]
    values = _conformed(config, declared, values, distinct, floats, name)[: len(distinct)]
    kinds = []
    for value in values:
        data, skeleton = split(value)
        kinds.append((skeleton, *((np.shape(leaf), np.result_type(leaf)) for leaf in data)))
    with np.errstate(over="ignore"):
        leaves = {
            key: axis.astype(reduce(getitem, key, values[0]).dtype)
            for key, axis in column.leaves.items()
        }
    if len(column.values) == 1:
        return Column(values, column.index, leaves), column.index
    index = numbers[column.index]
    return Column(values, index, leaves), numbered(kinds)[index]


def _extremes(axis: np.ndarray) -> list[float]:
    finite = axis[np.isfinite(axis) & (axis != 0)]
    if not (sizes := abs(finite)).size:
        return []
    return [float(x) for x in (axis.min(), axis.max(), *finite[[sizes.argmin(), sizes.argmax()]])]


def _conformed(
    config: Config, declared: Input, values: list[Any], params: list[Param], floats: Keys, name: str
) -> list[PyTree]:
    is_narrow, place = config.settings.precision == "float32", config.place_of_param(name)
    if is_narrow:
        check_precision(table for param in params for table in param.tables)
    is_flag = declared.dtype == bool or is_bool(declared.default)
    is_text = isinstance(declared.default, str)
    values = [guarded(value, name, place, is_flag, is_text) for value in values]
    for key in (key[1:] for key in floats if key[0] == name and not declared.host):
        values = [floated(value, key) for value in values]
    values = list(map(as_arrays, values))
    kinds = {getattr(value, "dtype", np.dtype(type(value))).kind for value in values}
    if kinds in ({"i"}, {"i", "f"}) and _wants_floats(declared, kinds):
        values = [value * 1.0 for value in values]  # Lists may mix too.
    if is_narrow and not any(param.tables for param in params):
        # The points that a search tries may come as close together as they like.
        for listed in _listed(values, with_axis=not config.settings.sweep.search):
            check_listed(listed, f"{place.label}: {name}")
    try:
        return [conform(declared, value, {}) for value in values]
    except ExecutionError as error:
        raise located(config, error, name) from error


def _listed(values: Collection[Any], with_axis: bool) -> list[np.ndarray]:
    """The lists of numbers in an input's values or, if they are floats, the ends of their axis."""
    if {type(value) for value in values} == {float}:
        return [np.array([min(values), max(values)])] * with_axis
    leaves = jax.tree.leaves(list(values))
    return [leaf for leaf in leaves if isinstance(leaf, np.ndarray) and leaf.ndim]


def floated(value: Any, key: tuple[str, ...]) -> Any:
    """`value` with floats for an integer at `key`, or for those in a list there."""
    if not key and isinstance(value, list):
        return [floated(item, ()) for item in value]
    if not key or not isinstance(value, dict | list):
        return float(value) if type(value) is int else value
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    items = {k: floated(item, key[1:]) if str(k) == key[0] else item for k, item in pairs}
    return items if isinstance(value, dict) else list(items.values())


def _wants_floats(declared: Input, kinds: set[str]) -> bool:
    return not declared.host and ("f" in kinds or isinstance(declared.default, float))


def as_arrays(value: Any) -> Any:
    """`value` with its rectangular lists of numbers as arrays."""
    if isinstance(value, dict):
        return {key: as_arrays(item) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    items = [as_arrays(item) for item in value]
    numeric = all(is_number(item) or isinstance(item, np.ndarray) for item in items)
    return np.array(items) if numeric and len({np.shape(item) for item in items}) <= 1 else items


def located(config: Config, error: ExecutionError, name: str) -> Exception:
    problem, fix = error.problem, error.remedy
    if isinstance(error, MissingInput):
        fix = f"Add {name}: ... under params, or pass {name}=... on the command line."
    fix = fix and fix.replace("use jax.vmap(program)", "use sweep.grid")
    placed = config.place_of_param(name).error(f"{type(error).__name__}: {problem}", fix)
    placed.node = error.node
    return placed
