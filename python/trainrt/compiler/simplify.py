"""Rewrites that leave every result as it is, and the removal of nodes that nothing reads."""

from collections.abc import Sequence

from trainrt.compiler.target import Target
from trainrt.graph import Cut, Graph, Node, Value
from trainrt.ops import views
from trainrt.ops.recurrent import Recurrent, Slot


def remove_dead_nodes(graph: Graph, target: Target) -> None:
    read: set[Value | None] = set()
    live = []
    for node in reversed(graph.nodes):
        if node.op.has_effect or not read.isdisjoint(node.outputs):
            read.update(node.inputs)
            live.append(node)
    graph.nodes = live[::-1]


def remove_substitutions(graph: Graph, target: Target) -> None:
    """A write under no_grad is `substitute(old, new)`, which only `differentiate` needs."""

    def get_new_value(node: Node) -> Sequence[Value] | None:
        if node.op.kind != "substitute":
            return None
        new = node.operands[1]
        # A view of a placeholder stays copied, since a commit must not read state.
        return [new] if new.shape == node.output.shape and not new.root.placeholder else None

    if any(node.op.kind == "substitute" for node in graph.nodes):
        graph.rewrite(get_new_value)


def read_final_states(graph: Graph, target: Target) -> None:
    """A recurrent layer's last output is its final state, which needs no sequence written out,
    and whose gradient needs no sequence of zeros."""
    graph.rewrite(_as_final_state)


def _as_final_state(node: Node) -> Sequence[Value] | None:
    if not isinstance(node.op, views.Slice) or node.detached:
        return None
    layer = node.input.node
    if not isinstance(layer.op, Recurrent) or layer.inputs[Slot.LENGTHS]:
        return None
    time = 1 - layer.op.batch_axis(layer)
    last = Cut(time, 0 if layer.op.reverse else layer.input.shape[time] - 1, None)
    return [layer.outputs[1]] if node.input is layer.output and node.op.window == (last,) else None
