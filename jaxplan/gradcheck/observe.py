"""Running a graph on the reference executor, and watching what its kernels are given."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax

from jaxplan.core.errors import JaxplanError
from jaxplan.core.values import is_array, is_float, split
from jaxplan.gradcheck.samples import Compiled, Sample, Samples, Screen, Traits
from jaxplan.gradcheck.vectors import float_leaves
from jaxplan.graph.kernels import Kernel
from jaxplan.graph.nodes import Body, Branch, Call, Definition, Loop, Map, Node, Stream
from jaxplan.graph.semantics.operations import call_kernel
from jaxplan.graph.template import Template
from jaxplan.graph.walk import all_nodes, rewrite
from jaxplan.reference.executor import execute_definition

MAX_CALLS = 20_000
"""A run is watched for this many kernel calls and passes."""
FEW_CALLS = 100
"""If the whole program agrees with its differences, this many calls will do for a kernel with no
rule of its own."""

ToInputs = Callable[[list[Any]], Mapping[str, Any]]
"""Gives all of a program's inputs, from the arrays that are being differentiated by."""


class _SeenEnough(BaseException):
    """Ends a watched run. The executor would report an `Exception` as a kernel's failure."""


class Observer:
    """A copy of a graph whose kernels record their calls, and whose bodies count their runs."""

    def __init__(self, definition: Definition) -> None:
        self.samples: dict[str, Samples] = {}
        self.unwatched: list[str] = []
        """The kernels that have a rule, or were never reached, if `sample` stopped at its limit."""
        self._screens: dict[tuple[Any, ...], Screen | None] = {}
        self._compiled: dict[tuple[int, bool], Compiled] = {}
        self._body_counts: Counter[tuple[str, int]] = Counter()
        self._calls = 0
        self._met: set[str] = set()
        self._awaited: dict[str, float] = {}  # How many more times each node is to be seen.
        nodes = list(all_nodes(definition.body.nodes))
        loops = (node for node in nodes if isinstance(node, Loop | Map | Stream))
        self._repeated = {node.id for node in all_nodes(loops)}
        implicit = (n for n in nodes if isinstance(n, Loop) and n.gradient == "implicit")
        self._implicit = {node.id for node in all_nodes(implicit)}
        self._kernels = {node.id for node in nodes if isinstance(node, Call)}
        self._source = replace(definition, body=rewrite(definition.body, self._watched))

    def sample(self, bind: ToInputs, point: list[Any], only: Collection[str] | None = None) -> None:
        """Fill `samples`: from the whole run, or until enough is seen of the kernels in `only`.

        That is every call of one with a rule of its own, and a few calls of any other.
        Linearising shows which values carry a derivative, in either mode.
        """
        ids = self._kernels if only is None else self._kernels.intersection(only)
        calls = math.inf if only is None else FEW_CALLS
        jax.linearize(lambda point: self._watch(bind(point), ids, calls), point)
        self.samples = {id: seen for id, seen in self.samples.items() if id in ids}
        if self._calls > MAX_CALLS:
            self.unwatched = sorted(self._awaited.keys() - (self._met - self.with_rules))

    @property
    def with_rules(self) -> set[str]:
        """The kernels that were seen to have a rule which should agree with their differences."""
        return {key[0] for key, screen in self._screens.items() if screen}

    def body_counts(
        self, inputs: Mapping[str, Any], ids: Collection[str]
    ) -> Counter[tuple[str, int]]:
        """How often each body runs, in these branches and loops with an `until`."""
        self._watch(inputs, ids, math.inf)
        return self._body_counts

    def _watch(self, inputs: Mapping[str, Any], ids: Collection[str], times: float) -> None:
        """Run until each of `ids` has been seen so many `times`, or once if it cannot repeat."""
        self._body_counts, self._calls = Counter(), 0
        self._awaited = {id: times if id in self._repeated else 1 for id in ids}
        with suppress(_SeenEnough, JaxplanError):  # What was seen until then still counts.
            execute_definition(self._source, inputs)

    def _count_call(self, id: str) -> None:
        self._calls += 1
        if self._calls > MAX_CALLS or not self._awaited:
            raise _SeenEnough
        self._met.add(id)
        if remaining := self._awaited.pop(id, 1) - 1:
            self._awaited[id] = remaining

    def _keep(self, node: str, sample: Sample) -> None:
        key = (node, *sample.active, *sample.live)
        if key not in self._screens:
            must_match = Traits.of(sample).must_match(node in self._implicit)
            self._screens[key] = Screen(sample) if must_match else None
        screen = self._screens[key]
        if screen and node in self._awaited:
            self._awaited[node] = math.inf
        mismatches = screen.mismatches(sample) if screen else ()
        self.samples.setdefault(node, Samples()).add(sample, mismatches)

    def _watched(self, node: Node) -> Node:
        match node:
            case Call(kernel=Kernel() as kernel):
                return replace(node, kernel=Kernel(self._recording(node.id, kernel), kernel.name))
            case Loop(gradient="implicit"):
                # Its derivative does not depend on its passes, and is not needed here.
                return replace(node, gradient="passes")
            case Loop(has_until=True) | Branch():
                bodies = (self._counted(node.id, *numbered) for numbered in enumerate(node.bodies))
                return replace(node, bodies=tuple(bodies))
        return node

    def _counted(self, owner: str, number: int, body: Body) -> Body:
        def count() -> None:
            self._count_call(owner)
            self._body_counts[owner, number] += 1

        no_args = (Template.of(()), Template.of({}))
        counter = Call(id=f"{owner}\0{number}", kernel=Kernel(count), args=no_args)
        return replace(body, nodes=(counter, *body.nodes))

    def _recording(self, node: str, kernel: Kernel) -> Callable[..., Any]:
        fn = self._compiled.setdefault(
            (id(kernel.fn), kernel.differentiable),
            eqx.filter_jit(lambda data, skeleton: call_kernel(node, kernel, *skeleton.fill(data))),
        )

        def record(*args: Any, **kwargs: Any) -> Any:
            self._count_call(node)
            arguments = (args, kwargs)
            arrays, skeleton = split(
                arguments, [is_array(leaf) for leaf in jax.tree.leaves(arguments)]
            )
            result = fn(arrays, skeleton)
            active = [_is_traced(x) and is_float(x) for x in arrays]
            values = [x.to_concrete_value() if _is_traced(x) else x for x in arrays]
            if any(active) and all(x is not None for x in values):
                live = [_is_traced(x) for x in float_leaves(result)]
                with jax.core.eval_context():  # Outside the derivatives that are being taken.
                    self._keep(node, Sample(fn, values, skeleton, active, live))
            return result

        return record


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)
