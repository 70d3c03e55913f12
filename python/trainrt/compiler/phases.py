"""Puts the nodes in the order of their phases."""

from trainrt.compiler.target import Target
from trainrt.graph import Graph, Phase


def order_by_phase(graph: Graph, target: Target) -> None:
    """Only writes stay in the commit. What passes added for them belongs to the computation."""
    for node in graph.nodes:
        if node.phase is Phase.COMMIT and not node.op.has_effect:
            node.phase = Phase.COMPUTE
    graph.nodes.sort(key=lambda node: node.phase)
