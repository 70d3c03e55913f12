"""Linear maps of one axis: running sums and reversal."""

from collections.abc import Sequence

from trainrt.graph import DType, Gradients, Labels, Lowering, Node, Op, Shape, Value, numel
from trainrt.ops import pointwise


def around_axis(shape: Shape, axis: int) -> Shape:
    """As [outer, length, inner]."""
    return numel(shape[:axis]), shape[axis], numel(shape[axis + 1 :])


def labels_except(rank: int, axis: int) -> list[int | None]:
    return [None if other == axis else other for other in range(rank)]


class AlongAxis(Op):
    """A linear map of one axis to itself, whose kernel sees [outer, length, inner]."""

    is_linear = True

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def labels(self, node: Node) -> Labels:
        axes = labels_except(node.input.rank, self.axis)
        return [axes], [axes]

    def emit(self, node: Node, kernels: Lowering, **attributes: bool) -> None:
        grouped = around_axis(node.input.shape, self.axis)
        source, result = kernels.dense(node.input), kernels.write(node.output)
        kernels.emit(
            self.kind, [source.regrouped(grouped)], [result.regrouped(grouped)], **attributes
        )


class Cumsum(AlongAxis):
    kind = "cumsum"

    def __init__(self, axis: int, reverse: bool) -> None:
        super().__init__(axis)
        self.reverse = reverse

    def gradient(
        self, node: Node, cotangents: Sequence[Value | None], needs: Sequence[bool]
    ) -> Gradients:
        return [cotangents[0] and cumsum(cotangents[0], self.axis, reverse=not self.reverse)]

    def lower(self, node: Node, kernels: Lowering) -> None:
        self.emit(node, kernels, reverse=self.reverse)


class Flip(AlongAxis):
    """Strides are never negative, so this is a copy."""

    kind = "flip"

    def gradient(
        self, node: Node, cotangents: Sequence[Value | None], needs: Sequence[bool]
    ) -> Gradients:
        return [cotangents[0] and flip(cotangents[0], self.axis)]

    def lower(self, node: Node, kernels: Lowering) -> None:
        self.emit(node, kernels)


def cumsum(x: Value, axis: int, *, reverse: bool = False) -> Value:
    x = pointwise.cast(x, DType.INT64) if x.dtype is DType.BOOL else x
    return x.graph.add(Cumsum(axis, reverse), [x], x.shape, x.dtype)


def flip(x: Value, axis: int) -> Value:
    return x.graph.add(Flip(axis), [x], x.shape, x.dtype)
