"""Arithmetic, comparisons and logic, element by element, with broadcasting."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from trainrt.frontend.aliasing import inherit_layout
from trainrt.frontend.arrays import parse_nominal_dtype
from trainrt.frontend.functions.dispatch import tensor_function
from trainrt.frontend.trace import active_trace, as_one_op
from trainrt.frontend.values import as_tensor, is_number, value_of, wrap
from trainrt.graph import DType, Value
from trainrt.ops import pointwise

if TYPE_CHECKING:
    from trainrt.frontend.tensor import Tensor


_MAY_OVERFLOW = frozenset({"add", "sub", "mul", "neg", "abs", "pow", "floor_divide"})


def apply(kind: str, *operands: Any) -> Tensor:
    return _apply_to_values(kind, list(map(value_of, operands)), operands)


def _apply_to_values(kind: str, values: list[Value], operands: Sequence[Any]) -> Tensor:
    result = pointwise.apply(kind, *values)
    if kind in _MAY_OVERFLOW:
        result = active_trace().nominal_types.wrap_overflow(result)
    return inherit_layout(wrap(result), operands)


def _unary(kind: str, *, keeps_integers: bool = False) -> Callable[..., Tensor]:
    def function(input: Any) -> Tensor:
        if keeps_integers and not as_tensor(input).is_floating_point():
            return clone(input)
        return apply(kind, input)

    function.__name__ = function.__qualname__ = kind
    return tensor_function(function)


def _binary(name: str, kind: str, *, swapped: bool = False) -> Callable[..., Tensor]:
    def function(input: Any, other: Any) -> Tensor:
        return apply(kind, other, input) if swapped else apply(kind, input, other)

    function.__name__ = function.__qualname__ = name
    return tensor_function(function)


neg = _unary("neg")
abs = _unary("abs")
sqrt = _unary("sqrt")
rsqrt = _unary("rsqrt")
atan = _unary("atan")
exp = _unary("exp")
expm1 = _unary("expm1")
log = _unary("log")
log1p = _unary("log1p")
sin = _unary("sin")
cos = _unary("cos")
erf = _unary("erf")
tanh = _unary("tanh")
sigmoid = _unary("sigmoid")
floor = _unary("floor", keeps_integers=True)
trunc = _unary("trunc", keeps_integers=True)
_round = _unary("round", keeps_integers=True)

mul = _binary("mul", "mul")
maximum = _binary("maximum", "maximum")
minimum = _binary("minimum", "minimum")
eq = _binary("eq", "eq")
ne = _binary("ne", "ne")
lt = _binary("lt", "lt")
le = _binary("le", "le")
gt = _binary("gt", "lt", swapped=True)
ge = _binary("ge", "le", swapped=True)


@tensor_function
def clone(input: Any) -> Tensor:
    return inherit_layout(wrap(value_of(input)), [input])


@tensor_function
def cast(input: Any, dtype: Any) -> Tensor:
    result = active_trace().nominal_types.convert(value_of(input), parse_nominal_dtype(dtype, "to"))
    return inherit_layout(wrap(result), [input])


@tensor_function
def relu(input: Any) -> Tensor:
    x = as_tensor(input)
    return apply("relu", x) if x.is_floating_point() else maximum(x, 0)


@tensor_function
def add(input: Any, other: Any, *, alpha: float = 1) -> Tensor:
    left, right = value_of(input), value_of(_scaled(other, alpha))
    both_flags = left.dtype is right.dtype is DType.BOOL
    return _apply_to_values("maximum" if both_flags else "add", [left, right], [input, other])


@tensor_function
def sub(input: Any, other: Any, *, alpha: float = 1) -> Tensor:
    return apply("sub", input, _scaled(other, alpha))


@tensor_function
def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return apply("div", input, other)
    if rounding_mode == "floor":
        return floor_divide(input, other)
    if rounding_mode != "trunc":
        message = f"expected rounding_mode None, 'floor' or 'trunc', got {rounding_mode!r}"
        raise ValueError(f"div: {message}")
    with as_one_op("div"):
        if _any_float(input, other):
            return trunc(div(input, other).detach())
        return floor_divide(abs(input), abs(other)) * sign(input) * sign(other)


def _any_float(*operands: Any) -> bool:
    return any(as_tensor(operand).is_floating_point() for operand in operands)


@tensor_function
def floor_divide(input: Any, other: Any) -> Tensor:
    x, y = as_tensor(input), as_tensor(other)
    if not _any_float(x, y):
        return apply("floor_divide", x, y)
    with as_one_op("floor_divide"):
        # floor(x / y) would make 1 // 0.1 ten, since the quotient rounds up.
        x, y = x.detach(), y.detach()
        rest = fmod(x, y)
        return where(y == 0, x / y, round((x - rest) / y) - _wraps(rest, y))


@tensor_function
def fmod(input: Any, other: Any) -> Tensor:
    """The remainder with the sign of `input`."""
    with as_one_op("fmod"):
        if _any_float(input, other):
            return apply("fmod", input, other)
        return sub(input, div(input, other, rounding_mode="trunc") * other)


@tensor_function
def remainder(input: Any, other: Any) -> Tensor:
    """The remainder with the sign of `other`."""
    x, y = as_tensor(input), as_tensor(other)
    with as_one_op("remainder"):
        if not _any_float(x, y):
            return x - floor_divide(x, y) * y
        rest = fmod(x, y)
        return where(_wraps(rest, y), rest + y, rest)


def _wraps(rest: Tensor, divisor: Tensor) -> Tensor:
    return sign(rest) * sign(divisor) < 0


@tensor_function
def pow(input: Any, exponent: Any) -> Tensor:
    x = as_tensor(input)
    with as_one_op("pow"):
        if is_number(exponent):
            if isinstance(exponent, float | np.floating):
                x = x.float()
            elif exponent < 0 and not x.is_floating_point():
                message = f"cannot raise integers to the power {exponent}; convert with .float()"
                raise x.value.graph.error("pow", message)
            elif x.dtype == bool and not isinstance(exponent, bool):
                x = x.long()
            for power, compute_power in _CHEAP_POWERS.items():
                if exponent == power:  # a lookup would need a new trace for each annealed value
                    return compute_power(x)
        result = apply("pow", x, exponent)
        return wrap(result.value) if is_number(input) else result  # contiguous, as in PyTorch


@tensor_function
def square(input: Any) -> Tensor:
    x = as_tensor(input)
    return apply("square", x) if x.is_floating_point() else (x.long() if x.dtype == bool else x) * x


@tensor_function
def reciprocal(input: Any) -> Tensor:
    return div(1.0, input)


_CHEAP_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    -2: lambda x: square(reciprocal(x)),
    -1: reciprocal,
    -0.5: rsqrt,
    0.5: sqrt,
    1: clone,
    2: square,
    3: lambda x: square(x) * x,
    4: lambda x: square(square(x)),
}


@tensor_function
def log2(input: Any) -> Tensor:
    with as_one_op("log2"):
        return log(input) / math.log(2)


@tensor_function
def log10(input: Any) -> Tensor:
    with as_one_op("log10"):
        return log(input) / math.log(10)


@tensor_function
def tan(input: Any) -> Tensor:
    with as_one_op("tan"):
        return sin(input) / cos(input)


@tensor_function
def atanh(input: Any) -> Tensor:
    with as_one_op("atanh"):
        return (log1p(input) - log1p(neg(input))) / 2


@tensor_function
def logaddexp(input: Any, other: Any) -> Tensor:
    with as_one_op("logaddexp"):
        larger, smaller = maximum(input, other), minimum(input, other)
        return larger + log1p(exp(where(larger.isinf(), -math.inf, smaller - larger)))


@tensor_function
def lerp(input: Any, end: Any, weight: Any) -> Tensor:
    with as_one_op("lerp"):
        share = as_tensor(weight)
        # From the nearer end, so that weights of 0 and 1 give the ends exactly.
        early = share < 0.5
        return where(early, share, share - 1) * sub(end, input) + where(early, input, end)


@tensor_function
def nan_to_num(
    input: Any, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    x, largest = as_tensor(input), float(np.finfo(np.float32).max)
    if not x.is_floating_point():
        return clone(x)
    with as_one_op("nan_to_num"):
        y = where(x == math.inf, largest if posinf is None else posinf, x)
        y = where(x == -math.inf, -largest if neginf is None else neginf, y)
        return where(isnan(x), 0.0 if nan is None else nan, y)


@tensor_function
def round(input: Any, *, decimals: int = 0) -> Tensor:
    """Halves go to the even neighbour."""
    if not decimals:
        return _round(input)
    with as_one_op("round"):
        if decimals < 0:
            return _round(div(input, 10.0**-decimals)) * 10.0**-decimals
        return _round(mul(input, 10.0**decimals)) / 10.0**decimals


@tensor_function
def ceil(input: Any) -> Tensor:
    return -floor(neg(input))


@tensor_function
def sign(input: Any) -> Tensor:
    x = as_tensor(input)
    return apply("sign", x) if x.is_floating_point() else clamp(x, -1, 1).to(x.dtype)


@tensor_function
def isnan(input: Any) -> Tensor:
    return ne(input, input)


@tensor_function
def isinf(input: Any) -> Tensor:
    return abs(input) == float("inf")


@tensor_function
def isfinite(input: Any) -> Tensor:
    return abs(input) < float("inf")


@tensor_function
def where(condition: Any, input: Any, other: Any) -> Tensor:
    return apply("where", _mask(condition, "where"), input, other)


@tensor_function
def masked_fill(input: Any, mask: Any, value: Any) -> Tensor:
    x = as_tensor(input)
    fill = wrap(value_of(value, x.value.dtype)).to(x)
    result = apply("where", _mask(mask, "masked_fill"), fill, x)
    result.set_layout(None)  # PyTorch fills a contiguous copy
    return result


@tensor_function
def clamp(input: Any, min: Any = None, max: Any = None) -> Tensor:
    if min is None and max is None:
        raise ValueError("clamp: expected min, max or both, got neither")
    x = as_tensor(input)
    with as_one_op("clamp"):
        bounds = [bound for bound in (min, max) if bound is not None]
        if not all(isinstance(bound, numbers.Real) for bound in bounds):
            if len(bounds) == 1:
                return minimum(x, max) if min is None else maximum(x, min)
            return _clamp_to_tensors(x, as_tensor(min), as_tensor(max))
        if not _any_float(x, *bounds):
            x = x if min is None else maximum(x, min)
            return x if max is None else minimum(x, max)
        if any(bound != bound for bound in bounds):
            return where(False, x, math.nan)
        low, high = -math.inf if min is None else min, math.inf if max is None else max
        result = apply("clamp", x, low, high)
        if len(bounds) == 1:
            result.value.node.op = pointwise.Pointwise(
                "clamp", "clamp_max" if min is None else "clamp_min"
            )
        return result


def _clamp_to_tensors(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """At a tie with one bound, `x` and that bound get half of the gradient each."""
    result = minimum(maximum(x, low), high)
    if not result.is_floating_point():
        return result
    # Where the bounds are equal, the whole gradient goes to one operand.
    selected = where(x < low, low, where(x > high, high, x))
    return where((low == high) & ~isnan(x), selected, result)


@tensor_function
def clamp_min(input: Any, min: Any) -> Tensor:
    return clamp(input, min=min)


@tensor_function
def clamp_max(input: Any, max: Any) -> Tensor:
    return clamp(input, max=max)


@tensor_function
def logical_and(input: Any, other: Any) -> Tensor:
    return minimum(as_tensor(input).bool(), as_tensor(other).bool())


@tensor_function
def logical_or(input: Any, other: Any) -> Tensor:
    return maximum(as_tensor(input).bool(), as_tensor(other).bool())


@tensor_function
def logical_xor(input: Any, other: Any) -> Tensor:
    return ne(as_tensor(input).bool(), as_tensor(other).bool())


@tensor_function
def logical_not(input: Any) -> Tensor:
    return eq(input, False)


def on_masks(function: Callable[..., Tensor], symbol: str) -> Callable[..., Tensor]:
    """A logical function as an operator. On integers the operator would mean bitwise."""
    return tensor_function(lambda *operands: function(*[_mask(item, symbol) for item in operands]))


def _scaled(x: Any, factor: Any) -> Any:
    return x if is_number(factor) and factor == 1 else mul(x, factor)


def _mask(operand: Any, what: str) -> Tensor:
    mask = as_tensor(operand)
    if mask.value.dtype is not DType.BOOL:
        message = f"expected a boolean tensor, got {mask.dtype}; compare it, or use .bool()"
        raise mask.value.graph.error(what, message, TypeError)
    return mask
