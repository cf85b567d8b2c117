"""Like pure children as the lanes of one call."""

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.core.host import is_key
from jaxplan.core.keys import root_key
from jaxplan.core.values import is_array, is_number, split
from jaxplan.shell.place import Place
from jaxplan.shell.script import Script

_batched: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()


def run_as_lanes(
    place: Place, script: Script, inputs: Sequence[Mapping[str, Any]], seeds: list[int] | None
) -> list[dict[str, Any] | None]:
    """Each child's outputs, or None if it has a fault. `seeds` are for those not given one."""
    first, seed = script.bind(inputs[0])
    columns = _columns(script, inputs, first)
    if (
        seeds is None
        and script.uses_seed
        and any(x["seed"] is not inputs[0]["seed"] for x in inputs)
    ):
        keys = jnp.stack([root_key(script.bind(given).seed) for given in inputs])
    elif seeds is not None:
        words = np.array([divmod(number, 2**32) for number in seeds], np.uint32)
        keys = jax.random.wrap_key_data(jnp.asarray(words), impl=jax.random.key_impl(root_key(0)))
    else:
        keys = None

    prepared, arguments = script.region(True).prepare(
        list(first.values()), seed if keys is None else keys[0]
    )
    flat = [
        leaf
        for id, value in first.items()
        for leaf in columns.get(id) or [None] * len(split(value)[0])
    ]
    axes = tuple(None if column is None else 0 for column in flat)
    leaves = [
        x if column is None else column for x, column in zip(arguments.leaves, flat, strict=True)
    ]
    function, versions = prepared.executable.function, _batched.setdefault(prepared.executable, {})
    if (version := (axes, keys is None, len(inputs))) not in versions:
        in_axes = None, list(axes), None if keys is None else 0, None
        versions[version] = jax.jit(jax.vmap(function, in_axes, axis_size=len(inputs)))
    outs, report = versions[version](
        prepared.data, leaves, arguments.seed if keys is None else keys, ()
    )

    errors, capped = prepared.by_lane(report)
    for loop in dict.fromkeys(loop for loops in capped.values() for loop in loops):
        place.report_cap(loop)
    outs = [x if is_key(x) else np.array(x) for x in outs]
    names, fill = script.definition.outputs, prepared.executable.results.fill
    return [
        None
        if lane in errors
        else dict(zip(names, fill([x[lane, ...] for x in outs]), strict=True))
        for lane in range(len(inputs))
    ]


def _columns(
    script: Script, inputs: Sequence[Mapping[str, Any]], first: Mapping[str, Any]
) -> dict[str, list[Any]]:
    """For each input that differs between children, its leaves: stacked, or None where shared."""
    columns = {}
    for declared in script.definition.inputs:
        values = [given.get(declared.name) for given in inputs]
        if all(value is values[0] for value in values):
            continue
        likes = split(first[declared.id])[0]
        is_leaf = declared.shape is not None or is_array(values[0]) or is_number(values[0])
        leaves = [values] if is_leaf else zip(*(split(value)[0] for value in values), strict=True)
        columns[declared.id] = list(map(_stack, leaves, likes))
    return columns


def _stack(items: Sequence[Any], like: Any) -> Any:
    if all(item is items[0] for item in items):
        return None
    with np.errstate(over="ignore"):
        return jnp.stack(items) if is_key(like) else np.array(items).astype(like.dtype)
