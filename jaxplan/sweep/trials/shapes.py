"""What tracing a trial shows, before anything is compiled."""

import itertools
from typing import Any

import jax

from jaxplan.program import Program

_MOST_TRACES = 8


def output_types(program: Program, inputs: dict[str, Any]) -> dict[str, Any] | None:
    """A pure program's outputs, as shapes and dtypes. A batch then reuses the trace."""
    try:
        prepared, arguments = program._prepare(inputs, named=True, reports_caps=True)
    except Exception:  # The trials will fail with it, when they are run.
        return None
    outs, _ = jax.eval_shape(prepared.run, arguments)
    results = prepared.executable.results.fill(outs)
    return dict(zip(program.definition.outputs, results, strict=True))


def integer_types(program: Program, inputs: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """How to pass those of the Python integers `names` that must not become integer arrays.

    One that starts a loop takes the type that the body gives it. Lanes are strongly typed, so
    there it is made a float if only that traces.
    """
    bound = program.check(inputs | {name: int(inputs[name]) for name in names}).values
    weak = [d.name for d in program.definition.inputs if getattr(bound[d.id], "weak_type", False)]
    if not (weak := [name for name in weak if name in names]) or not program.is_pure:
        return dict.fromkeys(weak, int)
    as_float = jax.dtypes.canonicalize_dtype(float).type
    subsets = (s for size in range(len(weak) + 1) for s in itertools.combinations(weak, size))
    for subset in itertools.islice(subsets, _MOST_TRACES):
        if output_types(program, inputs | {name: as_float(inputs[name]) for name in subset}):
            return dict.fromkeys(subset, as_float)
    return {}
