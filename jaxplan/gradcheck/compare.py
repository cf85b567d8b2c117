"""Forward mode, reverse mode and finite differences of one function, side by side."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from jaxplan.core.errors import JaxplanError
from jaxplan.gradcheck.differences import TIGHT, DifferenceState, Judgement, judge
from jaxplan.gradcheck.vectors import Direction, Function, directions, random_weights, scales


@dataclass
class Comparison:
    """How a function's claims, which are the slopes that JAX gives, fare against differences."""

    state: DifferenceState = DifferenceState.EXACT
    """The worst state of any claim."""
    worst: str = ""
    """The worst claim, in words."""
    errors: dict[str, float] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    is_finite: bool = True
    """False if a derivative is NaN or infinite though the differences are finite."""
    overall_error: float = 0
    """The largest error of a wrong claim, relative to the steepest slope of its output array."""
    only_zeros_are_off: bool = True
    """Every claim holds, but for exact zeros that miss by a negligible share of a right slope of
    the same output entry."""


def compare(function: Function, zoom: bool = False) -> Comparison:
    """Compare both modes of `function` with its finite differences.

    With `zoom`, a slight mismatch is followed to the input entry that it comes from.
    """
    with np.errstate(all="ignore"):
        return _Comparer(function).run(zoom)


def proportional_direction(function: Function) -> np.ndarray:
    """A direction that moves every input in proportion to its size."""
    inputs = function.inputs
    return random_weights(np.random.default_rng(0), len(inputs.vector)) * scales(inputs)


class _Comparer:
    """One comparison, as it goes from direction to direction.

    Along a direction there is a claim for each output entry, by forward mode, and then one for each
    of `rows`, by reverse mode. A row is a weighted sum of output entries.
    """

    def __init__(self, function: Function) -> None:
        self.function, self.result = function, Comparison()
        self.weights = proportional_direction(function)
        outputs, size = function.outputs, len(function.outputs.vector)
        moves = [function.change(step * self.weights) for step in (1e-9, -1e-9)]
        self.has_differences = bool(np.isfinite(moves).all())
        self.rows = directions(
            outputs, random_weights(np.random.default_rng(1), size), abs(moves[0])
        )
        self.gradients = self.attempt(
            "reverse", lambda: np.array([function.pull(row.dense(size)) for row in self.rows])
        )
        if self.gradients is None:
            self.rows = []
        has_forward = self.attempt("forward", lambda: function.push(self.weights)) is not None
        self.forward_count = size if has_forward else 0
        sizes = np.nan_to_num(abs(outputs.vector), nan=0, posinf=0)
        summed = [np.linalg.norm(sizes[row.entries]) for row in self.rows]
        self.sizes = np.concatenate([sizes[: self.forward_count], summed])
        self.is_extra = np.array(
            [False] * self.forward_count + [r.is_extra for r in self.rows], bool
        )
        firsts = [row.entries[0] for row in self.rows]
        self.owners = np.concatenate([outputs.owners[: self.forward_count], outputs.owners[firsts]])
        self.gaps, self.steepest = np.zeros(len(self.sizes)), np.zeros(len(outputs.leaves))
        self.steepest_right = np.zeros(len(self.sizes))
        self.worst = (DifferenceState.EXACT, 0.0)

    def attempt(self, mode: str, derivative: Callable[[], np.ndarray]) -> np.ndarray | None:
        """The derivative, or None if the function lacks that mode. The reason is recorded."""
        try:
            return derivative()
        except Exception as error:  # JAX has no one class for a missing derivative.
            problem = error.problem if isinstance(error, JaxplanError) else str(error)
            self.result.skipped[mode] = problem.strip().partition("\n")[0] or repr(error)
            return None

    def run(self, zoom: bool) -> Comparison:
        inputs = self.function.inputs
        if not (len(self.sizes) and np.isfinite(inputs.vector).any()):
            self.result.state = DifferenceState.UNCLEAR
            self.result.worst = "there is no derivative to compare"
            return self.result
        influence = abs(self.weights)
        if self.gradients is not None and self.rows:
            shares = abs(self.gradients * self.weights)
            influence = np.fmax.reduce(shares / shares.max(axis=1, keepdims=True))
        faint: dict[str, bool] = {}
        for direction in directions(inputs, self.weights, influence):
            claims, judged = self.along(direction)
            states = judged.states[~self.is_extra & (claims != 0)]
            if not direction.is_extra and (states != DifferenceState.ZERO).any():
                name = inputs.names[inputs.owners[direction.entries[0]]]
                is_faint = bool(
                    np.isin(states, (DifferenceState.FAINT, DifferenceState.ZERO)).all()
                )
                faint[name] = faint.get(name, True) and is_faint
            if zoom and self.result.state < DifferenceState.WRONG:
                self.zoom(direction, claims, judged)
        shares = self.gaps / self.steepest[self.owners]
        self.result.overall_error = float(np.fmax.reduce(shares, initial=0))
        is_negligible = bool((self.gaps <= TIGHT * self.steepest_right).all())
        self.result.only_zeros_are_off &= is_negligible and not any(faint.values())
        if self.result.state < DifferenceState.UNCLEAR and any(faint.values()):
            self.result.state = DifferenceState.UNCLEAR
            name = max(faint, key=faint.__getitem__)
            self.result.worst = f"the effect of {name} is too small to measure beside the outputs"
        return self.result

    def zoom(self, direction: Direction, claims: np.ndarray, judged: Judgement) -> None:
        """Halve `direction` again and again, keeping the half with more of the mismatch."""
        gaps = judged.slopes - claims
        is_slight = (judged.states == DifferenceState.CLOSE) & (abs(gaps) > 10 * judged.doubts)
        if not is_slight.any() or len(direction.entries) == 1:
            return
        claim = np.argmax(np.where(is_slight, judged.errors, 0))
        gap = gaps[claim]
        while (half := len(direction.entries) // 2) and self.result.state < DifferenceState.WRONG:
            claims, judged = self.along(direction.part(slice(half)))
            own = judged.slopes[claim] - claims[claim]
            if abs(own) >= abs(gap - own):
                direction, gap = direction.part(slice(half)), own
            else:
                direction, gap = direction.part(slice(half, None)), gap - own
        self.along(direction)

    def along(self, direction: Direction) -> tuple[np.ndarray, Judgement]:
        """Judge and record every claim along one direction of the inputs."""
        function = self.function
        tangent = direction.dense(len(self.weights))

        def change(step: float) -> np.ndarray:
            moved = function.change(step * tangent)
            summed = [row.weights @ moved[row.entries] for row in self.rows]
            return np.concatenate([moved[: self.forward_count], summed])

        parts = [function.push(tangent)] if self.forward_count else []
        if self.gradients is not None and self.rows:
            parts.append(self.gradients[:, direction.entries] @ direction.weights)
        claims = np.concatenate(parts)
        reach = max(1.0, 1 / float(np.median(abs(direction.weights))))
        judged = judge(change, claims, self.sizes, reach)
        # At a kink the differences settle on no slope, and NaN is as good an answer as any.
        if (
            self.has_differences
            and (lost := ~np.isfinite(claims) & np.isfinite(judged.slopes)).any()
        ):
            judged.states[lost], judged.errors[lost] = DifferenceState.WRONG, np.inf
            self.result.is_finite = False
        self.record(direction, claims, judged)
        return claims, judged

    def record(self, direction: Direction, claims: np.ndarray, judged: Judgement) -> None:
        """Fold the judgement of one direction into the result."""
        result = self.result
        is_void = (judged.states == DifferenceState.UNCLEAR) & (self.is_extra | direction.is_extra)
        is_void |= np.isin(judged.states, (DifferenceState.ZERO, DifferenceState.FAINT))
        states = np.where(is_void, DifferenceState.EXACT, judged.states)
        errors = np.where(is_void, 0, np.nan_to_num(judged.errors, nan=np.inf, posinf=np.inf))
        for mode, part in (
            ("forward", slice(self.forward_count)),
            ("reverse", slice(self.forward_count, None)),
        ):
            if len(errors[part]):
                result.errors[mode] = max(result.errors.get(mode, 0), float(errors[part].max()))

        gaps = np.where(states == DifferenceState.WRONG, abs(judged.slopes - claims), 0)
        self.gaps = np.fmax(self.gaps, gaps)
        np.fmax.at(self.steepest, self.owners, np.nan_to_num(judged.secants, posinf=0))
        right = np.where(judged.states == DifferenceState.EXACT, abs(claims), 0)
        self.steepest_right = np.fmax(self.steepest_right, right)
        is_missed_zero = (states == DifferenceState.WRONG) & (claims == 0)
        result.only_zeros_are_off &= bool(
            ((states < DifferenceState.UNCLEAR) | is_missed_zero).all()
        )

        claim = int(np.argmax(np.where(states == states.max(), errors, -1)))
        if (rank := (DifferenceState(states[claim]), float(errors[claim]))) > self.worst:
            self.worst, result.state = rank, rank[0]
            result.worst = self.describe(direction, claim, claims[claim], judged)

    def describe(self, direction: Direction, claim: int, claimed: float, judged: Judgement) -> str:
        mode, row = "forward", Direction(np.array([claim]), np.ones(1))
        if claim >= self.forward_count:
            mode, row = "reverse", self.rows[claim - self.forward_count]
        unit = np.prod([d.weights[0] for d in (row, direction) if len(d.entries) == 1])
        mixed = ", in a random direction" * (len(row.entries) + len(direction.entries) > 2)
        output, input = self.function.outputs, self.function.inputs
        place = f"{output.name(row.entries)} by {input.name(direction.entries)}"
        if judged.states[claim] == DifferenceState.UNCLEAR:
            return f"the differences of {place} do not settle"
        return (
            f"for {place}{mixed}, {mode} mode gives {claimed / unit + 0:.7g} "
            f"and differences give {judged.slopes[claim] / unit + 0:.7g}"
        )
