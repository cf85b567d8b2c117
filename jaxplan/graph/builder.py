"""`Graph`: the methods that an experiment is written with."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

import jax

from jaxplan.core.errors import GraphError, suggest
from jaxplan.core.narrowing import as_declared
from jaxplan.graph import checks, nodes
from jaxplan.graph.codec import bodies as codec
from jaxplan.graph.draft import Draft, is_setting
from jaxplan.graph.inline import inline
from jaxplan.graph.nodes import BodyFunction, Marker
from jaxplan.graph.ref import Ref
from jaxplan.graph.results import LoopResult, Next, StreamResult
from jaxplan.graph.stages import Evolving, check_stages, stage_body, stage_kind
from jaxplan.graph.template import Use
from jaxplan.graph.walk import rewrite


class Graph:
    """An experiment, written as nodes. Pass it to `jaxplan.compile`.

    Every method takes a pytree of refs and literals wherever it takes a value. A body is a Python
    function over refs, called once, while building.
    """

    def __init__(self, name: str = "graph") -> None:
        if not isinstance(name, str) or not name:
            raise GraphError(f"a graph's name is a string, but got {name!r}.", "Pass a name.")
        self._draft = Draft(name)

    @property
    def name(self) -> str:
        return self._draft.name

    def __repr__(self) -> str:
        draft = self._draft
        return f"Graph({draft.name!r}, inputs={list(draft.inputs)}, outputs={list(draft.outputs)})"

    def input(
        self,
        name: str,
        shape: Sequence[int | str] | None = None,
        dtype: Any = None,
        default: Any = Marker.REQUIRED,
        host: bool = False,
        *,
        id: str | None = None,
    ) -> Ref:
        """Declare an input.

        Args:
            shape: each dim is a size or a name; equal names must agree. None takes any pytree.
            dtype: values are converted to it, unless that would change their kind for the worse.
                `float` is the precision in use, and "float64" needs 64 bits to be enabled.
            host: the value stays on the host, to be streamed.
        """
        draft = self._draft
        if not isinstance(name, str) or not name:
            raise GraphError(f"an input's name is a string, but got {name!r}.", "Pass a name.")
        if name == "seed":
            raise GraphError(
                "the input name 'seed' is reserved.",
                "Every program takes seed=... already; draw from it with g.key().",
                name,
            )
        if name in draft.inputs:
            raise GraphError(f"input {name!r} is declared twice.", "Reuse the first ref.", name)
        dims = checks.dims(shape, name)
        dtype = None if checks.dtype(dtype, name) is None else as_declared(dtype)
        if any(isinstance(leaf, Ref) for leaf in jax.tree.leaves(default)):
            raise GraphError(f"the default of input {name!r} is a ref.", "Give a value.", name)
        if not host:
            default = jax.tree.map(lambda leaf: draft.literals.own(leaf, name), default)
        id = draft.claim(id, name)
        draft.inputs[name] = nodes.Input(id, name, dims, dtype, default, host)
        return Ref(draft.scopes[0], Use(id))

    def call(self, kernel: Any, /, *args: Any, id: str | None = None, **kwargs: Any) -> Any:
        """Call a JAX function or a registered name, or inline a `Graph`.

        Literal floats and arrays are traced; other literals are static. An inlined graph takes
        its inputs as keywords, and gives its outputs by name.
        """
        if not isinstance(kernel, Graph):
            return self._draft.call(kernel, args, kwargs, id)
        if args or kernel is self:
            problem = "was given positional arguments" if args else "cannot call itself"
            raise GraphError(
                f"graph {kernel.name!r} {problem}.",
                "Call another graph, with its inputs as keywords.",
                id or kernel.name,
            )
        return inline(self._draft, definition(kernel), kwargs, id)

    def loop(
        self,
        body: BodyFunction,
        init: Any,
        max_iterations: int | None = None,
        over: Any = None,
        gradient: Literal["passes", "implicit"] = "passes",
        on_cap: Literal["raise", "warn", "ignore", "nan"] | None = None,
        record_every: int = 1,
        save_every: int | None = None,
        *,
        id: str | None = None,
    ) -> Ref:
        """Repeat `body(carry)`, or `body(carry, row)` for each row of `over`.

        The body returns the new carry, or `Next(carry, until=, record=)`. The result has `carry`,
        `iterations`, `status`, `history` and `history_mask`.

        A loop whose `until` never fires raises `LoopError`, unless an output or an effect depends
        on its `status`, or `on_cap` says what to do instead.
        """
        draft = self._draft
        with draft.node(id, checks.stem(body, "loop")) as id:
            checks.choice(gradient, ("passes", "implicit"), "gradient", id)
            if on_cap is not None:
                checks.choice(on_cap, ("raise", "warn", "ignore", "nan"), "on_cap", id)

            def build(carry: Any, row: Any) -> tuple[Any, ...]:
                result = body(carry) if over is None else body(carry, row)
                result = result if isinstance(result, Next) else Next(result)
                verdict = () if result.status is None else (result.status,)
                return result.carry, result.until, result.record, *verdict

            node = nodes.Loop(
                id=id,
                max_iterations=checks.optional_count(max_iterations, 0, "max_iterations", id),
                gradient=gradient,
                on_cap=on_cap,
                record_every=checks.count(record_every, 1, "record_every", id),
                save_every=checks.optional_count(save_every, 1, "save_every", id),
                args=(draft.template(init, id), draft.template(over, id)),
                bodies=(draft.body(id, build, {"carry": init, "row": over}),),
            )
            checks.loop(node)
            record = node.body.results[2].tree()
            return draft.add(node, LoopResult(_like(init), None, None, record, None))

    @contextmanager
    def tentative(self) -> Iterator[None]:
        """A context for a computation whose result is thrown away if it is not finite.

        Each loop that is made in it gets `on_cap="nan"`, unless it has `"ignore"`. So a solver
        that rejects a point at which an inner solve is unfinished neither raises nor is marked.
        """

        def excused(node: nodes.Node) -> nodes.Node:
            is_excused = isinstance(node, nodes.Loop) and node.on_cap != "ignore"
            return replace(node, on_cap="nan") if is_excused else node  # type: ignore[call-arg]

        made = self._draft.scopes[-1].nodes
        start = len(made)
        yield
        made[start:] = rewrite(nodes.Body((), tuple(made[start:]), ()), excused).nodes

    def branch(
        self,
        selector: Any,
        arms: Mapping[str, BodyFunction],
        operand: Any = None,
        *,
        id: str | None = None,
    ) -> Ref:
        """Run one of `arms` on `operand`.

        The selector is a position among the arms ("default" not counted), a bool ("true",
        "false") or a label. No match goes to "default", or else raises `BranchError`.
        """
        draft = self._draft
        with draft.node(id, "branch") as id:
            if not isinstance(arms, Mapping) or not arms:
                raise GraphError(
                    f"branch {id!r} needs a dict of arms, but got {arms!r}.",
                    'Pass {"label": function, ...}.',
                    id,
                )
            args = (draft.template(selector, id), draft.template(operand, id))
            bodies = tuple(self._arm(id, label, arm, operand) for label, arm in arms.items())
            like = bodies[0].results[0].tree()
            return draft.add(nodes.Branch(id=id, args=args, bodies=bodies), like)

    def map(self, body: BodyFunction, xs: Any, *, id: str | None = None) -> Ref:
        """`body` on each row of `xs`, with the results stacked."""
        draft = self._draft
        with draft.node(id, checks.stem(body, "map")) as id:
            args = (draft.template(xs, id),)
            inner = draft.body(id, lambda row: (body(row),), {"row": xs})
            return draft.add(nodes.Map(id=id, args=args, bodies=(inner,)), inner.results[0].tree())

    def value_and_grad(
        self, fn: BodyFunction, x: Any, has_aux: bool = False, *, id: str | None = None
    ) -> Ref:
        """`(value, gradient)` of the subgraph that `fn` builds, or `((value, aux), gradient)`.

        Leaves of `x` that are not floating-point get None as their gradient.
        """
        like = ((None, None) if has_aux else None, _like(x))
        return self._derivative(fn, x, "value_and_grad", has_aux, id, "value_and_grad", like)

    def jacobian(
        self,
        fn: BodyFunction,
        x: Any,
        mode: Literal["forward", "reverse"] = "forward",
        has_aux: bool = False,
        *,
        id: str | None = None,
    ) -> Ref:
        """The Jacobian of the subgraph that `fn` builds, or `(jacobian, aux)`."""
        checks.choice(mode, ("forward", "reverse"), "mode", id or "jacobian")
        like = (None, None) if has_aux else None
        return self._derivative(fn, x, mode, has_aux, id, "jacobian", like)

    def stream(
        self,
        source: Any,
        stages: Sequence[Any],
        chunk_size: int,
        save_every: int | None = None,
        *,
        id: str | None = None,
    ) -> Ref:
        """Pass the rows of `source` through `stages`, `chunk_size` at a time.

        A stage is a function of a chunk, a `FixedState`, an `Evolving` or a `Barrier`. The result
        has `output` and `states`. A host stream is saved after every `save_every` chunks.
        """
        draft = self._draft
        with draft.node(id, "stream") as id:
            check_stages(stages, id)
            inits = [stage.init if isinstance(stage, Evolving) else None for stage in stages]
            args = tuple(draft.template(value, id) for value in (source, *inits))
            node = nodes.Stream(
                id=id,
                kinds=tuple(map(stage_kind, stages)),
                chunk_size=checks.count(chunk_size, 1, "chunk_size", id),
                save_every=checks.optional_count(save_every, 1, "save_every", id),
                host=draft.holds_host_input(args[0]),
                args=args,
                bodies=tuple(stage_body(draft, id, stage) for stage in stages),
            )
            return draft.add(node, StreamResult(None, node.evolving(list(map(_like, inits)))))

    def step(
        self,
        fn: Callable[..., Any],
        /,
        *args: Any,
        handoffs: Mapping[str, BodyFunction] | None = None,
        max_turns: int | None = None,
        id: str | None = None,
    ) -> Ref:
        """Run a generator in the shell, on NumPy values. It yields requests, such as `Effect`.

        Its value is what it returns. If that is `Goto(label, value)`, it is the result of the
        subgraph `handoffs[label]` on that value.
        """
        draft = self._draft
        with draft.node(id, checks.stem(fn, "step")) as id:
            if not isinstance(handoffs, Mapping | None):
                raise GraphError(
                    f"step {id!r} needs a dict of handoffs, but got {handoffs!r}.",
                    'Pass {"label": function, ...}.',
                    id,
                )
            value = Ref(draft.scopes[-1], Use(id))  # Stands for a value of unknown structure.
            node = nodes.Step(
                id=id,
                fn=fn,
                max_turns=checks.optional_count(max_turns, 1, "max_turns", id),
                args=(draft.template(args, id, is_setting),),
                bodies=tuple(self._arm(id, *arm, value) for arm in (handoffs or {}).items()),
            )
            return draft.add(node)

    def remote(
        self,
        fn: BodyFunction,
        /,
        *args: Any,
        worker: str | None = None,
        tag: str | None = None,
        id: str | None = None,
    ) -> Ref:
        """Run the subgraph that `fn` builds on a Ray node labelled `worker=W` or `TAG=true`."""
        draft = self._draft
        with draft.node(id, checks.stem(fn, "remote")) as id:
            targets = [target for target in (worker, tag) if target is not None]
            if len(targets) != 1 or not isinstance(targets[0], str) or not targets[0]:
                raise GraphError(
                    f"node {id!r} needs one target, but got worker={worker!r} and tag={tag!r}.",
                    'Pass either worker="name" or tag="name".',
                    id,
                )
            given = (draft.template(args, id),)
            body = draft.body(id, lambda args: (fn(*args),), {"arg": args})
            node = nodes.Remote(id=id, worker=worker, tag=tag, args=given, bodies=(body,))
            return draft.add(node, body.results[0].tree())

    def key(self, *, id: str | None = None) -> Ref:
        """A PRNG key from the seed, this node's id, and the enclosing passes, rows and calls."""
        draft = self._draft
        with draft.node(id, "key") as id:
            return draft.add(nodes.Key(id=id, args=(draft.template(None, id),)))

    def output(self, /, **named: Any) -> None:
        """Name values that calling the program returns."""
        draft = self._draft
        if (owner := draft.scopes[-1].owner) is not None:
            raise GraphError(
                f"g.output is called inside {owner!r}.",
                "Return the value from the body, and name it outside.",
                owner,
            )
        for name in named.keys() & draft.outputs.keys():
            raise GraphError(f"output {name!r} is named twice.", "Choose another name.", name)
        draft.outputs |= {name: draft.template(value, name) for name, value in named.items()}

    def ref(self, id: str) -> Ref:
        """The ref of an input, or of a node outside every body: to build on a loaded graph."""
        scope = self._draft.scopes[0]
        known = [each.id for each in self._draft.inputs.values()] + [n.id for n in scope.nodes]
        if id not in known:
            message = f"graph {self.name!r} has no input or top-level node {id!r}."
            raise GraphError(message, suggest(id, known, "ids"), str(id))
        return Ref(scope, Use(id))

    def to_json(self) -> str:
        """The graph as text. Its functions and classes must be importable, or registered names."""
        return codec.to_json(definition(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Graph":
        """The graph that `text` holds. This imports the modules that the text names."""
        graph = cls()
        graph._draft = codec.from_json(text)
        return graph

    def _arm(self, owner: str, label: Any, arm: BodyFunction, operand: Any) -> nodes.Body:
        if not isinstance(label, str) or not callable(arm):
            raise GraphError(
                f"node {owner!r} needs a string label and a function, but got {label!r}: {arm!r}.",
                'Write labels as strings ("true", not True), and each arm as a function.',
                owner,
            )
        return self._draft.body(owner, lambda value: (arm(value),), {"operand": operand}, label)

    def _derivative(
        self,
        fn: BodyFunction,
        x: Any,
        mode: Any,
        has_aux: bool,
        id: str | None,
        stem: str,
        like: Any,
    ) -> Ref:
        draft = self._draft
        checks.stem(fn, stem)
        with draft.node(id, stem) as id:
            args = (draft.template(x, id),)
            body = draft.body(id, lambda x: (fn(x),), {"x": x})
            node = nodes.Grad(id=id, args=args, bodies=(body,), mode=mode, has_aux=bool(has_aux))
            return draft.add(node, like)


def definition(graph: Graph) -> nodes.Definition:
    """A snapshot of `graph`. Building more on the graph does not change it."""
    if not isinstance(graph, Graph):
        raise GraphError(
            f"expected a Graph, but got a {type(graph).__name__}.", "Pass the jp.Graph itself."
        )
    draft = graph._draft
    body = nodes.Body((), tuple(draft.scopes[0].nodes), tuple(draft.outputs.values()))
    return nodes.Definition(draft.name, tuple(draft.inputs.values()), body, tuple(draft.outputs))


def _like(value: Any) -> Any:
    return value._like if isinstance(value, Ref) else value
