"""What the two loop primitives record: all that a backend needs to know besides the operands."""

from dataclasses import dataclass, replace

from jaxplan.control.iteration import COUNT, FLAG, Iteration, Residuals
from jaxplan.control.lanes import lane_count
from jaxplan.control.tape import tape_types
from jaxplan.control.tracing.staging import (
    Arrays,
    Mask,
    Staged,
    scatter,
    select,
    type_of,
    with_lanes,
)


@dataclass(frozen=True)
class LoopCall:
    """`(*operands) -> (*carry, *history, passes, done)`, and then a tape if it is `taped`."""

    iteration: Iteration
    is_batched: Mask | None
    """The operands that have lanes, on their first axis. Then all results but the tape have."""
    taped: bool = False

    @property
    def functions(self) -> tuple[Staged, ...]:
        return self.iteration.functions

    def quiet(self) -> "LoopCall":
        return replace(self, iteration=self.iteration.quiet())

    def tape_types(self, operands: Arrays) -> Arrays:
        return tape_types(self.iteration, operands, self.is_batched) if self.taped else ()

    def result_types(self, operands: Arrays) -> Arrays:
        types = [*self.iteration.carry_types, *self.iteration.history_types, COUNT, FLAG]
        if self.is_batched is not None:
            types = with_lanes(types, (True,) * len(types), lane_count(operands, self.is_batched))
        return [*types, *self.tape_types(operands)]


@dataclass(frozen=True)
class PullCall:
    """`(*operands, passes, *tape, *cotangents of results) ->` those of the `reached` operands.

    The tape may be left out.
    """

    iteration: Iteration
    is_batched: Mask | None
    """Which of the operands and the passes have lanes. Then every cotangent of a result has,
    and that of a shared operand is the sum over them."""
    wrt: Mask
    """The operands that are differentiated."""
    has_cotangent: Mask
    """The results that have a cotangent."""
    axes: int = 0
    """Leading axes of all the cotangents, of results and of operands, as in `jacrev`."""

    @property
    def functions(self) -> tuple[Staged, ...]:
        return self.iteration.functions

    @property
    def reached(self) -> Mask:
        """The operands that get a cotangent."""
        return self.iteration.reached_operands(self.wrt, self.has_cotangent)

    def split(self, args: Arrays) -> tuple[Residuals, Arrays]:
        """The residuals among the arguments, and a cotangent or None for each result."""
        fixed = len(args) - sum(self.has_cotangent)
        return self.iteration.residuals(args[:fixed]), scatter(args[fixed:], self.has_cotangent)

    def result_types(self, args: Arrays) -> Arrays:
        reached = select(args[: self.iteration.n_operands], self.reached)
        return [type_of(x, (*args[-1].shape[: self.axes], *x.shape)) for x in reached]
