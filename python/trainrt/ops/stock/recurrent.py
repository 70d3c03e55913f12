"""One direction of one recurrent layer, on oneDNN's RNN, LSTM and linear-before-reset GRU."""

from collections.abc import Sequence

from trainrt.graph import Cut, Extent, Gradients, Lowering, Node, Phase, Value, numel
from trainrt.ops import assemble, views
from trainrt.ops.recurrent import CELLS, GRADIENT_SLOTS, Recurrent, Slot
from trainrt.ops.stock.base import StockOp

# The primitive keeps one float32 sum for a bias's gradient, whose error grows with the steps.
_MAX_STEPS = 512


class _RnnOp(StockOp):
    def __init__(self, cell: str, reverse: bool) -> None:
        super().__init__(CELLS[cell].kind)
        self.cell = cell
        self.reverse = reverse

    def work(self, node: Node) -> Extent:
        return self.flops(node)

    def flops(self, node: Node) -> Extent:
        matrices = node.inputs[Slot.INPUT_WEIGHTS : Slot.HIDDEN_WEIGHTS + 1]
        return 2 * numel(node.input.shape[:2]) * sum(numel(m.shape) for m in matrices if m)


class Rnn(_RnnOp):
    """Inputs: Recurrent's, time-major and without the lengths. Outputs: the sequence, the final
    hidden state and memory, and the workspace. It runs forward_training only if that is read."""

    weight_slots = range(Slot.INPUT_WEIGHTS, len(GRADIENT_SLOTS))

    def gradient(
        self, node: Node, cotangents: Sequence[Value | None], needs: Sequence[bool]
    ) -> Gradients:
        inputs = [*node.inputs, *self._results(node), node.outputs[-1], *cotangents[:3]]
        shapes = [value.shape if value else (0,) for value in node.inputs]
        return node.graph.add_node(RnnBackward(self.cell, self.reverse), inputs, shapes)

    def lower(self, node: Node, kernels: Lowering) -> None:
        reads = [kernels.dense(value) if value else None for value in node.inputs]
        writes = [kernels.write(value) if value else None for value in self._results(node)]
        workspace = node.outputs[-1]
        writes.append(kernels.workspace(workspace) if kernels.is_read(workspace) else None)
        kernels.emit("onednn_rnn", reads, writes, cell=self.cell, reverse=self.reverse)

    def _results(self, node: Node) -> list[Value | None]:
        output, hidden, memory, _ = node.outputs
        return [output, hidden, memory if self.cell == "lstm" else None]


class RnnBackward(_RnnOp):
    """Inputs: forward's inputs and outputs, then the gradients of its three results."""

    def flops(self, node: Node) -> Extent:
        return 2 * super().flops(node)

    def lower(self, node: Node, kernels: Lowering) -> None:
        kernels.emit(
            "onednn_rnn_backward",
            [kernels.dense(value) if value else None for value in node.inputs],
            [kernels.write_if_read(value) for value in node.outputs],
            cell=self.cell,
            reverse=self.reverse,
            repeatable=node.phase is Phase.PULLBACK,
        )


def rnn(layer: Recurrent, node: Node) -> Sequence[Value]:
    """The results of a node of the tuned op, which has no lengths."""
    # Sequences stay time-major between layers, so only the first and the last are copied.
    order = (1, 0, 2) if layer.batch_first else (0, 1, 2)
    inputs = [node.inputs[slot] for slot in GRADIENT_SLOTS[1:]]
    x = views.permute(node.input, order)
    output, hidden, memory = _add_primitives(layer, x, inputs[:2], inputs[2:])
    return views.permute(output, order), hidden, memory


def _add_primitives(
    layer: Recurrent, x: Value, state: Sequence[Value | None], weights: Sequence[Value | None]
) -> Sequence[Value]:
    """The sequence and the final state. A long sequence runs as two halves, recursively."""
    steps = x.shape[0]
    if not x.graph.env.at_least(steps, _MAX_STEPS + 1):
        final = (x.shape[1], layer.hidden_size)
        shapes = [(steps, *final), final, final, (0,)]
        return x.graph.add_node(Rnn(layer.cell, layer.reverse), [x, *state, *weights], shapes)[:3]
    direction = -1 if layer.reverse else 1
    first, second = [Cut(0, 0, steps // 2), Cut(0, steps // 2, steps - steps // 2)][::direction]
    head, hidden, memory = _add_primitives(layer, views.cut(x, first), state, weights)
    state = [hidden, memory if layer.cell == "lstm" else None]
    tail, hidden, memory = _add_primitives(layer, views.cut(x, second), state, weights)
    return assemble.concatenate([head, tail][::direction], 0), hidden, memory
