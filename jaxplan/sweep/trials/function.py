"""A plain JAX function as a graph of one node, so that a sweep can run it.

The floats and arrays in its parameters become inputs. The rest are arguments of the graph.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxplan.core.identity.hashes import hash_text
from jaxplan.core.values import PyTree, describe, function_name
from jaxplan.graph.builder import Graph
from jaxplan.sweep.trials.experiment import FunctionFailed
from jaxplan.sweep.trials.inputs import Keys, as_arrays, floated
from jaxplan.sweep.trials.params import Param
from jaxplan.sweep.trials.table import Column, KeyPath, seed_bits

_ALL_OUTPUTS = "outputs of the function"
"""The graph's one output. Only tracing the function shows the names in it."""
KEY = "key"
"""The argument that gets `jax.random.key(seed)`. Its input holds that key's two words."""


class TracedLeaf(NamedTuple):
    """In a parameter's value, the place of a float or an array."""

    input: str
    leaf: str


def split_column(
    name: str, column: Column[Param], floats: Keys
) -> tuple[Column[Param], Column[Param]]:
    """A parameter's static part, with `TracedLeaf` marks, and a dict of the marked leaves."""
    statics, inputs = [], []
    for param in column.values:
        value, leaves = param.value, dict[str, Any]()
        for key in (key[1:] for key in floats if key[0] == name):
            value = floated(value, key)
        marked = _marked(value, f"{name}_" if name == "seed" else name, (), leaves)
        statics.append(replace(param, value=marked, digest=hash_text(ascii(marked)), tables=()))
        inputs.append(replace(param, value=leaves.get("", leaves)))
    own: dict[KeyPath, np.ndarray] = {
        (_leaf_name(key),) if key else (): x for key, x in column.leaves.items()
    }
    return Column(statics, column.index, {}), Column(inputs, column.index, own)


def _leaf_name(key: KeyPath) -> str:
    return "".join(f"[{part!r}]" for part in key)


def _marked(value: Any, input: str, key: KeyPath, leaves: dict[str, Any]) -> Any:
    if isinstance(value, list) and getattr(array := as_arrays(value), "dtype", None) == np.float64:
        value = array if array.size else value
    if isinstance(value, float | np.ndarray):
        leaves[_leaf_name(key)] = value
        return TracedLeaf(input, _leaf_name(key))
    if isinstance(value, dict):
        return {k: _marked(item, input, (*key, k), leaves) for k, item in value.items()}
    if isinstance(value, list):
        return [_marked(item, input, (*key, str(k)), leaves) for k, item in enumerate(value)]
    return value


def key_column(seeds: np.ndarray) -> Column[np.ndarray]:
    bits = seed_bits(seeds)
    words = np.stack([bits >> 32, bits], axis=1).astype(np.uint32)
    own = {(): words} if (bits != bits[0]).any() else {}
    return Column([words[0]], np.broadcast_to(np.intp(0), len(seeds)), own)  # type: ignore[arg-type]


def graph_of(fn: Callable[..., Any], arguments: dict[str, Any]) -> Graph:
    """The graph that calls `fn` with `arguments`, with an input for each `TracedLeaf` in them."""
    g = Graph(name := function_name(fn))
    marks: list[TracedLeaf] = []
    _filled(arguments, marks.append)
    inputs = {input: g.input(input) for input in dict.fromkeys(mark.input for mark in marks)}
    id = f"{name}_" if name in inputs else name
    g.output(**{_ALL_OUTPUTS: g.call(partial(_call, fn, arguments), inputs, id=id)})
    return g


def _filled(value: Any, fill: Callable[[TracedLeaf], Any]) -> Any:
    """Unlike a pytree's, its dicts keep their order."""
    if isinstance(value, dict):
        return {key: _filled(item, fill) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, fill) for item in value]
    return fill(value) if isinstance(value, TracedLeaf) else value


KEY_MARK = TracedLeaf(KEY, "PRNG key")


def _call(fn: Callable[..., Any], arguments: dict[str, Any], inputs: dict[str, PyTree]) -> PyTree:
    def leaf(mark: TracedLeaf) -> PyTree:
        if mark == KEY_MARK:
            return jax.random.wrap_key_data(inputs[KEY], impl="threefry2x32")
        return inputs[mark.input][mark.leaf] if mark.leaf else inputs[mark.input]

    try:
        outputs = fn(**_filled(arguments, leaf))
    except Exception as error:
        raise FunctionFailed from error
    if not isinstance(outputs, Mapping) or not all(isinstance(name, str) for name in outputs):
        raise FunctionFailed from TypeError(
            f"{function_name(fn)} must return a dict of named outputs, such as {{'loss': loss}}, "
            f"but returned {describe(outputs)}."
        )
    for path, output in jax.tree.leaves_with_path(dict(outputs)):
        if is_dataclass(type(output)):
            raise FunctionFailed from TypeError(
                f"the output {jax.tree_util.keystr(path)} is a {type(output).__name__}, which is "
                "no pytree. Return a dict, or use jax.tree_util.register_dataclass."
            )
    return OrderedDict(outputs)


def named_outputs(outputs: dict[str, PyTree]) -> dict[str, PyTree]:
    """A trial's outputs, given those of its graph."""
    return dict(outputs.get(_ALL_OUTPUTS, outputs))
