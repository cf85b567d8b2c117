"""Comparing a program's derivatives with finite differences, and finding the node at fault.

`check.py` runs the program in float64 (`promote.py`), and `compare.py` sets its derivatives beside
differences. If they are not exact, `observe.py` records what each kernel is given, `survey.py`
checks each kernel alone on those arguments, and `verdict.py` decides.
"""

from jaxplan.gradcheck.check import check_gradients
from jaxplan.gradcheck.report import GradientReport

__all__ = ["GradientReport", "check_gradients"]
