"""What the two loop primitives record: all that a backend needs to know besides the operands."""

from dataclasses import dataclass, replace

from jaxplan.control.iteration import COUNT, FLAG, Iteration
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

    it: Iteration
    laned: Mask | None
    """The operands that have lanes, on their first axis. Then all results but the tape have."""
    taped: bool = False

    @property
    def functions(self) -> tuple[Staged, ...]:
        return self.it.functions

    def quiet(self) -> "LoopCall":
        return replace(self, it=self.it.quiet())

    def result_types(self, operands: Arrays) -> Arrays:
        types = [*self.it.carry_types, *self.it.history_types, COUNT, FLAG]
        if self.laned is not None:
            types = with_lanes(types, (True,) * len(types), lane_count(operands, self.laned))
        return [*types, *(tape_types(self.it, operands, self.laned) if self.taped else ())]


@dataclass(frozen=True)
class PullCall:
    """`(*operands, passes, *tape, *cotangents of results) ->` those of the `reached` operands.

    The tape may be left out.
    """

    it: Iteration
    laned: Mask | None
    """Which of the operands and the passes have lanes. Then every given cotangent has, and that of
    a shared operand is the sum over them."""
    wrt: Mask
    """The operands that are differentiated."""
    given: Mask
    """The results that have a cotangent."""
    axes: int = 0
    """Leading axes of all the cotangents, given and found, as in `jacrev`."""

    @property
    def functions(self) -> tuple[Staged, ...]:
        return self.it.functions

    @property
    def reached(self) -> Mask:
        return self.it.reached_operands(self.wrt, self.given)

    def split(self, args: Arrays) -> tuple[Arrays, Arrays]:
        """The operands with the passes and the tape, and a cotangent or None for each result."""
        fixed = len(args) - sum(self.given)
        return args[:fixed], scatter(args[fixed:], self.given)

    def result_types(self, args: Arrays) -> Arrays:
        reached = select(args[: self.it.n_operands], self.reached)
        return [type_of(x, (*args[-1].shape[: self.axes], *x.shape)) for x in reached]
