"""What a gradient check found."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Verdict = Literal["pass", "fail", "inconclusive"]


@dataclass(frozen=True)
class GradientReport:
    """What `check_gradients` found. It prints as a few lines of text.

    The verdict is `"fail"` for:

    - a relative error over 1e-4, in the program or in the node that a smaller error comes from;
    - a NaN or infinite derivative where differences settle on a slope;
    - a wrong rule inside `g.value_and_grad` or `g.jacobian`, in its first or second derivative;
    - a `stop_gradient` that changes the program's derivative.

    It is `"inconclusive"` for:

    - a kink, a jump, a NaN value, chaos or the edge of a domain;
    - a pass count or an arm that changes within 1e-9 of the point, though an exact match still
      passes in a loop with an `until`, whose last passes rounding may decide;
    - a kernel that computes in float32, or cannot run in float64;
    - an input whose whole effect is too near the outputs' rounding to measure;
    - a program that has neither mode, if no kernel is wrong on its own;
    - inside a derivative node, a mismatch in a kernel with both a rule and a `stop_gradient`, or a
      rule that has not failed when the 20,000 watched calls and passes run out.

    Three things differ from their differences on purpose:

    - A `differentiable=False` kernel passes if its result is locally constant, and is otherwise
      inconclusive.
    - A loop with `gradient="implicit"` passes if it has converged, so that differences by its start
      show at most 1e-8 of the slope by another input. It is otherwise inconclusive.
    - A kernel that stops the gradient of only some results, as an adaptive solver does for its step
      size, passes if the error is within 1e-4 of the steepest slope of each output array. `errors`
      then holds that measure. Otherwise it fails: tighten the solver's tolerance.
    """

    verdict: Verdict
    """One of `"pass"`, `"fail"` and `"inconclusive"`."""
    reason: str
    """The finding in words, with the entries and the numbers that disagree."""
    node: str | None = None
    """On failure, the first node whose own derivative is wrong. Otherwise, what prevented a
    verdict, if that is one node."""
    errors: Mapping[str, float] = field(default_factory=dict)
    """For "forward" and "reverse" mode, the largest relative error against finite differences."""
    skipped: Mapping[str, str] = field(default_factory=dict)
    """Each mode that the program lacks, and why. A `custom_vjp` has no forward mode."""
    evaluations: int = 0
    """How often the compiled program, or a derivative of it, was run."""

    def __str__(self) -> str:
        place = "" if self.node is None else f" at node {self.node!r}"
        lines = [f"Gradient check: {self.verdict}{place}", self.reason]
        lines += (f"{mode} mode: largest relative error {e:.1e}" for mode, e in self.errors.items())
        lines += (f"{mode} mode: not checked: {why}" for mode, why in self.skipped.items())
        return "\n  ".join(lines)
