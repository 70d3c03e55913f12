"""Chooses whether the threads divide a recurrent layer's rows or its weights.

By rows, they never meet, but each streams all the weights at every step and keeps its own copy of
their gradients. By weights, they meet at every step.
"""

from trainrt.compiler import rules
from trainrt.compiler.target import Target
from trainrt.graph import Extent, Graph, Node, Value, numel
from trainrt.ops.matmul import PANEL_COLUMNS
from trainrt.ops.recurrent import RecurrentBackward, RecurrentOp, Slot


def divide_recurrent_layers(graph: Graph, target: Target) -> None:
    read = {value for node in graph.nodes for value in node.inputs}
    layers = [
        _Layer(node, node.op, read) for node in graph.nodes if isinstance(node.op, RecurrentOp)
    ]
    for layer in layers:
        while graph.threads > 2 and layer.has_too_many_copies() and not layer.goes_by_weights():
            graph.threads = (graph.threads + 1) // 2
    for layer in layers:
        layer.op.library_threads = graph.threads > 1 and layer.goes_by_weights()


class _Layer:
    def __init__(self, node: Node, op: RecurrentOp, read: set[Value | None]) -> None:
        self.op, self.graph, self.at_least = op, node.graph, node.graph.env.at_least
        self.batch = node.input.shape[op.batch_axis(node)]
        self.gates = numel(node.input.shape[:2]) * op.gate_size
        self.weight_gradients: Extent = 0
        if isinstance(op, RecurrentBackward):
            matrices = node.outputs[Slot.INPUT_WEIGHTS : Slot.HIDDEN_WEIGHTS + 1]
            self.weight_gradients = sum(numel(value.shape) for value in matrices if value in read)

    def has_too_many_copies(self) -> bool:
        return self._copies_outweigh(rules.GRADIENT_COPIES, self.gates)

    def goes_by_weights(self) -> bool:
        op, threads = self.op, self.graph.threads
        # Weights are divided in panels, and there must be as many as the rows could give threads.
        panels = -(-op.hidden_size // PANEL_COLUMNS)
        if panels < threads and self.at_least(self.batch, panels + 1):
            return False
        streams = any(
            op.gate_size * op.hidden_size >= weights and self.at_least(rows * threads, self.batch)
            for weights, rows in (
                (rules.WIDE_RECURRENCE, rules.ROWS_IF_WIDE),
                (rules.VERY_WIDE_RECURRENCE, rules.ROWS_IF_VERY_WIDE),
            )
        )
        return (
            streams
            or self.has_too_many_copies()
            or self._copies_outweigh(2 * rules.LARGE_WEIGHT, rules.COPIES_PER_GATE * self.gates)
        )

    def _copies_outweigh(self, *amounts: Extent) -> bool:
        copies = self.graph.threads * self.weight_gradients
        return not any(self.at_least(amount, copies) for amount in amounts)
