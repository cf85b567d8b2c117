"""The calls of a kernel that are kept for checking, and what kind of kernel it is."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple

import jax

from jaxplan.core.values import Skeleton, is_inexact
from jaxplan.gradcheck.differences import TIGHT
from jaxplan.gradcheck.promote import wide
from jaxplan.gradcheck.vectors import float_leaves

MAX_SAMPLES = 32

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
