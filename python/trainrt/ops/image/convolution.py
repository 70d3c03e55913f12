"""Convolution and its two gradients, each an op of its own. Filters are [K, C / groups, ...]."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from trainrt.graph import (
    Cut,
    DType,
    Extent,
    Gradients,
    Labels,
    Lowering,
    Node,
    Op,
    Shape,
    Value,
    View,
    numel,
)
from trainrt.ops import assemble, reduction, views
from trainrt.ops.image.layout import has_adjacent_columns, image_shape, two_axes


class Geometry(NamedTuple):
    filters: tuple[int, ...]  # their shape
    stride: tuple[int, ...]
    padding: tuple[int, ...]  # before the first element; the shapes imply what follows the last
    dilation: tuple[int, ...]
    groups: int

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.filters[2:]

    @property
    def is_pointwise(self) -> bool:
        return max(self.kernel) == 1

    @property
    def is_strided(self) -> bool:
        return max(self.stride) > 1

    @property
    def is_depthwise(self) -> bool:
        return self.filters[:2] == (self.groups, 1) and self.groups > 1

    def attributes(self) -> dict[str, Any]:
        return {
            "filters": (*self.filters[:2], *two_axes(self.kernel, 1)),
            "stride": two_axes(self.stride, 1),
            "padding": two_axes(self.padding, 0),
            "dilation": two_axes(self.dilation, 1),
            "groups": self.groups,
        }


class Typical(NamedTuple):
    """The problem that packed filters are laid out for."""

    typical_x: tuple[int, ...]
    typical_y: tuple[int, ...]
    typical_threads: int


class ConvolutionPass(Op):
    """`compiler.convolutions` chooses the kernel, and how threads share it."""

    direction: ClassVar[str]

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self.kernel = "convolution"
        self.splits_batch = True
        self.rectifies = False  # it does the work of a ReLU after it too
        self.packed: Typical | None = None  # the filters have been through PackFilters

    def images(self, node: Node) -> tuple[Value, Value]:
        """The values with the shapes of the convolution's input and of its output."""
        raise NotImplementedError

    @property
    def source_has_planes(self) -> bool:
        return self.kernel in ("planar", "planar_source")

    @property
    def result_has_planes(self) -> bool:
        """In the weight gradient, of dy."""
        return self.kernel == "planar"

    def labels(self, node: Node) -> Labels | None:
        return ([[0], *[()] * (len(node.inputs) - 1)], [[0]]) if self.splits_batch else None

    def work(self, node: Node) -> Extent:
        return 2 * numel(self.images(node)[1].shape[:-1]) * numel(self.geometry.filters)

    flops = work

    def attributes(self) -> dict[str, Any]:
        packed = self.packed._asdict() if self.packed else {}
        return {
            "pass": self.direction,
            "relu": self.rectifies,
            "packed": bool(packed),
            **packed,
            **self.geometry.attributes(),
        }

    def lower(self, node: Node, kernels: Lowering) -> None:
        filters, bias = (kernels.dense(v) if v else None for v in (*node.inputs, None)[1:3])
        reads = [_read(kernels, node.input, self.source_has_planes), filters, bias]
        place = kernels.write(node.output, strided=self.result_has_planes)
        fits = _fits(place, self.result_has_planes)
        result = place if fits else kernels.temporary(place.shape)
        image = result.regrouped(image_shape(result.shape))
        kernels.emit(self.kernel, reads, [image], **self.attributes())
        kernels.copy(result, place)


class Convolution(ConvolutionPass):
    """Inputs: x, the filters, the bias."""

    kind = "convolution"
    direction = "forward"
    weight_slots = (1, 2)

    def images(self, node: Node) -> tuple[Value, Value]:
        return node.input, node.output

    def gradient(
        self, node: Node, cotangents: Sequence[Value | None], needs: Sequence[bool]
    ) -> Gradients:
        (x, filters, *_), (g,) = node.operands, cotangents
        assert g
        # The bias comes first, so that its sum fuses with whatever computed g.
        bias = reduction.sum_to(g, g.shape[-1:]) if needs[2] else None
        weights = _filter_gradient(x, g, self.geometry) if needs[1] else None
        data = transposed(g, filters, self.geometry, x.shape[1:-1]) if needs[0] else None
        return [data, weights, bias]


class ConvolutionData(ConvolutionPass):
    """A convolution's data gradient, which is a transposed convolution. Inputs: dy, the filters."""

    kind = "convolution_data"
    direction = "data"
    weight_slots = (1,)

    def images(self, node: Node) -> tuple[Value, Value]:
        return node.output, node.input

    def gradient(
        self, node: Node, cotangents: Sequence[Value | None], needs: Sequence[bool]
    ) -> Gradients:
        (x, filters), (g,) = node.operands, cotangents
        assert g
        weights = _filter_gradient(g, x, self.geometry) if needs[1] else None
        data = convolve(g, filters, None, self.geometry, x.shape[1:-1]) if needs[0] else None
        return [data, weights]


class ConvolutionWeights(ConvolutionPass):
    """Inputs: x, dy."""

    kind = "convolution_weights"
    direction = "weights"

    def images(self, node: Node) -> tuple[Value, Value]:
        return node.input, node.operands[1]

    def labels(self, node: Node) -> Labels | None:
        return ([[0], [0]], [()]) if self.splits_batch else None

    def lower(self, node: Node, kernels: Lowering) -> None:
        x = _read(kernels, node.input, self.source_has_planes)
        g = _read(kernels, node.operands[1], self.result_has_planes)
        kernels.emit(self.kernel, [x, g, None], [kernels.write(node.output)], **self.attributes())


class PackFilters(Op):
    """Filters in the layout that oneDNN's convolution reads."""

    kind = "pack_filters"

    def __init__(self, attributes: dict[str, Any]) -> None:
        self.attributes = tuple(attributes.items())

    def lower(self, node: Node, kernels: Lowering) -> None:
        reads, writes = [kernels.dense(node.input)], [kernels.write(node.output)]
        kernels.emit("pack_filters", reads, writes, **dict(self.attributes))


def convolve(
    x: Value, filters: Value, bias: Value | None, geometry: Geometry, extents: Shape
) -> Value:
    shape = (x.shape[0], *extents, geometry.filters[0])
    return x.graph.add(Convolution(geometry), [x, filters, bias], shape, DType.FLOAT32)


def transposed(g: Value, filters: Value, geometry: Geometry, extents: Shape) -> Value:
    shape = (g.shape[0], *extents, geometry.filters[1] * geometry.groups)
    return g.graph.add(ConvolutionData(geometry), [g, filters], shape, DType.FLOAT32)


def pack_filters(filters: Value, op: ConvolutionPass) -> Value:
    """With room for oneDNN to pad the channels to its blocks. Pages left untouched cost nothing."""
    outputs, inputs, *kernel = op.geometry.filters
    groups = op.geometry.groups
    room = groups * (outputs // groups + 63) * (inputs + 63) * numel(tuple(kernel))
    if op.geometry.is_depthwise:
        room = (groups + 63) * numel(tuple(kernel))
    return filters.graph.add(PackFilters(op.attributes()), [filters], (room,), DType.FLOAT32)


def zero_padded(x: Value, before: Sequence[int], extents: Shape) -> Value:
    """`x`, starting at `before` in an image of zeros with these spatial extents."""
    shape = (x.shape[0], *extents, x.shape[-1])
    if shape == x.shape:
        return x
    window = tuple(Cut(axis, start, x.shape[axis]) for axis, start in enumerate(before, 1))
    return assemble.overwrite(views.full(x.graph, shape, 0.0), window, x)


def _fits(image: View, has_planes: bool) -> bool:
    """A kernel that copies an image to or from planes takes it channels-first as well."""
    return image.is_dense or (has_planes and has_adjacent_columns(image))


def _read(kernels: Lowering, value: Value, has_planes: bool) -> View:
    image = kernels.read(value)
    fitting = image if _fits(image, has_planes) else kernels.dense(value)
    return fitting.regrouped(image_shape(value.shape))


def _filter_gradient(x: Value, g: Value, geometry: Geometry) -> Value:
    return x.graph.add(ConvolutionWeights(geometry), [x, g], geometry.filters, DType.FLOAT32)
