"""Pooling, batch normalisation and LRN on oneDNN's own primitives, for kernels="onednn"."""

from collections.abc import Sequence
from typing import Any

from trainrt.graph import DType, Gradients, Lowering, Node, Op, Shape, Value, View
from trainrt.ops import views
from trainrt.ops.image.block import Settings, block
from trainrt.ops.image.layout import read_image, write_image
from trainrt.ops.image.resample import Taps, resample
from trainrt.ops.stock.base import is_training

# oneDNN generates code for each tap of each window that overlaps the padding: hundreds of megabytes
# for wide windows, and it crashes if that allocation fails.
_MAX_UNROLLED_TAPS = 4096


class _Primitive(Op):
    library_threads = True

    def __init__(self, settings: tuple[tuple[str, Any], ...], backward: bool = False) -> None:
        self.settings = settings
        self.backward = backward

    def emit(
        self, kernels: Lowering, reads: Sequence[View], writes: Sequence[View], training: bool
    ) -> None:
        flags = {"backward": self.backward, "training": training or self.backward}
        kernels.emit(self.kind, reads, writes, **flags, **dict(self.settings))


class _WithWorkspace(_Primitive):
    """Outputs: y, the workspace. Backward takes some images, then the workspace."""

    reads_input: bool

    def gradient(
        self, node: Node, cotangents: Sequence[Value | None], needs: Sequence[bool]
    ) -> Gradients:
        inputs = [*node.inputs[: self.reads_input], cotangents[0], node.outputs[1]]
        op = type(self)(self.settings, backward=True)
        return [node.graph.add(op, inputs, node.input.shape, DType.FLOAT32)]

    def lower(self, node: Node, kernels: Lowering) -> None:
        reads = [read_image(kernels, v) if v.rank > 1 else kernels.read(v) for v in node.operands]
        writes = [write_image(kernels, node.output), *map(kernels.workspace, node.outputs[1:])]
        self.emit(kernels, reads, writes, kernels.is_read(node.outputs[-1]))


class Pooling(_WithWorkspace):
    kind = "pooling"
    reads_input = False


class LocalResponseNorm(_WithWorkspace):
    kind = "lrn"
    reads_input = True


class BatchNorm(_Primitive):
    """Inputs: x, the weight, the bias, and the mean and variance unless they are outputs."""

    kind = "batch_norm"
    weight_slots = (1, 2)

    def differentiable(self, slot: int) -> bool:
        return slot < 3

    def gradient(
        self, node: Node, cotangents: Sequence[Value | None], needs: Sequence[bool]
    ) -> Gradients:
        x, weight, _, *given = node.operands
        inputs = [x, weight, cotangents[-1], *(given or node.outputs[:2])]
        op = BatchNorm(self.settings, backward=True)
        gradients = node.graph.add_node(op, inputs, [x.shape, weight.shape, weight.shape])
        return [*gradients, *[None] * len(given)]

    def lower(self, node: Node, kernels: Lowering) -> None:
        reads = [read_image(kernels, v) if v.rank > 1 else kernels.dense(v) for v in node.operands]
        writes = [write_image(kernels, v) if v.rank > 1 else kernels.write(v) for v in node.outputs]
        # Only forward_training hands out the batch's statistics.
        self.emit(kernels, reads, writes, len(writes) > 1 or is_training(node))


def pool(x: Value, taps: Taps, extents: Shape) -> Value:
    if taps.kernel[-1] * (taps.padding[-1] + 1) > _MAX_UNROLLED_TAPS:
        is_max_pooling = taps.rule == "window_sum"
        return (
            block([x], Settings(pooling=taps), extents)
            if is_max_pooling
            else resample(x, taps, extents)
        )
    op = Pooling(tuple(taps.attributes().items()))
    return x.graph.add_node(op, [x], [(x.shape[0], *extents, x.shape[-1]), (0,)])[0]


def local_response_norm(x: Value, **settings: float) -> Value:
    return x.graph.add_node(LocalResponseNorm(tuple(settings.items())), [x], [x.shape, (0,)])[0]


def batch_norm(
    x: Value, given: Sequence[Value], weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value, ...]:
    """The mean and the variance, which are the batch's unless `given`, and y."""
    graph, channels = x.graph, x.shape[-1:]
    affine = [weight or views.full(graph, channels, 1.0), bias or views.full(graph, channels, 0.0)]
    op = BatchNorm((("eps", eps), ("batch_statistics", not given)))
    shapes = [x.shape] if given else [channels, channels, x.shape]
    return (*given, *graph.add_node(op, [x, *affine, *given], shapes))
