"""Ordinary differential equations, by explicit Runge-Kutta methods."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

import jaxplan as jp
from jaxplan_kernels import _probe
from jaxplan_kernels._common import (
    OnCap,
    PyTree,
    check_counts,
    check_tolerances,
    frozen,
    inexact,
    masked,
    select,
    verdict,
)

Field = Callable[[jax.Array, PyTree, PyTree], PyTree]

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
# The method damps a decay of rate r in steps of up to 3.3 / r. Error control alone would settle at
# that edge, where the errors of derivatives are no longer damped.
_STABLE = 3.0
# The probe keeps to the tolerance at rest, and once a step has been longer than the fastest time
# scale. On smooth problems that would cost 1.6 times the steps, for derivatives more accurate than
# the values. So where the solution's own error is `_STIRRING` tolerances, it has `_PROBE_SLACK`.
_STIRRING, _PROBE_SLACK = 0.015, 16
# Across a kink in the field, no step may be short enough for the probe. It has no say in steps of
# under this many times the resolution of time, so that it never makes a solution blow up.
_PROBE_RESOLUTION = 16
# Masking a rejected step's derivative lets the compiler share the step's values with it. But each
# lane then needs a copy of the parameters' derivative, so beyond this many a step of no length is
# differentiated in its place.
_MOST_MASKED = 256


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ODESolution:
    """The refs that an ODE solver returns."""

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


class _Step(NamedTuple):
    point: _Point
    error: Any  # An estimate, for each element.
    other: _Point  # The stage before `point`, which is at the same time.


class _State(NamedTuple):
    point: _Point
    probe: _probe.Probe
    size: jax.Array  # Of the next step, whichever way it goes.
    steps: jax.Array
    status: jax.Array
    is_stiff: jax.Array  # Whether a step has been longer than the fastest time scale.


def runge_kutta(
    g: jp.Graph,
    field: Field | jp.Ref,
    y0: PyTree,
    ts: Any,
    args: PyTree = None,
    *,
    steps: int = 1,
    on_cap: OnCap = None,
    save_every: int | None = None,
    id: str | None = None,
) -> ODESolution:
    """Solve `dy/dt = field(t, y, args)` by the classical fourth-order method, in fixed steps.

    There is no error control, so every lane costs the same, and `DONE` says nothing of the error.

    Args:
        g: the graph to add the solver to.
        field: a JAX function or an Equinox module that gives the slope of `y`.
        y0: the state at `ts[0]`, as a pytree of real or complex arrays.
        ts: the times to report, forwards or backwards.
        args: a pytree that is passed on to `field`.
        steps: the number of equal steps from each time to the next.
        on_cap, save_every, id: as in `Graph.loop`, for the loop over `ts`.

    Returns:
        An `ODESolution`. Its status is `NAN` if the last state is not finite, and else `DONE`.

    Raises:
        LoopError: when the graph runs, if the solve is not `DONE`, nothing uses its `status`, and
            `on_cap` is None.
    """
    check_counts(id or "runge_kutta", 1, steps=steps)
    problem = _Problem(field, args)
    y0, ts = g.call(_checked, y0, ts).unpack(2)

    def runge_kutta(y: jp.Ref, span: Any) -> jp.Next:
        def step(y: jp.Ref, index: jp.Ref) -> jp.Ref:
            return g.call(_classical_step, problem, y, span, index, steps)

        indices = g.call(jnp.arange, steps)
        y = g.loop(step, y, over=indices, on_cap="ignore", id=id and f"{id}.steps").carry
        return jp.Next(y, record=y, status=g.call(_finiteness, y))

    spans = (ts[:-1], ts[1:])
    loop = g.loop(runge_kutta, y0, over=spans, on_cap=on_cap, save_every=save_every, id=id)
    return ODESolution(g.call(_prepend, y0, loop.history), loop.status, loop.iterations * steps)


def adaptive_runge_kutta(
    g: jp.Graph,
    field: Field | jp.Ref,
    y0: PyTree,
    ts: Any,
    args: PyTree = None,
    *,
    rtol: float | jp.Ref = 1e-6,
    atol: float | jp.Ref = 1e-9,
    max_steps: int = 100_000,
    on_cap: OnCap = None,
    save_every: int | None = None,
    id: str | None = None,
) -> ODESolution:
    """Solve the non-stiff equation `dy/dt = field(t, y, args)` from `y(ts[0]) = y0`.

    The method is the 5(4) pair of Dormand and Prince (1980). It is explicit, so its steps are at
    most about 3 over the field's fastest rate, and a very stiff problem ends `CAPPED`.

    Derivatives in `y0`, `ts` and `args`, forward or reverse, are those of the accepted steps with
    their sizes held fixed. A rejected step adds nothing, even if it left the field's domain.

    A solution at rest shows no error, however unstable its steps are, but its derivatives are then
    wrong. So the solver also solves for one derivative, along a fixed direction that moves `y0` and
    each floating-point parameter in proportion to its size, and controls that error too. It does so
    whether or not you differentiate, so that the values are the same either way.

    Args:
        g: the graph to add the solver to.
        field: a JAX function or an Equinox module that gives the slope of `y`.
        y0: the state at `ts[0]`, as a pytree of real or complex arrays.
        ts: the times to report. They may run forwards or backwards, and repeat. A step ends on each
            time and sees only its own side of it, so put each jump of the field here, such as the
            start and end of a dose. A pulse between two stages of one step is not seen. A jump's
            time has a derivative only if it is listed here.
        args: a pytree that is passed on to `field`. Pass what you differentiate here or in a
            module, and not in a closure. Keep fixed tables in a closure, since a field whose
            derivative in `args` jumps takes more steps.
        rtol, atol: each step's error is kept within `atol + rtol * |y|`, in root mean square.
        max_steps: the most steps to try between one time and the next.
        on_cap, save_every, id: as in `Graph.loop`, for the loop over `ts`.

    Returns:
        An `ODESolution`. Its status is `NAN` as soon as a step is too short to advance time.

    Raises:
        LoopError: when the graph runs, if the solve is not `DONE`, nothing uses its `status`, and
            `on_cap` is None.

    Example:
        >>> from jaxplan_kernels import adaptive_runge_kutta
        >>> g = jp.Graph("decay")
        >>> rate = g.input("rate", shape=())
        >>> solution = adaptive_runge_kutta(g, lambda t, y, k: -k * y, 1.0, np.arange(3.0), rate)
        >>> g.output(end=solution.ys[-1])
        >>> print(f"{jp.compile(g)(rate=0.5)['end']:.4f}")
        0.3679
    """
    check_tolerances(id or "runge_kutta", rtol=rtol, atol=atol)
    check_counts(id or "runge_kutta", 1, max_steps=max_steps)
    problem = _Problem(field, args, rtol, atol)
    start, direction, ts = g.call(_start_ode, problem, y0, ts).unpack(3)

    def runge_kutta(state: jp.Ref, target: jp.Ref) -> jp.Next:
        state, inside = g.call(_depart, problem, direction, state, target).unpack(2)

        def steps(state: jp.Ref) -> jp.Next:
            state, stop = g.call(_try_step, problem, direction, state, target, inside).unpack(2)
            return jp.Next(state, until=stop)

        inner = g.loop(steps, state, max_steps, on_cap="ignore", id=id and f"{id}.steps")
        state, y = g.call(_arrive, inner.carry, target).unpack(2)
        return jp.Next(state, record=y, status=state.status)

    loop = g.loop(runge_kutta, start, over=ts, on_cap=on_cap, save_every=save_every, id=id)
    return ODESolution(loop.history, loop.status, loop.carry.steps)


def _checked(y0: PyTree, ts: Any) -> tuple[Any, jax.Array]:
    y0, ts = inexact((y0, jnp.asarray(ts)))
    if ts.ndim != 1 or not ts.size:
        raise ValueError(f"ts has shape {ts.shape}, but expected a vector of one time or more")
    return y0, ts


def _classical_step(
    problem: _Problem, y: PyTree, span: Any, index: jax.Array, steps: int
) -> PyTree:
    h = (span[1] - span[0]) / steps
    t, inside = span[0] + index * h, _inside(*span)

    def moved(y: Any, size: jax.Array, slope: Any) -> Any:
        return jax.tree.map(lambda y, k: y + size.astype(y.real.dtype) * k, y, slope)

    slopes = [_slope(problem, _within(t, inside), y)]
    for size in (h / 2, h / 2, h):
        slopes.append(_slope(problem, _within(t + size, inside), moved(y, size, slopes[-1])))
    return moved(y, h / 6, jax.tree.map(lambda a, b, c, d: a + 2 * (b + c) + d, *slopes))


def _prepend(y0: PyTree, later: PyTree) -> PyTree:
    return jax.tree.map(lambda first, rest: jnp.concatenate([first[None], rest]), y0, later)


def _finiteness(y: PyTree) -> jax.Array:
    return verdict(nan=~jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(y)]).all())


def _inside(start: jax.Array, end: jax.Array) -> jax.Array:
    """The earliest and latest times at which an interval reads the field: just within its ends."""
    low, high = frozen((jnp.minimum(start, end), jnp.maximum(start, end)))
    half = (high - low) / 2
    margins = [jnp.minimum(_resolution(t, half), half) for t in (low, high)]
    return jnp.stack([low + margins[0], high - margins[1]])


def _within(t: jax.Array, inside: jax.Array) -> jax.Array:
    """`t`, moved inside its interval, with the derivative that it had."""
    return jnp.clip(frozen(t), inside[0], inside[1]) + (t - frozen(t))


def _start_ode(
    problem: _Problem, y0: PyTree, ts: Any
) -> tuple[_State, _probe.Direction, jax.Array]:
    """The state at `ts[0]`, the direction of the probe, and the checked times."""
    y0, ts = _checked(y0, ts)
    direction = _probe.direction(y0, (problem.field, problem.args))
    slope = _slope(problem, ts[0], y0)
    # The first step changes y by about 1%, or is short if y or its slope gives no scale.
    extent, speed = (_norm(problem, value, y0, y0) for value in (y0, slope))
    size = jnp.where(jnp.minimum(extent, speed) > 1e-5, extent / speed / 100, jnp.ptp(ts) / 1e4)
    size = jnp.fmax(size.astype(ts.dtype), 100 * _resolution(ts[0], ts[-1]))
    point = _Point(ts[0], y0, jax.tree.map(jnp.zeros_like, y0))
    probe, size = _probe.start(direction), frozen(size)
    return _State(point, probe, size, jnp.int32(0), verdict(), jnp.bool_(False)), direction, ts


def _depart(
    problem: _Problem, direction: _probe.Direction, state: _State, target: jax.Array
) -> tuple[_State, jax.Array]:
    """Start an interval: read the slopes on the side of `target`, and find its inside."""
    point, inside = state.point, _inside(state.point.t, target)
    t = _within(point.t, inside)
    slope = _slope(problem, t, point.y)
    probed_slope = _probed_slope(frozen(problem), direction, t)
    _, change = probed_slope(frozen(t), (frozen(point.y), state.probe.y))
    probe = _probe.finite(state.probe._replace(slope=change), direction)
    return state._replace(point=point._replace(slope=slope), probe=probe), inside


def _try_step(
    problem: _Problem,
    direction: _probe.Direction,
    state: _State,
    target: jax.Array,
    inside: jax.Array,
) -> tuple[_State, jax.Array]:
    """One step towards `target`, taken or rejected, and whether to stop stepping."""
    t, running = state.point.t, state.status == jp.Status.DONE
    gap = target - t
    lands = abs(gap) <= state.size
    end = jnp.where(lands, target, t + jnp.where(gap < 0, -state.size, state.size))
    point, probe, error, rate = _rehearse(*frozen((problem, direction, state, end, inside)))
    taken = running & (error <= 1)
    point = _repeat(_guarded(taken, problem, state.point, end, inside), point)

    factor = jnp.minimum(jnp.fmax(_SAFETY * error**-0.2, _MOST_SHRINK), _MOST_GROWTH)
    size = frozen(jnp.minimum(state.size, abs(gap)))
    stable = jnp.fmax(_STABLE / rate.astype(t.dtype), size / 2)
    size = jnp.minimum(size * factor.astype(t.dtype), stable)
    arrived = taken & lands
    size = jnp.where(arrived, jnp.maximum(size, state.size), size)  # It was cut short to land.
    stuck = running & ~arrived & ~(size > _resolution(t, target))
    status = jnp.where(stuck, jnp.int32(jp.Status.NAN), state.status)
    steps = state.steps + (running & (gap != 0))
    point, probe = select(taken, (point, probe), (state.point, state.probe))
    is_stiff = state.is_stiff | (taken & (abs(end - t) * rate > 1))
    return _State(point, probe, size, steps, status, is_stiff), arrived | stuck | ~running


def _arrive(state: _State, target: jax.Array) -> tuple[_State, Any]:
    """The state after an interval, and the value to report. The first failure stands."""
    is_short = state.point.t != target
    status = jnp.where(state.status == jp.Status.DONE, verdict(capped=is_short), state.status)
    # A product, so that a value that was not reached has no finite derivative either.
    mark = jnp.where(status == jp.Status.DONE, 1, jnp.nan)
    y = jax.tree.map(lambda y: y * mark.astype(y.real.dtype), state.point.y)
    return state._replace(status=status), y


def _step(
    slope: Callable[[jax.Array, Any], Any], point: _Point, end: jax.Array, inside: jax.Array
) -> _Step:
    """Take one Dormand-Prince step from `point` to the time `end`."""
    h, slopes, ys = end - point.t, [point.slope], []

    def change(weights: Sequence[float]) -> Any:
        def combine(*ks: jax.Array) -> jax.Array:
            first, *rest = (w * k for w, k in zip(weights, ks, strict=True) if w)
            return h.astype(first.real.dtype) * sum(rest, first)

        return jax.tree.map(combine, *slopes)

    for fraction, weights in _STAGES:
        ys.append(jax.tree.map(jnp.add, point.y, change(weights)))
        slopes.append(slope(_within(point.t + fraction * h, inside), ys[-1]))
    return _Step(_Point(end, ys[-1], slopes[-1]), change(_ERROR), _Point(end, ys[-2], slopes[-2]))


def _rehearse(
    problem: _Problem, direction: _probe.Direction, state: _State, end: jax.Array, inside: jax.Array
) -> tuple[_Point, _probe.Probe, jax.Array, jax.Array]:
    """A step of the solution and the probe, its error, and the field's fastest rate.

    The error is in tolerances, and is NaN if the step is not finite.
    """
    (t, y, slope), probe = state.point, state.probe
    both = _Point(t, (y, probe.y), (slope, probe.slope))
    both, errors, other = _step(_probed_slope(problem, direction, t), both, end, inside)
    point = _Point(end, both.y[0], both.slope[0])
    probe = _probe.moved(probe, both.y[1], both.slope[1])
    weights = _probe.weights(probe, direction, point.y, problem.rtol, problem.atol)
    apart = jax.tree.map(jnp.subtract, (probe.y, probe.slope), (other.y[1], other.slope[1]))
    has_say = abs(end - t) > _PROBE_RESOLUTION * _resolution(t, end)
    probed = jnp.where(has_say, _probe.norm(errors[1], weights), 0)
    rate = jnp.where(has_say, _probe.stiffness(apart[0], apart[1], weights), 0)
    error = _norm(problem, errors[0], y, point.y)
    slack = jnp.where(state.is_stiff, 1, 1 + (_PROBE_SLACK - 1) * jnp.minimum(error / _STIRRING, 1))
    probe = _probe.finite(_probe.nudged(probe, weights), direction)
    return point, probe, jnp.maximum(error, probed / slack), rate


def _guarded(
    taken: jax.Array, problem: _Problem, point: _Point, end: jax.Array, inside: jax.Array
) -> tuple[_Problem, _Point, jax.Array, jax.Array]:
    """The operands of a step, such that a rejected one adds nothing to a derivative.

    It may have left the field's domain, and a zero cotangent times NaN is NaN.
    """
    if sum(x.size for x in jax.tree.leaves(problem) if eqx.is_array(x)) > _MOST_MASKED:
        return problem, point, jnp.where(taken, end, point.t), inside
    problem, point, end = masked(taken, (problem, point, end))
    return problem, point, end, inside


@eqx.filter_custom_jvp
def _repeat(operands: tuple[_Problem, _Point, jax.Array, jax.Array], found: _Point) -> _Point:
    """`found`, the result of a step that is known already, with that step's derivative."""
    return found


@_repeat.def_jvp
def _repeat_jvp(primals: Any, tangents: Any) -> Any:
    def step(operands: tuple[_Problem, _Point, jax.Array, jax.Array]) -> _Point:
        return _step(partial(_slope, operands[0]), *operands[1:]).point

    point, tangent = eqx.filter_jvp(step, primals[:1], tangents[:1])
    return _repeat(*primals), eqx.combine(tangent, jax.tree.map(jnp.zeros_like, point))


def _probed_slope(
    problem: _Problem, direction: _probe.Direction, t: jax.Array
) -> Callable[..., Any]:
    """The field of the pair of the solution and its probe."""

    def slope(t: jax.Array, y: Any, parameters: Any) -> Any:
        return _slope(_Problem(*parameters), t, y)

    return _probe.extend(slope, (problem.field, problem.args), direction, t)


def _slope(problem: _Problem, t: jax.Array, y: PyTree) -> PyTree:
    """The field at `(t, y)`, checked against the structure, shapes and dtypes of `y`."""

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


def _norm(problem: _Problem, value: PyTree, before: PyTree, after: PyTree) -> jax.Array:
    """The root mean square of `value`, in tolerances; NaN unless `after` is finite."""
    rtol, atol, *trees = frozen((problem.rtol, problem.atol, value, before, after))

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
