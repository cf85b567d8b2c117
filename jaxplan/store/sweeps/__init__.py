"""The folder of a sweep: the stores of all its writers, read as one."""

from jaxplan.store.sweeps.asked import AskedTrials, ParamColumn
from jaxplan.store.sweeps.folder import SweepFolder
from jaxplan.store.sweeps.rows import Outcome
from jaxplan.store.sweeps.runs import Sweep

__all__ = ["AskedTrials", "Outcome", "ParamColumn", "Sweep", "SweepFolder"]
