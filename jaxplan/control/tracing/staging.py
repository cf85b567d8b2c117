"""Flat functions held as jaxprs, and what JAX's transformations would do to them.

Throughout, a mask says which of a function's inputs or outputs take part, and a tangent or
cotangent of `None` is a symbolic zero. Keeping zeros symbolic is a matter of correctness: a real
zero times an infinite derivative is NaN.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.typing import ArrayLike

from jaxplan.core.host import is_key
from jaxplan.core.jaxprs import has_users_rule, needed_for
from jaxplan.core.values import is_inexact

T = TypeVar("T")
Mask = tuple[bool, ...]
Arrays = Sequence[Any]
"""A flat list of arrays, or of what stands for them: types, places, or None for a zero."""
Flat = Callable[..., Arrays]
"""A function of arrays that gives a flat list of them."""
LaneIndex = ArrayLike | tuple[ArrayLike, ...]
"""Lanes, or lanes and a row in each."""


def select(items: Iterable[T], mask: Iterable[bool]) -> list[T]:
    """The items that are in the mask."""
    return [item for item, chosen in zip(items, mask, strict=True) if chosen]


def scatter(chosen: Iterable[Any], mask: Mask, others: Arrays | None = None) -> list[Any]:
    """The inverse of `select`. The other places come from `others`, or are None."""
    rest = iter(chosen)
    others = [None] * len(mask) if others is None else others
    return [next(rest) if m else other for m, other in zip(mask, others, strict=True)]


def present(items: Iterable[Any]) -> Mask:
    """The mask of the items that are not None."""
    return tuple(item is not None for item in items)


def either(*masks: Iterable[bool]) -> Mask:
    return tuple(map(any, zip(*masks, strict=True)))


def both(*masks: Iterable[bool]) -> Mask:
    return tuple(map(all, zip(*masks, strict=True)))


def type_of(value: Any, shape: Sequence[int] | None = None) -> jax.ShapeDtypeStruct:
    """The strong type of an array or of a type, perhaps with another shape."""
    return jax.ShapeDtypeStruct(value.shape if shape is None else tuple(shape), value.dtype)


def aval_of(value: Any) -> jax.core.ShapedArray:
    return jax.core.ShapedArray(tuple(value.shape), value.dtype)


def zeros(like: Any, *leading: int) -> jax.Array:
    return jnp.zeros((*leading, *like.shape), like.dtype)


def key_words(x: jax.Array) -> Any:
    """An array of plain numbers: `x`, or the data of its keys."""
    return jax.random.key_data(x) if is_key(x) else x


def with_keys(x: jax.Array, like: Any) -> Any:
    """The inverse of `key_words`."""
    if not jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
        return x
    return jax.random.wrap_key_data(x, impl=jax.random.key_impl(jnp.zeros((), like.dtype)))


def or_zeros(items: Arrays, likes: Arrays) -> list[Any]:
    return [zeros(like) if x is None else x for x, like in zip(items, likes, strict=True)]


def memoised(method: Callable[..., T]) -> Callable[..., T]:
    """Cache a method on its instance. Without this, nested constructs retrace exponentially."""

    @functools.wraps(method)
    def cached(self: Any, *args: jax.Array) -> T:
        memo = self.__dict__.setdefault("_memo", {})
        if (method, args) not in memo:
            memo[method, args] = method(self, *args)
        return memo[method, args]

    return cached


def _partial(fn: Flat, args: Arrays, free: Mask, wanted: Mask) -> Flat:
    """`fn` as a function of its `free` inputs, giving its `wanted` outputs."""
    return lambda *xs: select(fn(*scatter(xs, free, args)), wanted)


def push_forward(fn: Flat, args: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
    """`jax.jvp` with symbolic zeros, in and out."""
    free = present(tangents)
    nonzero: list[bool] = []

    # `jax.jvp` turns symbolic zeros into arrays. Only a custom rule gets to see which they were.
    @jax.custom_jvp
    def probe(*outs: jax.Array) -> Any:
        return outs

    def rule(outs: Any, tangents: Any) -> Any:
        nonzero[:] = [not isinstance(t, SymbolicZero) for t in tangents]
        return outs, tangents

    probe.defjvp(rule, symbolic_zeros=True)

    def probed(*xs: jax.Array) -> Any:
        outs = fn(*scatter(xs, free, args))
        return probe(*filter(is_inexact, outs)), outs

    _, out_tangents, outs = jax.jvp(
        probed, select(args, free), select(tangents, free), has_aux=True
    )
    out_tangents = [
        t if keep else None
        for t, keep in zip(out_tangents, nonzero or [False] * len(out_tangents), strict=True)
    ]
    return outs, scatter(out_tangents, tuple(map(is_inexact, outs)))


def pull_back(fn: Flat, args: Arrays, wrt: Mask, cotangents: Arrays) -> list[Any]:
    """`jax.vjp` with symbolic zeros, in and out."""
    live = present(cotangents)
    nonzero: list[bool] = []
    if not (any(wrt) and any(live)):
        return [None] * len(args)

    # As in `push_forward`, a custom rule on the identity sees the zeros that JAX would hide.
    @jax.custom_vjp
    def probe(*xs: jax.Array) -> Any:
        return xs

    def backward(_: None, cts: Any) -> Any:
        nonzero[:] = [not isinstance(ct, SymbolicZero) for ct in cts]
        return tuple(ct if keep else None for ct, keep in zip(cts, nonzero, strict=True))

    probe.defvjp(lambda *xs: (tuple(x.value for x in xs), None), backward, symbolic_zeros=True)
    restricted = _partial(fn, args, wrt, live)
    _, vjp = jax.vjp(lambda *xs: restricted(*probe(*xs)), *select(args, wrt))
    in_cts = vjp(select(cotangents, live))
    keeps = nonzero or [False] * len(in_cts)
    return scatter([ct if keep else None for ct, keep in zip(in_cts, keeps, strict=True)], wrt)


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Every equation of `jaxpr`, at any depth."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in inner_jaxprs(eqn):
            yield from equations(inner)


def inner_jaxprs(eqn: core.JaxprEqn) -> list[core.Jaxpr]:
    """The jaxprs in an equation's parameters, those of our own primitives included."""
    ours = [fn.jaxpr for param in eqn.params.values() for fn in getattr(param, "functions", ())]
    return [*core.jaxprs_in_params(eqn.params), *ours]


class Staged:
    """A flat function with fixed types, which closes over no tracer."""

    def __init__(self, fn: Flat, in_types: Arrays) -> None:
        self.in_types = list(in_types)
        closed = jax.make_jaxpr(lambda *args: list(fn(*args)))(*in_types)
        self.jaxpr, self.consts = closed.jaxpr, closed.consts
        self.out_types = [type_of(aval) for aval in closed.out_avals]

    def __call__(self, *args: ArrayLike) -> list[Any]:
        return [jnp.asarray(x) for x in jax.core.eval_jaxpr(self.jaxpr, self.consts, *args)]

    @property
    def effects(self) -> Any:
        return self.jaxpr.effects

    @memoised
    def perturbed(self, inputs: Mask) -> Mask:
        """The outputs that have a tangent when `inputs` do."""

        def masks(*args: jax.Array) -> Mask:
            return present(push_forward(self, args, scatter(select(args, inputs), inputs))[1])

        return self._observe(masks, self.in_types) if any(inputs) else self._no_outputs

    @memoised
    def reached(self, wrt: Mask, outputs: Mask) -> Mask:
        """Those of the inputs `wrt` that have a cotangent when `outputs` do."""

        def masks(args: Arrays, cts: Arrays) -> Mask:
            return present(pull_back(self, args, wrt, scatter(cts, outputs)))

        return self._observe(masks, [self.in_types, select(self.out_types, outputs)])

    @memoised
    def batched(self, inputs: Mask) -> Mask:
        """The outputs that differ between lanes when `inputs` do."""
        has_lanes = list(self._no_outputs)
        # `jax.vmap` gives every output lanes. Only a custom rule gets to see which needed them.
        probe = custom_vmap(lambda *outs: outs)

        @probe.def_vmap
        def rule(size: int, is_batched: Any, *outs: jax.Array) -> Any:
            has_lanes[:] = is_batched
            return outs, tuple(is_batched)

        if any(inputs):
            axes = lane_axes(inputs)
            run = jax.vmap(lambda *args: probe(*self(*args)), axes)
            jax.eval_shape(run, *with_lanes(self.in_types, inputs, 2))
        return tuple(has_lanes)

    @memoised
    def read(self, outputs: Mask) -> Mask:
        """The inputs that `outputs` may depend on."""
        needed = needed_for(self.jaxpr, select(self.jaxpr.outvars, outputs))
        return tuple(v in needed for v in self.jaxpr.invars)

    @memoised
    def uses(self, *primitives: str) -> bool:
        return any(eqn.primitive.name in primitives for eqn in equations(self.jaxpr))

    @memoised
    def has_doubtful_rule(self) -> bool:
        """Whether it has a derivative rule that need not be a true one, as clipping is not."""
        return self.uses("custom_vjp_call") or any(map(has_users_rule, equations(self.jaxpr)))

    @memoised
    def as_differentiated(self, wrt: Mask) -> "Staged":
        """This function as reverse mode evaluates it, with the values that custom rules give.

        That is the form that a second derivative is taken of.
        """

        def primal(*args: jax.Array) -> Arrays:
            def fn(*xs: jax.Array) -> Any:
                return (), self(*scatter(xs, wrt, args))

            return jax.vjp(fn, *select(args, wrt), has_aux=True)[2]

        return Staged(primal, self.in_types) if self.has_doubtful_rule() else self

    @property
    def _no_outputs(self) -> Mask:
        return (False,) * len(self.out_types)

    @staticmethod
    def _observe(masks: Callable[..., Mask], types: Arrays) -> Mask:
        observed: list[Mask] = []
        jax.eval_shape(lambda *args: observed.append(masks(*args)), *types)
        return observed[0]


def lane_axes(mask: Iterable[bool], axis: int = 0) -> tuple[int | None, ...]:
    return tuple(axis if m else None for m in mask)


def over_axes(fn: Callable[..., T], axes: int) -> Callable[..., T]:
    """`fn`, mapped over that many leading axes."""
    for _ in range(axes):
        fn = jax.vmap(fn)
    return fn


def with_lanes(types: Arrays, mask: Mask, size: int) -> list[Any]:
    pairs = zip(types, mask, strict=True)
    return [type_of(t, (size, *t.shape)) if m else t for t, m in pairs]


def lanes_first(args: Arrays, dims: Sequence[int | None]) -> tuple[list[Any], Mask]:
    """A batching rule's operands with their lanes on axis 0, and which of them have lanes."""
    moved = [
        x if d in (None, 0) else jnp.moveaxis(x, d, 0) for x, d in zip(args, dims, strict=True)
    ]
    return moved, present(dims)


def spread(args: Arrays, has: Mask, wants: Mask, size: int) -> list[Any]:
    """Give a lane axis to the operands that want one and lack it."""
    triples = zip(args, has, wants, strict=True)
    return [jax.lax.broadcast(x, (size,)) if want and not got else x for x, got, want in triples]


def where_lanes(flags: jax.Array, yes: ArrayLike, no: ArrayLike) -> jax.Array:
    """For each lane, its row of `yes` or of `no`. Either may lack the lane axis."""
    rank = max(jnp.ndim(yes), jnp.ndim(no))
    return jnp.where(flags.reshape(flags.shape + (1,) * (rank - 1)), yes, no)


def take_lanes(x: jax.Array, lanes: LaneIndex) -> jax.Array:
    return x.at[lanes].get(mode="promise_in_bounds", wrap_negative_indices=False)


def put_lanes(x: jax.Array, lanes: LaneIndex, rows: jax.Array) -> jax.Array:
    """`x` with `rows` written at `lanes`. A lane past the end is dropped."""
    return x.at[lanes].set(rows, mode="drop", wrap_negative_indices=False)
