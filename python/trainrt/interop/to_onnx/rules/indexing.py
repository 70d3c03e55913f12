"""Indexing by integer tensors, and sorting."""

import math

from trainrt.graph import DType, Node
from trainrt.interop.to_onnx.builder import Builder, Rule
from trainrt.ops.elements import GatherElements, ScatterElements
from trainrt.ops.indexing import Gather
from trainrt.ops.sorting import Argsort


def _gather(b: Builder, node: Node) -> None:
    table, *indices = (b.read(value) for value in node.operands)
    if len(indices) == 1:
        b.bind(node.output, b.op("Gather", table, *indices))
    else:
        columns = [b.op("Unsqueeze", index, [-1]) for index in indices]
        b.bind(node.output, b.op("GatherND", table, b.op("Concat", *columns, axis=-1)))


def _gather_elements(b: Builder, node: Node) -> None:
    assert isinstance(node.op, GatherElements)
    b.bind(node.output, b.op("GatherElements", *map(b.read, node.operands), axis=node.op.axis))


def _scatter_elements(b: Builder, node: Node) -> None:
    assert isinstance(node.op, ScatterElements)
    operands, reduction = map(b.read, node.operands), "add" if node.op.adds else "none"
    b.bind(node.output, b.op("ScatterElements", *operands, axis=node.op.axis, reduction=reduction))


def _argsort(b: Builder, node: Node) -> None:
    assert isinstance(node.op, Argsort)
    if node.output.shape[-1] == 0:  # TopK refuses it
        b.bind(node.output, b.filled(node.output.shape, 0, DType.INT64))
        return
    x, count = b.read(node.input), b.sizes(node.output.shape[-1:])
    if node.input.dtype is DType.FLOAT32:  # TopK gives NaN no place in its order
        x = b.op("Where", b.op("Equal", x, x), x, math.inf)
    b.bind(node.output, b.outputs_of("TopK", 2, x, count, largest=int(node.op.descending))[1])


RULES: dict[type, Rule] = {
    Gather: _gather,
    GatherElements: _gather_elements,
    ScatterElements: _scatter_elements,
    Argsort: _argsort,
}
