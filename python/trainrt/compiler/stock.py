"""With `kernels="onednn"`, swaps ops for oneDNN's own primitives, wherever one with JIT code can
express them."""

from collections.abc import Sequence

from trainrt.compiler.target import Target
from trainrt.graph import DType, Graph, Node, Op, Value, numel
from trainrt.ops.matmul import BatchMatmul, Linear, OuterSum
from trainrt.ops.pointwise import Pointwise
from trainrt.ops.recurrent import Recurrent, Slot
from trainrt.ops.reduction import Reduce
from trainrt.ops.row_norm import RowNormOp
from trainrt.ops.softmax import CrossEntropy, Softmax
from trainrt.ops.stock import elementwise, prelu, recurrent, rows
from trainrt.ops.stock.base import around_channels


def choose_stock_primitives(graph: Graph, target: Target) -> None:
    if target.stock:
        graph.rewrite(_swap)


def _swap(node: Node) -> Sequence[Value] | None:
    op = node.op
    if isinstance(op, Linear | OuterSum | BatchMatmul):
        op.library_threads = True
    elif isinstance(op, RowNormOp):
        # The primitive's RMS backward subtracts the gradient's mean, as if it centred its input.
        op.library_threads = op.centred and _holds_floats(node.input)
    elif isinstance(op, Recurrent):
        if not node.inputs[Slot.LENGTHS] and _holds_floats(node.input):
            return recurrent.rnn(op, node)
    elif isinstance(op, CrossEntropy):
        if _holds_floats(node.input):
            return [rows.cross_entropy(node.input, node.operands[1], op.ignore_index)]
    elif (stock := _counterpart(node)) and all(map(_holds_floats, node.operands)):
        node.op = stock
    return None


def _counterpart(node: Node) -> Op | None:
    """A stock op with the same inputs and outputs."""
    op = node.op
    if isinstance(op, Softmax):
        return rows.Softmax(op.kind)
    if isinstance(op, Reduce):
        reduction = rows.Reduction(op.kind, op.axes)
        return reduction if reduction.fits(node.input) else None
    if not isinstance(op, Pointwise):
        return None
    if op.kind in elementwise.ELTWISE:
        return elementwise.Eltwise(op.kind)
    if op.kind in elementwise.BINARY:
        binary = elementwise.Binary(op.kind)
        return binary if binary.arrange(node) else None
    if op.kind == "prelu" and node.input.shape == node.output.shape:
        return prelu.Prelu(op.kind) if around_channels(*node.operands) else None
    return None


def _holds_floats(value: Value) -> bool:
    """Given an empty tensor, a primitive leaves results such as a weight's gradient unwritten."""
    return value.dtype is DType.FLOAT32 and value.graph.env.at_least(numel(value.shape), 1)
