"""Elementwise ops on oneDNN's eltwise and binary primitives."""

from collections.abc import Sequence

from trainrt.graph import DType, Gradients, Lowering, Node, Shape, Value, numel
from trainrt.ops.pointwise import Pointwise
from trainrt.ops.stock.base import StockOp, around_channels, emit_dense, is_training

# As in primitives/eltwise.cpp: backward reads the output of these, and the input of abs.
_KEEPS_OUTPUT = frozenset({"relu", "sigmoid", "exp", "tanh", "sqrt"})
# The primitive's logarithm is off by about 2e-6, twenty times the rounding error.
ELTWISE = _KEEPS_OUTPUT | {"abs"}
# The primitive's maximum and minimum drop NaN.
BINARY = frozenset({"add", "sub", "mul", "div"})


class Eltwise(StockOp):
    def gradient(
        self, node: Node, cotangents: Sequence[Value | None], needs: Sequence[bool]
    ) -> Gradients:
        kept = node.output if self.kind in _KEEPS_OUTPUT else node.input
        op = EltwiseBackward(self.kind)
        return [node.graph.add(op, [kept, *cotangents], kept.shape, DType.FLOAT32)]

    def lower(self, node: Node, kernels: Lowering) -> None:
        flat = (numel(node.output.shape),)
        emit_dense(
            kernels, "onednn_eltwise", node, flat, function=self.kind, training=is_training(node)
        )


class EltwiseBackward(StockOp):
    def lower(self, node: Node, kernels: Lowering) -> None:
        flat = (numel(node.output.shape),)
        emit_dense(kernels, "onednn_eltwise_backward", node, flat, function=self.kind)


class Binary(StockOp):
    """The primitive has no backward; the gradients are made of the same ops as ours."""

    def arrange(self, node: Node) -> tuple[Value, Value, Shape] | None:
        """The operands, with the one that is broadcast second, and the shape to view the first in.

        None if the primitive has no JIT code for them.
        """
        a, b = node.operands
        if a.shape != node.output.shape and self.kind in ("add", "mul"):
            a, b = b, a
        shape = around_channels(a, b) if a.shape == node.output.shape else None
        return (a, b, shape) if shape else None

    def gradient(
        self, node: Node, cotangents: Sequence[Value | None], needs: Sequence[bool]
    ) -> Gradients:
        return Pointwise(self.kind).gradient(node, cotangents, needs)

    def lower(self, node: Node, kernels: Lowering) -> None:
        arranged = self.arrange(node)
        assert arranged
        a, b, shape = arranged
        kernels.emit(
            "onednn_binary",
            [kernels.dense(a).regrouped(shape), kernels.dense(b)],
            [kernels.write(node.output).regrouped(shape)],
            function=self.kind,
        )
