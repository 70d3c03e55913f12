"""Normalisation, a residual, an activation and max pooling as one op. Each part is optional.

Backward keeps only the block's input: it computes the activation's argument again, and finds
each pooling window's winner by its value.
"""

from collections.abc import Sequence
from enum import IntEnum
from itertools import product
from typing import Any, NamedTuple

from trainrt.graph import (
    DType,
    Extent,
    Gradients,
    Labels,
    Lowering,
    Mode,
    Node,
    Op,
    Shape,
    Value,
    View,
    numel,
)
from trainrt.graph.op import ELEMENT_WORK
from trainrt.ops import pointwise, reduction
from trainrt.ops.image.layout import read_image, write_image
from trainrt.ops.image.resample import Taps


class Slot(IntEnum):
    X = 0
    MEAN = 1
    VARIANCE = 2
    WEIGHT = 3
    BIAS = 4
    SLOPE = 5  # of the negative part, for each channel
    LOW = 6  # the bounds of a clamp, as scalars
    HIGH = 7
    MEAN_RESIDUAL = 8  # what rounding the batch's mean to float32 has left out
    RESIDUAL = 9


ACTIVATION = slice(Slot.SLOPE, Slot.MEAN_RESIDUAL)


class Settings(NamedTuple):
    eps: float = 0.0
    batch_statistics: bool = False  # the mean and the variance are those of x
    pooling: Taps | None = None


class _BlockOp(Op):
    """Its inputs start with the slots before RESIDUAL."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def labels(self, node: Node) -> Labels:
        def axes(value: Value | None) -> Sequence[int]:
            return [0] if value and value.rank > 1 else ()

        return [axes(value) for value in node.inputs], [axes(value) for value in node.outputs]

    def work(self, node: Node) -> Extent:
        return ELEMENT_WORK * numel(node.input.shape)

    def emit(self, node: Node, kernels: Lowering, **attributes: Any) -> None:
        def read(value: Value) -> View:
            return read_image(kernels, value) if value.rank > 1 else kernels.dense(value)

        def write(value: Value) -> View:
            return write_image(kernels, value) if value.rank > 1 else kernels.write(value)

        eps, _, pooling = self.settings
        reads = [read(value) if value else None for value in node.inputs]
        writes = [write(value) if self.writes(kernels, value) else None for value in node.outputs]
        taps = pooling.attributes() if pooling else {}
        kernels.emit(self.kind, reads, writes, eps=eps, **attributes, **taps)
        # Without pooling, each pixel is read before it is written.
        for source, result in product(reads[::-1], () if pooling else writes):
            if source and result and len(result.shape) > 1:
                kernels.may_overwrite(source, result)

    def writes(self, kernels: Lowering, value: Value) -> bool:
        return kernels.is_read(value)


class Block(_BlockOp):
    """Outputs: y, and the x that each pooling window chose."""

    kind = "block"
    weight_slots = (Slot.WEIGHT, Slot.BIAS, Slot.SLOPE)

    def differentiable(self, slot: int) -> bool:
        return slot not in (Slot.MEAN, Slot.VARIANCE, Slot.LOW, Slot.HIGH, Slot.MEAN_RESIDUAL)

    def gradient(
        self, node: Node, cotangents: Sequence[Value | None], needs: Sequence[bool]
    ) -> Gradients:
        graph, x, g = node.graph, node.input, cotangents[0]
        assert g
        coefficients = list(node.inputs[1 : Slot.RESIDUAL])
        chosen = node.outputs[1] if self.settings.pooling else None
        # With a residual, x alone does not give the activation's argument.
        masked = node.inputs[Slot.RESIDUAL] and any(node.inputs[ACTIVATION])
        dweight, dbias, dslope, dz = graph.add_node(
            BlockSums(self.settings),
            [chosen or x, *coefficients, g, node.output if masked else None],
            [x.shape[-1:]] * 3 + [g.shape],
        )
        if masked:
            norm, mean_residual = node.inputs[1 : Slot.SLOPE], node.inputs[Slot.MEAN_RESIDUAL]
            g, coefficients = dz, [*norm, None, None, None, mean_residual]
        sums = [dweight, dbias] if self.settings.batch_statistics else [None, None]
        op = BlockBackward(self.settings, numel(x.shape[:-1]))
        dx = graph.add(op, [x, *coefficients, g, chosen, *sums], x.shape, DType.FLOAT32)
        if chosen and not self.settings.batch_statistics:
            # An input that lost its window has no gradient, but zero times infinity is NaN.
            lost = reduction.sum_to(pointwise.sub(x, x), dweight.shape)
            dweight, dslope = pointwise.add(dweight, lost), pointwise.add(dslope, lost)
        return [dx, None, None, dweight, dbias, dslope, None, None, None, g]

    def writes(self, kernels: Lowering, value: Value) -> bool:
        return value is value.node.output or kernels.is_read(value)

    def lower(self, node: Node, kernels: Lowering) -> None:
        self.emit(node, kernels, pooled=bool(self.settings.pooling))


class BlockSums(_BlockOp):
    """Further inputs: dy, y. Outputs: the gradients of the weight, the bias, the slope and the
    activation's argument."""

    kind = "block_sums"

    def lower(self, node: Node, kernels: Lowering) -> None:
        self.emit(node, kernels)


class BlockBackward(_BlockOp):
    """The gradient of x. Further inputs: dy, the chosen x, and the gradients of the weight and
    the bias if the statistics are the batch's."""

    kind = "block_backward"

    def __init__(self, settings: Settings, pixels: Extent) -> None:
        super().__init__(settings)
        self.pixels = pixels  # in the whole batch

    def lower(self, node: Node, kernels: Lowering) -> None:
        self.emit(node, kernels, pixels=(self.pixels,))
        if self.settings[2] and node.mode is Mode.PRIVATE:
            x, gradient = read_image(kernels, node.input), write_image(kernels, node.output)
            kernels.may_overwrite(x, gradient)


class _Moments(Op):
    """The gradient through the statistics is part of Block's."""

    def differentiable(self, slot: int) -> bool:
        return False


class ImageMoments(_Moments):
    kind = "image_moments"

    def labels(self, node: Node) -> Labels:
        return [[0]], [[0]]

    def work(self, node: Node) -> Extent:
        return ELEMENT_WORK * numel(node.input.shape)

    def lower(self, node: Node, kernels: Lowering) -> None:
        kernels.emit(self.kind, [read_image(kernels, node.input)], [kernels.write(node.output)])


class BatchMoments(_Moments):
    """Outputs: the mean, the variance and the mean's residual."""

    kind = "batch_moments"

    def lower(self, node: Node, kernels: Lowering) -> None:
        writes = [kernels.write(value) for value in node.outputs]
        kernels.emit(self.kind, [kernels.dense(node.input)], writes)


class FoldNorm(Op):
    """The filters and bias of one convolution that does the work of a convolution and a norm.

    Inputs: the filters, the mean, the variance, the norm's weight and bias, the convolution's bias.
    """

    kind = "fold_norm"

    def __init__(self, eps: float) -> None:
        self.eps = eps

    def lower(self, node: Node, kernels: Lowering) -> None:
        reads = [kernels.dense(value) if value else None for value in node.inputs]
        writes = [kernels.write(value) for value in node.outputs]
        kernels.emit(self.kind, reads, writes, eps=self.eps)


def block(inputs: Sequence[Value | None], settings: Settings, extents: Shape) -> Value:
    """`inputs` may stop short of the last slot. Batch statistics are those of `moments`."""
    x = inputs[Slot.X]
    assert x
    shape = (x.shape[0], *extents, x.shape[-1])
    padded = [*inputs, *[None] * (len(Slot) - len(inputs))]
    if settings.batch_statistics and not padded[Slot.MEAN_RESIDUAL]:
        mean = padded[Slot.MEAN]
        assert mean
        padded[Slot.MEAN_RESIDUAL] = mean.node.outputs[2]
    return x.graph.add_node(Block(settings), padded, [shape, shape])[0]


def moments(x: Value) -> tuple[Value, ...]:
    """Each channel's mean and biased variance."""
    graph, channels = x.graph, x.shape[-1]
    each = graph.add(ImageMoments(), [x], (x.shape[0], 3, channels), DType.FLOAT32)
    return graph.add_node(BatchMoments(), [each], [(channels,)] * 3)[:2]
