"""Normalisation. Some of it is traced as elementwise ops, and is put together again here."""

from collections.abc import Callable, Sequence

from trainrt.graph import Node, Value, numel
from trainrt.interop.to_onnx.builder import Builder, Rule
from trainrt.interop.to_onnx.rules.images import batch_normalization
from trainrt.ops.row_norm import RowNorm


def _row_norm(b: Builder, node: Node) -> None:
    assert isinstance(node.op, RowNorm)
    x, (weight, bias), eps = b.read(node.input), map(b.optional, node.inputs[1:]), node.op.epsilon
    if node.op.centred:
        weight = weight or b.filled(node.input.shape[-1:], 1.0)
        y = b.op("LayerNormalization", x, weight, bias, axis=-1, epsilon=eps)
    else:
        mean_square = b.op("ReduceMean", b.op("Pow", x, 2.0), [-1])
        y = b.op("Div", x, b.op("Sqrt", b.op("Add", mean_square, eps)))
        y = b.op("Mul", y, weight) if weight else y
    b.bind(node.output, y)


class _Normalised:
    """The parts of (x - mean) * (rsqrt(variance + eps) * weight) + bias."""

    def __init__(self, b: Builder, result: Value) -> None:
        product, self.bias = _without("add", result)
        deviations, scale = product.node.operands
        self.x, self.mean = deviations.node.operands
        inverse, self.weight = _without("mul", scale)
        self.variance, eps = inverse.node.input.node.operands
        self.eps = b.number(eps)


def _without(kind: str, value: Value) -> tuple[Value, Value | None]:
    """The operands of the op that made the value, if it is of this kind."""
    return (
        (value.node.input, value.node.operands[1]) if value.node.op.kind == kind else (value, None)
    )


def _batch_norm(b: Builder, nodes: Sequence[Node]) -> None:
    """Rows, by running statistics. Images have an op of their own."""
    result = nodes[-1].output
    if result.rank == 2 and nodes[0].op.kind == "sub":
        parts = _Normalised(b, result)
        if parts.eps is not None:
            operands = parts.mean, parts.variance, parts.weight, parts.bias
            b.bind(result, batch_normalization(b, b.read(parts.x), operands, parts.eps))


def _group_norm(b: Builder, nodes: Sequence[Node]) -> None:
    result = nodes[-1].output
    parts = _Normalised(b, result)
    if parts.eps is None:
        return
    shape = result.shape
    groups = [node for node in nodes if node.op.kind == "sum"][-1].output.shape[1:2]
    grouped = (shape[0], *groups, numel(shape[1:]) // groups[0])
    x = b.reshape(b.read(parts.x), shape, grouped)
    ones, zeros = b.filled(groups, 1.0), b.filled(groups, 0.0)
    y = b.reshape(b.op("InstanceNormalization", x, ones, zeros, epsilon=parts.eps), grouped, shape)
    y = b.op("Mul", y, b.read(parts.weight)) if parts.weight else y
    b.bind(result, b.op("Add", y, b.read(parts.bias)) if parts.bias else y)


RULES: dict[type, Rule] = {RowNorm: _row_norm}

# By the kind of a traced op. Each sees that op's nodes once they have been written one by one,
# and may bind the last one's result anew.
COMPOSITES: dict[str, Callable[[Builder, Sequence[Node]], None]] = {
    "batch_norm": _batch_norm,
    "group_norm": _group_norm,
}
