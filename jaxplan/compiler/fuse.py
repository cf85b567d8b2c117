"""Fusing connected differentiable calls.

Nodes that cannot fuse are barriers. Count the barriers on the longest path to each node: that
never falls along an edge, and rises past a barrier. So no path leaves and re-enters a connected
set of calls with one count, and fusing every such set leaves no cycle. Counting from the outputs
backwards is as safe, and a second round of that picks up the calls that were ready early.
"""

from collections.abc import Hashable, Mapping

from jaxplan.compiler.dag import Dag, Unit
from jaxplan.graph.kernels import Kernel
from jaxplan.graph.nodes import Bind, Body, Call, Index, Node
from jaxplan.graph.walk import all_nodes, needs


def fuse_calls(top: Body, effectful: frozenset[str]) -> dict[Body, Dag]:
    """For every body, what its plan has to order."""
    inner = (body for node in all_nodes(top.nodes) for body in node.bodies)
    return {body: _fuse(body, effectful) for body in (top, *inner)}


def _can_fuse(node: Node) -> bool:
    if isinstance(node, Call):
        kernel = node.kernel
        return isinstance(kernel, Kernel) and kernel.differentiable and not kernel.is_effect
    return isinstance(node, Index | Bind)


def _fuse(body: Body, effectful: frozenset[str]) -> Dag:
    place = {node.id: i for i, node in enumerate(body.nodes)}
    dag = Dag(
        [Unit((i,), _can_fuse(node), node.id in effectful) for i, node in enumerate(body.nodes)],
        [{place[use.node] for use in needs(node) if use.node in place} for node in body.nodes],
    )
    dag = _merge(dag, dag.count_before(lambda unit: not unit.can_fuse))

    # A call that feeds an effect must not come to wait for effects that this one could overlap.
    barriers = dag.count_after(lambda unit: not unit.can_fuse)
    stage = dag.count_before(lambda unit: unit.is_effectful)
    feeds = dag.count_after(lambda unit: unit.is_effectful)
    return _merge(dag, {i: (barriers[i], stage[i] if feeds[i] else None) for i in barriers})


def _merge(dag: Dag, level: Mapping[int, Hashable]) -> Dag:
    def joins(i: int, j: int) -> bool:
        return dag.units[i].can_fuse and dag.units[j].can_fuse and level[i] == level[j]

    return dag.contract(dag.components(range(len(dag.units)), joins))
