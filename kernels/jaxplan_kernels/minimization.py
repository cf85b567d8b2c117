"""Minimising with an Optax optimiser."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.tree_util import Partial

import jaxplan as jp
from jaxplan_kernels._common import (
    OnCap,
    PyTree,
    check_tolerances,
    frozen,
    inexact,
    select,
    verdict,
    with_derivative,
)

_OPENING = 10  # The most passes that show how much a loss moves by noise alone.
_FLAT = 1e-3  # With no `gtol`, a minimum has a slope of at most this share of the steepest.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Minimum:
    """The refs that `minimize` returns."""

    x: jp.Ref
    """The last point, with the structure of the start."""
    loss: jp.Ref
    """The loss at `x`."""
    losses: jp.Ref
    """The loss at the start of each pass, padded with zeros. `sweep.prune` knows it as `loss`."""
    status: jp.Ref
    """`DONE`, `CAPPED` if the slope never fell to `gtol` or the loss diverged, or `NAN`."""
    iterations: jp.Ref
    """The number of passes taken."""


class _Method(NamedTuple):
    optimizer: Any
    settings: Any
    loss: Any  # A function of arrays, or None if the loss is a body.
    gtol: Any
    budget: int
    is_implicit: bool


class _Course(NamedTuple):
    """How the loss has gone, for a descent with no `gtol`."""

    passes: jax.Array
    first: jax.Array
    opening: jax.Array  # The greatest size of its first few values.
    last: jax.Array
    has_only_risen: jax.Array
    steepest: jax.Array


def minimize(
    g: jp.Graph,
    loss: Callable[[PyTree], PyTree],
    x0: PyTree,
    optimizer: Any,
    settings: Mapping[str, Any] | None = None,
    *,
    gtol: float | jp.Ref | None = None,
    max_iterations: int = 1000,
    gradient: Literal["passes", "implicit"] = "passes",
    on_cap: OnCap = None,
    save_every: int | None = None,
    id: str | None = None,
) -> Minimum:
    """Minimise `loss(x)` with an Optax optimiser.

    With no `gtol`, `max_iterations` is a budget, and every pass is taken. The status is then `DONE`
    unless the last loss is not finite (`NAN`) or has plainly diverged (`CAPPED`). A loss has
    plainly diverged if it has risen from the first by more than any of these:

    - 10 times its greatest size in the first few passes, which show jitter and a batch's noise;
    - 1,000 times the first loss's size, and 1,000;
    - the first loss's size, having risen on each of 10 passes or more and never fallen.

    Args:
        g: the graph to add the solver to.
        loss: a function over refs, from a value like `x0` to a scalar. A `g.key()` in it is new on
            each pass. Or a function of arrays, given as a `jax.tree_util.Partial` or an Equinox
            module, which may hold refs. An optimiser with a line search, such as L-BFGS, calls the
            loss itself and so needs that form.
        x0: the start: a pytree, such as an Equinox module. Only its floating-point arrays move.
        optimizer: an Optax optimiser, or a function that makes one, such as `optax.adam`.
        settings: keywords for that function. They may be refs, so that a sweep is one compile.
        gtol: stop where no element of the slope is larger than this.
        gradient: `"passes"` differentiates the steps taken, in the settings and the start too.
            `"implicit"` differentiates the minimum, and reverse mode past a line search needs it.
            With no `gtol`, that derivative is NaN unless the slope has fallen to a thousandth of
            its steepest. `losses` has no implicit derivative.
        max_iterations, on_cap, save_every, id: as in `Graph.loop`.

    Returns:
        A `Minimum`.

    Raises:
        LoopError: when the graph runs, if the solve is not `DONE`, nothing uses its `status`, and
            `on_cap` is None.

    Example:
        >>> import optax
        >>> from jaxplan_kernels import minimize
        >>> g = jp.Graph("descent")
        >>> settings = {"learning_rate": g.input("rate", shape=())}
        >>> g.output(x=minimize(g, lambda x: (x - 3) ** 2, 0.0, optax.sgd, settings, gtol=1e-4).x)
        >>> print(f"{jp.compile(g)(rate=0.1)['x']:.3f}")
        3.000
    """
    name = id or "minimize"
    check_tolerances(name, gtol=gtol)
    if not (callable(optimizer) or (hasattr(optimizer, "update") and settings is None)):
        raise jp.GraphError(
            f"{name!r} has an optimizer of type {type(optimizer).__name__}, but expected a "
            "function and its settings, or an Optax optimiser and none.",
            'Pass optax.adam(0.1), or optax.adam, {"learning_rate": rate}.',
            name,
        )
    is_kernel = isinstance(loss, Partial | eqx.Module)
    kernel, is_implicit = loss if is_kernel else None, gradient == "implicit"
    method = _Method(optimizer, dict(settings or {}), kernel, gtol, max_iterations, is_implicit)

    def evaluate(x: Any) -> Any:
        return g.call(_evaluate, loss, x) if is_kernel else loss(x)

    def minimize(carry: Any) -> jp.Next:
        x, state, course = carry
        value, slope = g.value_and_grad(evaluate, x).unpack(2)
        found = g.call(_advance_descent, method, x, state, course, value, slope)
        x, state, course, stop = found.unpack(4)
        carry, record = (x, state, course), {"loss": value}
        if gtol is not None:
            return jp.Next(carry, until=stop, record=record, status=g.call(_finiteness, value))
        # The last step may itself be the one that goes wrong.
        arms = {
            "true": lambda x: g.call(_judge, course, evaluate(x)),
            "false": lambda _: g.call(verdict),
        }
        is_last = g.call(jnp.equal, course.passes, max_iterations)
        return jp.Next(carry, record=record, status=g.branch(is_last, arms, x))

    start = g.call(_start_descent, method, x0).unpack(3)
    loop = g.loop(
        minimize,
        start,
        max_iterations,
        gradient=gradient,
        on_cap=on_cap,
        save_every=save_every,
        id=id,
    )
    x = loop.carry[0]
    return Minimum(x, evaluate(x), loop.history["loss"], loop.status, loop.iterations)


def _evaluate(loss: Callable[[Any], jax.Array], x: PyTree) -> jax.Array:
    return loss(x)


def _optimizer(method: _Method) -> Any:
    import optax  # It is slow to import, and no other solver needs it.

    made = method.optimizer(**method.settings) if callable(method.optimizer) else method.optimizer
    return optax.with_extra_args_support(made)


def _start_descent(method: _Method, x0: PyTree) -> tuple[Any, Any, _Course | None]:
    params, rest = eqx.partition(x0, eqx.is_inexact_array)
    params = inexact(params)
    zero = jnp.zeros((), float)
    course = _Course(jnp.int32(0), zero, zero, zero - jnp.inf, jnp.bool_(True), zero)
    state = _optimizer(method).init(params)
    return eqx.combine(params, rest), state, course if method.gtol is None else None


def _advance_descent(
    method: _Method,
    x: PyTree,
    state: PyTree,
    course: _Course | None,
    value: jax.Array,
    slope: PyTree,
) -> Any:
    if course is not None:
        course = _follow(course, value, slope, method.budget)
    if method.is_implicit:
        x, state, stop = _implicit_update(course, method, x, state, value, slope)
    else:
        x, state, stop = _update(method, x, state, value, slope)
    return x, state, course, stop


def _follow(course: _Course, value: jax.Array, slope: PyTree, budget: int) -> _Course:
    value = frozen(value).astype(course.last.dtype)
    value = jnp.where(jnp.isnan(value), jnp.inf, value)
    is_opening = course.passes < min(_OPENING, max(budget // 4, 1))
    return _Course(
        course.passes + 1,
        jnp.where(course.passes == 0, value, course.first),
        jnp.where(is_opening, jnp.maximum(course.opening, abs(value)), course.opening),
        value,
        course.has_only_risen & (value > course.last),
        jnp.fmax(course.steepest, _largest(slope).astype(value.dtype)),
    )


def _judge(course: _Course, loss: jax.Array) -> jax.Array:
    """The status of a descent that ends at `loss`.

    A start that is near a minimum may end far above it by an optimiser's jitter or a batch's
    noise. Those show in the first few passes, and do not rise steadily.
    """
    rise = loss - course.first
    has_diverged = (
        (rise > 10 * course.opening)
        | (rise > 1000 * jnp.maximum(abs(course.first), 1))
        | (course.has_only_risen & (course.passes >= _OPENING) & (rise > abs(course.first)))
    )
    return verdict(nan=~jnp.isfinite(loss), capped=has_diverged)


def _finiteness(value: jax.Array) -> jax.Array:
    return verdict(nan=~jnp.isfinite(value))


def _largest(tree: PyTree) -> jax.Array:
    return jnp.array([abs(x).max(initial=0) for x in jax.tree.leaves(frozen(tree))]).max()


def _update(method: _Method, x: PyTree, state: PyTree, value: jax.Array, slope: PyTree) -> Any:
    params, rest = eqx.partition(x, eqx.is_inexact_array)

    def value_fn(params: Any) -> jax.Array:
        if method.loss is None:
            raise TypeError(
                "this optimiser calls the loss itself, so it needs a function of arrays: pass "
                "jax.tree_util.Partial(function, data) as the loss"
            )
        return method.loss(eqx.combine(params, rest))

    slope = jax.tree.map(jnp.conj, slope)  # JAX's gradient of a complex array is the conjugate.
    extras = {"value": value, "grad": slope, "value_fn": value_fn}
    updates, after = _optimizer(method).update(slope, state, params, **extras)
    moved = jax.tree.map(lambda p, u: (p + u).astype(p.dtype), params, updates)
    if method.gtol is None:
        return eqx.combine(moved, rest), after, False
    stop = jnp.array([(abs(s) <= method.gtol).all() for s in jax.tree.leaves(slope)]).all()
    moved, state = select(stop, (params, state), (moved, after))
    return eqx.combine(moved, rest), state, stop


def _implicit_update(
    course: _Course | None,
    method: _Method,
    x: PyTree,
    state: PyTree,
    value: jax.Array,
    slope: PyTree,
) -> Any:
    """`_update`, with the derivative that makes the fixed point's that of `slope = 0`."""
    moved, state, stop = _update(*frozen((method, x, state, value, slope)))
    moved, rest = eqx.partition(moved, eqx.is_inexact_array)
    params = eqx.filter(x, eqx.is_inexact_array)
    mark: Any = 1.0
    if course is not None:  # A budget may run out far from the minimum, and its derivative.
        is_still = (course.last == course.first) & _is_rounding(*frozen((params, moved)))
        is_flat = (_largest(slope) <= _FLAT * course.steepest) | is_still
        mark = jnp.where(is_flat, 1.0, jnp.nan)
    # Any rate will do. A huge one keeps a small curvature from being rounded away beside 1.
    descent = jax.tree.map(lambda p, s: p - mark * s / jnp.finfo(p.dtype).eps, params, slope)
    return eqx.combine(with_derivative(moved, descent), rest), state, stop


def _is_rounding(before: PyTree, after: PyTree) -> jax.Array:
    """Whether a step is only rounding, as in a descent that starts at its minimum."""
    flags = jax.tree.map(
        lambda p, q: (abs(q - p) <= jnp.finfo(p.dtype).eps * abs(p)).all(), before, after
    )
    return jnp.array(jax.tree.leaves(flags)).all()
