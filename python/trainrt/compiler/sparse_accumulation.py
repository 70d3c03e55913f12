"""Adds a gradient that is zero in most elements to another, without building the zeros.

Backward through a chain of writes and reads then updates one gradient tensor in place.
"""

from trainrt.compiler import rules
from trainrt.graph import Value, numel
from trainrt.ops import elements, indexing, positions, views
from trainrt.ops.assemble import Assemble

# A longer chain is a running total, to which other gradients are added.
_MAX_CHAIN_LENGTH = 8


def is_sparse_gradient(gradient: Value) -> bool:
    """True for zeros with a few slices or elements added, reshaped or permuted."""
    for _ in range(_MAX_CHAIN_LENGTH):
        op = gradient.node.op
        if isinstance(op, indexing.ScatterAdd):
            cost = rules.LOGGED_ELEMENT_COST * numel(gradient.node.input.shape)
            return op.frozen_row == -1 and gradient.graph.env.at_least(numel(gradient.shape), cost)
        if not (
            isinstance(op, views.Reshape | views.Permute)
            or (isinstance(op, Assemble) and op.how == "add")
            or (isinstance(op, elements.ScatterElements) and op.adds)
        ):
            return gradient.root is gradient.graph.literal(0.0)
        gradient = gradient.node.input
    return False


def add_sparse_gradient(total: Value, gradient: Value) -> Value:
    """`total + gradient`, where `is_sparse_gradient(gradient)`."""
    graph, node = gradient.graph, gradient.node
    op = node.op
    if isinstance(op, indexing.ScatterAdd):
        rows, *indices = node.operands
        table = positions.make_positions(graph, positions.make_dense_iota(total.shape))
        index = indexing.gather(table, indices, wrap_negative=op.wrap_negative)
        flat, index, rows = (views.reshape(v, (numel(v.shape),)) for v in (total, index, rows))
        return views.reshape(elements.scatter(flat, 0, index, rows, adds=True), total.shape)
    if isinstance(op, views.Reshape):
        total = views.reshape(total, node.input.shape)
    elif isinstance(op, views.Permute):
        total = views.permute(total, op.inverse)
    elif not op.updates_input:
        return total
    inputs = [add_sparse_gradient(total, node.input), *node.inputs[1:]]
    return graph.add(op, inputs, gradient.shape, gradient.dtype)
