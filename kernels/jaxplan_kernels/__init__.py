"""Solvers and statistics, written on jaxplan's public API.

Each function takes a graph, adds loops or a stream to it, and returns a record of refs. So solvers
nest, differentiate and run on lanes like any other loop. Their values may be refs or literals.
"""

from jaxplan_kernels.hmc import Chain, hamiltonian_monte_carlo
from jaxplan_kernels.least_squares import LeastSquaresFit, levenberg_marquardt
from jaxplan_kernels.linear import conjugate_gradients
from jaxplan_kernels.minimization import Minimum, minimize
from jaxplan_kernels.moments import Moments, streaming_moments
from jaxplan_kernels.ode import ODESolution, adaptive_runge_kutta, runge_kutta
from jaxplan_kernels.roots import Solution, fixed_point, newton

__all__ = [
    "Chain",
    "LeastSquaresFit",
    "Minimum",
    "Moments",
    "ODESolution",
    "Solution",
    "adaptive_runge_kutta",
    "conjugate_gradients",
    "fixed_point",
    "hamiltonian_monte_carlo",
    "levenberg_marquardt",
    "minimize",
    "newton",
    "runge_kutta",
    "streaming_moments",
]
