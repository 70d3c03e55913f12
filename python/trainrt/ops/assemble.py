"""Builds a tensor from pieces: concatenation, padding, slice assignment and slices' gradients."""

from collections.abc import Sequence
from typing import Literal

from trainrt.graph import (
    Cut,
    Extent,
    Gradients,
    Labels,
    Lowering,
    Node,
    Op,
    Patch,
    Shape,
    ShapeEnv,
    Value,
    View,
    Window,
)
from trainrt.ops import pointwise, views
from trainrt.ops.fused_loop import emit_elementwise


class Assemble(Op):
    """Each input fills a window of the output.

    "tile": the windows cover the output once. "overwrite" and "add": the first input is the whole
    background, and the others replace or add to their parts of it.
    """

    kind = "assemble"
    is_linear = True

    def __init__(
        self, windows: tuple[Window, ...], how: Literal["tile", "overwrite", "add"]
    ) -> None:
        self.windows = windows
        self.how = how

    @property
    def updates_input(self) -> bool:
        return self.how != "tile"

    def gradient(
        self, node: Node, cotangents: Sequence[Value | None], needs: Sequence[bool]
    ) -> Gradients:
        cotangent = cotangents[0]
        assert cotangent
        gradients = [
            views.cut(cotangent, *window) if need else None
            for window, need in zip(self.windows, needs, strict=True)
        ]
        if self.how == "overwrite" and needs[0]:
            gradients[0] = overwrite(cotangent, self.windows[1], node.graph.literal(0.0))
        return gradients

    def labels(self, node: Node) -> Labels:
        whole = views.uncut_labels(node.output.rank, self.windows)
        return [views.labels_inside(whole, window) for window in self.windows], [whole]

    def destination(self, node: Node, slot: int, output: View) -> View | None:
        return output.cut(self.windows[slot])

    def resolved(self, env: ShapeEnv) -> Op:
        return Assemble(tuple(views.resolve_window(env, w) for w in self.windows), self.how)

    def lower(self, node: Node, kernels: Lowering) -> None:
        pieces = list(zip(node.operands, self.windows, strict=True))
        if self.updates_input:
            output = kernels.write_update(node, strided=True)
            del pieces[0]
        else:
            output = kernels.write(node.output, strided=True)
        for piece, window in pieces:
            source, part = kernels.read(piece), output.cut(window)
            if self.how == "add":
                emit_elementwise(kernels, "add", [part, source], part)
            else:
                kernels.copy(source, part)


def concatenate(pieces: Sequence[Value], axis: int, *, stacked: bool = False) -> Value:
    """With `stacked`, the axis is a new one."""
    first = pieces[0]
    graph, what = first.graph, "stack" if stacked else "cat"
    others = first.shape if stacked else first.shape[:axis] + first.shape[axis + 1 :]
    dtype = max({piece.dtype for piece in pieces}, key=["bool", "int64", "float32"].index)
    windows: list[Window] = []
    length: Extent = 0
    for position, piece in enumerate(pieces):
        shape = piece.shape if stacked else piece.shape[:axis] + piece.shape[axis + 1 :]
        if piece.rank != first.rank or not graph.env.equal_shapes(shape, others):
            rule = "the same shape" if stacked else f"the same shape except along axis {axis}"
            raise graph.error(
                what,
                f"tensors must have {rule}, but the first is {first.sizes} and number {position} "
                f"is {piece.sizes}; reshape or pad them to agree",
            )
        windows.append((Cut(axis, length, None if stacked else piece.shape[axis]),))
        length += 1 if stacked else piece.shape[axis]
    if len(pieces) == 1:
        return views.unsqueeze(first, axis) if stacked else first
    inputs = [pointwise.cast(piece, dtype) for piece in pieces]
    shape = (*others[:axis], length, *others[axis:])
    return graph.add(Assemble(tuple(windows), "tile"), inputs, shape, dtype)


def overwrite(background: Value, window: Window, piece: Value) -> Value:
    """`background`, with `piece` broadcast into a window of it."""
    piece = pointwise.cast(piece, background.dtype)
    piece = views.expand(piece, views.window_shape(background.shape, window))
    op = Assemble(((), window), "overwrite")
    return background.graph.add(op, [background, piece], background.shape, background.dtype)


def get_overwritten_window(node: Node) -> Window | None:
    """The window, if `node` is the result of `overwrite`."""
    op = node.op
    return op.windows[1] if isinstance(op, Assemble) and op.how == "overwrite" else None


def sum_patches(shape: Shape, patches: Sequence[Patch], background: Value | None) -> Value:
    """It takes the time of the patches, plus one pass over the whole unless it runs in place."""
    graph, dtype = patches[0].value.graph, patches[0].value.dtype
    pieces, windows = [patch.value for patch in patches], tuple(patch.window for patch in patches)
    if _tiles(shape, windows):
        whole = graph.add(Assemble(windows, "tile"), pieces, shape, dtype)
        return pointwise.add(background, whole) if background else whole
    pieces.insert(0, background or views.full(graph, shape, 0.0))
    return graph.add(Assemble(((), *windows), "add"), pieces, shape, dtype)


def _tiles(shape: Shape, windows: Sequence[Window]) -> bool:
    axis = windows[0][0].axis
    if any(len(window) != 1 or window[0].axis != axis or window[0].step != 1 for window in windows):
        return False
    size_at = {part.start: 1 if part.size is None else part.size for (part,) in windows}
    position: Extent = 0
    for _ in windows:
        if position not in size_at:
            return False
        position += size_at.pop(position)
    return position == shape[axis]
