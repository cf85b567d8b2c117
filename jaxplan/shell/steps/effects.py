"""Calling ordinary Python: a step's effects, and host and cached kernels."""

import asyncio
import inspect
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import jax

from jaxplan.core.errors import StoreError
from jaxplan.core.host import to_host
from jaxplan.core.identity import fingerprint
from jaxplan.core.identity.hashes import short_name
from jaxplan.core.identity.reads import States, changed, watching
from jaxplan.core.numerics import current_numerics
from jaxplan.core.requests import Effect, running_effect
from jaxplan.core.threads.cancelling import Cancelled, CancelScope
from jaxplan.core.threads.waiting import start
from jaxplan.core.values import function_name
from jaxplan.graph.nodes import Call
from jaxplan.graph.semantics.operations import blame
from jaxplan.shell.context import JournalEntry, RunContext
from jaxplan.shell.dependencies import depend_on, host_call
from jaxplan.shell.wide import hold, read_wide
from jaxplan.store import Store
from jaxplan.store.cache import cached
from jaxplan.store.origins import erase_cached, load_reads, replace_reads

enclosing_scope: ContextVar[CancelScope | None] = ContextVar("enclosing_scope", default=None)
"""That of the running effect, so that a program which it calls stops with it."""
watched_files: ContextVar[tuple[str, ...]] = ContextVar("watched_files", default=())
"""Digests of the files that a cached kernel may open, though it is given only their names."""
recomputed: ContextVar[set[str] | None] = ContextVar("recomputed", default=None)
"""If earlier cached results are not to be trusted: the keys of those that have been made since."""


class Failure(Exception):
    """A request failed with `error`, which its step may catch. `effect` names an effect's."""

    def __init__(self, error: Exception, effect: str | None = None) -> None:
        self.error, self.effect = error, effect


def run_effect(place: RunContext, node: str, effect: Effect, within: str) -> Any:
    name = function_name(effect.fn)
    slot = place.slot(node, name, (effect.args, effect.kwargs), within)
    if slot.is_filled:
        value = slot.load()
    else:
        with _running(place, slot), host_call(effect.fn, (effect.args, effect.kwargs)):
            value = _try(place, node, effect, name)
        slot.save(value)
    _announce(place, node, name, slot)
    return value


def run_kernel(node: Call, place: RunContext) -> Any:
    kernel = place.script.registry.resolve(node.kernel, node.id)
    given = [read_wide(place, arg) for arg in node.args]
    what = f"kernel {kernel.name!r}"

    def compute() -> Any:
        if not kernel.host:
            return place.script.alone(node).run(place)[0]
        args, kwargs = to_host(given)
        with blame(node.id, what), _running(place, slot):
            return to_host(_call(place, partial(kernel.fn, *args, **kwargs), None))

    slot, journal = place.slot(node.id, kernel.name, given), place.session.journal
    if slot.is_filled:
        value = slot.load()
    elif kernel.cache and journal is not None:
        if kernel.host:
            content = to_host(given)
        else:
            alone = place.script.alone(node)
            with watching(None):
                prepared, _ = alone.prepare(place.values, place.seed, place.position)
            content = given, prepared.executable.digest
        code = place.script.kernel_digests.of(node.id, kernel)
        settings = jax.enable_x64.value, current_numerics(), *watched_files.get()
        key = fingerprint(code, content, *settings)
        value = slot.save(_cached(journal.store, slot, key, compute, host_call(kernel.fn, given)))
    else:
        with host_call(kernel.fn, given):
            value = compute()
        slot.save(value)
    _announce(place, node.id, kernel.name, slot)
    with blame(node.id, what):
        return hold(place, value, "its result")


def _cached(
    store: Store,
    slot: JournalEntry,
    key: str,
    compute: Callable[[], Any],
    call: AbstractContextManager[States],
) -> Any:
    """The result under `key`, unless what was read for it has changed."""
    fresh = recomputed.get()
    try:
        states = load_reads(store, key)
        is_stale = bool(changed(states))
    except StoreError:
        is_stale = True
    if is_stale or (fresh is not None and key not in fresh):
        erase_cached(store, key)
        replace_reads(store, [key], states := {})

    def compute_watched() -> Any:
        with call as found:
            value = compute()
        if found or states:
            replace_reads(store, [key], found)
        return value

    value = cached(store, slot.codec, key, compute_watched)
    depend_on(states)
    if fresh is not None:
        fresh.add(key)
    return value


def _id(place: RunContext, slot: JournalEntry) -> str:
    return short_name(place.session.name, slot.key)


def _announce(place: RunContext, node: str, name: str, slot: JournalEntry) -> None:
    message = f"{name} {'was replayed' if slot.is_filled else 'has run'}"
    place.emit("effect", node, message, name=name, id=_id(place, slot), replayed=slot.is_filled)


@contextmanager
def _running(place: RunContext, slot: JournalEntry) -> Iterator[None]:
    name, scope = running_effect.set(_id(place, slot)), enclosing_scope.set(place.scope)
    try:
        yield
    finally:
        running_effect.reset(name)
        enclosing_scope.reset(scope)


def _try(place: RunContext, node: str, effect: Effect, name: str) -> Any:
    call = partial(effect.fn, *effect.args, **effect.kwargs)
    for attempt in range(effect.retries + 1):
        place.check()
        try:
            return to_host(_call(place, call, effect.timeout))
        except Exception as error:
            if attempt == effect.retries:
                raise Failure(error, name) from None
            message = f"{name} raised {error!r}, and is tried again"
        place.emit("retry", node, message, name=name, attempt=attempt + 1)


def _call(place: RunContext, call: Callable[[], Any], timeout: float | None) -> Any:
    """A plain function runs on this thread, unless it may have to be left behind."""
    scope, began = place.scope, time.monotonic()
    if timeout is None or inspect.iscoroutinefunction(call):
        result = call()
    else:
        running = start(call)
        try:
            if not scope.wait(running, timeout):
                raise _late(timeout)
        except Cancelled:
            scope.drain([running])
            if not running.done():
                raise
        result = running.result()
    if not inspect.isawaitable(result):
        return result
    awaited, cancel = place.session.event_loop.submit(result)
    try:
        if scope.wait(awaited, timeout and timeout - (time.monotonic() - began)):
            if isinstance(error := awaited.exception(), asyncio.CancelledError):
                raise RuntimeError("something that the effect awaited was cancelled") from error
            return awaited.result()
        raise _late(timeout)
    finally:
        if not awaited.done():
            cancel()
            ending = CancelScope(scope)
            ending.cancel()
            ending.drain([awaited])


def _late(timeout: float | None) -> TimeoutError:
    return TimeoutError(f"the effect did not finish within its timeout of {timeout} s")
