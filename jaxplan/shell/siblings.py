"""Like pure children as the lanes of one call."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.core.host import is_key
from jaxplan.core.keys import root_key
from jaxplan.core.values import is_array, is_number, split
from jaxplan.lowering.batch import Lanes
from jaxplan.shell.context import RunContext
from jaxplan.shell.script import CompiledGraph

Inputs = Sequence[Mapping[str, Any]]


def run_as_lanes(
    place: RunContext, script: CompiledGraph, inputs: Inputs, seeds: list[int] | None
) -> list[dict[str, Any] | None]:
    """Each child's outputs, or None if it has a fault. `seeds` are for those not given one."""
    first, seed = script.bind(inputs[0])
    keys, columns = _keys(script, inputs, seeds), list(_columns(script, inputs, first))
    region = script.region(reports_caps=True)
    prepared, shared = region.prepare(list(first.values()), seed if keys is None else keys[0])
    lanes = Lanes(prepared, shared, [*columns, keys], len(inputs))
    outs, report = lanes([*columns, keys])

    errors, capped = prepared.by_lane(report)
    for loop in dict.fromkeys(loop for loops in capped.values() for loop in loops):
        place.report_cap(loop)
    outs = [x if is_key(x) else np.array(x) for x in outs]

    def outputs(lane: int) -> dict[str, Any]:
        results = prepared.executable.results.fill([x[lane, ...] for x in outs])
        return dict(zip(script.definition.outputs, results, strict=True))

    return [None if lane in errors else outputs(lane) for lane in range(len(inputs))]


def _keys(script: CompiledGraph, inputs: Inputs, seeds: list[int] | None) -> Any:
    """The children's seeds as keys, unless they have one between them."""
    if seeds is not None:
        words = jnp.asarray(np.array([divmod(seed, 2**32) for seed in seeds], np.uint32))
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(root_key(0)))
    given = [child.get("seed") for child in inputs]
    if not script.uses_seed or _are_one(given):
        return None
    if all(type(seed) is int for seed in given):
        return _keys(script, inputs, [child["seed"] % 2**64 for child in inputs])
    return jnp.stack([root_key(script.bind(child).seed) for child in inputs])


def _columns(script: CompiledGraph, inputs: Inputs, first: Mapping[str, Any]) -> Iterator[Any]:
    """For each data leaf of the inputs, the children's values stacked; None if they share one."""
    for declared in script.definition.inputs:
        values = [child.get(declared.name) for child in inputs]
        likes = split(first[declared.id])[0]
        if _are_one(values):
            yield from [None] * len(likes)
        elif declared.shape is not None or is_array(values[0]) or is_number(values[0]):
            yield _stack(values, likes[0])
        else:
            yield from map(_stack, zip(*(split(value)[0] for value in values), strict=True), likes)


def _are_one(items: Sequence[Any]) -> bool:
    return all(item is items[0] for item in items)


def _stack(items: Sequence[Any], like: Any) -> Any:
    if _are_one(items):
        return None
    with np.errstate(over="ignore"):
        return jnp.stack(items) if is_key(like) else np.array(items, like.dtype)
