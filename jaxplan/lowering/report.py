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
    pass_number: int
    """The pass of the innermost loop around the node, from 1; or 0."""
    row: int
    """The row of the innermost map around the node, from 1; or 0."""
    detail: int
    """A branch's selector, a loop's passes, or an index."""
    cause: int
    """A loop's `Ending`, or the size of an indexed axis."""
    rows: int
    """How many rows of the maps around the node have this fault."""


NO_FAULT = np.zeros(len(Fault._fields), np.int32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Report:
    fault: Any
    """The earliest fault, or None where there can be none."""
    capped: dict[int, Any]
    """By site, in how many rows of its maps a loop that is reported has ended unfinished."""

    @property
    def has_fault(self) -> Any:
        return np.False_ if self.fault is None else self.fault[0] != 0

    def then(self, later: "Report") -> "Report":
        fault = later.fault if self.fault is None else self.fault
        if self.fault is not None and later.fault is not None:
            fault = jnp.where(self.has_fault, self.fault, later.fault)
        shared = self.capped.keys() & later.capped.keys()
        repeated = {site: jnp.maximum(self.capped[site], later.capped[site]) for site in shared}
        return Report(fault, self.capped | later.capped | repeated)

    def cleared(self) -> "Report":
        """A report of the same structure, with nothing in it."""
        return Report(
            None if self.fault is None else NO_FAULT, dict.fromkeys(self.capped, np.int32(0))
        )

    def over_rows(self) -> "Report":
        """One report for those stacked in this."""
        fault = self.fault
        if fault is not None and len(fault):
            first = fault[jnp.argmax(fault[:, 0] != 0)]
            rows = jnp.where(fault[:, 0] == first[0], fault[:, -1], 0).sum(dtype=np.int32)
            fault = jnp.append(first[:-1], rows)
        elif fault is not None:
            fault = NO_FAULT
        return Report(fault, {site: x.sum(dtype=np.int32) for site, x in self.capped.items()})


NOTHING = Report(None, {})
