"""Softmax and reductions along rows, on oneDNN's primitives."""

from collections.abc import Sequence

from trainrt.graph import DType, Extent, Gradients, Lowering, Node, Value, numel
from trainrt.ops import elements, pointwise, views
from trainrt.ops.reduction import Reduce
from trainrt.ops.stock.base import StockOp, emit_dense, is_training

# The primitive keeps one running sum for a row, whose error grows with the row's length.
_LONGEST_SUM = 4096


class Softmax(StockOp):
    """Its kind is "softmax" or "log_softmax"."""

    def gradient(
        self, node: Node, cotangents: Sequence[Value | None], needs: Sequence[bool]
    ) -> Gradients:
        y = node.output
        return [node.graph.add(SoftmaxBackward(self.kind), [y, *cotangents], y.shape, y.dtype)]

    def lower(self, node: Node, kernels: Lowering) -> None:
        log, rows = self.kind == "log_softmax", _as_rows(node.input)
        emit_dense(kernels, "onednn_softmax", node, rows, log=log, training=is_training(node))


class SoftmaxBackward(StockOp):
    def lower(self, node: Node, kernels: Lowering) -> None:
        log, rows = self.kind == "log_softmax", _as_rows(node.input)
        emit_dense(kernels, "onednn_softmax_backward", node, rows, log=log)


class Reduction(StockOp):
    def __init__(self, kind: str, axes: tuple[int, ...]) -> None:
        super().__init__(kind)
        self.axes = axes

    def fits(self, x: Value) -> bool:
        """The primitive has JIT code only for trailing axes, and refuses to reduce one element."""
        if not self.axes or self.axes != tuple(range(self.axes[0], x.rank)):
            return False
        env, width = x.graph.env, numel(x.shape[self.axes[0] :])
        return env.at_least(width, 2) and (self.kind != "sum" or env.at_least(_LONGEST_SUM, width))

    def gradient(
        self, node: Node, cotangents: Sequence[Value | None], needs: Sequence[bool]
    ) -> Gradients:
        return Reduce(self.kind, self.axes).gradient(node, cotangents, needs)

    def lower(self, node: Node, kernels: Lowering) -> None:
        rows = kernels.dense(node.input).regrouped(_as_rows(node.input, self.axes[0]))
        kernels.emit("onednn_reduction", [rows], [kernels.write(node.output)], function=self.kind)


def cross_entropy(logits: Value, labels: Value, ignore_index: int) -> Value:
    """Each row's loss: minus the log-softmax at its label, or 0 if the label is ignored."""
    logarithms = logits.graph.add(Softmax("log_softmax"), [logits], logits.shape, DType.FLOAT32)
    ignored = pointwise.apply("eq", labels, ignore_index)
    index = views.unsqueeze(pointwise.where(ignored, 0, labels), labels.rank)
    picked = views.reshape(elements.gather(logarithms, labels.rank, index), labels.shape)
    return pointwise.where(ignored, 0.0, pointwise.neg(picked))


def _as_rows(x: Value, axis: int = -1) -> tuple[Extent, Extent]:
    return numel(x.shape[:axis]), numel(x.shape[axis:])
