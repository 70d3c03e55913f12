"""Matrix products and attention."""

import functools
import math

from trainrt.graph import DType, Node, Value
from trainrt.interop.to_onnx.builder import Builder, Rule
from trainrt.interop.to_onnx.rules.pointwise import FORMULAS
from trainrt.ops.attention import Attention, Slot
from trainrt.ops.matmul import BatchMatmul, Linear


def _linear(b: Builder, node: Node) -> None:
    assert isinstance(node.op, Linear)
    x, matrix, bias = b.read(node.input), node.operands[1], b.optional(node.inputs[2])
    if node.input.rank == 2:
        y = b.op("Gemm", x, b.read(matrix), bias, transB=int(node.op.transposed))
    else:
        y = b.op("MatMul", x, b.read(matrix, (1, 0) if node.op.transposed else None))
        y = b.op("Add", y, bias) if bias else y
    b.bind(node.output, y)


def _matmul(b: Builder, node: Node) -> None:
    b.bind(node.output, b.op("MatMul", *map(b.read, node.operands)))


def _attention(b: Builder, node: Node) -> None:
    """In the plain form that runtimes recognise and fuse."""
    assert isinstance(node.op, Attention)
    query, key, value, scale = node.operands[:4]
    length = node.op.length_axis
    *heads, width = (axis for axis in range(query.rank) if axis != length)
    order = (*heads, length, width)
    scores = b.op("MatMul", b.read(query, order), b.read(key, (*heads, width, length)))
    scores = b.op("Mul", scores, b.read(scale))

    masks = [mask for slot in (Slot.FIRST_MASK, Slot.SECOND_MASK) if (mask := node.inputs[slot])]
    biases = [_bias(b, mask) for mask in masks]
    if node.op.causal:
        rows = b.op("Unsqueeze", b.positions(query.shape[length]), [1])
        is_later = b.op("Less", rows, b.positions(key.shape[length]))
        biases.append(b.op("Where", is_later, -math.inf, 0.0))
    is_blind = None
    if biases:
        bias = functools.reduce(functools.partial(b.op, "Add"), biases)
        if masks:  # a query that sees no key gives zeros, where Softmax would give NaN
            is_blind = b.op("Equal", b.op("ReduceMax", bias, [-1]), -math.inf)
            bias = b.op("Where", is_blind, 0.0, bias)
        scores = b.op("Add", scores, bias)

    weights = b.op("Softmax", scores, axis=-1)
    uniform, p = (b.optional(node.inputs[slot]) for slot in (Slot.UNIFORM, Slot.PROBABILITY))
    if uniform:
        kept_share = b.op("Max", b.op("Sub", 1.0, p), 1e-30)
        weights = b.op("Div", FORMULAS["drop"](b, weights, uniform, p), kept_share)
    result = b.op("MatMul", weights, b.read(value, order))
    b.bind(node.output, b.op("Where", is_blind, 0.0, result) if is_blind else result, order)


def _bias(b: Builder, mask: Value) -> str:
    return b.op("Where", b.read(mask), 0.0, -math.inf) if mask.dtype is DType.BOOL else b.read(mask)


RULES: dict[type, Rule] = {Linear: _linear, BatchMatmul: _matmul, Attention: _attention}
