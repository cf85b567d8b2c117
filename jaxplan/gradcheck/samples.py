"""Choosing which calls of a kernel to check in full, and telling what kind of kernel it is."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.core.values import Skeleton, is_inexact
from jaxplan.gradcheck.differences import TIGHT
from jaxplan.gradcheck.promote import wide
from jaxplan.gradcheck.vectors import float_leaves, random_weights

MAX_SAMPLES = 32
"""The most evenly spaced calls that are kept of one node."""
_SCREEN_STEPS = (1e-3, 1e-5, 1e-7)

_Scalar = Callable[[jax.Array], jax.Array]

Compiled = Callable[[list[Any], Skeleton], Any]
"""A kernel, as a function of its arrays and the skeleton of its `(args, kwargs)`."""


class Sample(NamedTuple):
    """One call of a kernel."""

    fn: Compiled
    arrays: list[Any]
    skeleton: Skeleton
    active: list[bool]
    """For each of `arrays`, whether a derivative comes in with it."""
    live: list[bool]
    """For each floating-point result, whether one goes out with it."""

    @property
    def point(self) -> list[Any]:
        return list(compress(self.arrays, self.active))

    def apply(self, point: list[Any]) -> Any:
        """The kernel's result with `point` in place of the active arrays."""
        rest = iter(point)
        pairs = zip(self.arrays, self.active, strict=True)
        return self.fn([next(rest) if active else x for x, active in pairs], self.skeleton)


@dataclass
class Samples:
    """Evenly spaced calls of one node, its last, and those that a quick check liked least."""

    spaced: list[Sample] = field(default_factory=list)
    last: list[Sample] = field(default_factory=list)
    worst: dict[int, tuple[float, Sample]] = field(default_factory=dict)
    """For each order of derivative, the largest mismatch and its call."""
    seen: int = 0
    stride: int = 1

    def add(self, sample: Sample, mismatches: Sequence[float] = ()) -> None:
        self.last = [sample] if self.seen % self.stride else []
        self.spaced += [] if self.last else [sample]
        self.seen += 1
        if len(self.spaced) > MAX_SAMPLES:
            self.spaced, self.stride = self.spaced[::2], 2 * self.stride
        for order, mismatch in enumerate(mismatches):
            if mismatch > self.worst.get(order, (TIGHT,))[0]:
                self.worst[order] = mismatch, sample


@dataclass
class Traits:
    """What a kernel does to the values that carry a derivative."""

    has_rule: bool = False
    stops: bool = False
    finds_root: bool = False
    """Whether it calls `lax.custom_root`, whose derivative is a root's and not its own."""
    narrows: str = ""
    """The dtype of under 64 bits that it computes in, if any."""

    @classmethod
    def of(cls, call: Sample) -> "Traits":
        jaxpr = jax.make_jaxpr(lambda point: float_leaves(call.apply(point)))(call.point).jaxpr
        traits = cls()
        traits._visit(jaxpr, jaxpr.invars)
        return traits

    def must_match(self, is_implicit: bool) -> bool:
        """Whether it has a rule that should agree with its differences, as a solver's need not."""
        return self.has_rule and not (self.stops and (is_implicit or self.finds_root))

    def _visit(self, jaxpr: Any, sources: list[Any]) -> None:
        reached = set(map(id, sources))
        for eqn in jaxpr.eqns:
            flags = [id(var) in reached for var in eqn.invars]
            if not any(flags):
                continue
            name = eqn.primitive.name
            self.has_rule |= name.startswith("custom_")
            self.stops |= name == "stop_gradient"
            inner = list(_jaxprs(eqn))
            self.finds_root |= any("custom_root" in body.debug_info.func_name for body in inner)
            for body in inner:
                is_call = name in ("jit", "custom_jvp_call", "custom_vjp_call")
                self._visit(body, list(compress(body.invars, flags)) if is_call else body.invars)
            for var in eqn.outvars:
                if hasattr(var.aval, "dtype") and is_inexact(var.aval):
                    reached.add(id(var))
                    if not inner and wide(var.aval.dtype) != var.aval.dtype:
                        self.narrows = self.narrows or str(var.aval.dtype)


def _jaxprs(eqn: Any) -> Iterator[Any]:
    for param in eqn.params.values():
        for value in param if isinstance(param, tuple) else (param,):
            if hasattr(value, "eqns"):
                yield getattr(value, "jaxpr", value)


class Screen:
    """A check that is cheap enough for every call of a kernel with the active arrays of `first`.

    It gives no verdict. It only finds the calls that deserve a full comparison.
    """

    def __init__(self, first: Sample) -> None:
        self._modes = [mode for mode in (jax.grad, jax.jacfwd) if _works(first, mode)][:1]
        if self._modes:
            self._modes += [w for w in (jax.grad, jax.jacfwd) if _works(first, *self._modes, w)][:1]

    def mismatches(self, call: Sample) -> list[float]:
        """The relative errors of its first and second derivatives, of those that it has."""
        return np.asarray(_mismatches(call, tuple(self._modes))).tolist()


def _works(call: Sample, *modes: Any) -> bool:
    try:
        eqx.filter_eval_shape(_mismatches, call, modes)
    except Exception:  # JAX has no one class for a missing derivative.
        return False
    return True


@eqx.filter_jit
def _mismatches(call: Sample, modes: tuple[Any, ...]) -> jax.Array:
    fn, errors_by_order = _along_a_line(call), []
    for mode in modes:
        errors_by_order.append(_mismatch(fn, slope := mode(fn)))
        fn = slope
    return jnp.array(errors_by_order)


def _along_a_line(call: Sample) -> _Scalar:
    """A random sum of the results, as each argument moves in proportion to its size."""

    def weights(x: Any, seed: int) -> np.ndarray:
        return random_weights(np.random.default_rng(seed), x.size).reshape(x.shape)

    def fn(distance: jax.Array) -> jax.Array:
        moves = (weights(x, seed) * jnp.where(x == 0, 1, x) for seed, x in enumerate(call.point))
        point = [
            (x + distance * move).astype(x.dtype) for x, move in zip(call.point, moves, strict=True)
        ]
        results = compress(float_leaves(call.apply(point)), call.live)
        terms = (weights(y, seed) * (y.real + y.imag) for seed, y in enumerate(results))
        return sum((term.sum() for term in terms), jnp.zeros(()))

    return fn


def _mismatch(fn: _Scalar, slope: _Scalar) -> jax.Array:
    """The relative error of `slope(0)`, beyond what a kink or rounding explains."""
    steps, claim = jnp.array(_SCREEN_STEPS), slope(jnp.zeros(()))
    values = jax.lax.map(fn, jnp.concatenate([jnp.zeros(1), steps, -steps]))
    ahead, behind = jnp.split((values[1:] - values[0]) / jnp.concatenate([steps, -steps]), 2)
    doubt = abs(ahead - behind) / 2 + 4 * jnp.finfo(steps.dtype).eps * abs(values[0]) / steps
    gaps = abs((ahead + behind) / 2 - claim)
    errors = (gaps - doubt) / jnp.maximum(abs(claim), abs(ahead + behind) / 2)
    return errors[jnp.nanargmin(doubt)]
