"""A subgraph that is placed on another machine."""

from typing import Any

from jaxplan.core.values import normalise
from jaxplan.graph.nodes import Remote
from jaxplan.shell.place import Place


def run_remote(node: Remote, place: Place) -> Any:
    place.warn(node.id, f"node {node.id!r} runs locally: no Ray cluster is connected.")
    return place.run(node.body, normalise(place.read(node.args[0])))[0]
