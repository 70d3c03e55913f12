"""Moves between the layout that users see, [N, C, ...], and the one that image ops take."""

from collections.abc import Sequence

from trainrt.graph import Extent, Lowering, Shape, Value, View, numel
from trainrt.ops import views


class ChannelsFirst(views.Permute):
    """The view that users get of a channels-last value. `compiler.channels_last` moves it along."""


def channels_first(x: Value) -> Value:
    order = (0, x.rank - 1, *range(1, x.rank - 1))
    return x.graph.add(ChannelsFirst(order), [x], tuple([x.shape[a] for a in order]), x.dtype)


def channels_last(x: Value) -> Value:
    if isinstance(x.node.op, ChannelsFirst):
        return x.node.input
    return views.move_axis(x, 1, x.rank - 1)


def is_stored_channels_first(x: Value) -> bool:
    """Whether the image is, as far as the graph tells, a view of memory in the users' layout."""
    order = list(range(x.rank))
    channels = x.shape[-1]
    while isinstance(op := x.node.op, views.Permute):
        order, x = [op.order[axis] for axis in order], x.node.input
    return order[-2] == x.rank - 1 and channels != 1


def image_shape(shape: Shape) -> Shape:
    """As [N, H, W, C], which is what the kernels take."""
    return (shape[0], numel(shape[1:-2]), *shape[-2:])


def two_axes(values: Sequence[Extent], absent: int) -> Shape:
    """A setting for each spatial axis, with `absent` for the height of a sequence."""
    return (absent, *values)[-2:]


def read_image(kernels: Lowering, value: Value) -> View:
    return kernels.dense(value).regrouped(image_shape(value.shape))


def write_image(kernels: Lowering, value: Value) -> View:
    return kernels.write(value).regrouped(image_shape(value.shape))


def has_adjacent_columns(image: View) -> bool:
    """As a channels-first array has."""
    return image.is_stored and image.strides[-2] == 1 and image.shape[-2] != 1
