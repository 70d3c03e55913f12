"""Reading and writing parts of a tensor."""

import numbers
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from trainrt.frontend.aliasing import Accessors, inherit_layout
from trainrt.frontend.functions.dispatch import along_dims, tensor_function, view_function
from trainrt.frontend.trace import as_one_op
from trainrt.frontend.values import (
    Traceable,
    as_tensor,
    axes_of,
    axis_of,
    extent_of,
    float_value,
    get_tensor_type,
    unpacked,
    value_of,
    wrap,
    wrap_view,
)
from trainrt.graph import Cut, DType, Extent, Shape, Value, Window, numel
from trainrt.ops import along_axis, assemble, elements, indexing, pointwise, views
from trainrt.ops.broadcasting import broadcast_shapes

if TYPE_CHECKING:
    from trainrt.frontend.tensor import Tensor

_HUGE_STEP = 1 << 20


class _Selection(NamedTuple):
    view: Value  # with the integers, slices and new axes applied
    arrays: dict[int, Value]  # the index arrays, by axis of the view


@view_function
def get_item(input: Any, key: Any) -> Tensor:
    view, arrays = _select(value_of(input), key)
    if not arrays:
        return wrap_view(input, view)
    if any(array.dtype is DType.BOOL for array in arrays.values()):
        raise view.graph.error(
            "indexing",
            "a boolean mask would give a shape that depends on the data; use rt.where or "
            "masked_fill, or multiply by the mask",
            TypeError,
        )
    with as_one_op("index"):
        if any(array.rank for array in arrays.values()):
            return wrap(_take(view, arrays))
        # An index with no axes acts as an integer does, so it gives a view.
        accessors = Accessors(lambda x: _take(x, arrays), lambda x, new: _put(x, arrays, new))
        return get_tensor_type()(accessors.read(view), wrap_view(input, view), accessors)


def set_item(tensor: Tensor, key: Any, source: Any) -> None:
    view, arrays = _select(tensor.value, key)
    new = value_of(source, view.dtype)
    with as_one_op("assign"):
        new = _put(view, arrays, new) if arrays else _spread(new, view.shape)
        wrap_view(tensor, view).assign(new)


@along_dims
def gather(input: Any, dim: int, index: Any) -> Tensor:
    x, picks = value_of(input), value_of(index)
    axis = axis_of(x, dim, "gather")
    table = views.cut(x, *_window("gather", x, axis, picks))
    return wrap(elements.gather(table, axis, picks))


@along_dims
def scatter(input: Any, dim: int, index: Any, src: Any = None, *, value: Any = None) -> Tensor:
    """Of several writes to one place, the last wins."""
    return _scatter("scatter", value_of(input), dim, index, value if src is None else src)


@along_dims
def scatter_add(input: Any, dim: int, index: Any, src: Any) -> Tensor:
    return _scatter("scatter_add", float_value(input, "scatter_add"), dim, index, src)


@along_dims
def index_add(input: Any, dim: int, index: Any, source: Any, *, alpha: float = 1) -> Tensor:
    x, addends = float_value(input, "index_add"), as_tensor(source)
    picks = _expand_index("index_add", x, dim, index, addends)
    return _scatter("scatter_add", x, dim, picks, addends if alpha == 1 else addends * alpha)


@along_dims
def index_copy(input: Any, dim: int, index: Any, source: Any) -> Tensor:
    x, rows = value_of(input), as_tensor(source)
    return _scatter("scatter", x, dim, _expand_index("index_copy", x, dim, index, rows), rows)


@along_dims
def index_fill(input: Any, dim: int, index: Any, value: Any) -> Tensor:
    x, indices = as_tensor(input), as_tensor(index)
    length = x.shape[axis_of(x.value, dim, "index_fill")]
    indices = indices.where((indices >= 0) | (indices < -length), indices + length)
    picks = _expand_index("index_fill", x.value, dim, indices, None)
    return inherit_layout(_scatter("scatter", x.value, dim, picks, value), [x])


def _expand_index(what: str, x: Value, dim: int, index: Any, source: Tensor | None) -> Tensor:
    """A vector of indices along `dim`, expanded over the other axes of `x`."""
    axis, indices, shape = axis_of(x, dim, what), as_tensor(index), list(wrap(x).shape)
    if indices.ndim > 1:
        raise x.graph.error(what, f"expected an index with one axis, got shape {indices.shape}")
    shape[axis] = indices.numel()
    if source is not None and list(source.shape) != shape:
        raise x.graph.error(what, f"expected a source of shape {tuple(shape)}, got {source.shape}")
    return indices.reshape(shape[axis], *[1] * (x.rank - axis - 1)).expand(shape)


def _scatter(what: str, x: Value, dim: int, index: Any, source: Any) -> Tensor:
    with as_one_op(what):
        axis, picks = axis_of(x, dim, what), value_of(index)
        new = value_of(source, x.dtype)
        if new.rank:
            new = views.cut(new, *_window(what, new, None, picks))
        window, new = _window(what, x, axis, picks), views.expand(new, picks.shape)
        part = elements.scatter(views.cut(x, *window), axis, picks, new, adds=what == "scatter_add")
        return wrap(assemble.overwrite(x, window, part) if window else part)


def _window(what: str, x: Value, axis: int | None, picks: Value) -> Window:
    """What cuts `x` to the shape of the index, except along the axis."""
    env = x.graph.env
    others = [other for other in range(x.rank) if other != axis]
    if picks.rank != x.rank or not all(
        env.equal(x.shape[a], picks.shape[a]) or env.at_least(x.shape[a], picks.shape[a])
        for a in others
    ):
        exception = "" if axis is None else f" except along dim {axis}"
        raise x.graph.error(
            what,
            f"expected an index with the rank of {x.sizes}, and no larger{exception}, got "
            f"{picks.sizes}; unsqueeze or expand the index",
        )
    return tuple(
        Cut(a, 0, picks.shape[a]) for a in others if not env.equal(x.shape[a], picks.shape[a])
    )


@along_dims
def index_select(input: Any, dim: int, index: Any) -> Tensor:
    x = value_of(input)
    with as_one_op("index_select"):
        return wrap(
            _take(
                x,
                {axis_of(x, dim, "index_select"): as_tensor(index).flatten().value},
                wrap_negative=False,
            )
        )


@tensor_function
def flip(input: Any, *axes: Any, dims: Any = None) -> Tensor:
    x, chosen = value_of(input), unpacked(axes, dims)
    with as_one_op("flip"):
        for axis in axes_of(x, chosen, "flip") if chosen else ():
            x = along_axis.flip(x, axis)
    return inherit_layout(wrap(x), [input])


@view_function
def diagonal(input: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    x = as_tensor(input).movedim((dim1, dim2), (-2, -1))
    x = x[..., offset:] if offset >= 0 else x[..., -offset:, :]
    rows, columns = x.shape[-2:]
    # Unlike flatten's result, this is a view whatever the strides, so a write reaches the input.
    flat = wrap_view(x, views.reshape(x.value, (*x.value.shape[:-2], numel(x.value.shape[-2:]))))
    return flat[..., :: int(columns) + 1][..., : min(rows, columns)]


@tensor_function
def diag(input: Any, diagonal: int = 0) -> Tensor:
    """A matrix's diagonal, or the matrix that has a vector as its diagonal."""
    x = as_tensor(input)
    if x.ndim == 2:
        return x.diagonal(diagonal).clone()
    if x.ndim != 1:
        raise x.value.graph.error("diag", f"expected 1 or 2 axes, got shape {x.shape}")
    matrix = x.new_zeros([x.shape[0] + abs(diagonal)] * 2)
    positions = wrap(views.iota(x.value.graph, x.value.shape[0]))
    matrix[positions + max(-diagonal, 0), positions + max(diagonal, 0)] = x
    return matrix


@tensor_function
def triu(input: Any, diagonal: Any = 0) -> Tensor:
    x = as_tensor(input)
    with as_one_op("triu"):
        rows, columns = _coordinates(x.value, "triu")
        return x.masked_fill(columns < rows + diagonal, 0)


@tensor_function
def tril(input: Any, diagonal: Any = 0) -> Tensor:
    x = as_tensor(input)
    with as_one_op("tril"):
        rows, columns = _coordinates(x.value, "tril")
        return x.masked_fill(columns > rows + diagonal, 0)


def _coordinates(x: Value, what: str) -> tuple[Tensor, Tensor]:
    if x.rank < 2:
        raise x.graph.error(what, f"expected at least 2 axes, got shape {x.sizes}")
    rows, columns = (wrap(views.iota(x.graph, extent)) for extent in x.shape[-2:])
    return rows.unsqueeze(1), columns


def _select(x: Value, key: Any) -> _Selection:
    items = [_as_index(item) for item in (key if isinstance(key, tuple) else (key,))]
    spans = [_span(item) for item in items]
    ellipses = [position for position, item in enumerate(items) if item is ...]
    if sum(spans) > x.rank or len(ellipses) > 1:
        message = f"got too many indices for a tensor of shape {x.sizes}"
        raise x.graph.error("indexing", message, IndexError)
    if ellipses:
        spans[ellipses[0]] = x.rank - sum(spans)

    window: list[Cut] = []
    new_axes: list[int] = []
    arrays: dict[int, Value] = {}
    axis = position = 0  # in x, and in the view
    for item, span in zip(items, spans, strict=True):
        if item is None:
            new_axes.append(position)
        elif isinstance(item, Value):
            arrays[position] = item
        elif isinstance(item, slice):
            window.append(_slice_cut(x, axis, item))
        elif item is not ...:
            window.append(_position_cut(x, axis, item))
            position -= 1
        axis += span
        position += span + (item is None)
    view = views.cut(x, *window)
    for position in new_axes:
        view = views.unsqueeze(view, position)
    return _Selection(view, arrays)


def _as_index(item: Any) -> Any:
    if isinstance(item, Traceable | np.ndarray | list | tuple | range):
        return value_of(
            np.zeros(0, np.int64) if isinstance(item, list | tuple | range) and not item else item
        )
    if item is None or item is ... or isinstance(item, slice):
        return item
    if isinstance(item, numbers.Integral) and not isinstance(item, bool):
        return extent_of(item)
    raise TypeError(
        f"indexing: expected integers, slices, None, ... or integer tensors, got {item!r}"
    )


def _span(item: Any) -> int:
    """How many axes an index consumes."""
    if isinstance(item, Value) and item.dtype is DType.BOOL:
        return item.rank
    return int(item is not None and item is not ...)


def _position_cut(x: Value, axis: int, index: Extent) -> Cut:
    env, length = x.graph.env, x.shape[axis]
    position = index if env.at_least(index, 0) else index + length
    if not env.at_least(position, 0) or env.at_least(position, length):
        message = f"index {env.hints[index]} is out of range for axis {axis} of shape {x.sizes}"
        raise x.graph.error("indexing", message, IndexError)
    return Cut(axis, position, None)


def _slice_cut(x: Value, axis: int, part: slice) -> Cut:
    env, length = x.graph.env, x.shape[axis]
    step = 1 if part.step is None else int(part.step)
    if step < 1:
        message = f"expected a positive step, got {step}; use rt.flip to reverse an axis"
        raise x.graph.error("indexing", message)

    def clipped(bound: Any, default: Extent) -> Extent:
        if bound is None:
            return default
        position = extent_of(bound)
        if env.at_least(position, 0):
            return position if env.at_least(length, position) else length
        return position + length if env.at_least(position + length, 0) else 0

    start, stop = clipped(part.start, 0), clipped(part.stop, length)
    size = (stop - start + step - 1) // step if env.at_least(stop, start) else 0
    if step > _HUGE_STEP and env.at_least(step, length):  # as a stride, it could overflow
        return Cut(axis, start, int(not env.at_least(start, stop)))
    return Cut(axis, start, size, step)


def _take(x: Value, arrays: dict[int, Value], *, wrap_negative: bool = True) -> Value:
    """NumPy's advanced indexing."""
    scalars = {axis: array for axis, array in arrays.items() if array.rank == 0}
    if 0 < len(scalars) < len(arrays):  # in PyTorch they act first, as integers do
        x = _take(x, scalars)
        arrays = {a - sum(s < a for s in scalars): arrays[a] for a in arrays if a not in scalars}
    axes = list(arrays)
    if len(axes) == 1 and axes[0] > 0:
        return _take_along(x, axes[0], arrays[axes[0]], wrap_negative)
    shape = broadcast_shapes(x.graph, "indexing", [array.shape for array in arrays.values()])
    table = views.permute(x, axes + [axis for axis in range(x.rank) if axis not in arrays])
    indices = [views.expand(array, shape) for array in arrays.values()]
    rows = indexing.gather(table, indices, what="index", wrap_negative=wrap_negative)
    if axes[-1] - axes[0] >= len(axes):
        return rows
    # Adjacent index arrays leave their result where they stood.
    picked, before = len(shape), axes[0]
    order = [*range(picked, picked + before), *range(picked), *range(picked + before, rows.rank)]
    return views.permute(rows, order)


def _take_along(x: Value, axis: int, index: Value, wrap_negative: bool) -> Value:
    """Picks in place, where picking rows would first move the axis of all of `x` to the front."""
    indexing.require_indices("index", "indices", index)
    before, after, count = x.shape[:axis], x.shape[axis + 1 :], numel(index.shape)
    picks = wrap(views.reshape(index, (count, *[1] * len(after))))
    if wrap_negative:
        length = wrap(x).shape[axis]
        picks = picks.where((picks >= 0) | (picks < -length), picks + length)
    picked = elements.gather(x, axis, views.expand(picks.value, (*before, count, *after)))
    return views.reshape(picked, (*before, *index.shape, *after))


def _put(x: Value, arrays: dict[int, Value], new: Value) -> Value:
    """`x` with `new` written where the index arrays point."""
    axis, mask = max(arrays.items(), key=lambda pair: pair[1].dtype is DType.BOOL)
    if mask.dtype is DType.BOOL:
        if new.rank == x.rank - axis - mask.rank + 1 and new.shape[0] == 1:
            new = views.reshape(new, new.shape[1:])
        if len(arrays) > 1 or new.rank > x.rank - axis - mask.rank:
            message = "through a boolean mask, assign one value to all places; or use rt.where"
            raise x.graph.error("indexing", message, TypeError)
        if not x.graph.env.equal_shapes(mask.shape, x.shape[axis : axis + mask.rank]):
            expected = x.sizes[axis : axis + mask.rank]
            message = f"expected a mask of shape {expected}, got {mask.sizes}; or use masked_fill"
            raise x.graph.error("indexing", message, IndexError)
        mask = views.reshape(mask, mask.shape + (1,) * (x.rank - axis - mask.rank))
        return pointwise.where(mask, new, x)
    positions = _take(views.reshape(views.iota(x.graph, numel(x.shape)), x.shape), arrays)
    table, index, new = (
        views.reshape(value, (numel(value.shape),))
        for value in (x, positions, _spread(new, positions.shape))
    )
    return views.reshape(elements.scatter(table, 0, index, new), x.shape)


def _spread(new: Value, shape: Shape) -> Value:
    """Broadcast to the shape that is assigned to. Surplus leading axes of length 1 are dropped."""
    while new.rank > len(shape) and new.graph.env.equal(new.shape[0], 1):
        new = views.reshape(new, new.shape[1:])
    return views.expand(new, shape)
