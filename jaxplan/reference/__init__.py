"""The node-by-node executor: the debugger, and the oracle that compiled programs are held to."""

from jaxplan.reference.executor import Executor

__all__ = ["Executor"]
