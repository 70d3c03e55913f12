"""Sums, maxima and minima over axes."""

from collections.abc import Collection, Sequence

from trainrt.graph import DType, Extent, Gradients, Labels, Node, Op, Shape, Value, numel
from trainrt.graph.op import ELEMENT_WORK
from trainrt.ops import pointwise, views


class Reduce(Op):
    """The output has the axes that are not reduced, with any axes of extent 1 between them."""

    def __init__(self, kind: str, axes: tuple[int, ...]) -> None:
        self.kind = kind  # "sum", "max" or "min"
        self.axes = axes

    def kept_shape(self, node: Node) -> Shape:
        return tuple([1 if a in self.axes else n for a, n in enumerate(node.input.shape)])

    def gradient(
        self, node: Node, cotangents: Sequence[Value | None], needs: Sequence[bool]
    ) -> Gradients:
        assert cotangents[0]
        x, kept = node.input, self.kept_shape(node)
        cotangent = views.reshape(cotangents[0], kept)
        if self.kind == "sum":
            return [views.expand(cotangent, x.shape)]
        # Ties share the gradient evenly, as in torch.amax.
        reached = pointwise.apply("eq", x, views.reshape(node.output, kept))
        ties = reduce("sum", pointwise.cast(reached, DType.FLOAT32), self.axes, keep=True)
        return [pointwise.mul(pointwise.div(cotangent, ties), reached)]

    def labels(self, node: Node) -> Labels:
        cuttable = [
            None if axis in self.axes and self.kind != "sum" else axis
            for axis in range(node.input.rank)
        ]
        kept = iter([axis for axis, extent in enumerate(self.kept_shape(node)) if extent != 1])
        return [cuttable], [[None if n == 1 else next(kept) for n in node.output.shape]]

    def work(self, node: Node) -> Extent:
        return ELEMENT_WORK * numel(node.input.shape)


def reduce(kind: str, x: Value, axes: Collection[int], *, keep: bool = False) -> Value:
    if kind != "sum" and not all(x.graph.env.at_least(x.shape[axis], 1) for axis in axes):
        raise x.graph.error(kind, f"needs at least one element to choose from, got {x.sizes}")
    shape = tuple(1 if a in axes else n for a, n in enumerate(x.shape) if keep or a not in axes)
    source = pointwise.cast(x, DType.INT64) if x.dtype is DType.BOOL else x
    result = x.graph.add(Reduce(kind, tuple(sorted(axes))), [source], shape, source.dtype)
    return result if kind == "sum" else pointwise.cast(result, x.dtype)


def sum_all(x: Value) -> Value:
    return reduce("sum", x, range(x.rank))


def mean(x: Value, axes: Collection[int], *, keep: bool = False) -> Value:
    count = views.extent_value(x.graph, numel(tuple(x.shape[axis] for axis in axes)))
    return pointwise.div(reduce("sum", x, axes, keep=keep), count)


def sum_to(x: Value, shape: Shape) -> Value:
    """Undo the broadcasting of `shape` to that of `x`."""
    if shape == x.shape:
        return x
    padded = (1,) * (x.rank - len(shape)) + shape
    axes = tuple([axis for axis in range(x.rank) if padded[axis] != x.shape[axis]])
    return x.graph.add(Reduce("sum", axes), [x], shape, x.dtype)
