"""A rough cost of running a traced function on one lane of a CPU, in nanoseconds.

It only has to tell apart bodies that differ severalfold. The constants come from timing single
operations on an AVX2 core.
"""

import math
from dataclasses import dataclass
from typing import Any

from jax.extend import core

from jaxplan.control.tracing.staging import Mask, Staged, equations, inner_jaxprs, memoised

LAUNCH = 25.0
"""Starting one kernel."""
_SIMPLE, _MULTIPLY_ADD, _MATRIX_READ = 0.15, 0.05, 0.1
"""An element of a cheap operation, a multiply-add, and one that waits for its matrix to be read."""
_MATRIX_REUSE = 4
"""A product that uses each shared element at most this often is bound by reading them."""
_LIBRARY_START, _LIBRARY_ELEMENT, _LIBRARY_LAUNCHES = 20, 2, 8
"""A call of a library such as LAPACK: its time for each lane and element, and its launches."""
_PER_ELEMENT = {
    **dict.fromkeys(("exp", "exp2", "tanh", "logistic", "sqrt", "rsqrt", "log", "erf"), 1.5),
    **dict.fromkeys(("log1p", "expm1", "sin", "cos", "tan", "atan2", "erf_inv", "lgamma"), 8.0),
    **dict.fromkeys(("random_bits", "random_split", "random_fold_in"), 8.0),
    "pow": 20.0,
}
_FREE = {"reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "stop_gradient", "slice"}
_UNFUSED = ("reduce", "arg", "cum", "concatenate", "stack", "gather", "scatter", "dynamic_update")
_IN_PLACE = ("scatter", "dynamic_update", "maybe_set", "copy")
LIBRARY_CALLS = {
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
ASSUMED_PASSES = 16
"""What an inner loop counts as, since its real number of passes depends on data."""


@dataclass
class Cost:
    """The parts of a function's time, and what else decides how its lanes are laid out."""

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


def size_of(var: core.Var) -> int:
    """The elements of a variable. One that is no array, such as a token, counts as one."""
    return getattr(var.aval, "size", 1)


def operations_in(jaxpr: core.Jaxpr) -> int:
    """The elements and multiply-adds that a jaxpr computes, with one pass of each loop in it."""
    total = 0
    for eqn in equations(jaxpr):
        name = eqn.primitive.name
        if name in ("dot_general", "conv_general_dilated"):
            total += size_of(eqn.outvars[0]) * _contracted(eqn)
        elif not (name in _FREE or name.startswith(_IN_PLACE) or inner_jaxprs(eqn)):
            total += max(map(size_of, eqn.outvars), default=0)
    return total


@memoised
def cost_of(fn: Staged, is_batched: Mask) -> Cost:
    """The cost of `fn` when its first inputs differ between lanes where `is_batched` says so."""
    cost = Cost(shared=LAUNCH * len(fn.out_types), has_effects=bool(fn.effects))
    _add(cost, fn.jaxpr, (*is_batched, *[False] * (len(fn.in_types) - len(is_batched))), 1)
    return cost


def _add(cost: Cost, jaxpr: core.Jaxpr, is_batched: Mask, repeats: int) -> None:
    varying = {v for v, own in zip(jaxpr.invars, is_batched, strict=True) if own}
    for eqn in jaxpr.eqns:
        owns = tuple(isinstance(v, core.Var) and v in varying for v in eqn.invars)
        cost.equations += 1
        if not any(owns):
            once = Cost()
            _add_equation(once, eqn, (True,) * len(owns), repeats)
            cost.shared += once.per_lane
            continue
        varying.update(eqn.outvars)
        _add_equation(cost, eqn, owns, repeats)


def _add_equation(cost: Cost, eqn: core.JaxprEqn, owns: Mask, repeats: int) -> None:
    name, inner = eqn.primitive.name, inner_jaxprs(eqn)
    if not inner or name.startswith(_UNFUSED):
        _add_operation(cost, eqn, owns, repeats)
        return
    times = ASSUMED_PASSES if name in LOOPS else eqn.params.get("length", 1)
    if getattr(eqn.params.get("call"), "is_batched", eqn.params.get("is_batched")) is not None:
        repeats *= _lanes(eqn)
        cost.largest = max([cost.largest, *(size_in_bytes(v.aval) for v in eqn.outvars)])
    # Inner inputs mostly line up with the operands, after a branch's index.
    inner_owns = owns[1:] if name in ("cond", "jaxplan_switch") else owns
    for body in inner:
        cost.shared += repeats * times * LAUNCH * len(body.outvars) * (name in (*LOOPS, "scan"))
        mask = (*inner_owns, *[True] * len(body.invars))[: len(body.invars)]
        _add(cost, body, mask if any(mask) else (True,) * len(mask), repeats * times)


def _lanes(eqn: Any) -> int:
    """The number of lanes of a loop, a pullback or a branch that has some."""
    call = eqn.params.get("call")
    if call is None:
        return eqn.invars[0].aval.shape[0]
    return eqn.invars[call.is_batched.index(True)].aval.shape[0]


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
        if multiply_adds <= _MATRIX_REUSE * shared:
            cost.matrices += repeats * multiply_adds * _MATRIX_READ
        else:
            cost.own += repeats * multiply_adds * _MULTIPLY_ADD
            cost.products += repeats * multiply_adds * _MULTIPLY_ADD * (shared > 0)
        cost.shared += repeats * LAUNCH
    elif name in LIBRARY_CALLS:
        cost.own += repeats * (
            _LIBRARY_START + _LIBRARY_ELEMENT * max(aval.size for aval in operands)
        )
        cost.shared += repeats * LAUNCH * _LIBRARY_LAUNCHES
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
