"""`check_gradients`: compare the whole program, and if that is not exact, find out why."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax

from jaxplan.compiler.effects import is_effect
from jaxplan.core.errors import ExecutionError, GraphError, InvalidBindingNode, suggest
from jaxplan.core.values import describe, is_float, split
from jaxplan.gradcheck.compare import compare
from jaxplan.gradcheck.promote import as_graph, promote, widen
from jaxplan.gradcheck.report import GradientReport
from jaxplan.gradcheck.vectors import Function, Space, float_leaves, float_names
from jaxplan.gradcheck.verdict import PIN_ADVICE, decide
from jaxplan.graph.builder import Graph
from jaxplan.graph.walk import all_nodes
from jaxplan.program import Program


def check_gradients(
    program: Program | Graph, inputs: Mapping[str, Any], wrt: str | Iterable[str] | None = None
) -> GradientReport:
    """Compare forward mode, reverse mode and finite differences, in float64.

    Args:
        inputs: the point to check at, by name, with `seed` if the program draws keys.
        wrt: the inputs to differentiate by. The default is all that hold floating-point values.
    """
    program = _pure_program(program)
    with jax.enable_x64(True):
        promoted = Program(as_graph(promote(program.definition)))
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
            found = compare(function)
            verdict, reason, node = decide(promoted.definition, function, bind, found)
            errors = found.errors
            if verdict == "pass" and found.overall_error:  # It passed by that measure.
                errors = dict.fromkeys(errors, found.overall_error)
            return GradientReport(
                verdict, reason, node, errors, found.skipped, function.evaluations
            )
    program(**inputs)  # If it fails as it is, that is the error to report.
    cause = str(failure).partition("\n")[0]
    reason = f"The program does not run in float64: {cause} {PIN_ADVICE}"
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
    """In the order of JAX's leaves, which is by name."""
    names = [leaf for name in sorted(named) for leaf in float_names(named[name], name)]
    return Space(float_leaves(dict(named)), names)
