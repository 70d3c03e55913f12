"""Views, and tensors that are put together from pieces."""

from collections.abc import Sequence

import numpy as np

from trainrt.graph import Cut, Extent, Node, Shape, Value, Window
from trainrt.interop.to_onnx.builder import Builder, Held, Order, Rule
from trainrt.ops import views
from trainrt.ops.along_axis import Flip
from trainrt.ops.assemble import Assemble
from trainrt.ops.image.layout import ChannelsFirst

_END = np.iinfo(np.int64).max


def _detach(b: Builder, node: Node) -> None:
    b.held[node.output] = b.held[node.input]


def _permute(b: Builder, node: Node) -> None:
    assert isinstance(node.op, views.Permute)
    name, order = b.held[node.input]
    b.held[node.output] = Held(name, tuple([node.op.inverse[axis] for axis in order]))


def _reshape(b: Builder, node: Node) -> None:
    b.bind(node.output, b.reshape(b.read(node.input), node.input.shape, node.output.shape))


def _expand(b: Builder, node: Node) -> None:
    shape = node.output.shape
    padded = (1,) * (len(shape) - node.input.rank) + node.input.shape
    grown = [1 if old == new else new for old, new in zip(padded, shape, strict=True)]
    b.bind(node.output, b.op("Expand", b.read(node.input), b.sizes(grown)))


def _iota(b: Builder, node: Node) -> None:
    assert isinstance(node.op, views.Iota)
    count, start = node.output.shape[0], node.op.start
    b.bind(node.output, b.sizes([start]) if count == 1 else b.positions(count, start))


def _uniform(b: Builder, node: Node) -> None:
    b.bind(node.output, b.op("RandomUniformLike", b.filled(node.output.shape, 0.0)))


def _flip(b: Builder, node: Node) -> None:
    assert isinstance(node.op, Flip)
    b.bind(node.output, b.slice(b.read(node.input), node.op.axis, -1, -_END, -1))


def _slice(b: Builder, node: Node) -> None:
    assert isinstance(node.op, views.Slice)
    name, order = b.held[node.input]
    remaining = list(order)
    for cut in node.op.window:
        axis, extent = remaining.index(cut.axis), node.input.shape[cut.axis]
        if cut.size is None:
            name = b.op("Gather", name, b.scalar(_from_either_end(cut.start, extent)), axis=axis)
            remaining.remove(cut.axis)
        else:
            name = _part(b, name, axis, cut, extent)
    b.bind(node.output, name, tuple([sorted(remaining).index(axis) for axis in remaining]))


def _part(b: Builder, name: str, axis: int, cut: Cut, extent: Extent) -> str:
    if cut.size == 0:
        return b.slice(name, axis, 0, 0)
    stop = cut.start + _count(cut) * cut.step
    stop = _END if stop == extent else _from_either_end(stop, extent)
    return b.slice(name, axis, _from_either_end(cut.start, extent), stop, cut.step)


def _from_either_end(position: Extent, extent: Extent) -> Extent:
    """Counted from the end, if that makes it a constant."""
    back = position - extent
    return (
        back if not isinstance(position, int) and isinstance(back, int) and back < 0 else position
    )


def _count(cut: Cut) -> Extent:
    return 1 if cut.size is None else cut.size


def _assemble(b: Builder, node: Node) -> None:
    assert isinstance(node.op, Assemble)
    pieces, windows, shape = node.operands, node.op.windows, node.output.shape
    if node.op.how == "tile":
        _concatenate(b, node.output, pieces, [cut for (cut,) in windows])
        return
    assert node.op.how == "overwrite", "only gradients are added up from patches"
    (background, piece), window = pieces, windows[1]
    fill = b.number(background)
    if fill is not None and all(cut.step == 1 and cut.size is not None for cut in window):
        name, order = b.held[piece]
        padded = _padded(b, name, order, shape, window, np.array(fill, piece.dtype.value))
        b.bind(node.output, padded, order)
        return
    dropped = [cut.axis for cut in window if cut.size is None]
    name = b.op("Unsqueeze", b.read(piece), dropped) if dropped else b.read(piece)
    b.bind(node.output, _spliced(b, b.read(background), shape, window, name))


def _concatenate(b: Builder, result: Value, pieces: Sequence[Value], cuts: Sequence[Cut]) -> None:
    axis = cuts[0].axis
    if cuts[0].size is None:
        names = [b.op("Unsqueeze", b.read(piece), [axis]) for piece in pieces]
        b.bind(result, b.op("Concat", *names, axis=axis))
    else:
        order = b.held[pieces[0]].order
        names = [b.read(piece, order) for piece in pieces]
        b.bind(result, b.op("Concat", *names, axis=order.index(axis)), order)


def _padded(
    b: Builder, name: str, order: Order, shape: Shape, window: Window, fill: np.ndarray
) -> str:
    before = {cut.axis: cut.start for cut in window}
    after = {cut.axis: shape[cut.axis] - cut.start - _count(cut) for cut in window}
    amounts = [side.get(axis, 0) for side in (before, after) for axis in order]
    return b.op("Pad", name, b.sizes(amounts), fill)


def _spliced(b: Builder, background: str, shape: Shape, window: Window, piece: str) -> str:
    """`background` with `piece`, which has all of its axes, in place of the window."""
    if not window:
        return piece
    cut = window[0]
    axis, start, count, extent = cut.axis, cut.start, _count(cut), shape[cut.axis]
    new = _spliced(b, _part(b, background, axis, cut, extent), shape, window[1:], piece)
    if cut.step == 1:
        before = [b.slice(background, axis, 0, start)] * (start != 0)
        after = [b.slice(background, axis, start + count, _END)] * (start + count != extent)
        return b.op("Concat", *before, new, *after, axis=axis)
    old = b.positions(extent)
    offset = b.op("Sub", old, b.scalar(start))
    pick = b.op("Max", b.op("Div", offset, cut.step), 0)
    is_picked = b.op("Equal", b.op("Mul", pick, cut.step), offset)
    is_new = b.op("And", is_picked, b.op("Less", pick, b.scalar(count)))
    sources = b.op("Where", is_new, b.op("Add", pick, b.scalar(extent)), old)
    return b.op("Gather", b.op("Concat", background, new, axis=axis), sources, axis=axis)


RULES: dict[type, Rule] = {
    views.Detach: _detach,
    views.Permute: _permute,
    ChannelsFirst: _permute,
    views.Reshape: _reshape,
    views.Expand: _expand,
    views.Iota: _iota,
    views.Uniform: _uniform,
    views.Slice: _slice,
    Flip: _flip,
    Assemble: _assemble,
}
