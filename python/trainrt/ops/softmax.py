"""Softmax and cross-entropy over the last axis."""

from collections.abc import Sequence

from trainrt.graph import DType, Extent, Gradients, Labels, Lowering, Node, Op, Value, numel
from trainrt.graph.op import ELEMENT_WORK
from trainrt.ops import pointwise, reduction, views
from trainrt.ops.pointwise import mul, sub


class Softmax(Op):
    def __init__(self, log: bool) -> None:
        self.kind = "log_softmax" if log else "softmax"
        self.log = log

    def gradient(
        self, node: Node, cotangents: Sequence[Value | None], needs: Sequence[bool]
    ) -> Gradients:
        (g,), y = cotangents, node.output
        assert g
        total = reduction.reduce("sum", g if self.log else mul(g, y), [y.rank - 1], keep=True)
        return [
            sub(g, mul(pointwise.apply("exp", y), total)) if self.log else mul(y, sub(g, total))
        ]

    def labels(self, node: Node) -> Labels:
        rows = range(node.input.rank - 1)
        return [rows], [rows]

    def lower(self, node: Node, kernels: Lowering) -> None:
        kernels.emit(
            "softmax", [kernels.dense(node.input)], [kernels.write(node.output)], log=self.log
        )


class CrossEntropy(Op):
    """Each row's loss, from logits and a label. For training, also softmax minus one-hot."""

    kind = "cross_entropy"

    def __init__(self, ignore_index: int) -> None:
        self.ignore_index = ignore_index

    def gradient(
        self, node: Node, cotangents: Sequence[Value | None], needs: Sequence[bool]
    ) -> Gradients:
        (g, _), residuals = cotangents, node.outputs[1]
        assert g
        return [mul(residuals, views.unsqueeze(g, g.rank)), None]

    def labels(self, node: Node) -> Labels:
        rows = range(node.input.rank - 1)
        return [rows, rows], [rows, rows]

    def work(self, node: Node) -> Extent:
        return 4 * ELEMENT_WORK * numel(node.input.shape)

    def lower(self, node: Node, kernels: Lowering) -> None:
        losses, residuals = node.outputs
        kernels.emit(
            "cross_entropy",
            [kernels.dense(value) for value in node.operands],
            [kernels.write(losses), kernels.write_if_read(residuals)],
            ignore_index=self.ignore_index,
        )


def softmax(x: Value, axis: int, *, log: bool = False) -> Value:
    op, last = Softmax(log), x.rank - 1
    pointwise.require_float(op.kind, "input", x)
    rows = views.move_axis(x, axis, last)
    return views.move_axis(x.graph.add(op, [rows], rows.shape, DType.FLOAT32), last, axis)


def cross_entropy(logits: Value, labels: Value, ignore_index: int) -> Value:
    """The losses of logits [..., classes] against labels [...]; 0 where a label is ignored."""
    shapes = [labels.shape, logits.shape]
    return logits.graph.add_node(CrossEntropy(ignore_index), [logits, labels], shapes)[0]
