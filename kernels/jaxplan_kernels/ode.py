"""Ordinary differential equations, by explicit Runge-Kutta methods."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

import jaxplan as jp
from jaxplan_kernels._common import OnCap, check_counts, check_tolerances, inexact, select

Field = Callable[[jax.Array, Any, Any], Any]

# Dormand and Prince (1980). The last stage is the solution, so its slope starts the next step.
_STAGES = (
    (1 / 5, (1 / 5,)),
    (3 / 10, (3 / 40, 9 / 40)),
    (4 / 5, (44 / 45, -56 / 15, 32 / 9)),
    (8 / 9, (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729)),
    (1, (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656)),
    (1, (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84)),
)
_ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)
_SAFETY, _MOST_SHRINK, _MOST_GROWTH = 0.9, 0.2, 10.0


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ODESolution:
    """What an ODE solver gives, as refs."""

    ys: jp.Ref
    """The state at each time, stacked. It is NaN at the times that were not reached."""
    status: jp.Ref
    """`DONE`, `CAPPED` if the steps ran out, or `NAN` if the solution blew up."""
    steps: jp.Ref
    """How many steps were tried, rejected ones included."""


class _Problem(NamedTuple):
    field: Any
    args: Any
    rtol: Any = None
    atol: Any = None


class _Point(NamedTuple):
    t: jax.Array
    y: Any
    slope: Any


class _State(NamedTuple):
    point: _Point
    size: jax.Array  # Of the next step, whichever way it goes.
    steps: jax.Array
    status: jax.Array


def runge_kutta(
    g: jp.Graph,
    field: Field | jp.Ref,
    y0: Any,
    ts: Any,
    args: Any = None,
    *,
    steps: int = 1,
    save_every: int | None = None,
    id: str | None = None,
) -> ODESolution:
    """Solve `dy/dt = field(t, y, args)` by the classical fourth-order method, in fixed steps.

    It takes `steps` equal steps from each of `ts` to the next. The other arguments are those of
    `adaptive_runge_kutta`.
    """
    check_counts(id or "runge_kutta", 1, steps=steps)
    problem = _Problem(field, args)
    y0, ts = g.call(_checked, y0, ts).unpack(2)

    def runge_kutta(y: jp.Ref, span: Any) -> jp.Next:
        def step(y: jp.Ref, index: jp.Ref) -> jp.Ref:
            return g.call(_classical_step, problem, y, span, index, steps)

        y = g.loop(step, y, over=g.call(jnp.arange, steps), id=id and f"{id}.steps").carry
        return jp.Next(y, record=y)

    loop = g.loop(runge_kutta, y0, over=(ts[:-1], ts[1:]), save_every=save_every, id=id)
    return ODESolution(*g.call(_finish, y0, loop.history, loop.iterations * steps).unpack(3))


def adaptive_runge_kutta(
    g: jp.Graph,
    field: Field | jp.Ref,
    y0: Any,
    ts: Any,
    args: Any = None,
    *,
    rtol: float | jp.Ref = 1e-6,
    atol: float | jp.Ref = 1e-9,
    max_steps: int = 4096,
    on_cap: OnCap = "warn",
    save_every: int | None = None,
    id: str | None = None,
) -> ODESolution:
    """Solve the non-stiff equation `dy/dt = field(t, y, args)` from `y(ts[0]) = y0`.

    The method is the Dormand-Prince 5(4) pair. Derivatives are those of the accepted steps, with
    their sizes held fixed.

    Args:
        field: a JAX function or an Equinox module. `y` and `args` are any pytrees.
        ts: the times to report, forwards or backwards. A step ends on each of them.
        rtol, atol: each step's error is kept within `atol + rtol * |y|`, in root mean square.
        max_steps: the most steps to try between one time and the next.
        on_cap: what running out of steps does, as in `g.loop`.
        save_every: the number of times between checkpoints.
        id: the id of the loop over `ts`.
    """
    check_tolerances(id or "runge_kutta", rtol=rtol, atol=atol)
    problem = _Problem(field, args, rtol, atol)
    start, times = g.call(_start_ode, problem, y0, ts).unpack(2)

    def runge_kutta(state: jp.Ref, target: jp.Ref) -> jp.Next:
        def steps(state: jp.Ref) -> jp.Next:
            state, stop = g.call(_try_step, problem, state, target).unpack(2)
            return jp.Next(state, until=stop)

        inner = g.loop(steps, state, max_steps, on_cap=on_cap, id=id and f"{id}.steps")
        state, y = g.call(_arrive, inner.carry, inner.status).unpack(2)
        return jp.Next(state, record=y)

    loop = g.loop(runge_kutta, start, over=times, save_every=save_every, id=id)
    return ODESolution(loop.history, loop.carry.status, loop.carry.steps)


def _checked(y0: Any, ts: Any) -> tuple[Any, jax.Array]:
    y0, ts = inexact((y0, jnp.asarray(ts)))
    if ts.ndim != 1 or not ts.size:
        raise ValueError(f"ts has shape {ts.shape}, but expected a vector of one time or more")
    return y0, ts


def _classical_step(problem: _Problem, y: Any, span: Any, index: jax.Array, steps: int) -> Any:
    h = (span[1] - span[0]) / steps
    t = span[0] + index * h

    def moved(y: Any, size: jax.Array, slope: Any) -> Any:
        return jax.tree.map(lambda y, k: y + size.astype(y.real.dtype) * k, y, slope)

    slopes = [_slope(problem, t, y)]
    for size in (h / 2, h / 2, h):
        slopes.append(_slope(problem, t + size, moved(y, size, slopes[-1])))
    return moved(y, h / 6, jax.tree.map(lambda a, b, c, d: a + 2 * (b + c) + d, *slopes))


def _finish(y0: Any, later: Any, steps: jax.Array) -> tuple[Any, jax.Array, jax.Array]:
    ys = jax.tree.map(lambda first, rest: jnp.concatenate([first[None], rest]), y0, later)
    finite = jnp.array([jnp.isfinite(y[-1]).all() for y in jax.tree.leaves(ys)]).all()
    return ys, jnp.where(finite, jnp.int32(jp.Status.DONE), jnp.int32(jp.Status.NAN)), steps


def _start_ode(problem: _Problem, y0: Any, ts: Any) -> tuple[_State, jax.Array]:
    y0, ts = _checked(y0, ts)
    point = _Point(ts[0], y0, _slope(problem, ts[0], y0))
    # The first step changes y by about 1%, or is short if y or its slope gives no scale.
    extent, speed = (_norm(problem, value, y0, y0) for value in (y0, point.slope))
    size = jnp.where(jnp.minimum(extent, speed) > 1e-5, extent / speed / 100, jnp.ptp(ts) / 1e4)
    size = jnp.fmax(size.astype(ts.dtype), 100 * _resolution(ts[0], ts[-1]))
    return _State(point, lax.stop_gradient(size), jnp.int32(0), jnp.int32(jp.Status.DONE)), ts


def _try_step(problem: _Problem, state: _State, target: jax.Array) -> tuple[_State, jax.Array]:
    """One step towards `target`, taken or rejected, and whether to stop stepping."""
    t, running = state.point.t, state.status == jp.Status.DONE
    gap = target - t
    lands = abs(gap) <= state.size
    end = jnp.where(lands, target, t + jnp.where(gap < 0, -state.size, state.size))
    point, error = _guarded_step((problem, state.point, jnp.where(running, end, t)))
    taken = error <= 1

    factor = jnp.minimum(jnp.fmax(_SAFETY * error**-0.2, _MOST_SHRINK), _MOST_GROWTH)
    size = lax.stop_gradient(jnp.minimum(state.size, abs(gap)) * factor.astype(t.dtype))
    arrived = taken & lands
    size = jnp.where(arrived, jnp.maximum(size, state.size), size)  # It was cut short to land.
    stuck = running & ~arrived & ~(size > _resolution(t, target))
    status = jnp.where(stuck, jnp.int32(jp.Status.NAN), state.status)
    steps = state.steps + (running & (gap != 0))
    state = _State(select(taken, point, state.point), size, steps, status)
    return state, arrived | stuck | ~running


def _arrive(state: _State, loop_status: jax.Array) -> tuple[_State, Any]:
    """The state after an interval, and the value to report. The first failure stands."""
    status = jnp.where(state.status == jp.Status.DONE, loop_status, state.status)
    y = jax.tree.map(lambda y: jnp.where(status == jp.Status.DONE, y, jnp.nan), state.point.y)
    return state._replace(status=status), y


def _step(problem: _Problem, point: _Point, end: jax.Array) -> tuple[_Point, jax.Array]:
    """The point at time `end`, and its error in tolerances: NaN if it is not finite."""
    h, slopes = end - point.t, [point.slope]

    def change(weights: Sequence[float]) -> Any:
        def combine(*ks: jax.Array) -> jax.Array:
            first, *rest = (w * k for w, k in zip(weights, ks, strict=True) if w)
            return h.astype(first.real.dtype) * sum(rest, first)

        return jax.tree.map(combine, *slopes)

    for fraction, weights in _STAGES:
        y = jax.tree.map(jnp.add, point.y, change(weights))
        slopes.append(_slope(problem, point.t + fraction * h, y))
    return _Point(end, y, slopes[-1]), _norm(problem, change(_ERROR), point.y, y)


@eqx.filter_custom_jvp
def _guarded_step(operands: tuple[_Problem, _Point, jax.Array]) -> tuple[_Point, jax.Array]:
    """`_step`, with a derivative that stays finite when the step is rejected."""
    return _step(*operands)


@_guarded_step.def_jvp
def _guarded_step_jvp(primals: Any, tangents: Any) -> Any:
    # A rejected step may have left the field's domain, and a zero cotangent times NaN is NaN.
    # Its result is never used, so a step of no length is differentiated in its place.
    _, error = _step(*primals[0])

    def safe_step(operands: tuple[_Problem, _Point, jax.Array]) -> _Point:
        problem, point, end = operands
        return _step(problem, point, jnp.where(error <= 1, end, point.t))[0]

    point, tangent = eqx.filter_jvp(safe_step, primals, tangents)
    tangent = eqx.combine(tangent, jax.tree.map(jnp.zeros_like, point))
    return (point, error), (tangent, jnp.zeros_like(error))


def _slope(problem: _Problem, t: jax.Array, y: Any) -> Any:
    def conform(slope: Any, y: jax.Array) -> jax.Array:
        slope = jnp.asarray(slope)
        if slope.shape != y.shape or jnp.iscomplexobj(slope) > jnp.iscomplexobj(y):
            raise ValueError(
                f"the field returned {slope.dtype}{list(slope.shape)} for a state of "
                f"{y.dtype}{list(y.shape)}, but they must match"
            )
        return slope.astype(y.dtype)

    slope = problem.field(t, y, problem.args)
    got, expected = map(jax.tree.structure, (slope, y))
    if got != expected:  # type: ignore[operator]
        raise ValueError(f"the field returned {got} for a state of {expected}, but they must match")
    return jax.tree.map(conform, slope, y)


def _norm(problem: _Problem, value: Any, before: Any, after: Any) -> jax.Array:
    """The root mean square of `value`, in tolerances; NaN unless `after` is finite."""
    rtol, atol, *trees = lax.stop_gradient((problem.rtol, problem.atol, value, before, after))

    def squares(value: jax.Array, before: jax.Array, after: jax.Array) -> jax.Array:
        scale = atol + rtol * jnp.maximum(abs(before), abs(after))
        ratio = jnp.where(value == 0, 0, abs(value) / scale)
        return jnp.sum(jnp.where(jnp.isfinite(after), ratio**2, jnp.nan))

    count = sum(leaf.size for leaf in jax.tree.leaves(value))
    return jnp.sqrt(sum(jax.tree.leaves(jax.tree.map(squares, *trees))) / max(count, 1))


def _resolution(t: jax.Array, target: jax.Array) -> jax.Array:
    """The shortest step worth taking at time `t`. To need a shorter one is to blow up."""
    eps = jnp.finfo(t.dtype).eps
    return 2 * eps * jnp.maximum(abs(t), eps * abs(target))
