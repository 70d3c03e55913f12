"""Keeps the gradient of a table that is only looked up in as the rows that were touched.

That is right for any reader to which the other rows' zeros make no difference: the finite check,
the sum of squares for clipping, and the update. With any other reader, or any other contribution,
as a tied output layer's is, the gradient stays dense.
"""

from collections import defaultdict
from collections.abc import Sequence

from trainrt.compiler.simplify import remove_dead_nodes
from trainrt.compiler.target import Target
from trainrt.graph import Graph, Node, Value, numel
from trainrt.ops import assemble, pointwise, reduction, views
from trainrt.ops.effects import CheckFinite, CheckUpdate, Update
from trainrt.ops.indexing import ScatterAdd
from trainrt.ops.sparse_rows import CheckSparseUpdate, SparseUpdate, sum_rows

# Sorting one index takes about as long as zeroing, checking and reading this many floats.
SORT_COST = 256

type _Readers = dict[Value | None, list[Node]]


def keep_gradients_sparse(graph: Graph, target: Target) -> None:
    if not any(isinstance(node.op, ScatterAdd) for node in graph.nodes):
        return
    readers: _Readers = defaultdict(list)
    for node in graph.nodes:
        for value in node.inputs:
            readers[value].append(node)
    chosen = {
        node.input: scatters
        for node in graph.nodes
        if isinstance(node.op, Update)
        and (scatters := _scatters_summed(node.input))
        and all(_ignores_zeros(reader, readers) for reader in readers[node.input])
        and _is_worthwhile(node.input, scatters)
    }
    sparse: dict[Value | None, tuple[Value, Value]] = {}  # the sums and the touched rows
    squares: dict[Value, Value] = {}

    def replace(node: Node) -> Sequence[Value] | None:
        if node.outputs and node.output in chosen:
            sparse[node.output] = _as_rows(node.output, chosen[node.output])
        elif node.inputs and node.input in sparse:
            sums, touched = sparse[node.input]
            if isinstance(node.op, Update):
                node.op, node.inputs = SparseUpdate(node.op.kind), (touched, sums, *node.inputs[1:])
            elif isinstance(node.op, CheckUpdate):
                node.op = CheckSparseUpdate(node.op.rule, node.op.parameter_name)
                node.inputs = (touched, sums, *node.inputs[1:])
            elif isinstance(node.op, CheckFinite):
                node.inputs = (sums,)
            else:
                squares[node.output] = pointwise.mul(sums, sums)
        elif node.inputs and node.input in squares:
            return [views.reshape(reduction.sum_all(squares[node.input]), node.output.shape)]
        return None

    graph.rewrite(replace)
    remove_dead_nodes(graph, target)


def _scatters_summed(gradient: Value) -> list[Node]:
    """The like look-ups of whole rows whose gradients this is the sum of. Empty if it is not."""
    scatters, terms = [], [gradient]
    while terms:
        node = terms.pop().node
        if node.output.shape != gradient.shape:
            return []
        if node.op.kind == "add":
            terms += node.operands[::-1]
        elif isinstance(node.op, ScatterAdd) and len(node.inputs) == 2:
            scatters.append(node)
        else:
            return []
    return scatters if all(vars(node.op) == vars(scatters[0].op) for node in scatters) else []


def _ignores_zeros(reader: Node, readers: _Readers) -> bool:
    if isinstance(reader.op, Update | CheckFinite):
        return True
    is_square = reader.op.kind == "mul" and reader.inputs[0] is reader.inputs[1]
    return is_square and all(
        total.op.kind == "sum" and numel(total.output.shape) == 1
        for total in readers[reader.output]
    )


def _is_worthwhile(table: Value, scatters: list[Node]) -> bool:
    env, width = table.graph.env, numel(table.shape[1:])
    picks = sum(numel(node.operands[1].shape) for node in scatters)
    return env.at_least(width, 1) and env.at_least(numel(table.shape), picks * (width + SORT_COST))


def _as_rows(table: Value, scatters: list[Node]) -> tuple[Value, Value]:
    rows, indices = [], []
    for node in scatters:
        picks = numel(node.operands[1].shape)
        rows.append(views.reshape(node.input, (picks, numel(table.shape[1:]))))
        indices.append(views.reshape(node.operands[1], (picks,)))
    like = scatters[0].op
    assert isinstance(like, ScatterAdd)
    return sum_rows(assemble.concatenate(rows, 0), assemble.concatenate(indices, 0), table, like)
