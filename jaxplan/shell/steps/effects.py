"""Calling ordinary Python: a step's effects, and host and cached kernels."""

import asyncio
import inspect
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from jaxplan.core.host import to_host
from jaxplan.core.identity.hashes import short_name
from jaxplan.core.identity.reads import watching
from jaxplan.core.requests import Effect, running_effect
from jaxplan.core.threads.cancelling import Cancelled, CancelScope
from jaxplan.core.threads.waiting import start
from jaxplan.core.values import PyTree, function_name
from jaxplan.graph.nodes import Call
from jaxplan.graph.semantics.operations import blame
from jaxplan.lowering.function import Arguments, Prepared
from jaxplan.lowering.region import LoweredRegion
from jaxplan.shell.context import Failure, RunContext, enclosing_scope
from jaxplan.store.cache import cache_key, cached
from jaxplan.store.dependencies import host_call
from jaxplan.store.replay import JournalEntry


def run_effect(context: RunContext, node: str, effect: Effect, within: str) -> Any:
    name = function_name(effect.fn)
    entry = context.entry(node, name, (effect.args, effect.kwargs), within)
    if entry.is_filled:
        value = entry.load()
    else:
        with _running(context, entry), host_call(effect.fn, (effect.args, effect.kwargs)):
            value = _try(context, node, effect, name)
        entry.save(value)
    _announce(context, node, name, entry)
    return value


def run_kernel(node: Call, context: RunContext) -> PyTree:
    """The value of a host kernel, or of a cached one."""
    compiled, journal = context.compiled, context.session.journal
    kernel = compiled.registry.resolve(node.kernel, node.id)
    inputs = [context.read_wide(arg) for arg in node.args]
    entry, what = context.entry(node.id, kernel.name, inputs), f"kernel {kernel.name!r}"

    def prepare() -> tuple[Prepared, Arguments]:
        region = compiled.part(node, lambda: LoweredRegion.for_outputs([node]))
        return region.prepare(context.values, context.seed, context.position)

    def compute() -> PyTree:
        if not kernel.host:
            prepared, arguments = prepare()
            return prepared.executable.results.fill(prepared.run(arguments)[0])[0]
        args, kwargs = to_host(inputs)
        with blame(node.id, what), _running(context, entry):
            return to_host(_call(context, partial(kernel.fn, *args, **kwargs), None))

    if entry.is_filled:
        value = entry.load()
    elif kernel.cache and journal is not None:
        with watching(None):
            content = to_host(inputs) if kernel.host else (inputs, prepare()[0].executable.digest)
        key = cache_key(compiled.code.cached_kernels.of(node.id, kernel), content)
        value = cached(journal.store, entry.codec, key, compute, host_call(kernel.fn, inputs))
        entry.save(value)
    else:
        with host_call(kernel.fn, inputs):
            value = compute()
        entry.save(value)
    _announce(context, node.id, kernel.name, entry)
    with blame(node.id, what):
        return context.hold(value, "its result")


def _id(context: RunContext, entry: JournalEntry) -> str:
    return short_name(context.session.name, entry.key)


def _announce(context: RunContext, node: str, name: str, entry: JournalEntry) -> None:
    message = f"{name} {'was replayed' if entry.is_filled else 'has run'}"
    context.emit(
        "effect", node, message, name=name, id=_id(context, entry), replayed=entry.is_filled
    )


@contextmanager
def _running(context: RunContext, entry: JournalEntry) -> Iterator[None]:
    name, scope = running_effect.set(_id(context, entry)), enclosing_scope.set(context.scope)
    try:
        yield
    finally:
        running_effect.reset(name)
        enclosing_scope.reset(scope)


def _try(context: RunContext, node: str, effect: Effect, name: str) -> Any:
    call = partial(effect.fn, *effect.args, **effect.kwargs)
    for attempt in range(effect.retries + 1):
        context.check()
        try:
            return to_host(_call(context, call, effect.timeout))
        except Exception as error:
            if attempt == effect.retries:
                raise Failure(error, name) from None
            message = f"{name} raised {error!r}, and is tried again"
        context.emit("retry", node, message, name=name, attempt=attempt + 1)


def _call(context: RunContext, call: Callable[[], Any], timeout: float | None) -> Any:
    """A plain function runs on this thread, unless it may have to be left behind."""
    scope, began = context.scope, time.monotonic()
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
    awaited, cancel = context.session.event_loop.submit(result)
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
