"""Reductions, running sums, softmax and cross-entropy."""

from trainrt.graph import Node
from trainrt.interop.to_onnx.builder import Builder, Rule
from trainrt.ops.along_axis import Cumsum
from trainrt.ops.reduction import Reduce
from trainrt.ops.softmax import CrossEntropy, Softmax


def _reduce(b: Builder, node: Node) -> None:
    assert isinstance(node.op, Reduce)
    name, axes, shape = b.read(node.input), node.op.axes, node.input.shape
    if axes:
        keeps = node.output.rank == node.input.rank
        name = b.op(f"Reduce{node.op.kind.capitalize()}", name, axes, keepdims=int(keeps))
        shape = tuple(1 if a in axes else n for a, n in enumerate(shape) if keeps or a not in axes)
    b.bind(node.output, b.reshape(name, shape, node.output.shape))


def _cumsum(b: Builder, node: Node) -> None:
    assert isinstance(node.op, Cumsum)
    sums = b.op("CumSum", b.read(node.input), node.op.axis, reverse=int(node.op.reverse))
    b.bind(node.output, sums)


def _softmax(b: Builder, node: Node) -> None:
    assert isinstance(node.op, Softmax)
    name, order = b.held[node.input]
    axis = order.index(node.input.rank - 1)
    b.bind(node.output, b.op("LogSoftmax" if node.op.log else "Softmax", name, axis=axis), order)


def _cross_entropy(b: Builder, node: Node) -> None:
    assert isinstance(node.op, CrossEntropy)
    logits, labels = map(b.read, node.operands)
    is_ignored = b.op("Equal", labels, node.op.ignore_index)
    classes = b.op("Unsqueeze", b.op("Where", is_ignored, 0, labels), [-1])
    chosen = b.op("GatherElements", b.op("LogSoftmax", logits, axis=-1), classes, axis=-1)
    b.bind(node.output, b.op("Where", is_ignored, 0.0, b.op("Neg", b.op("Squeeze", chosen, [-1]))))


RULES: dict[type, Rule] = {
    Reduce: _reduce,
    Cumsum: _cumsum,
    Softmax: _softmax,
    CrossEntropy: _cross_entropy,
}
