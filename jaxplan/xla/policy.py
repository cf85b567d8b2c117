"""How many lanes run in step."""

from jaxplan.xla.staging import Mask, Staged

COPY_BYTES = 1 << 24


def has_loops(fn: Staged) -> bool:
    return fn.uses("while", "jaxplan_loop", "jaxplan_pull", "jaxplan_linear")


def refill(step: Staged, laned: Mask, size: int) -> tuple[int, int]:
    return min(size, 16), 1 if has_loops(step) else 16


def block_width(step: Staged, laned: Mask, size: int) -> int:
    return min(size, 16)


def group_width(arms: tuple[Staged, ...], laned: Mask, size: int) -> int | None:
    return None if size == 0 else max(1, min(128, size // (2 * len(arms))))


def tape_bytes(step: Staged, stops: bool) -> int:
    return 1 << 16
