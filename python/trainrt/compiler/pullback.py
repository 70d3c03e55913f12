"""Lets a pullback own what it reads."""

from trainrt.compiler.target import Target
from trainrt.graph import Graph, Origin, Phase, Role, Value
from trainrt.ops import pointwise


def copy_what_pullback_reads(graph: Graph, target: Target) -> None:
    """Inputs and buffers may change before a pullback runs, so forward keeps copies for it.

    Parameters are not copied: the pullback refuses to run once they have changed.
    """
    if not graph.nodes or graph.nodes[-1].phase is not Phase.PULLBACK:
        return
    forward = [node for node in graph.nodes if node.phase is not Phase.PULLBACK]
    backward = [node for node in graph.nodes if node.phase is Phase.PULLBACK]
    graph.nodes, graph.phase = forward, Phase.COMPUTE
    graph.origin = Origin("", "save", traced=False)
    kept: dict[Value, Value] = {}

    def keep(value: Value) -> Value:
        if value not in kept:
            node = value.node
            kept[value] = (
                pointwise.copy(value)
                if value.placeholder
                else graph.add(node.op, [keep(node.input)], value.shape, value.dtype)
            )
        return kept[value]

    for node in backward:
        node.inputs = tuple([keep(v) if v and _may_change(v) else v for v in node.inputs])
    graph.nodes += backward
    graph.origin = None


def _may_change(value: Value) -> bool:
    placeholder = value.root.placeholder
    if placeholder is None or Phase.PULLBACK in (value.node.phase, value.root.node.phase):
        return False
    return placeholder.role is not Role.CONSTANT and not placeholder.is_parameter
