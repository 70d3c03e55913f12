"""Keeps images channels-last from one convolution to the next.

Image ops are traced between two permutations. This pass moves the one after an op past the ops
that can work in either layout, until it meets its inverse before the next image op.
"""

from collections.abc import Sequence

from trainrt.compiler.target import Target
from trainrt.graph import Graph, Node, Op, Shape, Value, Window, numel
from trainrt.ops import reduction, views
from trainrt.ops.assemble import Assemble
from trainrt.ops.image.layout import ChannelsFirst, channels_first, channels_last
from trainrt.ops.pointwise import Pointwise


def keep_channels_last(graph: Graph, target: Target) -> None:
    if any(isinstance(node.op, ChannelsFirst) for node in graph.nodes):
        graph.rewrite(_sink)


def _sink(node: Node) -> Sequence[Value] | None:
    op = node.op
    images = [value for value in node.operands if isinstance(value.node.op, ChannelsFirst)]
    if not images or not node.outputs:
        return None
    x, rank = images[0].node.input, images[0].rank
    if isinstance(op, views.Permute):
        if op.order != _to_last(tuple(range(rank))):
            return None
        return [views.detach(x) if node.detached and not x.node.detached else x]
    if isinstance(op, reduction.Reduce):
        reduced = reduction.reduce(op.kind, x, [_moved(axis, rank) for axis in op.axes], keep=True)
        return [views.reshape(channels_first(reduced), node.output.shape)]
    if node.output.rank != rank or (moved := _moved_op(node)) is None:
        return None
    operands = [_operand(value, rank, isinstance(op, Pointwise)) for value in node.operands]
    y = node.graph.add(moved, operands, _to_last(node.output.shape), node.output.dtype)
    return [channels_first(y)]


def _moved_op(node: Node) -> Op | None:
    """The op that does the node's work on channels-last values, if there is one."""
    op, rank = node.op, node.output.rank
    if isinstance(op, Pointwise | views.Detach):
        return op
    if any(value.rank != rank for value in node.operands):
        return None
    if isinstance(op, views.Slice):
        return views.Slice(_moved_window(op.window, rank))
    if isinstance(op, Assemble):
        return Assemble(tuple(_moved_window(window, rank) for window in op.windows), op.how)
    return None


def _operand(value: Value, rank: int, broadcasts: bool) -> Value:
    shape = (1,) * (rank - value.rank) + value.shape
    if broadcasts and value.rank < rank and numel(shape) == shape[1]:
        return value if shape[1] == 1 and value.rank < 2 else views.reshape(value, shape[1:2])
    return channels_last(views.reshape(value, shape))


def _to_last(shape: Shape) -> Shape:
    return (shape[0], *shape[2:], shape[1])


def _moved(axis: int, rank: int) -> int:
    return _to_last(tuple(range(rank))).index(axis)


def _moved_window(window: Window, rank: int) -> Window:
    cuts = [cut._replace(axis=_moved(cut.axis, rank)) for cut in window]
    return tuple(sorted(cuts, key=lambda cut: cut.axis))
