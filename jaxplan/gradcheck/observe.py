"""Running a graph on the reference executor, and watching what its kernels are given."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import equinox as eqx
import jax

from jaxplan.core.errors import JaxplanError
from jaxplan.core.values import Skeleton, is_array, split
from jaxplan.gradcheck.promote import as_graph
from jaxplan.gradcheck.vectors import float_leaves, is_float
from jaxplan.graph.kernels import Kernel
from jaxplan.graph.nodes import Body, Branch, Call, Definition, Loop, Node
from jaxplan.graph.operations import call_kernel
from jaxplan.graph.template import Template
from jaxplan.graph.walk import rewrite
from jaxplan.reference import Executor

MAX_CALLS = 20_000
"""A run is watched for this many kernel calls and passes."""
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


@dataclass
class Samples:
    """Evenly spaced calls of one node, and its last."""

    spaced: list[Sample] = field(default_factory=list)
    last: list[Sample] = field(default_factory=list)
    seen: int = 0
    stride: int = 1

    def add(self, sample: Sample) -> None:
        self.last = [sample] if self.seen % self.stride else []
        self.spaced += [] if self.last else [sample]
        self.seen += 1
        if len(self.spaced) > MAX_SAMPLES:
            self.spaced, self.stride = self.spaced[::2], 2 * self.stride


class _Enough(BaseException):
    """Not an `Exception`, which the executor would report as a kernel's failure."""


class Observer:
    def __init__(self, definition: Definition) -> None:
        self.samples: dict[str, Samples] = defaultdict(Samples)
        self._compiled: dict[tuple[int, bool], Compiled] = {}
        self._turns: Counter[tuple[str, int]] = Counter()
        self._calls = 0
        self._graph = as_graph(replace(definition, body=rewrite(definition.body, self._watched)))

    def sample(self, bind: Callable[[list[Any]], Mapping[str, Any]], point: list[Any]) -> None:
        """Fill `samples`. Linearising shows which values carry a derivative, in either mode."""

        def run(point: list[Any]) -> None:
            self.turns(bind(point))

        jax.linearize(run, point)

    def turns(self, inputs: Mapping[str, Any]) -> Counter[tuple[str, int]]:
        """How often each arm, and the body of each loop with an `until`, runs."""
        self._turns, self._calls = Counter(), 0
        with suppress(_Enough, JaxplanError):  # What was seen until then still counts.
            Executor().execute(self._graph, inputs)
        return self._turns

    def _spend(self) -> None:
        self._calls += 1
        if self._calls > MAX_CALLS:
            raise _Enough

    def _watched(self, node: Node) -> Node:
        match node:
            case Call(kernel=Kernel() as kernel):
                return replace(node, kernel=Kernel(self._spy(node.id, kernel), kernel.name))
            case Loop(gradient="implicit"):
                # Its derivative does not depend on its passes, and is not needed here.
                return replace(node, gradient="passes")
            case Loop(has_until=True) | Branch():
                bodies = (self._counted(node.id, *numbered) for numbered in enumerate(node.bodies))
                return replace(node, bodies=tuple(bodies))
        return node

    def _counted(self, owner: str, number: int, body: Body) -> Body:
        def count() -> None:
            self._spend()
            self._turns[owner, number] += 1

        no_args = (Template.of(()), Template.of({}))
        counter = Call(id=f"{owner}\0{number}", kernel=Kernel(count), args=no_args)
        return replace(body, nodes=(counter, *body.nodes))

    def _spy(self, node: str, kernel: Kernel) -> Callable[..., Any]:
        fn = self._compiled.setdefault(
            (id(kernel.fn), kernel.differentiable),
            eqx.filter_jit(lambda data, skeleton: call_kernel(node, kernel, *skeleton.fill(data))),
        )

        def spy(*args: Any, **kwargs: Any) -> Any:
            self._spend()
            given = (args, kwargs)
            arrays, skeleton = split(given, [is_array(leaf) for leaf in jax.tree.leaves(given)])
            result = fn(arrays, skeleton)
            active = [_is_traced(x) and is_float(x) for x in arrays]
            values = [x.to_concrete_value() if _is_traced(x) else x for x in arrays]
            if any(active) and all(x is not None for x in values):
                live = [_is_traced(x) for x in float_leaves(result)]
                self.samples[node].add(Sample(fn, values, skeleton, active, live))
            return result

        return spy


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)
