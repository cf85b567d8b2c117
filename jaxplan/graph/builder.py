"""`Graph`: the methods that an experiment is written with."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

import jax

from jaxplan.core.errors import GraphError, suggest
from jaxplan.core.values import PyTree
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

    Methods give refs, which stand for values that exist only when the graph runs. Wherever one
    takes a value, it takes a pytree of refs and literals. A *body* is a Python function over refs.
    It is called once, while building, and may use the refs around it. Bodies nest up to 32 deep.

    Each method that makes a node takes `id=`. The default is the function's name, then `name_1`,
    and so on. Ids appear in plans and errors, and determine PRNG keys. A method that is misused
    raises `GraphError`.

    Args:
        name: names the graph in errors, and is the default id of a call that inlines it.

    Example:
        >>> g = jp.Graph("norm")
        >>> x = g.input("x", shape=("n",))
        >>> g.output(norm=g.call(jnp.sum, x**2) ** 0.5)
        >>> float(jp.compile(g)(x=[3.0, 4.0])["norm"])
        5.0
    """

    def __init__(self, name: str = "graph") -> None:
        if not isinstance(name, str) or not name:
            raise GraphError(f"a graph's name is a string, but got {name!r}.", "Pass a name.")
        self._draft = Draft(name)

    @property
    def name(self) -> str:
        """The name that the graph was made with."""
        return self._draft.name

    def __repr__(self) -> str:
        draft = self._draft
        return f"Graph({draft.name!r}, inputs={list(draft.inputs)}, outputs={list(draft.outputs)})"

    def input(
        self,
        name: str,
        shape: Sequence[int | str] | None = None,
        dtype: Any = None,
        default: PyTree = Marker.REQUIRED,
        host: bool = False,
        *,
        id: str | None = None,
    ) -> Ref:
        """Declare an input, and give its ref.

        Args:
            name: the keyword that a program takes it by. `"seed"` is reserved.
            shape: each dim is a size or a name; equal names must agree. None takes any pytree.
            dtype: values are converted to it, unless that would lose data, as from float to int.
                `float` is the precision in use, and `"float64"` needs 64 bits to be enabled.
            default: its value when none is given. Without one, the input is required.
            host: whether the value stays on the host, to be the source of a `stream`.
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
        dtype = checks.dtype(dtype, name)
        if any(isinstance(leaf, Ref) for leaf in jax.tree.leaves(default)):
            raise GraphError(f"the default of input {name!r} is a ref.", "Give a value.", name)
        if not host:
            default = jax.tree.map(lambda leaf: draft.literals.own(leaf, name), default)
        id = draft.claim(id, name)
        draft.inputs[name] = nodes.Input(id, name, dims, dtype, default, host)
        return Ref(draft.scopes[0], Use(id))

    def call(self, kernel: Any, /, *args: Any, id: str | None = None, **kwargs: Any) -> Any:
        """Call a kernel, which is a function over arrays, or inline another graph.

        Args:
            kernel: a JAX function, an Equinox module, a function marked by `jaxplan.kernel`, a
                name in the `KernelRegistry`, or a `Graph`. A JAX function's variables are bound
                now, so a later assignment to one does not change the node.
            *args: refs and literals. Literal floats and arrays are traced. Others, such as the
                integer in `axis=0`, are static.
            **kwargs: the same, by keyword. An inlined graph takes its inputs only in this way.

        Returns:
            The ref of the result. For a graph, the refs of its outputs, by key or by attribute.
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
        init: PyTree,
        max_iterations: int | None = None,
        over: PyTree = None,
        gradient: Literal["passes", "implicit"] = "passes",
        on_cap: Literal["raise", "warn", "ignore", "nan"] | None = None,
        record_every: int = 1,
        save_every: int | None = None,
        *,
        id: str | None = None,
    ) -> Ref:
        """Repeat a body. A loop needs a cap, rows to go over, or an `until`.

        In each pass the body runs, the carry is updated, and then `until` is read. A loop whose
        `until` never fires, because of its cap or a NaN, is *unfinished*.

        Args:
            body: `body(carry)`, or with `over`, `body(carry, row)`. It returns the new carry, or
                a `Next`. The carry must keep its structure, shapes and dtypes.
            init: the first carry.
            max_iterations: the cap on passes, a Python integer below 2**31.
            over: a pytree of arrays. Each pass takes one row, and the loop ends with the rows.
            gradient: `"passes"` differentiates the passes taken, and `"implicit"` the fixed point.
            on_cap: what an unfinished loop does. `"raise"` raises `LoopError` when it runs, and so
                does None unless an output or an effect depends on its `status`. `"warn"` gives a
                `LoopWarning`, `"nan"` gives NaN, and `"ignore"` is for a cap that is a budget.
            record_every: with k, passes 0, k, 2k, ... are recorded.
            save_every: the passes between checkpoints, when the run has a store.

        Returns:
            A ref with the fields `carry`, `iterations`, `status` (a `Status`), `history` (the
            records, padded with zeros) and `history_mask` (which of those rows are real).

        Example:
            >>> g = jp.Graph()
            >>> loop = g.loop(lambda x: jp.Next(x * x, until=x * x >= 100), 2.0, max_iterations=8)
            >>> g.output(x=loop.carry, passes=loop.iterations)
            >>> result = jp.compile(g)()
            >>> float(result["x"]), int(result["passes"])
            (256.0, 3)
        """
        draft = self._draft
        with draft.node(id, checks.stem(body, "loop")) as id:
            checks.choice(gradient, ("passes", "implicit"), "gradient", id)
            if on_cap is not None:
                checks.choice(on_cap, ("raise", "warn", "ignore", "nan"), "on_cap", id)

            def build(carry: PyTree, row: Any) -> tuple[Any, ...]:
                result = body(carry) if over is None else body(carry, row)
                result = result if isinstance(result, Next) else Next(result)
                status = () if result.status is None else (result.status,)
                return result.carry, result.until, result.record, *status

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
        """A context in which unfinished loops give NaN. It makes no node.

        Each loop that is made in it gets `on_cap="nan"`, unless it has `"ignore"`. That is for an
        outer solver or sampler that rejects a point whose value is not finite: an inner solve that
        is unfinished there neither raises nor changes the trial's rank.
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
        operand: PyTree = None,
        *,
        id: str | None = None,
    ) -> Ref:
        """Run one of several bodies, and give the ref of its result.

        Args:
            selector: a position among the arms (`"default"` not counted), a bool (for the arms
                `"true"` and `"false"`) or a label. With no match the arm `"default"` runs, or else
                running raises `BranchError`.
            arms: each label's body, `arm(operand)`. Results agree in structure, shape and dtype.
            operand: the value that the chosen arm gets.

        Example:
            >>> g = jp.Graph()
            >>> x = g.input("x")
            >>> g.output(y=g.branch(x < 0, {"true": lambda v: -v, "false": lambda v: v}, x))
            >>> float(jp.compile(g)(x=-2.0)["y"])
            2.0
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

    def map(self, body: BodyFunction, xs: PyTree, *, id: str | None = None) -> Ref:
        """Apply a body to each row, and give the ref of the results, stacked.

        Args:
            body: `body(row)`. If it is pure, the rows run together, as the lanes of one batch.
            xs: a pytree of arrays that have the same number of rows.
        """
        draft = self._draft
        with draft.node(id, checks.stem(body, "map")) as id:
            args = (draft.template(xs, id),)
            inner = draft.body(id, lambda row: (body(row),), {"row": xs})
            return draft.add(nodes.Map(id=id, args=args, bodies=(inner,)), inner.results[0].tree())

    def value_and_grad(
        self, fn: BodyFunction, x: PyTree, has_aux: bool = False, *, id: str | None = None
    ) -> Ref:
        """The value and the gradient of a subgraph.

        Args:
            fn: a pure body, `fn(x)`, that gives a real scalar.
            x: where to differentiate. Leaves that are not floating-point get None as gradient.
            has_aux: whether `fn` gives `(value, aux)`, of which `aux` is not differentiated.

        Returns:
            The ref of `(value, gradient)`, or of `((value, aux), gradient)`. It can be unpacked.

        Example:
            >>> g = jp.Graph()
            >>> value, slope = g.value_and_grad(lambda x: x**3, g.input("x"))
            >>> g.output(slope=slope)
            >>> float(jp.compile(g)(x=2.0)["slope"])
            12.0
        """
        return self._derivative(fn, x, "value_and_grad", has_aux, id)

    def jacobian(
        self,
        fn: BodyFunction,
        x: PyTree,
        mode: Literal["forward", "reverse"] = "forward",
        has_aux: bool = False,
        *,
        id: str | None = None,
    ) -> Ref:
        """The Jacobian of a subgraph.

        Args:
            fn: a pure body, `fn(x)`.
            x: where to differentiate. Leaves that are not floating-point get None.
            mode: `"forward"` as in `jax.jacfwd`, or `"reverse"` as in `jax.jacrev`.
            has_aux: whether `fn` gives `(value, aux)`, of which `aux` is not differentiated.

        Returns:
            The ref of the Jacobian, or of `(jacobian, aux)`.
        """
        checks.choice(mode, ("forward", "reverse"), "mode", id or "jacobian")
        return self._derivative(fn, x, mode, has_aux, id)

    def stream(
        self,
        source: PyTree,
        stages: Sequence[Any],
        chunk_size: int,
        save_every: int | None = None,
        *,
        id: str | None = None,
    ) -> Ref:
        """Pass rows through a series of kernels, a chunk at a time.

        Args:
            source: a pytree of arrays, or an input with `host=True`, which may exceed memory.
            stages: each is a function of a chunk, a `FixedState`, an `Evolving` or a `Barrier`.
            chunk_size: the rows in a chunk. The last may have fewer.
            save_every: the chunks of a host input between checkpoints, when the run has a store.

        Returns:
            A ref with the fields `output` (the last stage's rows, joined) and `states` (a list of
            the final state of each `Evolving` stage).

        Example:
            >>> g = jp.Graph()
            >>> total = jp.Evolving(lambda so_far, chunk: (so_far + chunk.sum(), None), 0.0)
            >>> g.output(total=g.stream(g.input("x"), [jnp.square, total], 2).states[0])
            >>> float(jp.compile(g)(x=np.arange(4.0))["total"])
            14.0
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
        """Run a Python generator whose effects are recorded, and give the ref of what it returns.

        A resumed run starts the generator again and gives it the recorded results, so it must ask
        for the same things each time.

        Args:
            fn: the generator. It yields an `Effect`, a `Spawn`, a `Suspend` or a list of those.
            *args: refs and literals, which it gets as NumPy values.
            handoffs: bodies by label. If `fn` returns `Goto(label, value)`, the step's value is
                the result of that body on `value`.
            max_turns: a step that yields more often than this fails with `ExecutionError`.

        Example:
            >>> def measure(x):
            ...     reading = yield jp.Effect(np.negative, x)
            ...     return reading + 1
            >>> g = jp.Graph()
            >>> g.output(y=g.step(measure, g.input("x")))
            >>> float(jp.compile(g)(x=3.0)["y"])
            -2.0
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
        """Run a subgraph on a machine of a Ray cluster, and give the ref of its result.

        Args:
            fn: a body, `fn(*args)`.
            *args: refs and literals.
            worker: run it on the Ray node that has the label `worker=<this>`.
            tag: or else, on one that has the label `<this>=true`. Give one of the two.
        """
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
        """The ref of a PRNG key.

        It depends only on the program's `seed`, this node's id, and the enclosing passes, rows and
        inlined calls. Give it an `id` to keep its draws while you edit the graph around it.
        """
        draft = self._draft
        with draft.node(id, "key") as id:
            return draft.add(nodes.Key(id=id, args=(draft.template(None, id),)))

    def output(self, /, **named: PyTree) -> None:
        """Name entries of the dict that running the graph returns.

        Args:
            **named: pytrees of refs and literals. Each name is given once, outside every body.
        """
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
        """The ref of an input, or of a node outside every body: to build on a loaded graph.

        Raises:
            GraphError: if there is no such input or node with this `id`.
        """
        scope = self._draft.scopes[0]
        known = [each.id for each in self._draft.inputs.values()] + [n.id for n in scope.nodes]
        if id not in known:
            message = f"graph {self.name!r} has no input or top-level node {id!r}."
            raise GraphError(message, suggest(id, known, "ids"), str(id))
        return Ref(scope, Use(id))

    def to_json(self) -> str:
        """The graph as text, with exact numbers and without pickle. `Graph.from_json` reads it.

        Raises:
            GraphError: if a node holds a kernel or a class that cannot be imported by name, such
                as a lambda, or a value that nests more than 48 deep. Bodies may be lambdas.
        """
        return codec.to_json(definition(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Graph":
        """The graph that `to_json` wrote as `text`.

        This imports the modules that the text names, so trust it only as far as a script.

        Raises:
            GraphError: if the text is malformed. It names the place, such as `graph.nodes[3]`.
        """
        graph = cls()
        graph._draft = codec.from_json(text)
        return graph

    def _arm(self, owner: str, label: Any, arm: BodyFunction, operand: PyTree) -> nodes.Body:
        if not isinstance(label, str) or not callable(arm):
            raise GraphError(
                f"node {owner!r} needs a string label and a function, but got {label!r}: {arm!r}.",
                'Write labels as strings ("true", not True), and each arm as a function.',
                owner,
            )
        return self._draft.body(owner, lambda value: (arm(value),), {"operand": operand}, label)

    def _derivative(
        self, fn: BodyFunction, x: PyTree, mode: Any, has_aux: bool, id: str | None
    ) -> Ref:
        draft, pair = self._draft, (None, None) if has_aux else None
        stem, like = (mode, (pair, _like(x))) if mode == "value_and_grad" else ("jacobian", pair)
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


def _like(value: Any) -> PyTree:
    return value._like if isinstance(value, Ref) else value
