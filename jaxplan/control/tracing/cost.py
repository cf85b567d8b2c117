"""A rough cost of running a traced function on one lane of a CPU, in nanoseconds.

It only has to tell apart bodies that differ severalfold. The constants come from timing single
operations on an AVX2 core.
"""

import math
from dataclasses import dataclass
from typing import Any

from jax.extend.core import Var

from jaxplan.control.tracing.staging import Mask, Staged, equations, inner_jaxprs, memoised

LAUNCH = 25.0
"""Starting one kernel."""
_SIMPLE, _MULTIPLY_ADD, _MATRIX_READ = 0.15, 0.05, 0.1
_PER_ELEMENT = {
    **dict.fromkeys(("exp", "exp2", "tanh", "logistic", "sqrt", "rsqrt", "log", "erf"), 1.5),
    **dict.fromkeys(("log1p", "expm1", "sin", "cos", "tan", "atan2", "erf_inv", "lgamma"), 8.0),
    **dict.fromkeys(("random_bits", "random_split", "random_fold_in"), 8.0),
    "pow": 20.0,
}
_FREE = {"reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "stop_gradient", "slice"}
_UNFUSED = ("reduce", "arg", "cum", "concatenate", "stack", "gather", "scatter", "dynamic_update")
_IN_PLACE = ("scatter", "dynamic_update", "maybe_set", "copy")
_LIBRARY_CALLS = {
    "lu",
    "cholesky",
    "qr",
    "geqrf",
    "svd",
    "eig",
    "eigh",
    "triangular_solve",
    "fft",
    "sort",
}
LOOPS = ("while", "jaxplan_loop", "jaxplan_pull")
_ASSUMED_PASSES = 16


@dataclass
class Cost:
    own: float = 0.0
    """Work that gains nothing from other lanes."""
    matrices: float = 0.0
    """Products of a shared matrix and a vector, which lanes in step make one product of."""
    shared: float = 0.0
    """What lanes in step do once between them: starting kernels, and work on shared values."""
    largest: int = 1
    """The bytes of the largest value that a lane has to itself."""
    equations: int = 0
    """A measure of the time to compile it."""
    products: float = 0.0
    """The part of `own` in products with a shared matrix, which XLA may spread over cores."""
    joined: int = 0
    """The elements of the largest value that a lane pads or concatenates, which lanes slow."""
    has_effects: bool = False
    has_fft: bool = False
    """Whether it has a transform, which is vectorised only across lanes."""

    @property
    def per_lane(self) -> float:
        return self.own + self.matrices + _SIMPLE


def size_in_bytes(value: Any) -> int:
    return math.prod(value.shape) * value.dtype.itemsize


def operations_in(jaxpr: Any) -> int:
    """The elements and multiply-adds that a jaxpr computes, with one pass of each loop in it."""
    total = 0
    for eqn in equations(jaxpr):
        name = eqn.primitive.name
        if name in ("dot_general", "conv_general_dilated"):
            total += eqn.outvars[0].aval.size * _contracted(eqn)
        elif not (name in _FREE or name.startswith(_IN_PLACE) or inner_jaxprs(eqn)):
            total += max((getattr(v.aval, "size", 1) for v in eqn.outvars), default=0)
    return total


@memoised
def cost_of(fn: Staged, laned: Mask) -> Cost:
    """The cost of `fn` when its first inputs differ between lanes where `laned` says so."""
    cost = Cost(shared=LAUNCH * len(fn.out_types), has_effects=bool(fn.effects))
    _add(cost, fn.jaxpr, (*laned, *[False] * (len(fn.in_types) - len(laned))), 1)
    return cost


def _add(cost: Cost, jaxpr: Any, laned: Mask, repeats: int) -> None:
    varying = {v for v, own in zip(jaxpr.invars, laned, strict=True) if own}
    for eqn in jaxpr.eqns:
        owns = tuple(isinstance(v, Var) and v in varying for v in eqn.invars)
        cost.equations += 1
        if not any(owns):
            once = Cost()
            _add_equation(once, eqn, (True,) * len(owns), repeats)
            cost.shared += once.per_lane
            continue
        varying.update(eqn.outvars)
        _add_equation(cost, eqn, owns, repeats)


def _add_equation(cost: Cost, eqn: Any, owns: Mask, repeats: int) -> None:
    name, inner = eqn.primitive.name, inner_jaxprs(eqn)
    if not inner or name.startswith(_UNFUSED):
        _add_operation(cost, eqn, owns, repeats)
        return
    times = _ASSUMED_PASSES if name in LOOPS else eqn.params.get("length", 1)
    if getattr(eqn.params.get("call"), "laned", eqn.params.get("laned")) is not None:
        repeats *= _lanes(eqn)
        cost.largest = max([cost.largest, *(size_in_bytes(v.aval) for v in eqn.outvars)])
    # Inner inputs mostly line up with the operands, after a branch's index.
    given = owns[1:] if name in ("cond", "jaxplan_switch") else owns
    for body in inner:
        cost.shared += repeats * times * LAUNCH * len(body.outvars) * (name in (*LOOPS, "scan"))
        mask = (*given, *[True] * len(body.invars))[: len(body.invars)]
        _add(cost, body, mask if any(mask) else (True,) * len(mask), repeats * times)


def _lanes(eqn: Any) -> int:
    """Those of a loop, a pullback or a branch that has some."""
    call = eqn.params.get("call")
    if call is None:
        return eqn.invars[0].aval.shape[0]
    return eqn.invars[call.laned.index(True)].aval.shape[0]


def _add_operation(cost: Cost, eqn: Any, owns: Mask, repeats: int) -> None:
    name = eqn.primitive.name
    operands, results = (
        [v.aval for v in vs if hasattr(v.aval, "shape")] for vs in (eqn.invars, eqn.outvars)
    )
    size = max(
        (aval.size for aval in (*results, *operands[: name.startswith("reduce")])), default=1
    )
    cost.largest = max([cost.largest, *map(size_in_bytes, results)])
    cost.joined = max(cost.joined, size * (name in ("concatenate", "pad")))
    cost.has_fft |= name == "fft"
    if name in ("dot_general", "conv_general_dilated"):
        multiply_adds = size * _contracted(eqn)
        shared = sum(aval.size for aval, own in zip(operands, owns, strict=True) if not own)
        if multiply_adds <= 4 * shared:
            cost.matrices += repeats * multiply_adds * _MATRIX_READ
        else:
            cost.own += repeats * multiply_adds * _MULTIPLY_ADD
            cost.products += repeats * multiply_adds * _MULTIPLY_ADD * (shared > 0)
        cost.shared += repeats * LAUNCH
    elif name in _LIBRARY_CALLS:
        cost.own += repeats * (20 + 2 * max(aval.size for aval in operands))
        cost.shared += repeats * LAUNCH * 8
    elif name in _PER_ELEMENT:
        cost.own += repeats * size * _PER_ELEMENT[name]
    elif name not in _FREE:
        cost.own += repeats * size * _SIMPLE
        cost.shared += repeats * LAUNCH * name.startswith(_UNFUSED)


def _contracted(eqn: Any) -> int:
    """The multiply-adds behind each element of a product's or a convolution's result."""
    lhs, rhs = (v.aval for v in eqn.invars)
    dims = eqn.params["dimension_numbers"]
    if eqn.primitive.name == "dot_general":
        return math.prod(lhs.shape[axis] for axis in dims[0][0])
    return rhs.size // max(rhs.shape[dims.rhs_spec[0]], 1)
