"""Ops whose output pixels are weighted sums of input pixels: average pooling, interpolation and
padding. fused/image/taps.hpp lists the rules."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from trainrt.graph import DType, Extent, Gradients, Labels, Lowering, Node, Op, Shape, Value, numel
from trainrt.graph.op import ELEMENT_WORK
from trainrt.ops.image.layout import read_image, two_axes, write_image


class Taps(NamedTuple):
    """Which input positions each output position reads. The tuples have one entry an axis."""

    rule: str
    kernel: tuple[int, ...] = (1,)
    stride: tuple[int, ...] = (1,)
    padding: tuple[int, ...] = (0,)
    dilation: tuple[int, ...] = (1,)
    steps: tuple[float, ...] = (0.0,)

    def attributes(self) -> dict[str, Any]:
        step_0, step_1 = (0.0, *self.steps)[-2:]
        return {
            "rule": self.rule,
            "kernel": two_axes(self.kernel, 1),
            "stride": two_axes(self.stride, 1),
            "padding": two_axes(self.padding, 0),
            "dilation": two_axes(self.dilation, 1),
            "step_0": step_0,
            "step_1": step_1,
        }


class Resample(Op):
    kind = "resample"

    def __init__(self, taps: Taps, transposed: bool = False) -> None:
        self.taps = taps
        self.transposed = transposed

    def gradient(
        self, node: Node, cotangents: Sequence[Value | None], needs: Sequence[bool]
    ) -> Gradients:
        op = Resample(self.taps, not self.transposed)
        return [node.graph.add(op, cotangents, node.input.shape, DType.FLOAT32)]

    def labels(self, node: Node) -> Labels:
        return [[0]], [[0]]

    def work(self, node: Node) -> Extent:
        return ELEMENT_WORK * (numel(node.input.shape) + numel(node.output.shape))

    def lower(self, node: Node, kernels: Lowering) -> None:
        x, y = read_image(kernels, node.input), write_image(kernels, node.output)
        pooled = x if self.transposed else y
        if self.taps.rule == "adaptive" and pooled.shape[1:3] == (1, 1):
            kernels.emit("spread_mean" if self.transposed else "image_mean", [x], [y])
        else:
            kernels.emit("resample", [x], [y], transposed=self.transposed, **self.taps.attributes())


def resample(x: Value, taps: Taps, extents: Shape) -> Value:
    return x.graph.add(Resample(taps), [x], (x.shape[0], *extents, x.shape[-1]), DType.FLOAT32)
