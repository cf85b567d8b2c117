"""What a gradient check found."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Verdict = Literal["pass", "fail", "inconclusive"]


@dataclass(frozen=True)
class GradientReport:
    verdict: Verdict
    reason: str
    node: str | None = None
    """On failure, the first node whose own derivative is wrong. Otherwise, what prevented a
    verdict, if that is one node."""
    errors: Mapping[str, float] = field(default_factory=dict)
    """For "forward" and "reverse" mode, the largest relative error against finite differences."""
    skipped: Mapping[str, str] = field(default_factory=dict)
    """For each mode that the program does not have, why."""
    evaluations: int = 0
    """How often the compiled program, or a derivative of it, was run."""

    def __str__(self) -> str:
        place = "" if self.node is None else f" at node {self.node!r}"
        lines = [f"Gradient check: {self.verdict}{place}", self.reason]
        lines += (f"{mode} mode: largest relative error {e:.1e}" for mode, e in self.errors.items())
        lines += (f"{mode} mode: not checked: {why}" for mode, why in self.skipped.items())
        return "\n  ".join(lines)
