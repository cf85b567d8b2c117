"""Assertions for the tests of an experiment. They need no test framework."""

from collections.abc import Iterable, Mapping
from typing import Any

from jaxplan.gradcheck import GradientReport, check_gradients
from jaxplan.graph.builder import Graph
from jaxplan.program import Program

__all__ = ["assert_gradients"]


def assert_gradients(
    program: Program | Graph,
    inputs: Mapping[str, Any],
    wrt: str | Iterable[str] | None = None,
    *,
    allow_inconclusive: bool = False,
) -> GradientReport:
    """Run `check_gradients`, and raise `AssertionError` with its report unless it passes."""
    __tracebackhide__ = True
    report = check_gradients(program, inputs, wrt)
    if report.verdict == "fail" or (report.verdict == "inconclusive" and not allow_inconclusive):
        raise AssertionError(str(report))
    return report
