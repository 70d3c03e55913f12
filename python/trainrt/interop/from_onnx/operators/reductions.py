"""Ops that combine or order the elements along axes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from trainrt.frontend import Tensor
from trainrt.frontend.functions import creation, elementwise, shapes, sorting
from trainrt.frontend.functions import reductions as fn
from trainrt.frontend.values import axes_of
from trainrt.interop.from_onnx.operators.registry import operator
from trainrt.interop.from_onnx.operators.shapes import flatten, listed

type _Reduction = Callable[[Tensor, list[int], bool], Tensor]
type _Search = Callable[[Tensor, int, bool], Tensor]


def _extreme(largest: bool, x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if x.dtype.kind == "b":
        return (fn.any if largest else fn.all)(x, axes, keep)
    if x.is_floating_point() and 0 in [x.shape[axis] for axis in axes]:
        return fn.sum(x, axes, keep) + (-math.inf if largest else math.inf)
    return (fn.amax if largest else fn.amin)(x, axes, keep)


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    """By halves, which is exact for integers, zeros and signs as a sum of logarithms is not."""
    for axis in axes:
        if x.shape[axis] == 0:
            x = x.sum(axis, keepdim=True) + 1
        while (length := int(x.shape[axis])) > 1:
            left, right, odd = x.split([length // 2, length // 2, length % 2], axis)
            x = shapes.cat([left * right, odd], axis)
    return x if keep else x.squeeze(axes)


def _mean(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if x.is_floating_point():
        return fn.mean(x, axes, keep)
    count = math.prod(x.shape[axis] for axis in axes)
    return elementwise.div(fn.sum(x, axes, keep), count, rounding_mode="trunc")


_REDUCTIONS: dict[str, _Reduction] = {
    "ReduceL1": lambda x, axes, keep: fn.sum(x.abs(), axes, keep),
    "ReduceL2": lambda x, axes, keep: fn.norm(x.float(), 2, axes, keep),
    "ReduceLogSum": lambda x, axes, keep: fn.sum(x, axes, keep).log(),
    "ReduceLogSumExp": fn.logsumexp,
    "ReduceMax": functools.partial(_extreme, True),
    "ReduceMean": _mean,
    "ReduceMin": functools.partial(_extreme, False),
    "ReduceProd": _product,
    "ReduceSum": fn.sum,
    "ReduceSumSquare": lambda x, axes, keep: fn.sum(x.square(), axes, keep),
}


def _register_reduction(name: str, reduce: _Reduction) -> None:
    @operator(name, static=["axes"])
    def convert(
        x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        chosen = [] if axes is None else listed(axes)
        if x.ndim == 0 or (noop_with_empty_axes and not chosen):  # each element on its own
            return reduce(x.unsqueeze(0), [0], False).to(x.dtype)
        return reduce(x, axes_of(x.value, chosen, name), bool(keepdims)).to(x.dtype)


def _register_position(name: str, find: _Search) -> None:
    @operator(name)
    def convert(
        x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        if select_last_index:
            return elementwise.sub(x.shape[axis] - 1, find(x.flip(axis), axis, bool(keepdims)))
        return find(x, axis, bool(keepdims))


for _name, _reduce in _REDUCTIONS.items():
    _register_reduction(_name, _reduce)
_register_position("ArgMax", fn.argmax)
_register_position("ArgMin", fn.argmin)


@operator("Softmax")
def softmax(x: Tensor, *, axis: int = -1, is_flattened: bool = False) -> Tensor:
    """`is_flattened`, which only patterns.py sets, takes all the axes from `axis` on as one."""
    if is_flattened and axis not in (-1, x.ndim - 1):
        return fn.softmax(flatten(x, axis=axis), 1).reshape(x.shape)
    return fn.softmax(x, axis)


@operator("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    """ONNX expects a near-certain class to keep its tiny logarithm, which PyTorch rounds to 0."""
    y = fn.log_softmax(x, axis)
    plain = y.detach()
    certain = plain > -0.1
    others = elementwise.where(certain, 0.0, plain.exp()).sum(axis, keepdim=True)
    return y + elementwise.where(certain, elementwise.log1p(-others) - plain, 0.0)


@operator("Hardmax")
def hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    hot = x.argmax(axis).unsqueeze(-1) == creation.arange(x.shape[axis])
    return hot.float().movedim(-1, axis)


@operator("CumSum", static=["axis"])
def cumsum(x: Tensor, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    (axis,) = listed(axis)
    x = x.flip(axis) if reverse else x
    if exclusive and x.shape[axis]:
        zero = creation.zeros_like(x.narrow(axis, 0, 1))
        x = shapes.cat([zero, x.narrow(axis, 0, x.shape[axis] - 1)], axis)
    sums = fn.cumsum(x, axis)
    return sums.flip(axis) if reverse else sums


@operator("TopK", static=["k"], outputs=2)
def top_k(x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Sequence[Any]:
    return sorting.topk(x, listed(k)[0], axis, bool(largest), bool(sorted))
