"""PReLU on oneDNN's primitive. Each mode and layout is viewed as one slope for each channel."""

from collections.abc import Sequence

from trainrt.graph import Gradients, Lowering, Node, Shape, Value, View
from trainrt.ops.stock.base import StockOp, around_channels, is_training


class Prelu(StockOp):
    """Inputs: x, and the slopes in a shape that broadcasts against it."""

    def gradient(
        self, node: Node, cotangents: Sequence[Value | None], needs: Sequence[bool]
    ) -> Gradients:
        shapes = [value.shape for value in node.operands]
        return node.graph.add_node(
            PreluBackward("prelu_backward"), [*node.inputs, *cotangents], shapes
        )

    def lower(self, node: Node, kernels: Lowering) -> None:
        reads, shape = _read(node, kernels)
        y = kernels.write(node.output).regrouped(shape)
        kernels.emit("onednn_prelu", reads, [y], training=is_training(node))


class PreluBackward(StockOp):
    """Inputs: forward's, and its output's gradient. Outputs: the gradients of x and the slopes."""

    def lower(self, node: Node, kernels: Lowering) -> None:
        writes = [kernels.write_if_read(value) for value in node.outputs]
        kernels.emit("onednn_prelu_backward", _read(node, kernels)[0], writes)


def _read(node: Node, kernels: Lowering) -> tuple[list[View], Shape]:
    shape = around_channels(*node.operands[:2])
    assert shape
    x, slopes, *cotangent = map(kernels.dense, node.operands)
    return [x.regrouped(shape), slopes, *[g.regrouped(shape) for g in cotangent]], shape
