"""Solvers as graph builders. Each adds jaxplan loops to a graph, and returns refs."""

from jaxplan_kernels.least_squares import LeastSquaresFit, levenberg_marquardt
from jaxplan_kernels.ode import ODESolution, adaptive_runge_kutta

__all__ = ["LeastSquaresFit", "ODESolution", "adaptive_runge_kutta", "levenberg_marquardt"]
