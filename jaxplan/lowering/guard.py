"""Raising a region's fault and giving its warnings, under any transformation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback
from jax.interpreters import partial_eval as pe
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from jaxplan.control.tracing.primitive import define, target
from jaxplan.control.tracing.staging import Arrays, Mask, spread
from jaxplan.core.values import flatten, is_inexact
from jaxplan.graph.semantics.rules import spoilt
from jaxplan.lowering.report import Report

React = Callable[[Report], None]
"""Raises or warns. The report's arrays are NumPy's, with an axis first for each `vmap`."""


def guard(report: Report, outs: Arrays, react: React) -> Arrays:
    """`outs`, unless there is a fault."""
    leaves, structure = flatten(report)
    if not any(isinstance(x, jax.core.Tracer) for x in leaves):
        _on_host(*leaves, structure=structure, react=react)
        return outs
    (is_sound,) = guard_p.bind(*leaves, structure=structure, react=react)
    return outs if report.fault is None else _depend_on(is_sound, outs)


def _is_sound(report: Report) -> Any:
    if report.fault is not None:
        return report.fault[..., 0] == 0
    return np.ones(next(iter(report.capped.values())).shape, bool)


def _on_host(*leaves: Any, structure: Any, react: React) -> np.ndarray:
    arrays = list(map(np.asarray, leaves))
    report = structure.unflatten(arrays)
    if any(x.any() for x in arrays):
        react(report)
    return _is_sound(report)


@jax.jit
def _depend_on(is_sound: Any, outs: Arrays) -> Arrays:
    """What uses the results waits for the check. Where none can be made, a fault shows in them."""

    def poison(x: Any) -> Any:
        if is_inexact(x):
            return spoilt(x, ~is_sound)
        if jax.dtypes.issubdtype(x.dtype, jnp.integer):
            limits = jnp.iinfo(x.dtype)
            return jnp.where(is_sound, x, x.dtype.type(limits.min or limits.max))
        return jnp.where(is_sound, x, jnp.zeros_like(x))

    return [poison(x) for x in outs]


def _from_device(*leaves: Any, structure: Any, react: React) -> Arrays:
    report, where = structure.unflatten(leaves), target()
    is_sound = jnp.asarray(_is_sound(report))
    if where and where.is_foreign:  # As under `jax.export`. A fault then shows as NaN.
        return [is_sound]
    first = None if report.fault is None else _first_fault(report.fault, is_sound)

    def check(first: Any, capped: dict[int, Any]) -> np.ndarray:
        fault = None if first is None else np.where(np.asarray(first[1])[..., None], first[0], 0)
        return _on_host(*flatten(Report(fault, capped))[0], structure=structure, react=react)

    def call_back() -> Any:
        # XLA would drop a pure callback whose result is unused, as in the Hessian of a line.
        call = functools.partial(io_callback, check, jax.ShapeDtypeStruct(is_sound.shape, bool))
        return _on_each_device(call, where.devices if where else 1)(first, report.capped)

    # A callback costs hundreds of microseconds, so it is reached only when there is news.
    is_quiet = jnp.stack([is_sound.all(), *((x == 0).all() for x in report.capped.values())]).all()
    return [lax.cond(is_quiet, lambda: is_sound, call_back)]


def _on_each_device(fn: Callable[..., Any], devices: int) -> Callable[..., Any]:
    """If one device alone raised, the others would wait for it, until XLA ended the process."""
    if devices == 1:
        return fn
    mesh, whole = jax.sharding.get_abstract_mesh(), PartitionSpec()
    if mesh.empty:
        mesh = AbstractMesh((devices,), ("devices",), (AxisType.Auto,))
    return jax.shard_map(fn, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)


def _first_fault(faults: Any, is_sound: Any) -> tuple[Any, Any]:
    """The fault of the first lane that has one, and which lanes have one at the same node.

    That is all that an error tells, so XLA need not store a whole fault for each lane.
    """
    if is_sound.size <= 1:
        return faults, ~is_sound
    place = lax.cond(is_sound.all(), lambda: np.int32(0), lambda: _first(~is_sound))
    fault = faults[jnp.unravel_index(place, is_sound.shape)]
    return fault, faults[..., 0] == fault[0]


def _first(flags: Any) -> Any:
    return jnp.argmax(flags).astype(np.int32)


def _result_types(*types: Any, structure: Any, **_: Any) -> Arrays:
    report = structure.unflatten(types)
    shape = types[0].shape if report.fault is None else report.fault.shape[:-1]
    return [jax.ShapeDtypeStruct(shape, np.bool_)]


def _batch(args: Arrays, mask: Mask, size: int, **params: Any) -> tuple[Arrays, Mask]:
    return guard_p.bind(*spread(args, mask, (True,) * len(mask), size), **params), (True,)


guard_p = define(
    "jaxplan_guard",
    _from_device,
    _result_types,
    _batch,
    impl=lambda *leaves, **params: [jnp.asarray(_on_host(*leaves, **params))],
)
# It is never dead code. An effect would say so too, but would slow every call of the user's `jit`.
pe.dce_rules[guard_p] = lambda _, *rest: ([True] * len(rest[-1].invars), rest[-1])
