"""Functions that rearrange, cut and join tensors."""

import itertools
import math
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from trainrt.frontend.aliasing import Aliased, layout_of
from trainrt.frontend.functions.dispatch import (
    accept_numpy_keywords,
    along_dims,
    tensor_function,
    view_function,
)
from trainrt.frontend.state_views import WritableState
from trainrt.frontend.trace import as_one_op, current
from trainrt.frontend.values import (
    as_tensor,
    axes_of,
    axis_of,
    extent_of,
    shape_of,
    unpacked,
    value_of,
    wrap,
    wrap_view,
)
from trainrt.graph import Cut, Shape, Value, numel
from trainrt.ops import assemble, views
from trainrt.ops.broadcasting import broadcast_shapes

if TYPE_CHECKING:
    from trainrt.frontend.tensor import Tensor


@view_function
def reshape(input: Any, *extents: Any, shape: Any = None) -> Tensor:
    x = value_of(input)
    return _reshaped(input, x, _resolve_shape(x, unpacked(extents, shape)))


@view_function
def view(input: Any, *extents: Any, size: Any = None) -> Tensor:
    """Never a copy, even where PyTorch rejects the strides."""
    x = value_of(input)
    return wrap_view(input, views.reshape(x, _resolve_shape(x, unpacked(extents, size))))


def _resolve_shape(x: Value, requested: Sequence[Any]) -> Shape:
    """With a size of -1 replaced."""
    sizes = list(requested)
    free = [axis for axis, size in enumerate(sizes) if extent_of(size) == -1]
    if free:
        sizes[free[0]] = 1
    target = list(shape_of([sizes], "reshape"))
    if free:
        env = x.graph.env
        known, total = env.resolve(numel(tuple(target))), env.resolve(numel(x.shape))
        if env.equal(known, 0) or env.hints[total] % env.hints[known]:
            message = f"no size in place of -1 turns {x.sizes} into {tuple(requested)}"
            raise x.graph.error("reshape", message)
        target[free[0]] = total // known
    return tuple(target)


@view_function
def flatten(input: Any, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    x = value_of(input)
    if x.rank == 0:
        return reshape(input, 1)
    start, end = axis_of(x, start_dim, "flatten"), axis_of(x, end_dim, "flatten") + 1
    if start >= end:
        raise x.graph.error("flatten", f"start_dim {start_dim} comes after end_dim {end_dim}")
    shape = (*x.shape[:start], numel(x.shape[start:end]), *x.shape[end:])
    return _reshaped(input, x, shape)


@view_function
def unflatten(input: Any, dim: int, sizes: Sequence[Any]) -> Tensor:
    x = as_tensor(input)
    axis = axis_of(x.value, dim, "unflatten")
    return reshape(x, *x.shape[:axis], *sizes, *x.shape[axis + 1 :])


@accept_numpy_keywords
@view_function
def unsqueeze(input: Any, dim: int) -> Tensor:
    x = value_of(input)
    return wrap_view(input, views.unsqueeze(x, axis_of(x, dim, "unsqueeze", extra=1)))


@accept_numpy_keywords
@view_function
def squeeze(input: Any, dim: Any = None) -> Tensor:
    x = value_of(input)
    dropped = [axis for axis in axes_of(x, dim, "squeeze") if x.graph.env.equal(x.shape[axis], 1)]
    shape = tuple([extent for axis, extent in enumerate(x.shape) if axis not in dropped])
    return wrap_view(input, views.reshape(x, shape))


@view_function
def permute(input: Any, *axes: Any, dims: Any = None) -> Tensor:
    x = value_of(input)
    order = [axis_of(x, dim, "permute") for dim in unpacked(axes, dims)]
    if sorted(order) != list(range(x.rank)):
        raise x.graph.error("permute", f"expected each axis of {x.sizes} once, got {order}")
    return wrap_view(input, views.permute(x, order))


@view_function
def transpose(input: Any, dim0: int, dim1: int) -> Tensor:
    x = value_of(input)
    if x.rank == 0 and {dim0, dim1} <= {0, -1}:
        return wrap_view(input, x)
    first, second = axis_of(x, dim0, "transpose"), axis_of(x, dim1, "transpose")
    order = list(range(x.rank))
    order[first], order[second] = second, first
    return wrap_view(input, views.permute(x, order))


@view_function
def t(input: Any) -> Tensor:
    return permute(input, list(reversed(range(value_of(input).rank))))


@view_function
def movedim(input: Any, source: Any, destination: Any) -> Tensor:
    x = value_of(input)
    moved, places = axes_of(x, source, "movedim"), axes_of(x, destination, "movedim")
    if len(moved) != len(places):
        message = f"expected a destination for each source, got {source} and {destination}"
        raise x.graph.error("movedim", message)
    order = [axis for axis in range(x.rank) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return wrap_view(input, views.permute(x, order))


@view_function
def expand(input: Any, *sizes: Any, size: Any = None) -> Tensor:
    x, wanted = as_tensor(input), list(unpacked(sizes, size))
    for axis in range(-min(x.ndim, len(wanted)), 0):
        if extent_of(wanted[axis]) == -1:
            wanted[axis] = x.shape[axis]
    return wrap_view(x, views.expand(x.value, shape_of([wanted], "expand")))


@tensor_function
def broadcast_tensors(*tensors: Any) -> tuple[Tensor, ...]:
    values = _pieces(tensors, "broadcast_tensors")
    shape = broadcast_shapes(values[0].graph, "broadcast", [value.shape for value in values])
    return tuple(wrap_view(x, views.expand(v, shape)) for x, v in zip(tensors, values, strict=True))


@tensor_function
def repeat(input: Any, *repeats: Any) -> Tensor:
    x, counts = as_tensor(input), unpacked(repeats)
    if len(counts) < x.ndim:
        raise x.value.graph.error(
            "repeat", f"expected a count for each axis of {x.shape}, got {counts}"
        )
    pairs = list(zip(counts, (1,) * (len(counts) - x.ndim) + x.shape, strict=True))
    tiled = x.reshape([n for _, size in pairs for n in (1, size)]).expand(*itertools.chain(*pairs))
    return wrap(tiled.reshape([math.prod(pair) for pair in pairs]).value)


@tensor_function
def tile(input: Any, *counts: Any, dims: Any = None) -> Tensor:
    x, repeats = as_tensor(input), unpacked(counts, dims)
    return repeat(x, [*[1] * (x.ndim - len(repeats)), *repeats])


@along_dims
def repeat_interleave(input: Any, repeats: Any, dim: int | None = None) -> Tensor:
    x = flatten(input) if dim is None else as_tensor(input)
    if not isinstance(repeats, numbers.Integral):
        message = "expected one integer as repeats, since a shape cannot depend on the data"
        raise x.value.graph.error("repeat_interleave", f"{message}; use index_select", TypeError)
    axis = axis_of(x.value, dim or 0, "repeat_interleave") + 1
    copies = x.unsqueeze(axis).expand([*x.shape[:axis], repeats, *x.shape[axis:]])
    return wrap(copies.flatten(axis - 1, axis).value)


@tensor_function
def roll(input: Any, shifts: Any, dims: Any = None) -> Tensor:
    x = as_tensor(input)
    if dims is None:
        return roll(x.flatten(), shifts, 0).reshape(x.shape)
    amounts, axes = unpacked([shifts]), unpacked([dims])
    if len(amounts) != len(axes):
        raise x.value.graph.error("roll", f"expected a shift for each dim, got {shifts} and {dims}")
    with as_one_op("roll"):
        for shift, dim in zip(amounts, axes, strict=True):
            if length := x.shape[axis_of(x.value, dim, "roll")]:
                wrapped = shift if 0 <= shift <= length else shift % length
                x = cat(split(x, [length - wrapped, wrapped], dim)[::-1], dim)
        return wrap(x.value)


def detach(input: Any) -> Tensor:
    if isinstance(input, WritableState) and not current.trace:
        return input.detach()  # type: ignore[attr-defined, no-any-return]
    return _detach(input)


@tensor_function
def _detach(input: Any) -> Tensor:
    return wrap_view(input, views.detach(value_of(input)))


@view_function
def narrow(input: Any, dim: int, start: Any, length: Any) -> Tensor:
    x = as_tensor(input)
    axis = axis_of(x.value, dim, "narrow")
    start = start + x.shape[axis] if start < 0 else start
    if start < 0 or length < 0 or start + length > x.shape[axis]:
        message = f"{length} elements from {start} do not fit axis {axis} of {x.shape}"
        raise x.value.graph.error("narrow", message, IndexError)
    return wrap_view(x, views.cut(x.value, Cut(axis, extent_of(start), extent_of(length))))


@accept_numpy_keywords
@view_function
def split(tensor: Any, split_size_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    x, sizes = as_tensor(tensor), split_size_or_sections
    length = x.shape[axis_of(x.value, dim, "split")]
    if not isinstance(sizes, list | tuple):
        if sizes <= 0 and length:
            raise x.value.graph.error("split", f"expected a positive size, got {sizes}")
        whole = int((length - 1) // sizes) if length else 0
        sizes = [sizes] * whole + [length - whole * sizes]
    if sum(sizes) != length:
        raise x.value.graph.error(
            "split", f"sizes {sizes} do not add up to axis {dim} of {x.shape}"
        )
    starts = itertools.accumulate(sizes, initial=0)
    return tuple(narrow(x, dim, start, size) for start, size in zip(starts, sizes, strict=False))


@accept_numpy_keywords
@view_function
def chunk(input: Any, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    x = as_tensor(input)
    if chunks < 1:
        raise x.value.graph.error("chunk", f"expected at least one chunk, got {chunks}")
    length = x.shape[axis_of(x.value, dim, "chunk")]
    return split(x, (length + chunks - 1) // chunks if length else [0] * chunks, dim)


@accept_numpy_keywords
@view_function
def unbind(input: Any, dim: int = 0) -> tuple[Tensor, ...]:
    x = value_of(input)
    axis = axis_of(x, dim, "unbind")
    count = x.graph.env.specialize(x.shape[axis])
    return tuple(wrap_view(input, views.cut(x, Cut(axis, i, None))) for i in range(count))


@along_dims
def cat(tensors: Sequence[Any], dim: int = 0) -> Tensor:
    pieces = _pieces(tensors, "cat")
    if any(piece.rank > 1 for piece in pieces):  # an empty vector joins anything, as in PyTorch
        pieces = [piece for piece in pieces if piece.shape != (0,)]
    with as_one_op("cat"):
        return wrap(assemble.concatenate(pieces, axis_of(pieces[0], dim, "cat")))


@along_dims
def stack(tensors: Sequence[Any], dim: int = 0) -> Tensor:
    pieces = _pieces(tensors, "stack")
    with as_one_op("stack"):
        axis = axis_of(pieces[0], dim, "stack", extra=1)
        return wrap(assemble.concatenate(pieces, axis, stacked=True))


def _reshaped(input: Any, x: Value, shape: Shape) -> Tensor:
    """A view where PyTorch gives one, and otherwise a copy."""
    copies = isinstance(input, Aliased) and layout_of(input).reshaped(shape) is None
    return wrap_view(None if copies else input, views.reshape(x, shape))


def _pieces(tensors: Sequence[Any], what: str) -> list[Value]:
    pieces = [value_of(tensor) for tensor in tensors]
    if not pieces:
        raise ValueError(f"{what}: expected at least one tensor, got none")
    return pieces
