"""How many lanes run in step. These choices change the speed, and results only by rounding."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxplan.control.tracing.cost import LAUNCH, LOOPS, Cost, cost_of, size_in_bytes
from jaxplan.control.tracing.primitive import target
from jaxplan.control.tracing.staging import Mask, Staged, select
from jaxplan.core.status import NAN_CHECK_EVERY

_CPU_SLOTS, _CPU_BYTES = 512, 4 << 20
"""The widest stage on a CPU, and the most for its largest value, which should stay in cache."""
_ACCELERATOR_SLOTS, _ACCELERATOR_BYTES = 16_384, 256 << 20
"""The same bounds on an accelerator, which needs thousands of lanes to be busy."""
_CPU_BLOCK, _BULK = 128, 512
"""Lanes in a block of a branch, and in the wider block of an arm with heavy products."""
_FFT_SLOTS = 16
"""The fewest lanes for a body with a transform, which is vectorised only across lanes."""
_MATRIX_SLOTS = 64
"""Lanes that share one reading of a matrix, where the product is too light for several cores."""
_MATRIX_STAGES = (128, 32)
"""The widths that follow a wide stage of heavy products, which are dear one lane at a time."""
_NARROWER = 0.7
"""A later stage is worth compiling only if it has at most this share of the first one's width."""
_ACCELERATOR_TWO_STAGES = 1024
"""The width from which an accelerator gets a second stage for its stragglers."""
_BUSY_MATRIX, _BUSY_CPU, _BUSY_ACCELERATOR = 0.7, 0.4, 0.125
"""A stage is worth running for as long as this share of its slots is busy."""
_MATRIX_TIME, _MATRIX_PARTS = 50, 5
"""Products with shared matrices decide the width if they take over this many nanoseconds a lane,
and over one in this many parts of its time."""
_OVERHEAD_RATIO = 4
"""How many times as long as its shared work a stage's lanes should take, in one pass."""
_HEAVY_PERIOD = 4
"""Passes between refills of a heavy body, for which a masked pass wastes more than a look does."""
_CHEAP_ARMS_CPU, _CHEAP_ARMS_ACCELERATOR = 100, 10_000
"""Nanoseconds a lane for all the arms, below which running them all beats sorting the lanes."""
_COPIED_BYTES = 1024
"""The most shared operands for running every arm. `vmap` of `lax.switch` copies them to lanes."""
_LOCKSTEP_BYTES, _LOCKSTEP_JOINED = 16 << 20, 64
"""Bounds on large lanes that start in lockstep: their largest value in all, and `Cost.joined`."""
_NARROWEST = 8
"""Fewer lanes than this run faster one by one."""
_TINY = 4.0
"""Nanoseconds a lane, below which a short loop is over before a refill has paid for itself."""
_HEAVY = 2000.0
"""Nanoseconds a lane, beyond which XLA spreads the products of a wide stage over cores."""
_SLOW_TO_COMPILE = 400
"""Equations, beyond which a second copy of a body costs more than its stragglers do."""
_UNBOUNDED = (
    *("jaxplan_linear", "jaxplan_guard", "pure_callback", "ffi_call", "linear_solve", "vprim"),
    *("svd", "eig", "eigh", "schur"),  # These iterate, and LAPACK's SVD never ends on infinity.
)

_platform: Any = jax.make_user_context(default_value=None)


def tuned_for(platform: str) -> jax.Array:
    """A context in which lanes are laid out for `platform`, whatever they are lowered for."""
    return _platform(platform)


def _destination() -> str:
    where = target()
    return where.platform if where else jax.default_backend()


def runs_one_by_one(size: Any) -> bool:
    """Whether lanes must not run in step. No width fits a symbolic number of them."""
    return jax.export.is_symbolic_dim(size) or bool((where := target()) and where.is_checked)


def on_cpu() -> bool:
    return (_platform.value or _destination()) in ("cpu", "kernel")


class Stage(NamedTuple):
    """A number of slots that run in step, and when they are refilled."""

    width: int
    masks: bool = False
    """Whether a finished slot may run on, masked. If not, slots are refilled after every pass."""
    period: int = 1
    """Passes between looks for NaN, and at which slots have finished."""
    refill_at: int = 1
    """How many slots have to be free before they are refilled."""
    leave: int = 0
    """How many lanes it may leave unfinished, for the next stage."""


def _must_not_speculate(fn: Staged) -> bool:
    """Whether running `fn` on values that it would never get could hang, fail or be seen."""
    return bool(fn.effects) or fn.uses(*LOOPS, *_UNBOUNDED)


def _is_matrix_bound(cost: Cost) -> bool:
    return cost.matrices > max(_MATRIX_TIME, cost.per_lane / _MATRIX_PARTS)


def _best_width(cost: Cost) -> int:
    """The fewest lanes in step at which each is about as cheap as it gets."""
    if cost.has_effects:  # An idle slot would repeat another's.
        return 1
    if not on_cpu():
        return max(1, min(_ACCELERATOR_SLOTS, _ACCELERATOR_BYTES // cost.largest))
    if _is_matrix_bound(cost):
        width = _CPU_SLOTS if cost.per_lane > _HEAVY else _MATRIX_SLOTS
    else:
        width = 2 ** int(
            math.log2(1 + _OVERHEAD_RATIO * (cost.shared + 3 * LAUNCH) / cost.per_lane)
        )
    width = min(max(width, _FFT_SLOTS * cost.has_fft), _CPU_SLOTS, _CPU_BYTES // cost.largest)
    return width if width >= _NARROWEST else 1


def starts_in_lockstep(step: Staged, is_batched: Mask, size: int, done_differs: bool) -> bool:
    """Whether all lanes should run in step until the first finishes."""
    cost = cost_of(step, is_batched)
    # Copies of a body multiply with those of the loops in it.
    is_cheap = cost.equations < _SLOW_TO_COMPILE and not step.uses(*LOOPS)
    # A large lane is cheap by itself, but XLA spreads larger kernels over cores. That is worth a
    # try where all the lanes end together, or where it is sure to happen.
    may_spread = cost.joined < _LOCKSTEP_JOINED and size * cost.largest <= _LOCKSTEP_BYTES
    may_spread &= not done_differs or cost.products > cost.per_lane / 4
    return (_best_width(cost) > 1 or may_spread) and (is_cheap or not done_differs)


def first_round(step: Staged, is_batched: Mask, size: int) -> Stage | None:
    """A stage of one round on all lanes, for a body so small that a refill costs many passes."""
    cost = cost_of(step, is_batched)
    if (
        on_cpu()
        and cost.per_lane < _TINY
        and size > _best_width(cost)
        and not _must_not_speculate(step)
    ):
        return Stage(size, True, NAN_CHECK_EVERY)
    return None


def _even(width: int, size: int) -> int:
    """The width, at most `width`, that splits `size` lanes into the fewest equal blocks."""
    return -(-size // -(-size // width))


def stages(step: Staged, is_batched: Mask, size: int, is_rare: bool) -> Sequence[Stage]:
    """The stages of a loop on `size` lanes. If they will rarely run, few are worth compiling."""
    if size == 0:
        return []
    cost, is_exact = cost_of(step, is_batched), _must_not_speculate(step)
    widths = [_even(_best_width(cost), size)]
    if not on_cpu():
        widths += [widths[0] // 8] * (widths[0] >= _ACCELERATOR_TWO_STAGES and not is_rare)
    elif widths[0] < _NARROWEST // 2:
        widths = [1]
    elif cost.equations < _SLOW_TO_COMPILE and not is_rare:
        narrower = _MATRIX_STAGES if _is_matrix_bound(cost) and cost.per_lane > _HEAVY else ()
        widths += [width for width in narrower if width <= widths[0] * _NARROWER] + [1]
    period = 1 if is_exact else _HEAVY_PERIOD if cost.per_lane > _HEAVY else NAN_CHECK_EVERY
    share = _BUSY_MATRIX if _is_matrix_bound(cost) else _BUSY_CPU if on_cpu() else _BUSY_ACCELERATOR
    leaves = [max(1, int(width * share)) for width in widths[:-1]] + [0]
    return [
        Stage(width, not is_exact, period, 1 if is_exact else max(1, width // 8), leave)
        for width, leave in zip(widths, leaves, strict=True)
    ]


def block_width(step: Staged, is_batched: Mask, size: int) -> int:
    """The lanes in a block of reverse mode. Narrow blocks are the more alike in their passes."""
    if runs_one_by_one(size) or size == 0:
        return 1
    width = _best_width(cost_of(step, is_batched))
    return _even(min(width, max(_NARROWEST, size // 8)) if on_cpu() else width, size)


def group_width(arms: Sequence[Staged], is_batched: Mask, size: int) -> int | None:
    """The lanes in a block of a branch. None if it is cheaper to run every arm and select."""
    costs = [cost_of(arm, is_batched) for arm in arms]
    shared = sum(map(size_in_bytes, select(arms[0].in_types, [not m for m in is_batched])))
    affordable = _CHEAP_ARMS_CPU if on_cpu() else _CHEAP_ARMS_ACCELERATOR
    is_cheap = sum(cost.per_lane for cost in costs) < affordable and shared <= _COPIED_BYTES
    if size == 0 or (is_cheap and not any(map(_must_not_speculate, arms))):
        return None
    if _destination() == "kernel" or runs_one_by_one(size):
        return 1
    width = min(max(map(_best_width, costs)), size // (4 * len(arms)))
    if not on_cpu():
        return max(width, min(size, _CPU_BLOCK))
    return min(width, _CPU_BLOCK) if width >= _NARROWEST else 1


def bulk_width(arm: Staged, is_batched: Mask, size: int) -> int:
    """A wider block for an arm with many lanes, if that would be spread over cores; or 0."""
    cost = cost_of(arm, is_batched)
    is_worth_it = on_cpu() and _is_matrix_bound(cost) and cost.per_lane > _HEAVY
    width = min(_BULK, _CPU_BYTES // cost.largest)
    return width if is_worth_it and size >= 4 * width else 0
