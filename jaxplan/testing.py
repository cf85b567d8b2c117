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
    """Check a pure program's gradients against finite differences, and raise unless they pass.

    Args:
        program, inputs, wrt: as in `check_gradients`.
        allow_inconclusive: raise only if the verdict is `"fail"`.

    Returns:
        The `GradientReport`.

    Raises:
        AssertionError: the check did not pass. The message is the report.

    Example:
        >>> g = jp.Graph()
        >>> g.output(y=g.input("x") ** 2)
        >>> jp.testing.assert_gradients(g, {"x": 1.0}).verdict
        'pass'
    """
    __tracebackhide__ = True
    report = check_gradients(program, inputs, wrt)
    if report.verdict == "fail" or (report.verdict == "inconclusive" and not allow_inconclusive):
        raise AssertionError(str(report))
    return report
