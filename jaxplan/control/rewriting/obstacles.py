"""Why one of JAX's loops or branches stays JAX's own."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.sharding import AxisType

from jaxplan.control.rewriting import equinox
from jaxplan.control.tracing.cost import operations_in
from jaxplan.control.tracing.staging import equations
from jaxplan.core.settings import current_backend

_MARK = "left to JAX: "
_LARGE = 10_000
"""Elements and multiply-adds in a pass. Each takes about four of a kernel's operations."""


class Obstacle(NamedTuple):
    reason: str
    covers_inside: bool = True
    """Whether the loops in it stay as they were written, too."""


def fixed_obstacle(eqn: core.JaxprEqn) -> Obstacle | None:
    """What our primitives cannot hold, however their lanes run."""
    inside = [inner for body in core.jaxprs_in_params(eqn.params) for inner in equations(body)]
    types = [v.aval for x in (eqn, *inside) for v in (*x.invars, *x.outvars)]
    if any(hasattr(t, "inner_aval") for t in types):
        return Obstacle("it uses a mutable array from jax.new_ref")
    if not all(hasattr(v.aval, "shape") for v in (*eqn.invars, *eqn.outvars)):
        return Obstacle("it carries something that is not an array")
    if any(not isinstance(n, int) for t in types for n in getattr(t, "shape", ())):
        return Obstacle("its shapes are symbolic")
    if any(map(_is_sharded, types)):
        return Obstacle("it runs under explicit sharding")
    if any(hasattr(effect, "name") for effect in eqn.effects):
        return Obstacle("it uses a collective, such as lax.psum, on a named axis")
    if any(inner.primitive.name == "check" for inner in inside):
        return Obstacle("it holds a checkify.check, which only JAX's own loops can carry")
    return None


def obstacle(eqn: core.JaxprEqn, lanes_are_apart: bool) -> Obstacle | None:
    """What keeps a `while`, `scan` or `cond` equation from becoming one of our primitives.

    With `lanes_are_apart`, it lies in something whose lanes never see each other.
    """
    if fixed := fixed_obstacle(eqn):
        return fixed
    bodies = list(core.jaxprs_in_params(eqn.params))
    inside = [inner for body in bodies for inner in equations(body)]
    if eqn.params.get("branches_platforms"):
        return Obstacle("it chooses by platform")
    is_equinoxs, is_scan = equinox.is_loop(eqn), eqn.primitive.name == "scan"
    if is_equinoxs and equinox.reports_on_batch(eqn):
        return Obstacle("it reports on the whole batch, as a progress meter does")
    if not lanes_are_apart and equinox.reads_across_lanes(eqn):
        return Obstacle("it reads across lanes, with an unvmap function", is_equinoxs)
    fetches = any(inner.primitive.name == "io_callback" and inner.outvars for inner in inside)
    if eqn.primitive.name == "cond" and fetches and not lanes_are_apart:
        return Obstacle("an arm takes values from io_callback, and must not run again", False)
    if is_scan and eqn.params["length"] == 0:
        return Obstacle("it has no passes", False)
    # These have a reverse mode already, so it is only as kernels that they gain.
    if (is_scan or is_equinoxs) and current_backend() != "native":
        if eqn.effects and not is_equinoxs:
            return Obstacle("its body has an effect, such as printing or a callback", False)
        if (count := sum(map(operations_in, bodies))) > _LARGE:
            return Obstacle(
                f"a pass computes {count:,} numbers, which XLA does faster", is_equinoxs
            )
    return None


def left_to_jax(reason: str) -> AbstractContextManager[Any]:
    """A context that marks equations with a reason, which outlives their transformations."""
    return jax.named_scope(_MARK + reason)


def reason_on(eqn: core.JaxprEqn) -> str | None:
    """The reason that an equation was marked with, if any."""
    names = [scope.name for scope in eqn.source_info.name_stack.stack]
    return next((x.removeprefix(_MARK) for x in reversed(names) if x.startswith(_MARK)), None)


def scope_of(eqn: core.JaxprEqn) -> str | None:
    """The innermost name that an equation was traced under, besides marks and transformations."""
    names = [x.name for x in eqn.source_info.name_stack.stack if type(x).__name__ == "Scope"]
    return next((name for name in reversed(names) if not name.startswith(_MARK)), None)


def _is_sharded(aval: Any) -> bool:
    """Whether a type says where its array lives, as in `shard_map` with `check_vma=True`."""
    if (sharding := getattr(aval, "sharding", None)) is None:
        return False
    varying = getattr(getattr(aval, "mat", None), "varying", None)
    return bool(varying) or AxisType.Explicit in sharding.mesh.axis_types
