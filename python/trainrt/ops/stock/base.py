"""What the stock ops share."""

from typing import Any

from trainrt.graph import Extent, Lowering, Node, Op, Shape, Value, numel


class StockOp(Op):
    library_threads = True

    def __init__(self, kind: str) -> None:
        self.kind = kind


def is_training(node: Node) -> bool:
    return bool(node.origin.backward)


def emit_dense(kernels: Lowering, kind: str, node: Node, shape: Shape, **attributes: Any) -> None:
    """Run a kernel whose inputs and output are all dense, and viewed in this shape."""
    reads = [kernels.dense(value).regrouped(shape) for value in node.operands]
    kernels.emit(kind, reads, [kernels.write(node.output).regrouped(shape)], **attributes)


def around_channels(whole: Value, part: Value) -> tuple[Extent, Extent, Extent] | None:
    """`whole` as [outer, channels, inner], if `part` has one element for each channel.

    That is the one form of broadcasting that oneDNN has JIT code for in every primitive.
    """
    shape = whole.shape
    padded = (1,) * (len(shape) - part.rank) + part.shape
    varying = [axis for axis, extent in enumerate(padded) if extent != 1] or [len(shape)]
    first, end = varying[0], varying[-1] + 1
    if padded[first:end] != shape[first:end]:
        return None
    return numel(shape[:first]), numel(shape[first:end]), numel(shape[end:])
