"""Counting what XLA really compiles."""

from contextlib import contextmanager

import jax


@contextmanager
def counting_compiles():
    """A list that gets the name of each function that the backend compiles."""
    compiled = []

    def listen(event, duration, fun_name=None, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            compiled.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
