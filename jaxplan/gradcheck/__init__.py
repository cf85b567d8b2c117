"""Comparing a program's derivatives with finite differences, and finding the node at fault."""

from jaxplan.gradcheck.check import check_gradients
from jaxplan.gradcheck.report import GradientReport

__all__ = ["GradientReport", "check_gradients"]
