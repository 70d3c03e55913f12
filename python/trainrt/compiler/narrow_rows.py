"""Computes only the position that is read.

A classifier reads one position of its encoder's output, and a language model that generates reads
the last. The layers that treat positions apart, back to the keys and values of the last attention,
then need compute only that one, forward and backward.
"""

from trainrt.compiler.target import Target
from trainrt.graph import Cut, DType, Graph, Labels, Node, Value, numel
from trainrt.ops import effects, pointwise, views
from trainrt.ops.attention import Attention
from trainrt.ops.matmul import Linear
from trainrt.ops.pointwise import Pointwise
from trainrt.ops.row_norm import RowNorm

# For each value, the one position along one axis that its readers use. None: they use more.
type _Demands = dict[Value | None, Cut | None]
type _Cuts = list[Cut | None]

_NARROWED = Linear | Pointwise | RowNorm | Attention | views.Permute | views.Reshape


class _Narrow(views.Slice):
    """The one position that its reader computes, where the model as written computes all."""


def narrow_rows(graph: Graph, target: Target) -> None:
    demands: _Demands = {}
    chosen: dict[Node, tuple[_Cuts, _Cuts]] = {}
    for node in reversed(graph.nodes):
        cuts: _Cuts = [None] * len(node.inputs)
        if needed := _needed_cuts(node, demands):
            chosen[node], cuts = needed, needed[0]
        elif isinstance(node.op, views.Slice):
            cuts = [_single_position(node.op)]
        for value, cut in zip(node.inputs, cuts, strict=True):
            demands[value] = cut if demands.get(value, cut) == cut else None
    if not chosen:
        return

    def taken(value: Value, cut: Cut) -> Value:
        shape = views.window_shape(value.shape, (cut,))
        return graph.add(_Narrow((cut,)), [value], shape, value.dtype)

    def narrow(node: Node) -> None:
        if node in chosen:
            inputs, outputs = chosen[node]
            node.inputs = tuple(
                [
                    taken(value, part) if value and part and value.node not in chosen else value
                    for value, part in zip(node.inputs, inputs, strict=True)
                ]
            )
            for value, part in zip(node.outputs, outputs, strict=True):
                value.shape = views.window_shape(value.shape, (part,) if part else ())
        elif isinstance(node.op, views.Slice) and node.input.node in chosen:
            cut = demands[node.input]
            assert cut
            window = [c._replace(start=0) if c.axis == cut.axis else c for c in node.op.window]
            node.op = views.Slice(tuple(window))

    graph.rewrite(narrow)


def check_skipped_rows(graph: Graph) -> None:
    """After `differentiate`. Computed in full, a skipped row that is NaN would spoil the weight
    gradients of the layers that it meets, although its own gradient is zero."""
    subject = "the input of a layer that trains, at a position that nothing reads,"
    skipped: dict[Value | None, list[tuple[Value, bool]]] = {}  # with whether infinities count
    checks: dict[tuple[Value, bool], None] = {}
    for node in graph.nodes:
        op = node.op
        if isinstance(op, _Narrow) and node.input.dtype is DType.FLOAT32:
            skipped[node.output] = [(node.input, True)]
        elif isinstance(op, _NARROWED) and op.kind != "where":
            found = [entry for value in node.inputs for entry in skipped.get(value, ())]
            if isinstance(op, Pointwise | Attention):  # they can make an infinity finite
                found = [(value, False) for value, _ in found]
            elif not op.is_view and "weights" in node.origin.backward:
                checks.update(dict.fromkeys(found))
            if found and node.output.dtype is DType.FLOAT32:
                skipped[node.output] = list(dict.fromkeys(found))
    for value, counts_infinities in checks:
        effects.check_finite(value if counts_infinities else _only_nan(value), subject)


def _only_nan(x: Value) -> Value:
    return pointwise.where(pointwise.apply("ne", x, x), x, 0.0)


def _single_position(op: views.Slice) -> Cut | None:
    return next((Cut(c.axis, c.start, 1) for c in op.window if c.size in (None, 1)), None)


def _needed_cuts(node: Node, demands: _Demands) -> tuple[_Cuts, _Cuts] | None:
    """The parts of its inputs and outputs that give what is used of a node, if not all of them."""
    cut = demands.get(node.output) if isinstance(node.op, _NARROWED) else None
    if cut is None or node.output.shape[cut.axis] == 1 or (labels := _labels(node)) is None:
        return None
    output = labels[1][0]
    if cut.axis >= len(output) or output[cut.axis] is None:
        return None
    label = output[cut.axis]
    inputs, outputs = (
        [cut._replace(axis=axes.index(label)) if label in axes else None for axes in group]
        for group in labels
    )
    return inputs, outputs


def _labels(node: Node) -> Labels | None:
    if isinstance(node.op, Attention):
        return node.op.query_labels(node)
    if isinstance(node.op, views.Reshape):
        # An axis survives if it has the same extent, and as many elements before it.
        before, after = (
            [(numel(shape[:axis]), extent) for axis, extent in enumerate(shape)]
            for shape in (node.input.shape, node.output.shape)
        )
        return [before], [[label if label in before else None for label in after]]
    return node.op.labels(node)
