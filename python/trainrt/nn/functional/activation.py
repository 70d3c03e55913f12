"""Activation functions."""

from typing import Any

from trainrt.frontend import Tensor
from trainrt.frontend.aliasing import inherit_layout
from trainrt.frontend.boundary import narrow_source, widened
from trainrt.frontend.functions import elementwise, reductions
from trainrt.frontend.functions.dispatch import tensor_function
from trainrt.frontend.inference import traceable
from trainrt.frontend.trace import as_one_op
from trainrt.frontend.values import as_float_tensor, as_tensor, axis_of, float_value, value_of, wrap
from trainrt.graph import DType, Shape, Value, numel
from trainrt.ops import pointwise, views

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
_SOFTPLUS_IS_LINEAR = 17  # from here on, to float32's precision
_CHANNELS_LAST = {
    **dict.fromkeys(["NC", "NCL", "NCW", "NCHW", "NCDHW"], False),
    **dict.fromkeys(["NLC", "NWC", "NHWC", "NDHWC"], True),
}


@traceable
def relu(input: Any, inplace: bool = False) -> Tensor:
    return as_tensor(input).relu_() if inplace else elementwise.relu(input)


@traceable
def relu6(input: Any, inplace: bool = False) -> Tensor:
    with as_one_op("relu6"):
        return hardtanh(input, 0.0, 6.0, inplace)


@traceable
def hardtanh(
    input: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    if min_val > max_val:
        raise ValueError(f"hardtanh: expected min_val <= max_val, got {min_val} and {max_val}")
    return _activate("hardtanh", input, min_val, max_val, inplace=inplace)


@traceable
def hardsigmoid(input: Any, inplace: bool = False) -> Tensor:
    with as_one_op("hardsigmoid"):
        return _result(input, (hardtanh(input, -3.0, 3.0) + 3) / 6, inplace)


@traceable
def hardswish(input: Any, inplace: bool = False) -> Tensor:
    return _activate("hardswish", input, inplace=inplace)


@traceable
def leaky_relu(input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return _activate("leaky_relu", input, negative_slope, inplace=inplace)


@traceable
def elu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return _activate("elu", input, alpha, inplace=inplace)


@traceable
def selu(input: Any, inplace: bool = False) -> Tensor:
    with as_one_op("selu"):
        return _result(input, _SELU_SCALE * elu(input, _SELU_ALPHA), inplace)


@traceable
def celu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    if not alpha > 0:
        raise ValueError(f"celu: expected a positive alpha, got {alpha}")
    with as_one_op("celu"):
        return _result(input, alpha * elu(as_tensor(input) / alpha), inplace)


@tensor_function
def gelu(input: Any, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: expected approximate 'none' or 'tanh', got {approximate!r}")
    with as_one_op("gelu"):
        return _activate("gelu" if approximate == "none" else "gelu_tanh", input)


@traceable
def silu(input: Any, inplace: bool = False) -> Tensor:
    return _activate("silu", input, inplace=inplace)


@traceable
def mish(input: Any, inplace: bool = False) -> Tensor:
    return _activate("mish", input, inplace=inplace)


@tensor_function
def softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    if beta == 0:
        raise ValueError("softplus: expected a beta other than 0")
    x = as_float_tensor(input, "softplus")
    with as_one_op("softplus"):
        y = _activate("softplus", x) if beta == 1 else _activate("softplus", x * beta) / beta
        return y if threshold >= _SOFTPLUS_IS_LINEAR else x.where(x * beta > threshold, y)


@tensor_function
def logsigmoid(input: Any) -> Tensor:
    with as_one_op("logsigmoid"):
        return -softplus(-wrap(value_of(input)))  # contiguous, as in PyTorch


@tensor_function
def softsign(input: Any) -> Tensor:
    x = as_tensor(input)
    with as_one_op("softsign"):
        return x / (x.abs() + 1)


@traceable
def glu(input: Any, dim: int = -1) -> Tensor:
    x = float_value(input, "glu")
    if wrap(x).shape[axis_of(x, dim, "glu")] % 2:
        raise x.graph.error("glu", f"expected an even length along dim {dim}, got shape {x.sizes}")
    with as_one_op("glu"):
        values, gates = as_tensor(input).chunk(2, dim)
        return values * gates.sigmoid()


@tensor_function
def softmax(input: Any, dim: int | None = None) -> Tensor:
    return reductions.softmax(input, _required_dim("softmax", dim))


@tensor_function
def log_softmax(input: Any, dim: int | None = None) -> Tensor:
    return reductions.log_softmax(input, _required_dim("log_softmax", dim))


@traceable
def prelu(input: Any, weight: Any, *, mode: str | None = None, data_format: str = "NCHW") -> Tensor:
    """`input` where it is positive, and `weight * input` elsewhere.

    `mode` is "all" (one slope), "channel" (one for each channel), "element" (slopes of shape
    `input.shape[1:]`), or None to choose between the first two as PyTorch does. A bfloat16 input
    gives a bfloat16 result.
    """
    x, slopes = float_value(input, "prelu"), float_value(weight, "prelu", "weight")
    if data_format not in _CHANNELS_LAST:
        raise x.graph.error("prelu", f"expected data_format 'NCHW' or 'NHWC', got {data_format!r}")
    with as_one_op("prelu"):
        shape = _slope_shape(x, slopes, mode, _CHANNELS_LAST[data_format])
        y = pointwise.apply("prelu", x, views.reshape(slopes, shape))
        y = widened(pointwise.cast(y, DType.BFLOAT16)) if narrow_source(x) else y
    return inherit_layout(wrap(y), [input])


def _activate(kind: str, input: Any, *settings: float, inplace: bool = False) -> Tensor:
    return _result(input, elementwise.apply(kind, as_float_tensor(input, kind), *settings), inplace)


def _result(input: Any, result: Tensor, inplace: bool) -> Tensor:
    return as_tensor(input).copy_(result) if inplace else result


def _slope_shape(x: Value, slopes: Value, mode: str | None, channels_last: bool) -> Shape:
    """The shape in which the slopes broadcast against `x`."""
    env, count = x.graph.env, numel(slopes.shape)
    mode = mode or ("all" if env.equal(count, 1) else "channel")
    shape: Shape
    if mode == "all":
        shape, expected, fits = (), "one slope", env.equal(count, 1)
    elif mode == "channel":
        axis = x.rank - 1 if channels_last else 1
        shape = (x.shape[axis], *[1] * (x.rank - 1 - axis)) if x.rank > 1 else ()
        expected = f"{env.hints[numel(shape)]} slopes, one for each channel (axis {axis})"
        fits = sum(size != 1 for size in slopes.sizes) <= 1 and env.equal(count, numel(shape))
    elif mode == "element":
        shape, expected = x.shape[1:], f"slopes of shape {x.sizes[1:]}"
        fits = env.equal_shapes(slopes.shape, (1, *shape) if slopes.rank == x.rank else shape)
    else:
        raise x.graph.error("prelu", f"expected mode 'all', 'channel' or 'element', got {mode!r}")
    if not fits:
        raise x.graph.error(
            "prelu",
            f"expected {expected} for an input of shape {x.sizes}, got a weight of shape "
            f"{slopes.sizes}; change the number of slopes, the mode or the data_format",
        )
    return shape


def _required_dim(what: str, dim: int | None) -> int:
    if dim is None:
        raise TypeError(f"{what}: expected a dim, got None; pass dim=-1 for the last axis")
    return dim
