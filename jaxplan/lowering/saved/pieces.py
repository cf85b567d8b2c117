"""A function cut at its saved loops: compiled pieces, with the host running each loop between."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Var
from jax.sharding import Mesh

from jaxplan.control.tracing.cost import size_in_bytes
from jaxplan.control.tracing.staging import Arrays
from jaxplan.lowering.saved.loop import BY_LANE, WHOLE, SavedLoop, on_each_device, saved_loop_p

Drive = Callable[[SavedLoop, Arrays, Arrays], Arrays]
"""`(loop, operands, first carry) -> (*carry, *history, passes, done)`."""


class _Piece(NamedTuple):
    takes: list[Any]
    gives: list[Any]
    run: Any
    """`(takes, results of the loop before) -> (gives, what the next loop or the caller needs)`."""
    next_loop: SavedLoop | None


class Pieces:
    """`fn` for arguments of the types of `args`.

    With a `mesh`, `fn` is what one device does. Its last argument and its results then have a row
    for each lane, and the devices share its other arguments.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        mesh: Mesh | None = None,
        stoppable: bool = False,
    ) -> None:
        closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        jaxpr = closed.jaxpr
        self._results = jax.tree.structure(shapes)
        self._consts = dict(zip(jaxpr.constvars, closed.consts, strict=True))
        self._inputs = jaxpr.invars
        made_here = (v.aval for eqn in jaxpr.eqns for v in eqn.outvars)
        self.nbytes = 2 * max(
            (size_in_bytes(t) for t in made_here if hasattr(t, "dtype")), default=0
        )
        cuts = [i for i, eqn in enumerate(jaxpr.eqns) if eqn.primitive is saved_loop_p]
        loops = {
            i: replace(jaxpr.eqns[i].params["saved"], stoppable=stoppable, mesh=mesh) for i in cuts
        }
        shared = len(jax.tree.leaves(args[:-1]))
        specs = dict.fromkeys([*jaxpr.constvars, *jaxpr.invars[:shared]], WHOLE)
        specs |= dict.fromkeys(jaxpr.invars[shared:], BY_LANE)

        self._pieces: list[_Piece] = []
        needed: dict[Any, None] = {}
        for start, stop in reversed(list(zip([-1, *cuts], [*cuts, len(jaxpr.eqns)], strict=True))):
            eqns = jaxpr.eqns[start + 1 : stop]
            from_loop = jaxpr.eqns[start].outvars if start in loops else []
            ends = jaxpr.eqns[stop].invars if stop in loops else jaxpr.outvars
            made = {*from_loop, *(v for eqn in eqns for v in eqn.outvars)}
            gives = [v for v in needed if v in made]
            used = (*(v for eqn in eqns for v in eqn.invars), *ends)
            takes = dict.fromkeys(v for v in used if isinstance(v, Var) and v not in made)
            needed |= takes
            part = _part(jaxpr, [*takes, *from_loop], eqns, [*gives, *ends])
            piece = _function(part, len(gives), loops.get(start), loops.get(stop))
            run = _spread(piece, mesh, list(map(specs.get, takes)), stop in loops)
            self._pieces.insert(0, _Piece(list(takes), gives, run, loops.get(stop)))

    def __call__(self, drive: Drive, *args: Any) -> Any:
        values = self._consts | dict(zip(self._inputs, jax.tree.leaves(args), strict=True))
        results: Arrays = []
        for piece in self._pieces:
            gives, results = piece.run([values[v] for v in piece.takes], results)
            values.update(zip(piece.gives, gives, strict=True))
            if piece.next_loop is not None:
                results = drive(piece.next_loop, *results)
        return jax.tree.unflatten(self._results, results)


def unwrapped(fn: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """`fn`, traced once. Unlike `jit`, this leaves its loops at the top of a jaxpr around it."""
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)

    def replay(*args: Any) -> Any:
        outs = jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), outs)

    return replay


def _part(jaxpr: Any, invars: Sequence[Any], eqns: Sequence[Any], outvars: Sequence[Any]) -> Any:
    names = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
    return type(jaxpr)((), invars, outvars, eqns, jaxpr.effects, names)


def _function(part: Any, count: int, before: SavedLoop | None, after: SavedLoop | None) -> Any:
    def piece(values: Arrays, results: Arrays) -> tuple[Arrays, Any]:
        outs = jax.core.eval_jaxpr(part, (), *values, *(before.leave(results) if before else ()))
        return outs[:count], after.enter(outs[count:]) if after else outs[count:]

    return piece


def _spread(piece: Any, mesh: Mesh | None, specs: list[Any], has_next_loop: bool) -> Any:
    """`piece` on each device. A value with no spec is an earlier piece's, stacked by device."""
    if mesh is None:
        return jax.jit(piece)

    def stacked(values: Arrays) -> Arrays:
        return [jnp.asarray(x)[None] for x in values]

    def on_device(values: Arrays, results: Arrays) -> tuple[Arrays, Any]:
        own = [x[0] if spec is None else x for x, spec in zip(values, specs, strict=True)]
        gives, rest = piece(own, results)
        return stacked(gives), (stacked(rest[0]), rest[1]) if has_next_loop else rest

    in_specs = [BY_LANE if spec is None else spec for spec in specs], BY_LANE
    return on_each_device(on_device, mesh, in_specs)
