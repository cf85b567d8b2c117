"""From the values that a config gives a parameter to what the graph's input takes."""

from collections.abc import Collection, Hashable
from typing import Any

import jax
import numpy as np

from jaxplan.core.errors import ExecutionError, MissingInput
from jaxplan.core.values import is_number, split
from jaxplan.graph.nodes import Input
from jaxplan.graph.semantics.bindings import conform
from jaxplan.sweep.config.flags import guarded, is_bool
from jaxplan.sweep.config.read import Config
from jaxplan.sweep.trials.params import Param
from jaxplan.tables.precision import check_listed, check_precision

Keys = Collection[tuple[str, ...]]


def conformed(
    config: Config, declared: Input, params: list[Param], floats: Keys
) -> dict[str, tuple[Any, int]]:
    """By digest, each value as the input declares it, and a number for its kind of shape."""
    if config.settings.precision == "float32":
        check_precision(table for param in params for table in param.tables)
    is_flag = declared.dtype == bool or is_bool(declared.default)
    is_text = isinstance(declared.default, str)
    place = config.place_of_param(declared.name)
    values = {p.digest: guarded(p.value, declared.name, place, is_flag, is_text) for p in params}
    for key in (key[1:] for key in floats if key[0] == declared.name and not declared.host):
        values = {digest: _floated(value, key) for digest, value in values.items()}
    values = {digest: _as_arrays(value) for digest, value in values.items()}
    found = {getattr(v, "dtype", np.dtype(type(v))).kind for v in values.values()}
    if found in ({"i"}, {"i", "f"}) and _wants_floats(declared, found):
        values = {digest: value * 1.0 for digest, value in values.items()}  # Lists may mix too.
    if config.settings.precision == "float32" and not any(param.tables for param in params):
        # The points that a search tries may come as close together as they like.
        for listed in _listed(values.values(), with_axis=not config.settings.sweep.search):
            check_listed(listed, f"{place.label}: {declared.name}")
    kinds: dict[Hashable, int] = {}
    try:
        if not declared.host and {type(value) for value in values.values()} == {float}:
            # The usual axis, and it may be long. Its extremes stand for all.
            column = np.array(list(values.values()))
            sizes = np.abs(column[np.isfinite(column) & (column != 0)])
            extremes = (sizes.min(), sizes.max()) if sizes.size else (0.0,)
            dtypes = [conform(declared, float(size), {}).dtype for size in extremes]
            column = column.astype(dtypes[0])
            return {digest: (column[row, ...], 0) for row, digest in enumerate(values)}
        values = {digest: conform(declared, value, {}) for digest, value in values.items()}
    except ExecutionError as error:
        raise located(config, error, declared.name) from error
    by_digest = {}
    for digest, value in values.items():
        data, skeleton = split(value)
        kind = skeleton, tuple((np.shape(leaf), np.result_type(leaf)) for leaf in data)
        by_digest[digest] = value, kinds.setdefault(kind, len(kinds))
    return by_digest


def _listed(values: Collection[Any], with_axis: bool) -> list[np.ndarray]:
    """The lists of numbers in an input's values or, if they are floats, the ends of their axis."""
    if {type(value) for value in values} == {float}:
        return [np.array([min(values), max(values)])] * with_axis
    leaves = jax.tree.leaves(list(values))
    return [leaf for leaf in leaves if isinstance(leaf, np.ndarray) and leaf.ndim]


def _floated(value: Any, key: tuple[str, ...]) -> Any:
    """`value` with a float for an integer at `key`."""
    if not key or not isinstance(value, dict | list):
        return float(value) if type(value) is int else value
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    items = {k: _floated(item, key[1:]) if str(k) == key[0] else item for k, item in pairs}
    return items if isinstance(value, dict) else list(items.values())


def _wants_floats(declared: Input, kinds: set[str]) -> bool:
    return not declared.host and ("f" in kinds or isinstance(declared.default, float))


def _as_arrays(value: Any) -> Any:
    """`value` with its rectangular lists of numbers as arrays."""
    if isinstance(value, dict):
        return {key: _as_arrays(item) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    items = [_as_arrays(item) for item in value]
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
