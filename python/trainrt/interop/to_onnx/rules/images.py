"""Convolutions and image blocks. The graph has them channels-last, and ONNX channels-first."""

from collections.abc import Sequence
from typing import Any

from trainrt.graph import Node, Value
from trainrt.interop.to_onnx.builder import Builder, Held, Rule
from trainrt.interop.to_onnx.rules.resampling import channels_first, max_pool, window_count
from trainrt.ops.image.block import ACTIVATION, BatchMoments, Block, ImageMoments, Slot
from trainrt.ops.image.convolution import Convolution, ConvolutionData, Geometry


def _convolution(b: Builder, node: Node) -> None:
    assert isinstance(node.op, Convolution)
    x, geometry, order = node.input, node.op.geometry, channels_first(node.input)
    after = []
    for axis, before in enumerate(geometry.padding):
        # Padding "same" has one more after the image than before it, for an even reach.
        settings = geometry.kernel[axis], geometry.stride[axis], geometry.dilation[axis]
        count = window_count(x.shape[axis + 1] + 2 * before, *settings)
        after.append(before + (count != node.output.shape[axis + 1]))
    operands = b.read(x, order), b.read(node.operands[1]), b.optional(node.inputs[2])
    b.bind(node.output, b.op("Conv", *operands, **_attributes(geometry, after)), order)


def transposed_convolution(b: Builder, node: Node, bias: Value | None) -> Held:
    assert isinstance(node.op, ConvolutionData)
    (x, filters), geometry, order = node.operands, node.op.geometry, channels_first(node.input)
    after, extra = [], []
    for axis, before in enumerate(geometry.padding):
        stride, gap = geometry.stride[axis], geometry.dilation[axis]
        whole = (x.shape[axis + 1] - 1) * stride + (geometry.kernel[axis] - 1) * gap + 1
        surplus = b.graph.env.hints[node.output.shape[axis + 1] - (whole - 2 * before)]
        uncropped = min(surplus, before) if surplus >= stride else 0
        after.append(before - uncropped)
        extra.append(surplus - uncropped)
    operands = b.read(x, order), b.read(filters), b.optional(bias)
    attributes = _attributes(geometry, after)
    return Held(b.op("ConvTranspose", *operands, output_padding=extra, **attributes), order)


def _convolution_data(b: Builder, node: Node) -> None:
    b.held[node.output] = transposed_convolution(b, node, None)


def _attributes(geometry: Geometry, after: Sequence[int]) -> dict[str, Any]:
    return {
        "kernel_shape": geometry.kernel,
        "strides": geometry.stride,
        "dilations": geometry.dilation,
        "pads": [*geometry.padding, *after],
        "group": geometry.groups,
    }


def _block(b: Builder, node: Node) -> None:
    assert isinstance(node.op, Block)
    is_plain = not any(node.inputs[ACTIVATION]) and not node.inputs[Slot.RESIDUAL]
    assert is_plain, "only the optimising passes fill these slots"
    settings, x, order = node.op.settings, node.input, channels_first(node.input)
    y = b.read(x, order)
    if node.inputs[Slot.MEAN]:
        y = batch_normalization(b, y, node.inputs[Slot.MEAN : Slot.SLOPE], settings.eps)
    if settings.pooling:
        y = max_pool(b, y, settings.pooling, x.shape[1:-1], node.output.shape[1:-1])
    b.bind(node.output, y, order)


def batch_normalization(b: Builder, x: str, operands: Sequence[Value | None], eps: float) -> str:
    """`operands` are the mean, the variance, the weight and the bias."""
    assert operands[0]
    channels = operands[0].shape
    mean, variance, weight, bias = map(b.optional, operands)
    weight, bias = weight or b.filled(channels, 1.0), bias or b.filled(channels, 0.0)
    return b.op("BatchNormalization", x, weight, bias, mean, variance, epsilon=eps)


def _image_moments(b: Builder, node: Node) -> None:
    """Nothing: only BatchMoments reads these, and its rule goes back to the image."""


def _batch_moments(b: Builder, node: Node) -> None:
    image = node.input.node.input
    x, axes = b.read(image, channels_first(image)), [0, *range(2, image.rank)]
    mean = b.op("ReduceMean", x, axes)
    deviations = b.op("Sub", x, mean)
    variance = b.op("ReduceMean", b.op("Mul", deviations, deviations), axes)
    for value, name in zip(node.outputs[:2], (mean, variance), strict=True):
        b.bind(value, b.op("Squeeze", name, axes))


RULES: dict[type, Rule] = {
    Convolution: _convolution,
    ConvolutionData: _convolution_data,
    Block: _block,
    ImageMoments: _image_moments,
    BatchMoments: _batch_moments,
}
