"""How long a loop may take, and how many passes to ask for at a time."""

import math
from typing import Any

from jaxplan.control.iteration import Iteration
from jaxplan.control.rewriting import equinox
from jaxplan.control.tracing.cost import ASSUMED_PASSES, LIBRARY_CALLS, cost_of
from jaxplan.control.tracing.staging import inner_jaxprs

SEGMENT_SECONDS = 0.5
"""What a segment that follows the clock should take."""
FIXED_SEGMENT_SECONDS = 0.15
"""The same for one that follows `cost_of`, which may be too low severalfold."""
_GROWTH = 4
"""A segment has at most this many times the passes of the longest before it."""
_SAFE_SECONDS, _SAFE_SHARE = 1.0, 16
_LIBRARY_OVERRUN = 100
"""`cost_of` counts a factorisation by its elements, not by its operations."""
_UNKNOWN = ("while", "ffi_call", "pure_callback", "io_callback", "debug_callback", "debug_print")


def pass_seconds(iteration: Iteration, lanes: int) -> float:
    """A rough time for one pass of this many lanes."""
    cost = cost_of(iteration.step, (True,) * iteration.n_operands)
    return 1e-9 * (cost.shared + cost.per_lane * lanes)


def overrun(jaxpr: Any) -> float:
    """How many times longer than `cost_of` says it may take. There may be no bound."""
    most = 1.0
    for eqn in jaxpr.eqns:
        name, factor = eqn.primitive.name, 1.0
        if equinox.is_error_check(eqn):  # It calls back only to raise.
            continue
        if name in _UNKNOWN:
            return math.inf
        if name in ("jaxplan_loop", "jaxplan_pull"):
            limit = eqn.params["call"].iteration.limit
            factor = math.inf if limit is None else max(limit / ASSUMED_PASSES, 1)
        elif name in LIBRARY_CALLS or name == "linear_solve":
            factor = _LIBRARY_OVERRUN
        most = max(most, factor * max(map(overrun, inner_jaxprs(eqn)), default=1))
    return most


def safe_passes(iteration: Iteration, lanes: int, start: int) -> int:
    """The most passes of a segment from `start`, however quick those before it were.

    The next may take a dearer arm, as when learning starts after a warm-up. Since `cost_of` may be
    far too high, a share of the passes so far is allowed too.
    """
    return max(int(_SAFE_SECONDS / pass_seconds(iteration, lanes)), start // _SAFE_SHARE, 1)


def fixed_passes(iteration: Iteration, lanes: int) -> int:
    """The passes of a segment that must be the same in every run."""
    return max(int(FIXED_SEGMENT_SECONDS / pass_seconds(iteration, lanes)), 1)


class Pace:
    """Learns how fast a loop is, over all its runs. A race between threads only loses a timing."""

    def __init__(self) -> None:
        self._longest = 0
        self._latest = math.inf
        self._rates: dict[int, float] = {}
        """Seconds for a pass of one lane, by the magnitude of the number of running lanes."""

    def passes(self, lanes: int) -> int:
        """The passes of the next segment, for this many running lanes."""
        rate = self._rates.get(lanes.bit_length(), self._latest)
        return max(min(int(SEGMENT_SECONDS / (rate * lanes)), _GROWTH * self._longest), 1)

    def note(self, lanes: int, longest: int, total: int, seconds: float) -> None:
        """Note a segment whose lanes took `total` passes between them."""
        if total and seconds:
            self._longest = max(self._longest, longest)
            self._latest = self._rates[lanes.bit_length()] = seconds / total
