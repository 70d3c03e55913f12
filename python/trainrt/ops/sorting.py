"""The order of the elements along the last axis."""

from trainrt.graph import DType, Extent, Labels, Lowering, Node, Op, Value, numel
from trainrt.graph.op import ELEMENT_WORK
from trainrt.ops import pointwise


class Argsort(Op):
    """The first positions of a stable order in which NaN is the largest."""

    kind = "argsort"

    def __init__(self, descending: bool) -> None:
        self.descending = descending

    def labels(self, node: Node) -> Labels:
        rows = range(node.input.rank - 1)
        return [rows], [rows]

    def work(self, node: Node) -> Extent:
        return 16 * ELEMENT_WORK * numel(node.input.shape)

    def lower(self, node: Node, kernels: Lowering) -> None:
        inputs, outputs = [kernels.dense(node.input)], [kernels.write(node.output)]
        kernels.emit("argsort", inputs, outputs, descending=self.descending)


def argsort(x: Value, count: Extent, *, descending: bool) -> Value:
    """The caller has checked that the last axis has at least `count` elements."""
    x = pointwise.cast(x, DType.INT64) if x.dtype is DType.BOOL else x
    return x.graph.add(Argsort(descending), [x], (*x.shape[:-1], count), DType.INT64)
