"""A function cut at its saved loops: compiled pieces, with the host running each loop between."""

import copy
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Var
from jax.sharding import Mesh

from jaxplan.control.iteration import COUNT, FLAG
from jaxplan.control.rewriting import equinox
from jaxplan.control.tracing.cost import size_in_bytes
from jaxplan.control.tracing.staging import Arrays, inner_jaxprs, type_of
from jaxplan.lowering.saved.loop import BY_LANE, WHOLE, SavedLoop, on_each_device, saved_loop_p
from jaxplan.lowering.saved.segments import Segments
from jaxplan.lowering.saved.window import Window

Finish = Callable[[Arrays], Any]
"""From the results of the last loop to those of the function."""
Drive = Callable[[Segments, Finish | None], Arrays]
"""Takes a loop through its passes, and gives `(*carry, *history, passes, done)`.

It gets a `Finish` if calling that early, with some lanes unfinished, does no harm.
"""


class _Piece(NamedTuple):
    takes: list[Any]
    gives: list[Any]
    run: Any
    """`(takes, results of the loop before) -> (gives, what the next loop or the caller needs)`."""
    next_loop: Window | None


def is_cut(closed: Any) -> bool:
    return any(eqn.primitive is saved_loop_p for eqn in closed.jaxpr.eqns)


class Pieces:
    """The function `closed`, whose results have the structure `results`.

    With a `mesh`, that is what one device does. The devices then share its first `shared` inputs.
    The other inputs and the results have a row for each lane.
    """

    def __init__(
        self,
        closed: Any,
        results: Any,
        mesh: Mesh | None = None,
        shared: int = 0,
        stoppable: bool = False,
    ) -> None:
        jaxpr = closed.jaxpr
        self._results, self._inputs = results, jaxpr.invars
        self._consts = dict(zip(jaxpr.constvars, closed.consts, strict=True))
        cuts = [i for i, eqn in enumerate(jaxpr.eqns) if eqn.primitive is saved_loop_p]
        loops = {
            i: replace(jaxpr.eqns[i].params["saved"], stoppable=stoppable, mesh=mesh) for i in cuts
        }
        self._can_finish = all(map(_is_harmless, jaxpr.eqns[cuts[-1] + 1 :]))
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
            window = Window(loops[stop]) if stop in loops else None
            self._pieces.insert(0, _Piece(list(takes), gives, run, window))

    def compile(self, *args: Any) -> int:
        """Compile for arguments of these types. Gives roughly the bytes that each device needs."""
        types = {v: _plain_type(jax.typeof(x)) for v, x in self._values(args).items()}
        results: Arrays = []
        most = kept = 0
        for number, piece in enumerate(self._pieces):
            run = piece.run.lower([types[v] for v in piece.takes], results).compile()
            self._pieces[number] = piece._replace(run=ForEachThread(run))
            gives, rest = jax.tree.map(_plain_type, run.out_info)
            types.update(zip(piece.gives, gives, strict=True))
            needs = bytes_needed(run)
            most, kept = max(most, kept + sum(needs)), kept + needs[1]
            if window := piece.next_loop:
                passes, done = (type_of(t, [window.loop.total]) for t in (COUNT, FLAG))
                advance = window.advance.lower(*rest, done, COUNT, COUNT).compile()
                window.advance = ForEachThread(advance)
                results = [*rest[1], *window.loop.host_history, passes, done]
                kept += sum(map(size_in_bytes, window.loop.host_history))
                most = max(most, kept + sum(bytes_needed(advance)))
        return most

    def _values(self, args: Any) -> dict[Any, Any]:
        return self._consts | dict(zip(self._inputs, jax.tree.leaves(args), strict=True))

    def __call__(self, drive: Drive, *args: Any) -> Any:
        values, (*pieces, last) = self._values(args), self._pieces

        def finish(results: Arrays) -> Any:
            return self._results.unflatten(last.run([values[v] for v in last.takes], results)[1])

        results: Arrays = []
        for piece in pieces:
            gives, start = piece.run([values[v] for v in piece.takes], results)
            values.update(zip(piece.gives, gives, strict=True))
            assert piece.next_loop is not None
            can_finish = self._can_finish and piece is pieces[-1]
            results = list(drive(Segments(piece.next_loop, *start), finish if can_finish else None))
        return finish(results)


def _plain_type(info: Any) -> jax.ShapeDtypeStruct:
    """JAX would record a sharding's mesh in the next trace, and refuse it under `shard_map`."""
    return jax.ShapeDtypeStruct(info.shape, info.dtype, weak_type=info.weak_type)


class ForEachThread(threading.local):
    """Something that JAX has compiled, for threads to call at once.

    JAX makes other threads wait for the whole of its first call, which on a CPU may run the
    computation too. So each thread calls a copy, which shares the executable.
    """

    def __init__(self, compiled: jax.stages.Compiled) -> None:
        self._own = copy.copy(compiled)

    def __call__(self, *args: Any) -> Any:
        return self._own(*args)


def bytes_needed(compiled: Any) -> tuple[int, int]:
    """Those of its temporaries, and of its results."""
    memory = compiled.memory_analysis()
    return (memory.temp_size_in_bytes, memory.output_size_in_bytes) if memory else (0, 0)


def _is_harmless(eqn: Any) -> bool:
    """Whether it has no effect, is sure to end, and gives a lane the same bits in any company."""
    if equinox.is_error_check(eqn):
        return True
    if eqn.effects or eqn.primitive.name in ("while", "pure_callback"):
        return False
    if (call := eqn.params.get("call")) and call.iteration.stops:
        return False
    is_sorted = eqn.params.get("is_batched") is not None  # A branch groups its lanes by arm.
    return not is_sorted and all(_is_harmless(x) for body in inner_jaxprs(eqn) for x in body.eqns)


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
