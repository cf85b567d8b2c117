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
    check_tolerances,
    frozen,
    inexact,
    select,
    with_derivative,
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Minimum:
    """What `minimize` gives, as refs."""

    x: jp.Ref
    """The last point, with the structure of the start."""
    loss: jp.Ref
    """The loss at `x`."""
    losses: jp.Ref
    """The loss at the start of each pass, padded with zeros."""
    status: jp.Ref
    """`DONE`, `CAPPED` if the slope never fell to `gtol`, or `NAN`."""
    iterations: jp.Ref


class _Method(NamedTuple):
    optimizer: Any
    settings: Any
    loss: Any  # A function of arrays, or None if the loss is a body.
    gtol: Any


def minimize(
    g: jp.Graph,
    loss: Callable[[Any], Any],
    x0: Any,
    optimizer: Any,
    settings: Mapping[str, Any] | None = None,
    *,
    gtol: float | jp.Ref | None = None,
    max_iterations: int = 1000,
    gradient: Literal["passes", "implicit"] = "passes",
    on_cap: OnCap = "warn",
    save_every: int | None = None,
    id: str | None = None,
) -> Minimum:
    """Minimise `loss(x)` over the floating-point arrays of `x`, starting at `x0`.

    Args:
        loss: builds a subgraph from a ref like `x0` to a scalar. Or it is a function of arrays, as
            a `jax.tree_util.Partial` or an Equinox module, which may hold refs. An optimiser with a
            line search, such as L-BFGS, calls the loss itself and so needs that form.
        optimizer: an Optax optimiser, or a function that makes one, such as `optax.adam`.
        settings: keywords for that function. They may be refs, to sweep or differentiate by.
        gtol: stop where no element of the slope is larger. With None, take every pass.
        gradient: differentiate the passes taken, or the minimum itself.
        max_iterations, on_cap, save_every, id: as in `g.loop`.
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
    method = _Method(optimizer, dict(settings or {}), loss if is_kernel else None, gtol)

    def evaluate(x: Any) -> Any:
        return g.call(_evaluate, loss, x) if is_kernel else loss(x)

    def minimize(carry: Any) -> jp.Next:
        x, state = carry
        value, slope = g.value_and_grad(evaluate, x).unpack(2)
        step = _implicit_update if gradient == "implicit" else _update
        x, state, stop = g.call(step, method, x, state, value, slope).unpack(3)
        return jp.Next((x, state), until=None if gtol is None else stop, record={"loss": value})

    start = g.call(_start_descent, method, x0).unpack(2)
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


def _evaluate(loss: Callable[[Any], jax.Array], x: Any) -> jax.Array:
    return loss(x)


def _optimizer(method: _Method) -> Any:
    import optax  # It is slow to import, and no other solver needs it.

    made = method.optimizer(**method.settings) if callable(method.optimizer) else method.optimizer
    return optax.with_extra_args_support(made)


def _start_descent(method: _Method, x0: Any) -> tuple[Any, Any]:
    params, rest = eqx.partition(x0, eqx.is_inexact_array)
    params = inexact(params)
    return eqx.combine(params, rest), _optimizer(method).init(params)


def _update(method: _Method, x: Any, state: Any, value: jax.Array, slope: Any) -> Any:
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
    updates, state = _optimizer(method).update(slope, state, params, **extras)
    moved = jax.tree.map(lambda p, u: (p + u).astype(p.dtype), params, updates)
    if method.gtol is None:
        return eqx.combine(moved, rest), state, False
    stop = jnp.array([(abs(s) <= method.gtol).all() for s in jax.tree.leaves(slope)]).all()
    return eqx.combine(select(stop, params, moved), rest), state, stop


def _implicit_update(method: _Method, x: Any, state: Any, value: jax.Array, slope: Any) -> Any:
    """`_update`, with the derivative that makes the fixed point's that of `slope = 0`."""
    moved, state, stop = _update(*frozen((method, x, state, value, slope)))
    moved, rest = eqx.partition(moved, eqx.is_inexact_array)
    # Any rate will do. A huge one keeps a small curvature from being rounded away beside 1.
    descent = jax.tree.map(
        lambda p, s: p - s / jnp.finfo(p.dtype).eps, eqx.filter(x, eqx.is_inexact_array), slope
    )
    return eqx.combine(with_derivative(moved, descent), rest), state, stop
