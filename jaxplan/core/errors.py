"""Every error that jaxplan raises. A message gives the place, the cause and the way out."""

import difflib
from collections.abc import Iterable
from functools import cached_property


class JaxplanError(Exception):
    """The base of every error that jaxplan raises.

    It prints as its problem, and then its remedy on a line of its own.

    Attributes:
        problem: what went wrong, and where: the `message` that it was made with.
        remedy: what to do about it (`fix`), or None.
        node: the id of the node at fault, or None.
    """

    remedy: str | None = None
    node: str | None = None

    def __init__(self, message: str, fix: str | None = None, node: str | None = None) -> None:
        super().__init__(message if fix is None else f"{message}\n  {fix}")
        self.problem, self.remedy, self.node = message, fix, node

    @cached_property
    def problem(self) -> str:
        """What went wrong, and where, without the remedy."""
        # Reached only by an error that a journal kept as a message alone.
        return str(self)


class GraphError(JaxplanError):
    """A graph is built or used in a way that has no meaning, or its JSON is malformed."""


class PlanError(JaxplanError, ValueError):
    """A plan, or its JSON, is malformed, or does not fit its graph. It is also a `ValueError`."""


class ExecutionError(JaxplanError):
    """A graph could not run. It is the base of the errors of inputs, kernels, loops and steps."""


class DuplicateBinding(ExecutionError):
    """One input was given two values."""


class InvalidBindingNode(ExecutionError):
    """A value was given for a name or a ref that is not in the graph."""


class BindingToNonInputNode(ExecutionError):
    """A value was given for a node that the graph computes, and that is not an input."""


class InputShapeMismatch(ExecutionError):
    """A value does not fit the shape or dtype that its input declares, or the precision in use."""


class MissingInput(ExecutionError):
    """An input with no default was given no value."""


class KernelNotFound(ExecutionError):
    """A node calls a name that is not in the registry."""


class KernelExecutionFailed(ExecutionError):
    """A kernel, step or effect raised, while running or being traced. `__cause__` is that error."""


class LoopError(ExecutionError):
    """A loop's carry changed type, or its `until` never fired, because of its cap or a NaN."""


class LoopWarning(RuntimeWarning):
    """A loop with `on_cap="warn"` ended unfinished."""


class BranchError(ExecutionError):
    """A branch's selector matched no arm, or its arms disagree in type."""


class HandoffError(ExecutionError):
    """A step returned a `Goto` to a target that it did not declare."""


class ReplayError(ExecutionError):
    """A resumed run differs from the one in the journal: in its inputs, code or effects."""


class ChildFailure(ExecutionError):
    """A `Spawn` was refused, a child failed, or its executor broke the protocol."""


class ExecutorCrash(ExecutionError):
    """A child executor raised something other than a `JaxplanError`. Nothing was reduced."""


class StoreError(JaxplanError):
    """A store cannot be opened, read or written."""


class ConfigError(JaxplanError):
    """A config, an override or a data file is wrong."""


def suggest(name: object, known: Iterable[str], what: str) -> str:
    """Advice for an unknown name: the nearest of `known`, or else a list of them."""
    names = list(known)
    if nearest := difflib.get_close_matches(str(name), names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    if not names:
        return f"There are no {what}."
    shown = ", ".join(map(repr, names[:12])) + (", ..." if len(names) > 12 else "")
    return f"The {what} are {shown}."


def problem_of(error: BaseException | None) -> str:
    """What went wrong, to quote in another error's problem: any error's message, less a remedy."""
    return error.problem if isinstance(error, JaxplanError) else str(error)


def remedy_of(error: BaseException | None) -> str | None:
    return error.remedy if isinstance(error, JaxplanError) else None
