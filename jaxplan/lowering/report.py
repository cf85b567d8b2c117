"""What went wrong on the device, carried out of a region as data."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Fault(NamedTuple):
    """The fields of a fault, which travels as one int32 vector. All zeros is no fault."""

    site: int
    """The node's number in its region, from 1."""
    turn: int
    """The pass of the innermost loop around the node, from 1; or 0."""
    row: int
    """The row of the innermost map around the node, from 1; or 0."""
    detail: int
    """A branch's selector, or a loop's passes."""


NO_FAULT = np.zeros(len(Fault._fields), np.int32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Report:
    fault: Any
    """The earliest fault, or None where there can be none."""
    capped: dict[int, Any]
    """By site, whether a loop with `on_cap="warn"` has reached its cap."""

    @property
    def has_fault(self) -> Any:
        return np.False_ if self.fault is None else self.fault[0] != 0

    def then(self, later: "Report") -> "Report":
        fault = later.fault if self.fault is None else self.fault
        if self.fault is not None and later.fault is not None:
            fault = jnp.where(self.has_fault, self.fault, later.fault)
        repeated = {s: c | later.capped[s] for s, c in self.capped.items() if s in later.capped}
        return Report(fault, self.capped | later.capped | repeated)

    def cleared(self) -> "Report":
        """A report of the same structure, with nothing in it."""
        return Report(
            None if self.fault is None else NO_FAULT, dict.fromkeys(self.capped, np.False_)
        )

    def over_rows(self) -> "Report":
        """One report for those stacked in this."""
        fault = self.fault
        if fault is not None:
            fault = fault[jnp.argmax(fault[:, 0] != 0)] if len(fault) else NO_FAULT
        return Report(fault, {site: flags.any() for site, flags in self.capped.items()})


NOTHING = Report(None, {})
