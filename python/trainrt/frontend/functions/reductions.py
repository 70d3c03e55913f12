"""Functions that combine the elements along axes."""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from trainrt.frontend.functions import elementwise, indexing
from trainrt.frontend.functions.dispatch import along_dims
from trainrt.frontend.trace import as_one_op
from trainrt.frontend.values import (
    as_tensor,
    axes_of,
    axis_of,
    float_value,
    is_number,
    value_of,
    wrap,
)
from trainrt.graph import Value
from trainrt.ops import along_axis, reduction, views
from trainrt.ops import softmax as softmax_ops

if TYPE_CHECKING:
    from trainrt.frontend.tensor import Tensor

_LARGEST_EXACT_FLOAT = 1 << 24


class Extremes(NamedTuple):
    values: Tensor
    indices: Tensor


def _reduce(kind: str, what: str, input: Any, dim: Any, keepdim: bool) -> Tensor:
    x = value_of(input)
    return wrap(reduction.reduce(kind, x, axes_of(x, dim, what), keep=keepdim))


@along_dims
def sum(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    x = input if dtype is None else elementwise.cast(input, dtype)
    return _reduce("sum", "sum", x, dim, keepdim)


@along_dims
def mean(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    x = float_value(input if dtype is None else elementwise.cast(input, dtype), "mean")
    with as_one_op("mean"):
        return wrap(reduction.mean(x, axes_of(x, dim, "mean"), keep=keepdim))


@along_dims
def amax(input: Any, dim: Any = (), keepdim: bool = False) -> Tensor:
    return _reduce("max", "amax", input, dim, keepdim)


@along_dims
def amin(input: Any, dim: Any = (), keepdim: bool = False) -> Tensor:
    return _reduce("min", "amin", input, dim, keepdim)


@along_dims
def any(input: Any, dim: Any = None, keepdim: bool = False) -> Tensor:
    with as_one_op("any"):
        if isinstance(dim, list | tuple) and not dim:  # unlike sum, it then reduces no axis
            return wrap(value_of(input)) != 0
        return sum(as_tensor(input).bool().float(), dim, keepdim) > 0


@along_dims
def all(input: Any, dim: Any = None, keepdim: bool = False) -> Tensor:
    with as_one_op("all"):
        return ~any(elementwise.logical_not(input), dim, keepdim)


def _first_extreme(kind: str, input: Any, dim: Any, keepdim: bool) -> Tensor:
    """The first position of the extreme, or of a NaN."""
    x, what = as_tensor(input).detach(), f"arg{kind}"
    if dim is None or x.ndim == 0:
        position = _first_extreme(kind, x.reshape(-1), 0, False)
        return position.reshape([1] * x.ndim) if keepdim else position
    axis = axis_of(x.value, dim, what)
    with as_one_op(what):
        reached = (x == _reduce(kind, what, x, axis, True)) | (x != x)
        length = x.shape[axis]
        positions = wrap(views.iota(x.value.graph, x.value.shape[axis]))
        if length <= _LARGEST_EXACT_FLOAT:  # a vector holds twice as many floats
            positions = positions.float()
        positions = positions.reshape(-1, *[1] * (x.ndim - axis - 1))
        return amin(elementwise.where(reached, positions, length), axis, keepdim).long()


@along_dims
def argmax(input: Any, dim: Any = None, keepdim: bool = False) -> Tensor:
    return _first_extreme("max", input, dim, keepdim)


@along_dims
def argmin(input: Any, dim: Any = None, keepdim: bool = False) -> Tensor:
    return _first_extreme("min", input, dim, keepdim)


def _extreme(kind: str, input: Any, dim: Any, keepdim: bool) -> Any:
    if dim is None:
        return _reduce(kind, kind, input, None, False)
    if isinstance(dim, list | tuple):
        raise TypeError(f"{kind}: expected one dim, got {dim}; a{kind} takes several")
    if not is_number(dim):
        return elementwise.apply(f"{kind}imum", input, dim)
    if isinstance(dim, float):
        raise TypeError(f"{kind}: expected a dim or a tensor, got {dim}; use clamp for a bound")
    if as_tensor(input).ndim == 0:
        return _extreme(kind, as_tensor(input).reshape(1), dim, False)
    with as_one_op(kind):
        # The gradient goes to the one element that the index names, even at a tie.
        indices = _first_extreme(kind, input, dim, True)
        values = indexing.gather(input, dim, indices)
    return (
        Extremes(values, indices)
        if keepdim
        else Extremes(values.squeeze(dim), indices.squeeze(dim))
    )


@along_dims
def max(input: Any, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
    """The largest element; (values, indices) along a dim; or the maximum with another tensor."""
    return _extreme("max", input, dim if other is None else as_tensor(other), keepdim)


@along_dims
def min(input: Any, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
    """The smallest element; (values, indices) along a dim; or the minimum with another tensor."""
    return _extreme("min", input, dim if other is None else as_tensor(other), keepdim)


@along_dims
def var(
    input: Any,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    x = wrap(float_value(input, "var"))
    count = math.prod(x.shape[axis] for axis in axes_of(x.value, dim, "var"))
    with as_one_op("var"):
        # The mean's own gradient is zero, since the deviations from it sum to zero.
        deviations = x - mean(x.detach(), dim, True)
        freedom = elementwise.clamp(as_tensor(count) - correction, min=0)
        return sum(deviations.square(), dim, keepdim) / freedom


@along_dims
def std(
    input: Any,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    with as_one_op("std"):
        return _root(var(input, dim, unbiased, keepdim, correction=correction), 2)


@along_dims
def norm(input: Any, p: Any = 2, dim: Any = None, keepdim: bool = False) -> Tensor:
    """The vector norm over `dim`, for a positive `p` or "fro"."""
    p = 2 if p == "fro" else p
    if not is_number(p) or p <= 0:
        raise ValueError(f"norm: expected a positive number or 'fro' as p, got {p!r}")
    x = wrap(float_value(input, "norm"))
    with as_one_op("norm"):
        if p == math.inf:
            return amax(x.abs(), dim, keepdim)
        if p < 1:  # the gradient is zero, not infinity, at an element of zero
            return _root(sum(_root(x.abs(), 1 / p), dim, keepdim), p)
        return _root(sum((x if p == 2 else x.abs()) ** p, dim, keepdim), p)


def _root(x: Tensor, degree: float) -> Tensor:
    """With a gradient of zero, not infinity, at zero."""
    zero = x == 0
    return elementwise.where(zero, 0.0, elementwise.where(zero, 1.0, x) ** (1 / degree))


@along_dims
def logsumexp(input: Any, dim: Any, keepdim: bool = False) -> Tensor:
    x = as_tensor(input).float()
    with as_one_op("logsumexp"):
        if 0 in [x.shape[axis] for axis in axes_of(x.value, dim, "logsumexp")]:
            return sum(x, dim, keepdim).log()
        largest = amax(x.detach(), dim, True)
        shift = elementwise.where(largest.isinf(), 0.0, largest)
        total = sum((x - shift).exp(), dim, keepdim).log()
        return total + shift.reshape(total.shape)


@along_dims
def cumsum(input: Any, dim: int, *, dtype: Any = None) -> Tensor:
    return _along("cumsum", along_axis.cumsum, input, dim, dtype)


@along_dims
def softmax(input: Any, dim: int, dtype: Any = None) -> Tensor:
    return _along("softmax", softmax_ops.softmax, input, dim, dtype)


@along_dims
def log_softmax(input: Any, dim: int, dtype: Any = None) -> Tensor:
    return _along("log_softmax", partial(softmax_ops.softmax, log=True), input, dim, dtype)


def _along(
    what: str, op: Callable[[Value, int], Value], input: Any, dim: int, dtype: Any
) -> Tensor:
    x = value_of(input if dtype is None else elementwise.cast(input, dtype))
    rows = views.reshape(x, x.shape or (1,))
    return wrap(views.reshape(op(rows, axis_of(rows, dim, what)), x.shape))
