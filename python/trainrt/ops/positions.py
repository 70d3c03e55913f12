"""Positions: the offsets of elements in a flattened tensor.

They describe any part of a tensor, sliced or indexed, at a cost that does not depend on the size
of the tensor.
"""

from collections.abc import Sequence

from trainrt.graph import DType, Extent, Graph, Lowering, Node, Op, Shape, Value, View
from trainrt.graph.view import dense_strides
from trainrt.ops.fused_loop import emit_elementwise


class StridedPositions(Op):
    """`offset` plus each coordinate times its stride."""

    kind = "positions"
    is_view = True

    def __init__(self, offset: Extent, strides: Shape) -> None:
        self.offset = offset
        self.strides = strides

    def lower(self, node: Node, kernels: Lowering) -> None:
        kernels.alias(node.output, View(-1, "iota", self.offset, node.output.shape, self.strides))


class MatchPositions(Op):
    """Inputs: queries and keys, of rank 1. For query `i`, the index of the last equal key, or
    `len(keys) + i` if no key is equal."""

    kind = "match_positions"

    def lower(self, node: Node, kernels: Lowering) -> None:
        inputs = [kernels.dense(value) for value in node.operands]
        kernels.emit("match_positions", inputs, [kernels.write(node.output)])


def make_dense_iota(shape: Shape) -> View:
    """The layout of a whole tensor, as a view whose elements are their own positions."""
    return View(-1, "iota", 0, shape, dense_strides(shape))


def make_positions(graph: Graph, layout: View) -> Value:
    """The position of each element of `layout` in its buffer."""
    op = StridedPositions(layout.offset, layout.strides)
    return graph.add(op, [], layout.shape, DType.INT64)


def match_positions(queries: Value, keys: Value) -> Value:
    return queries.graph.add(MatchPositions(), [queries, keys], queries.shape, DType.INT64)


def emit_iota_gather(
    kernels: Lowering,
    table: View,
    indices: Sequence[tuple[int, Value]],
    base: View,
    output: View,
    *,
    wrap_negative: bool = False,
) -> None:
    """Gather from a computed `table` without storing it.

    `indices` pairs axes of `table` with index arrays, which have the leading axes of `output`.
    `base` has the shape of `output`, and is the result for indices of zero.
    """
    for axis, index in indices:
        source, offsets = kernels.dense(index), kernels.temporary(index.shape, DType.INT64)
        kernels.emit(
            "index_offsets",
            [source],
            [offsets],
            length=table.shape[axis],
            stride=table.strides[axis],
            wrap_negative=wrap_negative,
        )
        padding = (1,) * (len(output.shape) - index.rank)
        term = offsets.regrouped(index.shape + padding).expanded(output.shape)
        emit_elementwise(kernels, "add.int", [base, term], output)
        base = output
