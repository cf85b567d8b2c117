"""`check_gradients`: compare the whole program, and if that is not exact, find out why."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax

from jaxplan.compiler.effects import is_effect
from jaxplan.core.errors import ExecutionError, GraphError, InvalidBindingNode, suggest
from jaxplan.core.values import describe, is_float, split
from jaxplan.gradcheck.compare import compare
from jaxplan.gradcheck.promote import promote, widen
from jaxplan.gradcheck.report import GradientReport
from jaxplan.gradcheck.vectors import Function, Space, float_leaves, float_names
from jaxplan.gradcheck.verdict import FLOAT64_ADVICE, decide
from jaxplan.graph.builder import Graph
from jaxplan.graph.walk import all_nodes
from jaxplan.program import Program


def check_gradients(
    program: Program | Graph, inputs: Mapping[str, Any], wrt: str | Iterable[str] | None = None
) -> GradientReport:
    """Compare a pure program's forward mode, reverse mode and finite differences at one point.

    If they disagree, the report names the first node whose own derivative is wrong. Inputs,
    defaults, declared dtypes and literals are promoted to 64 bits for the check alone. The same
    call always gives the same report.

    Each output entry is judged on its own scale, against Richardson-extrapolated central
    differences, and the slopes on the two sides must agree. Steps are relative to each entry's
    size, and run over powers of ten from 1e-11 to 0.1, or to an absolute 0.1 for entries below 1,
    until one matches. Up to 16 real inputs are moved one at a time. More are moved in seeded random
    directions: one for each leaf, at most 8, and two for the entries with the least influence.
    Reverse mode groups outputs in the same way. So the cost does not grow with an array's size.

    If the match is not exact, or the graph has a derivative node, the reference executor runs it,
    and each kernel is checked alone on the arguments that it got. Kernels are watched for the first
    20,000 calls and passes. Each call of a kernel with a rule of its own is screened along one
    direction, and at most 35 calls of a kernel are checked in full. A rule that is wrong only in
    other calls, outside a derivative node, still fails the program, but no node is named. A kernel
    that calls `stop_gradient`, and is in an implicit loop or calls `lax.custom_root`, is a solver's
    step, and is judged only by the program's derivative. An error that moves no output by more than
    its float64 rounding, or by more than 1e-8 of its slope, is not seen.

    Args:
        program: a `Program` or a `Graph`.
        inputs: the point to check at, by name, with `seed` if the program draws keys. Values may be
            pytrees, Equinox modules or complex. Integer and static leaves are held fixed.
        wrt: the inputs to differentiate by. The default is all that hold floating-point values.

    Returns:
        A `GradientReport`, which says what each verdict means.

    Raises:
        GraphError: the program has an effect, or has no floating-point input or output.
        InvalidBindingNode: `wrt` names something that is not an input.

    Example:
        >>> sine = jax.custom_jvp(lambda x: jnp.sin(x))
        >>> sine.defjvps(lambda t, _, x: 1.001 * jnp.cos(x) * t)  # Wrong by 0.1%.
        >>> g = jp.Graph()
        >>> g.output(y=2 * g.call(sine, g.input("x", shape=()), id="sine"))
        >>> report = jp.check_gradients(g, {"x": 1.0})
        >>> report.verdict, report.node
        ('fail', 'sine')
    """
    program = _pure_program(program)
    with jax.enable_x64(True):
        promoted = promote(program)
        bound = promoted.check(inputs)
        values = {x.name: widen(bound.values[x.id]) for x in program.definition.inputs}
        chosen = {name: values[name] for name in sorted(_chosen(values, wrt))}
        point, skeleton = split(chosen, [is_float(leaf) for leaf in jax.tree.leaves(chosen)])

        def bind(point: list[Any]) -> dict[str, Any]:
            return {**values, **skeleton.fill(point), "seed": bound.seed}

        try:
            outputs = promoted(**bind(point))
        except ExecutionError as error:
            failure = error
        else:
            function = Function(
                lambda point: float_leaves(promoted(**bind(point))), _space(chosen), _space(outputs)
            )
            if not function.outputs.vector.size:
                raise GraphError(
                    f"graph {program.definition.name!r} has no floating-point output to check.",
                    "Name one with g.output.",
                )
            comparison = compare(function)
            verdict, reason, node = decide(promoted.definition, function, bind, comparison)
            errors = comparison.errors
            if verdict == "pass" and comparison.overall_error:  # It passed by that measure.
                errors = dict.fromkeys(errors, comparison.overall_error)
            return GradientReport(
                verdict, reason, node, errors, comparison.skipped, function.evaluations
            )
    program(**inputs)  # If it fails as it is, that is the error to report.
    cause = failure.problem.partition("\n")[0]
    reason = f"The program does not run in float64: {cause} {FLOAT64_ADVICE}"
    return GradientReport("inconclusive", reason, failure.node)


def _pure_program(program: Program | Graph) -> Program:
    if not isinstance(program, Program | Graph):
        raise GraphError(
            f"expected a Program or a Graph to check, but got {describe(program)}.",
            "To check a plain function, make it the one node of a graph with g.call.",
        )
    program = Program(program) if isinstance(program, Graph) else program
    if not program.is_pure:
        effect = next(filter(is_effect, all_nodes(program.definition.body.nodes)))
        raise GraphError(
            f"graph {program.definition.name!r} has no derivative: {effect.id!r} is an effect.",
            "Make the pure part a graph of its own, check that, and inline it with g.call.",
            effect.id,
        )
    return program


def _chosen(values: Mapping[str, Any], wrt: Any) -> list[str]:
    """The names of the inputs to differentiate by."""
    floating = [name for name, value in values.items() if any(x.size for x in float_leaves(value))]
    if wrt is None:
        names = floating
    else:
        names = list(wrt) if isinstance(wrt, Iterable) and not isinstance(wrt, str) else [wrt]
    for name in names:
        if not isinstance(name, str) or name not in values:
            advice = suggest(name, floating, "floating-point inputs")
            raise InvalidBindingNode(
                f"wrt names {name!r}, which is not an input.", advice, str(name)
            )
        if name not in floating:
            raise GraphError(
                f"wrt names {name!r}, but {describe(values[name])} has no floating-point value.",
                "Pass floats (2.0, not 2).",
                name,
            )
    if not names:
        raise GraphError(
            "there is no floating-point input to differentiate by.",
            "Pass floats (2.0, not 2), and name at least one input in wrt, or leave wrt out.",
        )
    return names


def _space(named: Mapping[str, Any]) -> Space:
    """The floating-point leaves of named values, in JAX's order, which is by name."""
    names = [leaf for name in sorted(named) for leaf in float_names(named[name], name)]
    return Space(float_leaves(dict(named)), names)
