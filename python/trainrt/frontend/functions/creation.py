"""Tensors made from nothing: constants, ranges and random numbers."""

import math
import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from trainrt.frontend.aliasing import inherit_layout
from trainrt.frontend.arrays import as_array, convert_to_int64, parse_dtype
from trainrt.frontend.functions.dispatch import tensor_function, view_function
from trainrt.frontend.state_views import WritableState
from trainrt.frontend.tensor_arrays import as_tensor_array
from trainrt.frontend.torch_objects import is_torch_tensor
from trainrt.frontend.trace import active_trace, as_one_op, current
from trainrt.frontend.values import (
    extent_of,
    float_value,
    get_tensor_type,
    shape_of,
    unpacked,
    value_of,
    wrap,
)
from trainrt.graph import DType
from trainrt.ops import effects, views

if TYPE_CHECKING:
    from trainrt.frontend.tensor import Tensor


_MAX_LINEAR_SEARCHES = 8  # of multinomial's samples; for more, a binary search is faster


def tensor(data: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    """A copy, through which no gradient flows."""
    return as_tensor_array(_copy_data(_truncate_floats(data, dtype), dtype, device))


def as_tensor(data: Any, dtype: Any = None, device: Any = None) -> Tensor:
    return as_tensor_array(_convert_data(_truncate_floats(data, dtype), dtype, device))


@tensor_function
def _copy_data(data: Any, dtype: Any, device: Any) -> Tensor:
    data = data.detach() if is_torch_tensor(data) else data
    return inherit_layout(wrap(views.detach(as_tensor(data, dtype, device).value)), [data])


@view_function
def _convert_data(data: Any, dtype: Any, device: Any) -> Tensor:
    if isinstance(data, get_tensor_type()):
        return data.to(dtype=dtype, device=device)
    value = value_of(data, DType.INT64 if _is_integer_dtype(dtype) else None)
    return wrap(value).to(dtype=dtype, device=device)


def _is_integer_dtype(dtype: Any) -> bool:
    return dtype is not None and parse_dtype(dtype, "dtype") is DType.INT64


def _truncate_floats(data: Any, dtype: Any) -> Any:
    """Outside a trace `data` becomes a program's input, which would round floats to float32."""
    if current.trace or isinstance(data, WritableState) or not _is_integer_dtype(dtype):
        return data
    return convert_to_int64(as_array(data, "data"), "data")


@tensor_function
def full(size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    element = tensor(fill_value, dtype=dtype, device=device)
    return wrap(views.expand(element.value, shape_of([size], "full")))


def _filled(name: str, number: float) -> Callable[..., Tensor]:
    def function(*sizes: Any, size: Any = None, dtype: Any = None, device: Any = None) -> Tensor:
        return full(unpacked(sizes, size), number, dtype=dtype, device=device)

    function.__name__ = function.__qualname__ = name
    return tensor_function(function)


zeros = _filled("zeros", 0.0)
ones = _filled("ones", 1.0)
empty = _filled("empty", 0.0)


@tensor_function
def arange(
    start: Any = 0, end: Any = None, step: Any = 1, *, dtype: Any = None, device: Any = None
) -> Tensor:
    if end is None:
        start, end = 0, start
    graph = active_trace().graph
    if not all(isinstance(part, numbers.Real) for part in (start, end, step)):
        message = "expected numbers or sizes, since a shape cannot depend on the data"
        raise graph.error("arange", f"{message}; use x.shape[dim], not a tensor", TypeError)
    if step == 0 or (end < start if step > 0 else end > start):
        raise graph.error("arange", f"a step of {step} does not lead from {start} to {end}")
    are_integers = all(isinstance(part, numbers.Integral) for part in (start, end, step))
    if _is_integer_dtype(dtype) and not are_integers:
        # As in PyTorch, the count comes from the exact arguments, the elements from truncated ones.
        indices = wrap(views.iota(graph, math.ceil((end - start) / step)))
        return as_tensor(indices * int(step) + int(start), dtype, device)
    if are_integers:
        count = extent_of((end - start + step - (1 if step > 0 else -1)) // step)
    else:
        count = math.ceil((end - start) / step)
    steps = wrap(views.iota(graph, count))
    if not (type(start) is type(step) is int and (start, step) == (0, 1)):
        steps = steps * step + start
    return as_tensor(steps if isinstance(end, numbers.Integral) else steps.float(), dtype, device)


@tensor_function
def linspace(
    start: float, end: float, steps: Any, *, dtype: Any = None, device: Any = None
) -> Tensor:
    if _is_integer_dtype(dtype):
        return tensor(_linspace_integers(start, end, int(steps)), dtype=dtype, device=device)
    positions, last = arange(steps), as_tensor(steps - 1)
    step = (end - start) / last.clamp(min=1)
    # Each half from its own end, so that both ends are exact.
    rising, falling = start + step * positions, end - step * (last - positions)
    return tensor(rising.where(2 * positions <= last, falling), dtype=dtype, device=device)


def _linspace_integers(start: float, end: float, count: int) -> Any:
    """In float64, from truncated ends, as PyTorch computes it."""
    first, last, indices = int(start), int(end), np.arange(count)
    step = (last - first) / max(count - 1, 1)
    is_first_half = (indices < count // 2) | (count == 1)
    return np.where(is_first_half, first + step * indices, last - step * (count - 1 - indices))


@tensor_function
def eye(n: Any, m: Any = None, *, dtype: Any = None, device: Any = None) -> Tensor:
    diagonal = arange(n).unsqueeze(1) == arange(n if m is None else m)
    return tensor(diagonal, dtype="float32" if dtype is None else dtype, device=device)


@tensor_function
def rand(*sizes: Any, size: Any = None, dtype: Any = None, device: Any = None) -> Tensor:
    """Uniform in [0, 1)."""
    if dtype is not None and parse_dtype(dtype, "rand") is not DType.FLOAT32:
        raise TypeError(f"rand: expected a floating-point dtype, got {dtype}; use rt.randint")
    shape = shape_of([unpacked(sizes, size)], "rand")
    return wrap(active_trace().uniform(shape)).to(device=device)


@tensor_function
def randn(*sizes: Any, size: Any = None, dtype: Any = None, device: Any = None) -> Tensor:
    """Standard normal, by the Box-Muller transform."""
    with as_one_op("randn"):
        first, second = (rand(*sizes, size=size, dtype=dtype, device=device) for _ in range(2))
        return (-2 * (1 - first).log()).sqrt() * (2 * math.pi * second).cos()


@tensor_function
def randint(
    low: Any = 0, high: Any = None, size: Any = None, *, dtype: Any = None, device: Any = None
) -> Tensor:
    """Also callable as randint(high, size)."""
    if size is None:
        high, size = None, high
    if high is None:
        low, high = 0, low
    if not isinstance(size, list | tuple):
        raise TypeError(f"randint: expected a tuple as size, got {size!r}")
    if not 0 < high - low < 2**63:
        raise ValueError(f"randint: expected 0 < high - low < 2**63, got {low} and {high}")
    with as_one_op("randint"):
        return tensor(_random_bits(size) % (high - low) + low, dtype=dtype, device=device)


@tensor_function
def randperm(n: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    with as_one_op("randperm"):
        return tensor(_random_bits([n]).argsort(), dtype=dtype, device=device)


def _random_bits(size: Any) -> Tensor:
    """63 of them, so that remainders are unbiased and ties do not occur."""
    upper, middle, lower = ((rand(size) * 2**21).long() for _ in range(3))
    return (upper * 2**21 + middle) * 2**21 + lower


@tensor_function
def normal(mean: Any = 0.0, std: Any = 1.0, size: Any = None) -> Tensor:
    centre, spread = tensor(mean), tensor(std)
    with as_one_op("normal"):
        effects.require((spread >= 0).value, "expected a non-negative std; use exp or softplus")
        return centre + spread * randn((centre + spread).shape if size is None else size)


@tensor_function
def bernoulli(input: Any, p: Any = None) -> Tensor:
    """Ones with probability `input`, or with probability `p` in the shape of `input`."""
    x = as_tensor(input)
    chance = x if p is None else as_tensor(p)
    with as_one_op("bernoulli"):
        message = "expected probabilities between 0 and 1; apply sigmoid to logits"
        effects.require(((chance >= 0) & (chance <= 1)).value, message)
        return (rand(x.shape) < chance).to(x.dtype)


@tensor_function
def multinomial(input: Any, num_samples: int, replacement: bool = False) -> Tensor:
    """Positions along the last axis, drawn in proportion to its non-negative weights."""
    weights = wrap(float_value(input, "multinomial")).detach()
    graph = weights.value.graph
    if (
        weights.ndim == 0
        or num_samples < 1
        or (not replacement and num_samples > weights.shape[-1])
    ):
        message = f"cannot draw {num_samples} samples from weights of shape {weights.shape}"
        raise graph.error("multinomial", f"{message} with replacement={replacement}")
    with as_one_op("multinomial"):
        total = weights.sum(-1)
        valid = (weights >= 0).all(-1) & total.isfinite()
        valid &= (weights > 0).sum(-1) >= (1 if replacement else num_samples)
        effects.require(
            valid.value,
            "expected finite, non-negative weights with enough positive ones in each row; apply "
            "softmax to logits",
        )
        if replacement:
            bounds = weights.cumsum(-1)
            draws = rand(*total.shape, num_samples) * bounds[..., -1:]
            if num_samples <= _MAX_LINEAR_SEARCHES:
                return (bounds.unsqueeze(-2) <= draws.unsqueeze(-1)).sum(-1)
            return _search_sorted(bounds, draws)
        # An exponential race: the order of finishing is a draw without replacement.
        waits = -(rand_like(weights) * (1 - 2**-24) + 2**-25).log()
        return (weights / total.unsqueeze(-1) / waits).topk(num_samples).indices


def _search_sorted(bounds: Tensor, draws: Tensor) -> Tensor:
    """For each draw, the number of bounds at or below it, by binary search."""
    last_index, step = bounds.shape[-1] - 1, 1
    while 2 * step <= last_index:
        step *= 2
    counts = zeros(draws.shape, dtype="int64")
    while step:
        is_below = bounds.gather(-1, (counts + (step - 1)).clamp(max=last_index)) <= draws
        counts, step = counts + is_below * step, step // 2
    return counts


def _like(make: Callable[..., Tensor], name: str) -> Callable[..., Tensor]:
    def function(input: Any, *args: Any, dtype: Any = None, **options: Any) -> Tensor:
        x = as_tensor(input)
        result = make(x.shape, *args, dtype=x.dtype if dtype is None else dtype, **options)
        return inherit_layout(result, [x])

    function.__name__ = function.__qualname__ = f"{name}_like"
    return tensor_function(function)


zeros_like = _like(zeros, "zeros")
ones_like = _like(ones, "ones")
empty_like = _like(empty, "empty")
full_like = _like(full, "full")
rand_like = _like(rand, "rand")
randn_like = _like(randn, "randn")


def with_dtype_of(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The `new_` form of a constructor."""

    def method(self: Tensor, *args: Any, dtype: Any = None, **options: Any) -> Tensor:
        return make(*args, dtype=self.dtype.name if dtype is None else dtype, **options)

    return method
