"""Running a relative graph with some bindings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax

from jaxplan.compiler.emit import emit_plan
from jaxplan.compiler.fuse import fuse_calls
from jaxplan.core.values import is_number, split
from jaxplan.graph.builder import Graph
from jaxplan.graph.nodes import Definition, Input, Marker
from jaxplan.graph.semantics.bindings import Bindings, bind
from jaxplan.lowering.function import Arguments, Prepared, RegionFunction
from jaxplan.lowering.lifted import pack
from jaxplan.lowering.relative.checks import check_bindings, check_values
from jaxplan.lowering.relative.form import GraphBindings, RelativeGraph, Tensor, filled
from jaxplan.lowering.tracing import unify


def run_relative(
    relative: RelativeGraph, bindings: GraphBindings, inputs: Bindings = ()
) -> dict[str, Any]:
    """Run a relative form with the names and numbers in `bindings`, and give the outputs by name.

    Args:
        relative: a form from `jp.relativize`.
        bindings: those of any graph that has this form.
        inputs: the inputs' values by name, and perhaps `seed`.

    Raises:
        ExecutionError: if the bindings or the inputs do not fit the form.
    """
    check_bindings(relative, bindings)
    names = [name for _, name in bindings.tensors]
    types = relative.skeleton.fill(list(map(_Dims, relative.input_tensors)))

    def declare(name: str, given: Input, like: Any) -> Input:
        shape = tuple(bindings.shapes[d] for d in like.dims) if isinstance(like, _Dims) else None
        default = bindings.defaults.get(name, Marker.REQUIRED)
        return Input(name, name, shape, given.dtype, default)

    declared = tuple(map(declare, names, relative.inputs, types))
    values, seed = bind(Graph(), Definition("relative", declared, relative.body, ()), inputs)
    prepared, arguments = prepare(relative, bindings, list(values.values()), seed)
    results = prepared.checked(*prepared.run(arguments))
    return dict(zip(names[len(declared) :], results, strict=True))


class _Dims:
    """A tensor's dims, as one leaf."""

    def __init__(self, tensor: Tensor) -> None:
        self.dims = tensor.dims


def prepare(
    relative: RelativeGraph,
    bindings: GraphBindings,
    values: Sequence[Any],
    seed: Any,
    position: Sequence[Any] = (),
    reports_caps: bool = False,
) -> tuple[Prepared, Arguments]:
    """`RegionFunction.prepare` for a relative graph. `values` may be NumPy's by now."""
    check_values(relative, bindings, values)
    given = [*bindings.arrays, *split(list(values))[0]]
    typed = list(map(_with_weakness, given, relative.tensors))
    values = relative.skeleton.fill(typed[len(bindings.arrays) :])
    scalars, arrays = iter(bindings.scalars), iter(typed)
    literals = [next(arrays if dtype is None else scalars) for dtype in relative.literals]
    ranges = [slice(*bounds) for bounds in bindings.ranges]

    # A function that fits needs only the new numbers: the body is not walked, nor its code read.
    call = (tuple(bindings.shapes), tuple(map(is_number, bindings.scalars)), reports_caps)
    known = relative.functions.items()
    function = next(
        (r for executable, (c, r) in known if c == call and executable.fits(ranges)), None
    )
    if function is None:
        inputs = [declared.id for declared in relative.inputs]
        body = filled(relative.body, literals, ranges)
        plan = emit_plan(body, fuse_calls(body, frozenset()))
        function = RegionFunction(body, plan, inputs, reports_caps)
    prepared, arguments = function.prepare(values, seed, position)
    relative.functions.put(prepared.executable, (call, function))
    return replace(prepared, data=pack(literals, ranges, bindings.keys)), arguments


def _with_weakness(value: Any, tensor: Tensor) -> Any:
    """NumPy, and so a trip to a worker, loses weak types."""
    if (found := jax.typeof(value)).weak_type == tensor.is_weak:
        return value
    return unify.cast(
        value, jax.ShapeDtypeStruct(found.shape, found.dtype, weak_type=tensor.is_weak)
    )
