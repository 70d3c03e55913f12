"""Ops that move no data: each gives another view of its input, or of computed elements."""

from collections.abc import Hashable, Sequence

from trainrt.graph import (
    Cut,
    DType,
    Extent,
    Gradients,
    Graph,
    Labels,
    Lowering,
    Node,
    Op,
    Patch,
    Rows,
    Shape,
    ShapeEnv,
    Value,
    View,
    Window,
    exact_quotient,
    numel,
)
from trainrt.graph.view import dense_strides
from trainrt.ops import reduction
from trainrt.ops.broadcasting import broadcast_labels, broadcast_shapes

# Each random tensor in a graph owns this many positions of the generator's sequence.
_STREAM_LENGTH = 1 << 40


class ViewOp(Op):
    is_view = True
    is_linear = True

    def view(self, node: Node, source: View) -> View:
        raise NotImplementedError

    def pull_back(self, node: Node, cotangent: Value) -> Value | Patch:
        raise NotImplementedError

    def gradient(
        self, node: Node, cotangents: Sequence[Value | None], needs: Sequence[bool]
    ) -> Gradients:
        return [cotangents[0] and self.pull_back(node, cotangents[0])]

    def lower(self, node: Node, kernels: Lowering) -> None:
        kernels.alias(node.output, self.view(node, kernels.read(node.input)))


class Reshape(ViewOp):
    kind = "reshape"

    def pull_back(self, node: Node, cotangent: Value) -> Value:
        return reshape(cotangent, node.input.shape)

    def split(self, node: Node, slot: int, rows: Rows) -> tuple[list[Rows | None], ...] | None:
        before, after = node.input.shape, node.output.shape
        outside = numel(before[: rows.axis]) * rows.outer
        inside = numel(before[rows.axis + 1 :]) * rows.inner
        for axis in range(len(after)):
            outer = exact_quotient(outside, numel(after[:axis]))
            inner = exact_quotient(inside, numel(after[axis + 1 :]))
            if outer and inner:
                return [rows], [Rows(axis, outer, inner)]
        return None

    def destination(self, node: Node, slot: int, output: View) -> View | None:
        return output.reshaped(node.input.shape)

    def lower(self, node: Node, kernels: Lowering) -> None:
        kernels.alias(node.output, read_as(kernels, node.input, node.output.shape))


class Permute(ViewOp):
    kind = "permute"

    def __init__(self, order: tuple[int, ...]) -> None:
        self.order = order

    @property
    def inverse(self) -> list[int]:
        return sorted(range(len(self.order)), key=self.order.__getitem__)

    def view(self, node: Node, source: View) -> View:
        return source.permuted(self.order)

    def pull_back(self, node: Node, cotangent: Value) -> Value:
        return permute(cotangent, self.inverse)

    def labels(self, node: Node) -> Labels:
        return [range(len(self.order))], [self.order]

    def destination(self, node: Node, slot: int, output: View) -> View:
        return output.permuted(self.inverse)


class Slice(ViewOp):
    kind = "slice"

    def __init__(self, window: Window) -> None:
        self.window = window

    def view(self, node: Node, source: View) -> View:
        return source.cut(self.window)

    def pull_back(self, node: Node, cotangent: Value) -> Patch:
        return Patch(cotangent, self.window)

    def labels(self, node: Node) -> Labels:
        whole = uncut_labels(node.input.rank, [self.window])
        return [whole], [labels_inside(whole, self.window)]

    def resolved(self, env: ShapeEnv) -> Op:
        return Slice(resolve_window(env, self.window))


class Expand(ViewOp):
    kind = "expand"

    def view(self, node: Node, source: View) -> View:
        return source.expanded(node.output.shape)

    def pull_back(self, node: Node, cotangent: Value) -> Value:
        return reduction.sum_to(cotangent, node.input.shape)

    def labels(self, node: Node) -> Labels:
        return broadcast_labels((node.input.shape,), node.output.shape)


class Detach(ViewOp):
    kind = "detach"

    def differentiable(self, slot: int) -> bool:
        return False

    def view(self, node: Node, source: View) -> View:
        return source

    def labels(self, node: Node) -> Labels:
        return [range(node.input.rank)], [range(node.input.rank)]


class Iota(Op):
    """start, start + 1, ..."""

    kind = "iota"
    is_view = True

    def __init__(self, start: Extent) -> None:
        self.start = start

    def resolved(self, env: ShapeEnv) -> Op:
        return Iota(env.resolve(self.start))

    def lower(self, node: Node, kernels: Lowering) -> None:
        kernels.alias(node.output, View(-1, "iota", self.start, node.output.shape, (1,)))


class Uniform(Op):
    """Random numbers in [0, 1), hashed from the generator's state and their own position.

    Being a view, they take no memory, and are the same for any split of the batch.
    """

    kind = "uniform"
    is_view = True

    def __init__(self, stream: int) -> None:
        self.stream = stream

    def lower(self, node: Node, kernels: Lowering) -> None:
        shape, generator = node.output.shape, kernels.read(node.input).buffer
        start = self.stream * _STREAM_LENGTH
        kernels.alias(node.output, View(generator, "uniform", start, shape, dense_strides(shape)))


def reshape(x: Value, shape: Shape) -> Value:
    if shape == x.shape:
        return x
    env = x.graph.env
    if not env.equal(numel(shape), numel(x.shape)):
        raise x.graph.error(
            "reshape",
            f"shape {env.hints.of(shape)} holds {env.hints[numel(shape)]} elements, but the input "
            f"of shape {x.sizes} has {env.hints[numel(x.shape)]}; use -1 for an axis that varies",
        )
    return x.graph.add(Reshape(), [x], shape, x.dtype)


def unsqueeze(x: Value, axis: int) -> Value:
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def permute(x: Value, order: Sequence[int]) -> Value:
    if list(order) == list(range(x.rank)):
        return x
    return x.graph.add(Permute(tuple(order)), [x], tuple([x.shape[a] for a in order]), x.dtype)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(destination, source)
    return permute(x, order)


def transpose(x: Value) -> Value:
    return move_axis(x, x.rank - 1, x.rank - 2)


def cut(x: Value, *window: Cut) -> Value:
    """The caller has checked that the cuts lie inside `x`."""
    window = tuple(part for part in window if part != (part.axis, 0, x.shape[part.axis], 1))
    if not window:
        return x
    return x.graph.add(Slice(window), [x], window_shape(x.shape, window), x.dtype)


def expand(x: Value, shape: Shape) -> Value:
    if shape == x.shape:
        return x
    env = x.graph.env
    if not env.equal_shapes(broadcast_shapes(x.graph, "expand", [x.shape, shape]), shape):
        raise x.graph.error(
            "expand", f"cannot expand {x.sizes} to {env.hints.of(shape)}; only an axis of 1 grows"
        )
    return x.graph.add(Expand(), [x], shape, x.dtype)


def detach(x: Value) -> Value:
    return x.graph.add(Detach(), [x], x.shape, x.dtype)


def full(graph: Graph, shape: Shape, number: float, dtype: DType = DType.FLOAT32) -> Value:
    return expand(graph.literal(number, dtype), shape)


def iota(graph: Graph, count: Extent, start: Extent = 0) -> Value:
    return graph.add(Iota(start), [], (count,), DType.INT64)


def extent_value(graph: Graph, extent: Extent) -> Value:
    """An extent as an integer tensor, so that one program serves all of its values."""
    if isinstance(extent, int):
        return graph.literal(extent, DType.INT64)
    return reshape(iota(graph, 1, extent), ())


def uniform(generator: Value, stream: int, shape: Shape) -> Value:
    return generator.graph.add(Uniform(stream), [generator], shape, DType.FLOAT32)


def read_as(kernels: Lowering, value: Value, shape: Shape) -> View:
    """The value reshaped, and copied if its strides do not allow that."""
    return kernels.read(value).reshaped(shape) or kernels.dense(value).regrouped(shape)


def window_shape(shape: Shape, window: Window) -> Shape:
    sizes: list[Extent | None] = list(shape)
    for part in window:
        sizes[part.axis] = part.size
    return tuple([size for size in sizes if size is not None])


def compose_windows(outer: Window, inner: Window, rank: int) -> Window:
    """The window of a tensor of `rank` axes that is `inner` within `outer`."""
    cuts = {part.axis: part for part in outer}
    kept_axes = [axis for axis in range(rank) if axis not in cuts or cuts[axis].size is not None]
    for inner_axis, start, size, step in inner:
        axis = kept_axes[inner_axis]
        _, outer_start, _, outer_step = cuts.get(axis, Cut(axis, 0, None))
        step = 1 if size is None else step * outer_step
        cuts[axis] = Cut(axis, outer_start + start * outer_step, size, step)
    return tuple([cuts[axis] for axis in sorted(cuts)])


def resolve_window(env: ShapeEnv, window: Window) -> Window:
    return tuple(
        [
            Cut(axis, env.resolve(start), size and env.resolve(size), step)
            for axis, start, size, step in window
        ]
    )


def uncut_labels(rank: int, windows: Sequence[Window]) -> list[Hashable]:
    cut_axes = {part.axis for window in windows for part in window}
    return [None if axis in cut_axes else axis for axis in range(rank)]


def labels_inside(whole: Sequence[Hashable], window: Window) -> list[Hashable]:
    dropped = [part.axis for part in window if part.size is None]
    return [label for axis, label in enumerate(whole) if axis not in dropped]
