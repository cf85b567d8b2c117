"""Raising a region's fault, under any transformation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplan.control.tracing.primitive import define, target
from jaxplan.control.tracing.staging import Arrays, Mask
from jaxplan.core.values import is_inexact
from jaxplan.lowering.report import Fault

Explain = Callable[[Fault, tuple[int, ...]], Exception]
"""The error for a fault in a lane."""


def guard(fault: Any, outs: Arrays, explain: Explain) -> Arrays:
    """`outs`, unless there is a fault."""
    if not isinstance(fault, jax.core.Tracer):
        _check(fault, explain)
        return outs
    (is_sound,) = guard_p.bind(fault, explain=explain)
    return _depend_on(is_sound, outs)


def _check(faults: Any, explain: Explain) -> np.ndarray:
    """Raise the fault of the first lane that has one."""
    faults = np.asarray(faults)
    if faults.any():
        lane = tuple(map(int, np.argwhere(faults[..., 0])[0]))
        raise explain(Fault(*map(int, faults[lane])), lane)
    return np.ones(faults.shape[:-1], bool)


@jax.jit
def _depend_on(is_sound: Any, outs: Arrays) -> Arrays:
    """XLA drops a check whose result is unused. So values and gradients are made to use it."""

    def poison(x: Any) -> Any:
        if is_inexact(x):
            return x * jnp.where(is_sound, 1.0, jnp.nan)
        if jax.dtypes.issubdtype(x.dtype, jnp.integer):
            limits = jnp.iinfo(x.dtype)
            return jnp.where(is_sound, x, x.dtype.type(limits.min or limits.max))
        return jnp.where(is_sound, x, jnp.zeros_like(x))

    return [poison(x) for x in outs]


def _raise_from_device(faults: Any, *, explain: Explain) -> Arrays:
    is_sound, where = faults[..., 0] == 0, target()
    if where and where.is_export:  # An exported function cannot call back. A fault shows as NaN.
        return [is_sound]
    check = functools.partial(_check, explain=explain)
    # A callback costs hundreds of microseconds, so it is reached only on a fault.
    return [
        lax.cond(
            is_sound.all(),
            lambda: is_sound,
            lambda: jax.pure_callback(check, jax.ShapeDtypeStruct(is_sound.shape, bool), faults),
        )
    ]


def _batch(args: Arrays, mask: Mask, size: int, *, explain: Explain) -> tuple[Arrays, Mask]:
    return guard_p.bind(*args, explain=explain), mask


guard_p = define(
    "jaxplan_guard",
    _raise_from_device,
    lambda faults, explain: [jax.ShapeDtypeStruct(faults.shape[:-1], np.bool_)],
    _batch,
    impl=lambda faults, explain: [jnp.asarray(_check(faults, explain))],
)
