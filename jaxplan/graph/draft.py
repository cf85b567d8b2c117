"""A graph under construction: its ids, its open scopes, and the way from refs to templates."""

import operator
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.core.errors import GraphError
from jaxplan.core.narrowing import is_masked
from jaxplan.core.values import PyTree, data_mask, function_name, is_array, is_number
from jaxplan.graph.kernels import Kernel, as_kernel
from jaxplan.graph.literals import Literals
from jaxplan.graph.nodes import MAX_DEPTH, Body, Call, Index, Input, Marker, Node
from jaxplan.graph.ref import Outputs, Ref
from jaxplan.graph.results import LoopResult, Next
from jaxplan.graph.template import Leaf, Static, Template, Traced, Use
from jaxplan.graph.variables import functions_in

running_kernel: ContextVar[Kernel | None] = ContextVar("running_kernel", default=None)
"""A kernel may build a graph of its own, but not add to one that was begun outside it."""


@dataclass(eq=False)
class Scope:
    """The nodes of one body so far. `owner` is the id of the node that will hold the body."""

    draft: "Draft"
    owner: str | None
    nodes: list[Node] = field(default_factory=list)
    is_open: bool = True


def apply(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The kernel of a node whose function is itself a value, such as an Equinox module."""
    return fn(*args, **kwargs)


def identity(value: Any) -> Any:
    return value


def is_setting(leaf: Any) -> bool:
    """Integers and booleans passed to a kernel are settings, such as `axis=0`."""
    if isinstance(leaf, np.integer):  # JAX would wrap a larger one, where data is checked.
        return bool(-(2**31) <= leaf < 2**31) or leaf.itemsize <= 4
    return isinstance(leaf, int | np.bool_)


def _plain(tree: PyTree) -> PyTree:
    """`tree` with the outputs of inlined graphs as ordinary dicts."""
    return jax.tree.map(lambda x: _plain(dict(x)) if isinstance(x, Outputs) else x, tree)


class Draft:
    """What a `Graph` holds so far. The `like` of a ref is its structure, where that is known.

    A graph that a function captures is hashed by these attributes' names, so they must stay.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.inputs: dict[str, Input] = {}
        self.outputs: dict[str, Template] = {}
        self.scopes = [Scope(self, None)]
        self.ids: dict[str, None] = {}  # Ordered, so that a failed step can give its ids back.
        self.literals = Literals()
        self._suffixes: dict[str, int] = {}
        self._begun_in = running_kernel.get()

    def claim(self, id: str | None, stem: str) -> str:
        """Reserve `id`, or else the first free one of `stem`, `stem_1`, `stem_2`, ..."""
        if id is None:
            id, count = stem, self._suffixes.get(stem, 0)
            while id in self.ids:
                count += 1
                id = f"{stem}_{count}"
            self._suffixes[stem] = count
        elif not isinstance(id, str) or not id:
            raise GraphError(f"an id is a non-empty string, but got {id!r}.", "Pass id='name'.")
        elif id in self.ids:
            raise GraphError(f"the id {id!r} is already taken.", "Give each node its own id.", id)
        self.ids[id] = None
        return id

    @contextmanager
    def node(self, id: str | None, stem: str) -> Iterator[str]:
        """Claim an id for a node. If making the node fails, the graph is left as it was."""
        taken, nodes = len(self.ids), self.scopes[-1].nodes
        made = len(nodes)
        try:
            yield self.claim(id, stem)
        except BaseException:
            kept = [declared.id for declared in self.inputs.values()]
            self.ids = dict.fromkeys([*list(self.ids)[:taken], *kept])
            self._suffixes.clear()
            del nodes[made:]
            raise

    def add(self, node: Node, like: PyTree = None) -> Ref:
        self.scopes[-1].nodes.append(node)
        return Ref(self.scopes[-1], Use(node.id), like)

    def use(self, ref: Ref) -> Use:
        """What `ref` names, if it may be used here."""
        scope, node = ref._scope, ref._use.node
        if running_kernel.get() not in (None, self._begun_in):
            raise GraphError(
                f"a kernel computes with {ref!r}; pass it as an argument: g.call(kernel, ref).",
                "A kernel takes arrays. Only a body may use the refs around it.",
                node,
            )
        if scope.draft is not self:
            raise GraphError(
                f"{ref!r} belongs to graph {scope.draft.name!r}, not to {self.name!r}.",
                "Inline that graph with g.call(graph, **inputs).",
                node,
            )
        if not scope.is_open:
            raise GraphError(
                f"{ref!r} was made inside {scope.owner!r}, and is used outside that scope.",
                "Return it from the body (in a loop: in the carry, or as a record).",
                node,
            )
        return ref._use

    def template(
        self, tree: PyTree, owner: str | None, static: Callable[[Any], bool] | None = None
    ) -> Template:
        """A pytree of refs and literals as a template. Data is traced, unless `static` says no."""
        try:
            tree = _plain(tree)
        except (TypeError, ValueError) as error:
            raise GraphError(
                f"node {owner!r} got a value that is not a pytree: {error}",
                "Give each dict keys of one type, so that they can be sorted.",
                owner,
            ) from error

        def convert(leaf: Any, is_data: bool) -> Leaf:
            if isinstance(leaf, Ref):
                return self.use(leaf)
            if isinstance(leaf, Next):
                raise GraphError(
                    f"node {owner!r} got a jp.Next as a value, but only a loop's body returns one.",
                    "Return the parts as a tuple, and make the jp.Next last in the loop's body.",
                    owner,
                )
            if not is_data or (static and static(leaf)):
                return Static(leaf)
            return Traced(self.literals.own(leaf, owner))

        leaves, treedef = jax.tree.flatten(tree)
        return Template(treedef, tuple(map(convert, leaves, data_mask(tree))))

    def body(
        self,
        owner: str,
        build: Callable[..., Sequence[Any]],
        operands: Mapping[str, Any],
        label: str | None = None,
    ) -> Body:
        """Call `build` on refs shaped like each of `operands`, in a new scope."""
        self.check_depth(1, owner)
        scope = Scope(self, owner)

        def parameter(name: str, leaf: Any) -> Any:
            if not (isinstance(leaf, Ref) or is_array(leaf) or is_number(leaf)):
                return leaf
            like = leaf._like if isinstance(leaf, Ref) else None
            return Ref(scope, Use(self.claim(None, f"{owner}.{name}")), like)

        self.scopes.append(scope)
        try:
            given = [
                jax.tree.map(lambda leaf, name=name: parameter(name, leaf), _plain(tree))
                for name, tree in operands.items()
            ]
            params = tuple(self.template(tree, owner) for tree in given)
            results = tuple(self.template(tree, owner) for tree in build(*given))
        except TypeError as error:
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            if frame.f_globals["__name__"] != "jaxplan.graph.builder":
                raise
            raise GraphError(
                f"the function of node {owner!r} cannot be called: {error}.",
                "It takes one argument, or with over= two. Use other refs directly.",
                owner,
            ) from error
        finally:
            self.scopes.pop().is_open = False
        return Body(params, tuple(scope.nodes), results, label)

    def holds_host_input(self, template: Template) -> bool:
        hosts = {declared.id for declared in self.inputs.values() if declared.host}
        return any(use.node in hosts for use in template.uses())

    def check_depth(self, more: int, owner: str) -> None:
        if len(self.scopes) - 1 + more > MAX_DEPTH:
            raise GraphError(
                f"node {owner!r} nests bodies more than {MAX_DEPTH} deep.",
                "Flatten the nesting: use one loop for repetition, and one branch with many arms.",
                owner,
            )

    def call(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], id: str | None) -> Ref:
        kernel: Kernel | str
        if isinstance(fn, str):
            kernel = stem = fn
        elif isinstance(fn, Ref) or (callable(fn) and not _is_leaf(fn)):
            path = fn._use.path if isinstance(fn, Ref) else ()
            stem = str(path[-1].key) if path and path[-1].kind == "field" else "apply"
            stem = stem if isinstance(fn, Ref) else function_name(fn)
            kernel, args = Kernel(apply), (fn, *args)
        else:
            kernel = as_kernel(fn)
            stem = kernel.name
        with self.node(id, stem) as id:
            positional = self.template(tuple(args), id, is_setting)
            if (fn == "power" if isinstance(fn, str) else fn is jnp.power) and len(args) == 2:
                positional = _fix_exponent(positional)
            keywords = self.template(dict(kwargs), id, is_setting)
            if isinstance(kernel, Kernel):
                kernel = kernel.bound(functions_in((args, kwargs)))
            return self.add(Call(id=id, kernel=kernel, args=(positional, keywords)))

    def operate(self, fn: Callable[..., Any], operands: Sequence[Any]) -> Ref:
        """The node of one of Python's operators. Unlike in a call, its integers are traced."""
        for operand in operands:
            if isinstance(operand, Ref) and isinstance(operand._like, LoopResult):
                problem = f"{operand!r} is a loop's whole result, and has no arithmetic."
                raise GraphError(problem, "Take its .carry.", operand._use.node)
        with self.node(None, function_name(fn)) as id:
            positional = self.template(tuple(operands), id)
            if fn is operator.pow:
                positional = _fix_exponent(positional)
            return self.add(Call(id=id, kernel=Kernel(fn), args=(positional, Template.of({}))))

    def constant(self, value: Any, stem: str) -> Ref:
        """A ref for a pytree of refs and literals."""
        with self.node(None, stem) as id:
            args = (self.template((value,), id), Template.of({}))
            return self.add(Call(id=id, kernel=Kernel(identity), args=args))

    def index(self, operand: Ref, key: Any) -> Ref:
        with self.node(None, "slice") as id:
            index: list[Any] = []
            arrays: list[Any] = []
            for item in key if isinstance(key, tuple) else (key,):
                if isinstance(item, slice):
                    bounds = (item.start, item.stop, item.step)
                    index.append(slice(*(_bound(bound, id) for bound in bounds)))
                elif item is None or item is Ellipsis:
                    index.append(item)
                elif isinstance(item, int | np.integer):
                    index.append(int(item))
                else:
                    found = [item] if isinstance(item, Ref) else _index_arrays(item, id)
                    arrays += found
                    index += [Marker.OPERAND] * len(found)
            args = (self.template(operand, id), self.template(tuple(arrays), id))
            return self.add(Index(id=id, args=args, index=tuple(index)))


def _is_leaf(value: Any) -> bool:
    return jax.tree_util.all_leaves([value])


def _fix_exponent(operands: Template) -> Template:
    """A traced exponent makes `x ** 2.0` about 20 times slower, and `x ** 2` change type."""
    *base, exponent = operands.leaves
    if isinstance(exponent, Traced) and np.isscalar(exponent.value):
        return Template(operands.treedef, (*base, Static(exponent.value)))
    return operands


def _bound(bound: Any, node: str) -> int | None:
    if bound is not None and not isinstance(bound, int | np.integer):
        raise GraphError(
            f"the bounds of a slice are integers, but got {bound!r}.",
            "For a start that the graph computes, write g.call(lax.dynamic_slice_in_dim, ...).",
            node,
        )
    return None if bound is None else int(bound)


def _index_arrays(item: Any, node: str) -> list[np.ndarray]:
    """A literal index as integer arrays: a traced mask would leave the result's shape unknown."""
    array = np.asarray(item)
    if array.dtype.kind not in "biu" or is_masked(item):
        raise GraphError(
            f"cannot index with {item!r}.",
            "Use a string, integers, slices, None, ... or an array of integers or booleans.",
            node,
        )
    return list(np.nonzero(array)) if array.dtype == bool else [array]
