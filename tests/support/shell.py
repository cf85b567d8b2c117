"""Helpers for tests of steps, children and stores."""

import jaxplan as jp


class Crash(BaseException):
    """Ends a run as a kill would: no step catches it, and nothing more is recorded."""


def graph_of(build, **defaults):
    """A graph whose output `y` is `build(g, *inputs)`."""
    g = jp.Graph()
    g.output(y=build(g, *(g.input(name, default=value) for name, value in defaults.items())))
    return g


def step_graph(step, *args, **options):
    return graph_of(lambda g: g.step(step, *args, **options))


def run_step(step, *args, **options):
    """The `Run` of a graph of one step."""
    return jp.compile(step_graph(step, *args)).run({}, **options)


def through_host(x):
    return x


through_host = jp.kernel(host=True)(through_host)


def crash_at(passes):
    """An `on_event` that ends the run once a loop has reached `passes`."""

    def on_event(event):
        if event.kind == "progress" and event.data["passes"] >= passes:
            raise Crash

    return on_event


def progress(run):
    return [event.data["passes"] for event in run.events if event.kind == "progress"]
