"""Arithmetic, logic, conversions and activations."""

import functools
import math
from collections.abc import Callable
from typing import Any

from trainrt.frontend import Tensor
from trainrt.frontend.functions import elementwise as fn
from trainrt.interop.from_onnx.network import CAST_TO
from trainrt.interop.from_onnx.operators.registry import operator
from trainrt.nn import functional as F


def _asin(x: Tensor) -> Tensor:
    return 2 * fn.atan(x / (1 + ((1 - x) * (1 + x)).sqrt()))


_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": fn.abs,
    "Acos": lambda x: 2 * fn.atan(((1 - x) / (1 + x)).sqrt()),
    "Asin": _asin,
    "Atan": fn.atan,
    "Atanh": fn.atanh,
    "Ceil": fn.ceil,
    "Cos": fn.cos,
    "Cosh": lambda x: (x.exp() + (-x).exp()) / 2,
    "Erf": fn.erf,
    "Exp": fn.exp,
    "Expm1": fn.expm1,
    "Floor": fn.floor,
    "HardSwish": F.hardswish,
    "Identity": fn.clone,
    "IsNaN": fn.isnan,
    "Log": fn.log,
    "Log1p": fn.log1p,
    "Mish": F.mish,
    "Neg": fn.neg,
    "Not": fn.logical_not,
    "Reciprocal": fn.reciprocal,
    "Relu": fn.relu,
    "Round": fn.round,
    "Sigmoid": fn.sigmoid,
    "Sign": fn.sign,
    "Sin": fn.sin,
    "Sinh": lambda x: (fn.expm1(x) - fn.expm1(-x)) / 2,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "Sqrt": fn.sqrt,
    "Tan": fn.tan,
    "Tanh": fn.tanh,
}
_COMBINING: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": fn.add,
    "And": fn.logical_and,
    "Div": lambda a, b: fn.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Equal": fn.eq,
    "Greater": fn.gt,
    "GreaterOrEqual": fn.ge,
    "Less": fn.lt,
    "LessOrEqual": fn.le,
    "Max": fn.maximum,
    "Min": fn.minimum,
    "Mul": fn.mul,
    "Or": fn.logical_or,
    "Sub": fn.sub,
    "Sum": fn.add,
    "Xor": fn.logical_xor,
}


def _register_simple_ops() -> None:
    def unary(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        return lambda x: function(x)  # noqa: PLW0108 (its other parameters are not inputs)

    def combining(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
        return lambda *operands: functools.reduce(function, operands)

    for name, function in _UNARY.items():
        operator(name)(unary(function))
    for name, pairwise in _COMBINING.items():
        operator(name)(combining(pairwise))


_register_simple_ops()


@operator("Detach", recognised=True)
def detach(x: Tensor) -> Tensor:
    return x.detach()


@operator("Mean")
def mean(*operands: Tensor) -> Tensor:
    return functools.reduce(fn.add, operands) / len(operands)


@operator("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return fn.fmod(a, b) if fmod else fn.remainder(a, b)


@operator("Pow", numbers=["exponent"])
def power(x: Tensor, exponent: Any) -> Tensor:
    return fn.pow(x, exponent).to(x.dtype)


@operator("Where")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return fn.where(condition, x, y)


@operator("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return fn.isinf(x) & fn.where(x > 0, bool(detect_positive), bool(detect_negative))


# `saturate` and `round_mode` concern only 8-bit floats, which are refused.
@operator("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.to(CAST_TO[to])


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.to(like.dtype)


@operator("Clip", numbers=["low", "high"])
def clip(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    return x if low is None and high is None else fn.clamp(x, low, high)


@operator("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.celu(x, alpha)


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@operator("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Tensor:
    return F.elu(x, alpha) * gamma


@operator("Gelu", only={"approximate": ["none", "tanh"]})
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return F.gelu(x, approximate)


@operator("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.silu(x) if alpha == 1 else x * fn.sigmoid(x * alpha)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    if math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5:
        return F.hardsigmoid(x)
    return fn.clamp(x * alpha + beta, 0.0, 1.0)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@operator("PRelu", roles={"weight": ["slope"]})
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return fn.apply("prelu", x, slope) if x.is_floating_point() else fn.where(x < 0, x * slope, x)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return fn.where(x > alpha, x, 0.0)


@operator("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return fn.where(x < -lambd, x + bias, fn.where(x > lambd, x - bias, 0.0)).to(x.dtype)
