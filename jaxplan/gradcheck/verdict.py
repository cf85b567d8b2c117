"""From a comparison of the whole program to a verdict, its reason and its node."""

from collections.abc import Mapping
from typing import NamedTuple

from jaxplan.gradcheck.compare import Comparison, proportional_direction
from jaxplan.gradcheck.differences import TOLERANCE, DifferenceState
from jaxplan.gradcheck.observe import MAX_CALLS, Observer, ToInputs
from jaxplan.gradcheck.report import Verdict
from jaxplan.gradcheck.survey import Finding, Kind, inside_grads, survey
from jaxplan.gradcheck.vectors import Function
from jaxplan.graph.nodes import Branch, Definition, Loop, Node
from jaxplan.graph.walk import all_nodes

NEARBY = 1e-9
"""A pass count or an arm changes at the point if it does within this relative distance."""
FLOAT64_ADVICE = "Let kernels take their dtype from their arguments, and pass arrays as arguments."


class Decision(NamedTuple):
    verdict: Verdict
    reason: str
    node: str | None = None


_PASS = Decision("pass", "The derivatives agree with finite differences.")


def decide(
    definition: Definition, function: Function, bind: ToInputs, whole: Comparison
) -> Decision:
    """The verdict on a program, given `whole`, the comparison of all of it with its differences."""
    observer = Observer(definition)
    decision = _decide(definition, observer, function, bind, whole)
    unwatched = sorted(inside_grads(definition).intersection(observer.unwatched))
    if decision == _PASS and unwatched:
        reason = f"It is inside a derivative node, and only {MAX_CALLS:,} calls are watched."
        return Decision("inconclusive", f"{reason} Check with fewer passes.", unwatched[0])
    return decision


def _decide(
    definition: Definition,
    observer: Observer,
    function: Function,
    bind: ToInputs,
    whole: Comparison,
) -> Decision:
    is_exact = whole.state == DifferenceState.EXACT
    # A wrong rule inside a Grad node gives a wrong value, whose own derivative may well be right.
    nested = inside_grads(definition)
    if nested or not is_exact:
        observer.sample(bind, list(function.inputs.leaves), only=nested if is_exact else None)

    first: dict[Kind, Finding] = {}
    doubted = None
    for finding in survey(definition, observer.samples, thorough=not whole.is_finite):
        if finding.kind == Kind.WRONG or (
            finding.kind == Kind.SUSPECT and whole.state == DifferenceState.WRONG
        ):
            return Decision("fail", f"Its own derivative is wrong: {finding.detail}.", finding.node)
        first.setdefault(finding.kind, finding)
        if finding.kind == Kind.SUSPECT and finding.node in nested & observer.with_rules:
            doubted = doubted or finding

    if not whole.is_finite:
        reason = f"A derivative is not finite: {whole.worst}."
        if undefined := first.get(Kind.UNDEFINED):
            advice = "This node's value is not finite; guard its argument, not only its result."
            return Decision("fail", f"{reason} {advice}", undefined.node)
        return Decision("fail", reason, _implicit_loop(definition))
    if not is_exact and (coarse := first.get(Kind.LOW_PRECISION)):
        reason = f"It computes in {coarse.detail}, which is too coarse for finite differences."
        return Decision("inconclusive", f"{reason} {FLOAT64_ADVICE}", coarse.node)
    if node := _changing_node(_deciding_nodes(definition, is_exact), observer, function, bind):
        what = "arm" if isinstance(node, Branch) else "pass count"
        return Decision(
            "inconclusive", f"Its {what} changes at this point. Check at another.", node.id
        )
    if whole.state == DifferenceState.WRONG:
        return _explain_mismatch(definition, whole, first)
    if whole.state == DifferenceState.UNCLEAR:
        return _explain_doubt(whole, first)
    if doubted:
        reason = (
            f"Its rule is wrong, or its stop_gradient changes its derivative: {doubted.detail}."
        )
        advice = "Check the function that is differentiated, as a graph of its own."
        return Decision("inconclusive", f"{reason} {advice}", doubted.node)
    return _PASS


def _explain_mismatch(
    definition: Definition, whole: Comparison, first: Mapping[Kind, Finding]
) -> Decision:
    """No kernel that gives a derivative gives a wrong one, yet the program's is not the slope."""
    seen = f"In the program, {whole.worst}."
    if finding := first.get(Kind.STOPPED):
        return Decision(
            "fail", f"It stops the gradient of a result that varies. {seen}", finding.node
        )
    partly = first.get(Kind.PARTLY_STOPPED)
    if partly and whole.overall_error <= TOLERANCE:
        return _PASS  # As an adaptive solver does, whose error is not relative to each entry.
    if finding := first.get(Kind.BLOCKED):
        reason = "It has differentiable=False, but its result varies, and differences include that."
        return Decision(
            "inconclusive", f"{reason} No other kernel is wrong on its own. {seen}", finding.node
        )
    if loop := _implicit_loop(definition):
        if whole.only_zeros_are_off:
            return _PASS  # Finitely many passes leave a trace of the start in their result.
        reason = "Its gradient is the fixed point's, but differences follow the passes taken."
        return Decision("inconclusive", f"{reason} Make it converge further. {seen}", loop)
    if partly:
        reason = f"It stops the gradient of a result that varies: {partly.detail}. {seen}"
        return Decision(
            "fail", f"{reason} If that is a step size, tighten the tolerance.", partly.node
        )
    if Kind.KINK in first:
        return _explain_doubt(whole, first)
    return Decision("fail", f"{seen} No kernel is wrong on its own in the calls that were checked.")


def _explain_doubt(whole: Comparison, first: Mapping[Kind, Finding]) -> Decision:
    if not whole.errors and len(whole.skipped) == 2:
        return Decision("inconclusive", "The program has neither forward nor reverse mode.")
    if finding := first.get(Kind.UNDEFINED):
        return Decision("inconclusive", "Its value is not finite at this point.", finding.node)
    reason = "There may be a kink, a jump or the edge of a domain here"
    node = first[Kind.KINK].node if Kind.KINK in first else None
    return Decision("inconclusive", f"{reason}: {whole.worst}. Check at another point.", node)


def _implicit_loop(definition: Definition) -> str | None:
    loops = (node for node in all_nodes(definition.body.nodes) if isinstance(node, Loop))
    return next((loop.id for loop in loops if loop.gradient == "implicit"), None)


def _deciding_nodes(definition: Definition, is_exact: bool) -> list[Node]:
    """The loops and branches in which a change would leave the check in doubt.

    Rounding decides the last passes of a converged loop, so an exact match overrules those.
    """
    nodes = list(all_nodes(definition.body.nodes))
    loops = [node for node in nodes if isinstance(node, Loop) and node.has_until]
    overruled = set(all_nodes(loops if is_exact else ()))
    return [n for n in nodes if (isinstance(n, Branch) or n in loops) and n not in overruled]


def _changing_node(
    nodes: list[Node], observer: Observer, function: Function, bind: ToInputs
) -> Node | None:
    """The first of `nodes` that takes other turns just beside the point than at it."""
    if not nodes:
        return None
    inputs, step = function.inputs, NEARBY * proportional_direction(function)
    points = (bind(inputs.unpack(inputs.vector + k * step)) for k in (-1, 0, 1))
    a, b, c = (observer.body_counts(point, [node.id for node in nodes]) for point in points)
    changed = {key[0] for key in a | b | c if not a[key] == b[key] == c[key]}
    return next((node for node in nodes if node.id in changed), None)
