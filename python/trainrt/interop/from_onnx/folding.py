"""Shape arithmetic, done in NumPy while tracing so that it leaves nothing in the program.

A known value is an array. One that holds symbolic sizes has the dtype `object`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainrt.frontend import Tensor
from trainrt.frontend.sizes import SymbolicSize
from trainrt.frontend.values import as_tensor
from trainrt.interop.from_onnx.network import CAST_TO, COMPUTED_AS
from trainrt.interop.from_onnx.operators.shapes import axis_slices, reshaped

Known = NDArray[Any]

MEASURES = ("Shape", "Size")  # their results are known whatever their input is
_MOST_ELEMENTS = 1 << 20


def known(items: Any) -> Known:
    """An array of a number, a size, a list of them, or what NumPy returned."""
    if isinstance(items, np.ndarray) and items.dtype != object:
        return items
    if isinstance(items, np.ndarray):
        flat, shape = list(items.flat), items.shape
    elif isinstance(items, list | tuple):
        flat, shape = list(items), (len(items),)
    else:
        flat, shape = [items], ()
    if any(isinstance(item, SymbolicSize) for item in flat):
        return np.fromiter(flat, object, len(flat)).reshape(shape)  # np.array would specialise
    return np.array(flat, None if flat else np.int64).reshape(shape)


def as_traced(value: Any) -> Tensor:
    if isinstance(value, np.ndarray) and value.dtype == object:
        return as_tensor([as_tensor(item) for item in value.flat]).reshape(value.shape)
    return as_tensor(value)


def fold(op: str, inputs: Sequence[Any], attributes: dict[str, Any]) -> list[Known]:
    if op not in _SYMBOLIC:
        inputs = [_specialised(x) if _is_symbolic(x) else x for x in inputs]
    if op in _BROADCASTING:
        _limited(np.broadcast_shapes(*(x.shape for x in inputs)))
    with np.errstate(all="ignore"):
        results = FOLDS[op](*inputs, **attributes)
    return [known(result) for result in (results if op == "Split" else [results])]


def folds_freely(op: str, inputs: Sequence[Any], attributes: dict[str, Any]) -> bool:
    """Whether folding is possible, cheap, and does not tie the program to this call's sizes."""
    given = [x for x in inputs[: 1 if op == "CastLike" else None] if x is not None]
    if op not in FOLDS or op in _GROWING:
        return False
    if not all(isinstance(x, np.ndarray) and x.size**2 <= _MOST_ELEMENTS for x in given):
        return False
    if op == "Cast" and COMPUTED_AS[attributes["to"]] == "int64":
        return True
    return op in _ARITHMETIC or not any(map(_is_symbolic, given[op in _REARRANGING :]))


def _is_symbolic(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def _specialised(value: Known) -> Known:
    return np.array([int(item) for item in value.flat], np.int64).reshape(value.shape)


def _limited(shape: Any) -> list[int]:
    sizes = [int(size) for size in shape]
    if math.prod(sizes) > _MOST_ELEMENTS:
        raise ValueError(
            f"a shape is computed from a tensor of shape {tuple(sizes)}; expected at most "
            f"{_MOST_ELEMENTS} elements"
        )
    return sizes


def _convert(x: Known, dtype: Any) -> Known:
    if _is_symbolic(x):
        return x if np.dtype(dtype).kind in "iO" else _specialised(x).astype(dtype)
    return x.astype(np.int64 if np.dtype(dtype).kind == "O" else dtype)


def _truncated_quotient(a: Any, b: Any) -> Any:
    if b == 0:
        raise ValueError("a size was divided by zero")
    quotient = abs(a) // abs(b)
    return quotient if (a >= 0) == (b >= 0) else -quotient


def _divide(a: Known, b: Known) -> Any:
    return a / b if a.dtype.kind == "f" else np.frompyfunc(_truncated_quotient, 2, 1)(a, b)


def _mod(a: Known, b: Known, fmod: int = 0) -> Any:
    return (
        a - known(_divide(a, b)) * b
        if fmod and a.dtype.kind != "f"
        else (np.fmod(a, b) if fmod else a % b)
    )


def _slice(x: Known, *bounds: Known | None) -> Known:
    lists = [None if bound is None else _specialised(bound).tolist() for bound in bounds]
    for axis, part, flipped in axis_slices(x.shape, *lists):
        x = (np.flip(x, axis) if flipped else x)[(slice(None),) * axis + (part,)]
    return x


def _split(x: Known, split: Any = None, *, axis: int = 0, outputs: int, **_: Any) -> list[Known]:
    sizes = [-(-x.shape[axis] // outputs)] * outputs if split is None else list(map(int, split))
    return np.split(x, np.cumsum(sizes)[:-1], axis)


def _axes(axes: Any) -> tuple[int, ...] | None:
    return None if axes is None or not np.size(axes) else tuple(map(int, np.ravel(axes)))


def _reduction(ufunc: np.ufunc) -> Callable[..., Any]:
    def reduce(x: Known, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        chosen = _axes(axes) or (() if noop_with_empty_axes else None)
        return ufunc.reduce(x, chosen, keepdims=bool(keepdims))

    return reduce


def _range(start: Known, limit: Known, delta: Known, **_: Any) -> Known:
    (count,) = _limited([max(math.ceil((limit.item() - start.item()) / delta.item()), 0)])
    return known(start.reshape(()) + np.arange(count, dtype=start.dtype) * delta.reshape(()))


def _filled(shape: Known, value: Known | None = None) -> Known:
    return np.full(_limited(shape), np.float32(0) if value is None else value.reshape(()))


def _clip(x: Known, low: Known | None = None, high: Known | None = None) -> Any:
    x = x if low is None else known(np.maximum(x, low))
    return x if high is None else np.minimum(x, high)


_BROADCASTING: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "And": np.logical_and,
    "Div": _divide,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": lambda *xs: functools.reduce(lambda a, b: known(np.maximum(a, b)), xs),
    "Min": lambda *xs: functools.reduce(lambda a, b: known(np.minimum(a, b)), xs),
    "Mod": _mod,
    "Mul": np.multiply,
    "Or": np.logical_or,
    "Pow": lambda x, y: np.power(x, y.astype(np.float64)).astype(x.dtype),
    "Sub": np.subtract,
    "Where": np.where,
}
_REARRANGING: dict[str, Callable[..., Any]] = {
    "Gather": lambda x, indices, axis=0: np.take(x, _specialised(indices), axis),
    "Identity": lambda x: x,
    "Reshape": lambda x, shape, allowzero=0: x.reshape(reshaped(x.shape, list(shape), allowzero)),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda x, axes=None: np.squeeze(x, _axes(axes)),
    "Transpose": lambda x, perm=None: np.transpose(x, perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, _axes(axes) or ()),
}
_GROWING: dict[str, Callable[..., Any]] = {
    "ConstantOfShape": _filled,
    "Expand": lambda x, to: np.broadcast_to(
        x, _limited(np.broadcast_shapes(x.shape, _limited(to)))
    ),
    "Range": _range,
}
FOLDS: dict[str, Callable[..., Any]] = {
    **_BROADCASTING,
    **_REARRANGING,
    **_GROWING,
    "Abs": np.abs,
    "Cast": lambda x, to, **_: _convert(_convert(x, CAST_TO[to]), COMPUTED_AS[to]),
    "CastLike": lambda x, like, **_: _convert(x, like.dtype),
    "Ceil": np.ceil,
    "Clip": _clip,
    "Concat": lambda *xs, axis: _limited([sum(x.size for x in xs)]) and np.concatenate(xs, axis),
    "Floor": np.floor,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Reciprocal": np.reciprocal,
    "ReduceMax": _reduction(np.maximum),
    "ReduceMin": _reduction(np.minimum),
    "ReduceProd": _reduction(np.multiply),
    "ReduceSum": _reduction(np.add),
    "Sqrt": np.sqrt,
}
_ARITHMETIC = {"Add", "Concat", "Div", "Mul", "Neg", "ReduceProd", "Sub"}
_SYMBOLIC = FOLDS.keys() - {"Ceil", "ConstantOfShape", "Floor", "Pow", "Range", "Sqrt"}
