"""Checking the values given to a graph, before any work."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplan.core.errors import (
    BindingToNonInputNode,
    DuplicateBinding,
    InputShapeMismatch,
    InvalidBindingNode,
    MissingInput,
    suggest,
)
from jaxplan.core.host import is_key
from jaxplan.core.keys import root_key
from jaxplan.core.narrowing import ENABLE_X64, check_unmasked, narrow, needs_x64
from jaxplan.core.values import PyTree, describe, is_array, is_number, normalise, split
from jaxplan.graph.builder import Graph
from jaxplan.graph.nodes import Definition, Input, Loop, Marker
from jaxplan.graph.ref import Ref
from jaxplan.graph.semantics.host import Once, host_uses, is_taken_whole
from jaxplan.graph.walk import all_nodes

_KINDS = np.bool_, np.integer, np.floating, np.complexfloating

Bindings = Mapping[Any, Any] | Iterable[tuple[str | Ref, Any]]
Dims = dict[str, tuple[int, str]]
"""The size of each named dim, and the input that set it."""


class Bound(NamedTuple):
    values: dict[str, Any]
    """Each input's value, by id. Numbers are strongly typed, so `2.0` is `np.float32(2.0)`."""
    seed: Any
    """An integer scalar or a key."""


def bind(graph: Graph, definition: Definition, bindings: Bindings) -> Bound:
    """Check `bindings` against `definition`, a snapshot of `graph`, and fill in defaults."""
    inputs = {declared.name: declared for declared in definition.inputs}
    names = {declared.id: declared.name for declared in definition.inputs}

    def target(key: Any) -> Any:
        """An input's name where `key` is its ref."""
        if isinstance(key, Ref) and key._scope.draft is graph._draft and not key._use.path:
            return names.get(key._use.node, key)
        return key

    pairs = [(target(key), value) for key, value in pairs_of(bindings)]
    seen: set[Any] = set()
    for key, _ in pairs:
        name = _name(key)
        is_own = isinstance(key, Ref) and key._scope.draft is graph._draft
        if (mark := str(key._use) if is_own else key if isinstance(key, str) else id(key)) in seen:
            raise DuplicateBinding(f"{name!r} is bound twice.", "Give it one value.", name)
        seen.add(mark)

    values: dict[str, Any] = {}
    dims: Dims = {}
    seed = _conform_seed(0)
    uses = host_uses(definition)

    def take(declared: Input, value: PyTree) -> None:
        if declared.host and is_taken_whole(declared, value, uses):
            values[declared.id] = normalise(conform(replace(declared, host=False), value, dims))
        else:
            values[declared.id] = conform(declared, value, dims)
        # A Python integer stays weakly typed if a loop starts from it, as a literal would be.
        is_plain = type(value) is int and abs(value) < 2**31 and declared.dtype is None
        if is_plain and _starts_loop(definition, declared.id):
            values[declared.id] = jax.device_put(value)

    for key, value in pairs:
        if isinstance(key, str) and key in inputs:
            take(inputs[key], value)
        elif isinstance(key, str) and key == "seed":
            seed = _conform_seed(value)
        else:
            raise _not_an_input(graph, definition, key)
    for declared in definition.inputs:
        if declared.id not in values:
            if declared.default is Marker.REQUIRED:
                raise MissingInput(
                    f"input {declared.name!r} of graph {definition.name!r} has no value.",
                    f"Pass {declared.name}=..., or declare the input with default=.",
                    declared.name,
                )
            take(declared, declared.default)
    return Bound({declared.id: values[declared.id] for declared in inputs.values()}, seed)


def pairs_of(bindings: Any) -> list[tuple[Any, Any]]:
    try:
        items = bindings.items() if isinstance(bindings, Mapping) else bindings
        return [(key, value) for key, value in items]
    except (TypeError, ValueError) as error:
        raise InvalidBindingNode(
            f"bindings are a mapping or a list of pairs, but got {describe(bindings)}.",
            'Write {"name": value}.',
        ) from error


def _starts_loop(definition: Definition, id: str) -> bool:
    loops = (node for node in all_nodes(definition.body.nodes) if isinstance(node, Loop))
    return any(use.node == id for loop in loops for use in loop.args[0].uses())


def _name(key: Any) -> str:
    return key._use.node if isinstance(key, Ref) else str(key)


def _not_an_input(graph: Graph, definition: Definition, key: Any) -> Exception:
    name = _name(key)
    advice = suggest(name, [declared.name for declared in definition.inputs], "inputs")
    if isinstance(key, Ref):
        if key._scope.draft is not graph._draft:
            message = f"{key!r} belongs to another graph than {definition.name!r}."
            return InvalidBindingNode(message, "Bind this graph's own refs, or use names.", name)
    elif all(node.id != key for node in all_nodes(definition.body.nodes)):
        return InvalidBindingNode(f"graph {definition.name!r} has no input {key!r}.", advice, name)
    return BindingToNonInputNode(f"{key!r} is computed by the graph, not an input.", advice, name)


def conform(declared: Input, value: PyTree, dims: Dims, is_part: bool = False) -> PyTree:
    """`value` as the input declares it. Named dims are checked against `dims`, and added to it.

    With `is_part`, it is one chunk of the input.
    """
    if declared.host:
        if hasattr(value, "shape"):
            _check_shape(declared, tuple(value.shape), dims)
        return Once(value) if isinstance(value, Iterator) else value
    if declared.shape is None:
        try:
            data, skeleton = split(value)
        except (TypeError, ValueError) as error:
            raise input_mismatch(
                declared, f"is not a pytree: {error}", "Use sortable keys."
            ) from error
        return skeleton.fill([_convert(declared, leaf, is_part) for leaf in data])
    array = _convert(declared, _one_array(declared, value), is_part)
    _check_shape(declared, array.shape, dims)
    return array


def input_mismatch(declared: Input, problem: str, fix: str) -> InputShapeMismatch:
    return InputShapeMismatch(f"input {declared.name!r} {problem}.", fix, declared.id)


def _one_array(declared: Input, value: PyTree) -> Any:
    if is_array(value) or is_number(value):
        return value
    leaves = jax.tree.leaves(value)
    for leaf in leaves:
        check_unmasked(leaf, f"input {declared.name!r}", declared.id)
    if traced := any(isinstance(leaf, jax.Array) for leaf in leaves):
        value = normalise(value, f"input {declared.name!r}", declared.id)
    try:
        array = jnp.asarray(value) if traced else np.asarray(value)
    except (TypeError, ValueError):
        array = None
    if not is_array(array):
        problem = f"expects an array of shape {declared.shape}, but got {describe(value)}"
        raise input_mismatch(
            declared, problem, "Pass an array, or declare the input without a shape."
        )
    return array


def kind_of(dtype: Any) -> int:
    """The rank of a dtype among bool, integer, float and complex. A value fits any later kind."""
    fits = (i for i, kind in enumerate(_KINDS) if jax.dtypes.issubdtype(dtype, kind))
    return next(fits, len(_KINDS))


def _convert(declared: Input, leaf: Any, is_part: bool) -> Any:
    """A data leaf, strongly typed, in the declared dtype or else in the precision in use."""
    source = leaf if is_array(leaf) else np.asarray(leaf)
    dtype, what = declared.dtype, f"input {declared.name!r}"
    if needs_x64(dtype) and not jax.enable_x64.value:
        fix = f"{ENABLE_X64} For the precision in use, declare dtype=float or dtype=int."
        raise input_mismatch(declared, f"has dtype {dtype}, but 64 bits are not enabled", fix)
    if dtype is not None and kind_of(source.dtype) > kind_of(dtype):
        problem = f"expects dtype {dtype}, but got {describe(source)}"
        raise input_mismatch(
            declared, problem, "Convert the value first; doing so would lose data."
        )
    target = None if dtype is None else jax.dtypes.canonicalize_dtype(np.dtype(dtype.name))
    if not isinstance(source, jax.Array):
        return narrow(source, target, what, declared.id, is_part)
    if target is None:
        is_weak = jax.typeof(source).weak_type
        return lax.convert_element_type(source, source.dtype) if is_weak else source
    if not isinstance(source, jax.core.Tracer) and not np.can_cast(source.dtype, target):
        narrow(source, target, what, declared.id, is_part)
    return lax.convert_element_type(source, target)


def _check_shape(declared: Input, shape: tuple[int, ...], dims: Dims) -> None:
    if declared.shape is None:
        return
    if len(shape) != len(declared.shape) or any(
        isinstance(dim, int) and dim != size
        for dim, size in zip(declared.shape, shape, strict=True)
    ):
        fix = "Pass that shape. For a batch of values, use jax.vmap(program)."
        raise input_mismatch(declared, f"has shape {shape}, but expected {declared.shape}", fix)
    for dim, size in zip(declared.shape, shape, strict=True):
        if isinstance(dim, str):
            expected, source = dims.setdefault(dim, (size, declared.name))
            if size != expected:
                raise input_mismatch(
                    declared,
                    f"has shape {shape}, but its dim {dim!r} is {expected} in input {source!r}",
                    f"Give dim {dim!r} the same size everywhere.",
                )


def _conform_seed(seed: Any) -> Any:
    if isinstance(seed, np.ndarray | np.integer) and seed.shape == () and seed.dtype.kind in "iu":
        seed = int(seed)
    if isinstance(seed, int) and not isinstance(seed, bool) and -(2**63) <= seed < 2**64:
        return np.asarray(seed, np.int32) if abs(seed) < 2**31 else root_key(seed)
    if isinstance(seed, jax.Array) and seed.shape == ():
        if is_key(seed):
            return seed
        if jnp.issubdtype(seed.dtype, jnp.integer):
            return lax.convert_element_type(seed, seed.dtype)
    raise InputShapeMismatch(
        f"input 'seed' expects one 64-bit integer or one PRNG key, but got {describe(seed)}.",
        "Pass seed=0 or seed=jax.random.key(0). For many seeds, use jax.vmap(program).",
        "seed",
    )
