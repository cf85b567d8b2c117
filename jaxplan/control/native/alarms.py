"""Errors that a kernel's body raises through `equinox.error_if`.

A kernel cannot call Python. It notes which check failed and gives up, and the check's own callback
raises once the kernel has returned.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import io_callback

from jaxplan.control.native.ir import flow
from jaxplan.control.native.ir import values as ir
from jaxplan.control.native.ir.memory import Memory, Variable
from jaxplan.control.native.ir.values import BOOL, I32, Value
from jaxplan.control.tracing.staging import Arrays

CODE = jax.ShapeDtypeStruct((), np.int32)
"""Zero, or a check's number from 1 and then a message's. One word cannot be torn by two threads."""
_MESSAGE_BITS = 16


class Alarms:
    """The checks in a kernel, while it is built."""

    def __init__(self) -> None:
        self.callbacks: list[Any] = []
        self.memory = Memory("output", I32, source="alarm")
        self._is_raised = Variable(ir.constant(False, BOOL))

    def raise_if(self, flag: Value, message: Value, callback: Any) -> None:
        self.callbacks.append(callback)
        code = message.astype(I32) & ((1 << _MESSAGE_BITS) - 1)
        code = ir.where(flag, code | (len(self.callbacks) << _MESSAGE_BITS), 0)
        with flow.only_if(ir.in_any_slot(flag)):
            has_lanes = ir.current().has_lanes
            self.memory.store(0, ir.over_slots(ir.maximum, code) if has_lanes else code)
            self._is_raised.set(True)

    def leave_if_raised(self) -> None:
        """For the end of a loop, which might never finish on the values that a check refused."""
        if self.callbacks:
            flow.leave_if(self._is_raised.get())


def checked(results: Arrays, code: Any, callbacks: Sequence[Any]) -> Arrays:
    """A kernel's results, which nothing can use before its error is raised."""

    def raise_error(code: Any) -> Any:
        check, message = divmod(int(code), 1 << _MESSAGE_BITS)
        callbacks[check - 1](np.int32(message))
        raise AssertionError("a failed check's callback has to raise")

    code = lax.cond(code == 0, lambda: code, lambda: io_callback(raise_error, CODE, code))
    return [lax.select(code == 0, x, lax.full_like(x, 0)) if _is_plain(x) else x for x in results]


def _is_plain(x: Any) -> bool:
    return not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
