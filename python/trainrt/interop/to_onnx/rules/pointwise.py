"""A formula in ONNX ops for each elementwise instruction."""

from collections.abc import Callable
from typing import Any

from trainrt.graph import DType, Node, Value
from trainrt.interop.to_onnx.builder import Builder, Order, Rule
from trainrt.interop.to_onnx.rules.images import transposed_convolution
from trainrt.ops.image.convolution import ConvolutionData
from trainrt.ops.pointwise import Pointwise

type Formula = Callable[..., str]  # of the builder and the operands' names


def _op(op_type: str, **attributes: Any) -> Formula:
    return lambda b, *operands: b.op(op_type, *operands, **attributes)


def _log1p(b: Builder, x: str) -> str:
    """log(1 + x), plus what rounding the sum loses. That is nothing at the clip's bounds."""
    small = b.op("Clip", x, -0.5, 1.0)
    rounded = b.op("Add", small, 1.0)
    lost = b.op("Div", b.op("Sub", small, b.op("Sub", rounded, 1.0)), rounded)
    return b.op("Add", b.op("Log", b.op("Add", x, 1.0)), lost)


def _expm1(b: Builder, x: str) -> str:
    """As tanh(x / 2) (exp(x) + 1), which does not cancel near zero."""
    return b.op("Mul", b.op("Tanh", b.op("Mul", x, 0.5)), b.op("Add", b.op("Exp", x), 1.0))


def _elu(b: Builder, x: str, alpha: str) -> str:
    return b.op("Where", b.op("Less", 0.0, x), x, b.op("Mul", alpha, b.op("Elu", x)))


def _clamp(b: Builder, x: str, low: str, high: str) -> str:
    return b.op("Min", b.op("Max", x, low), high)


def _huber(b: Builder, error: str, delta: str) -> str:
    size = b.op("Abs", error)
    quadratic = b.op("Min", size, delta)
    return b.op("Mul", quadratic, b.op("Sub", size, b.op("Mul", quadratic, 0.5)))


def _binary_cross_entropy(b: Builder, p: str, target: str) -> str:
    yes, no = (b.op("Max", log, -100.0) for log in (b.op("Log", p), _log1p(b, b.op("Neg", p))))
    return b.op("Sub", b.op("Mul", b.op("Sub", target, 1.0), no), b.op("Mul", target, yes))


def _drop(b: Builder, x: str, uniform: str, p: str) -> str:
    return b.op("Mul", x, b.cast(b.op("LessOrEqual", p, uniform), DType.FLOAT32))


CASTS = frozenset({"copy", "to_float", "to_int", "to_bfloat16"})

FORMULAS: dict[str, Formula] = {
    **{
        kind: _op(kind.capitalize())
        for kind in (
            *("add", "sub", "mul", "div", "pow", "where", "neg", "abs", "floor", "round", "sign"),
            *("sqrt", "exp", "log", "sin", "cos", "atan", "erf", "tanh", "sigmoid", "relu"),
            *("gelu", "mish", "softplus"),
        )
    },
    "maximum": _op("Max"),
    "minimum": _op("Min"),
    "eq": _op("Equal"),
    "lt": _op("Less"),
    "le": _op("LessOrEqual"),
    "fmod": _op("Mod", fmod=1),
    "prelu": _op("PRelu"),
    "leaky_relu": _op("PRelu"),
    "hardswish": _op("HardSwish"),
    "gelu_tanh": _op("Gelu", approximate="tanh"),
    "ne": lambda b, x, y: b.op("Not", b.op("Equal", x, y)),
    "square": lambda b, x: b.op("Mul", x, x),
    "rsqrt": lambda b, x: b.op("Reciprocal", b.op("Sqrt", x)),
    "silu": lambda b, x: b.op("Mul", x, b.op("Sigmoid", x)),
    "trunc": lambda b, x: b.op("Mul", b.op("Sign", x), b.op("Floor", b.op("Abs", x))),
    "substitute": lambda b, old, new: new,
    "logistic_loss": lambda b, x, y: b.op("Sub", b.op("Softplus", x), b.op("Mul", x, y)),
    "floor_divide": Builder.floor_divide,
    "log1p": _log1p,
    "expm1": _expm1,
    "elu": _elu,
    "clamp": _clamp,
    "hardtanh": _clamp,
    "huber": _huber,
    "binary_cross_entropy": _binary_cross_entropy,
    "drop": _drop,
}

# ONNX has no arithmetic on booleans.
_ON_BOOLEANS: dict[str, Formula] = {
    "mul": _op("And"),
    "minimum": _op("And"),
    "maximum": _op("Or"),
    "lt": lambda b, x, y: b.op("And", b.op("Not", x), y),
    "le": lambda b, x, y: b.op("Or", b.op("Not", x), y),
    "where": lambda b, p, x, y: b.op("Or", b.op("And", p, x), b.op("And", b.op("Not", p), y)),
}

_WITH_ALPHA = {"elu": "Elu", "leaky_relu": "LeakyRelu"}


def _pointwise(b: Builder, node: Node) -> None:
    kind, values, result = node.op.kind, node.operands, node.output
    x, last = values[0], values[-1]
    if kind == "add" and isinstance(x.node.op, ConvolutionData) and last.shape == x.shape[-1:]:
        b.held[result] = transposed_convolution(b, x.node, last)
        return
    order = _shared_order(b, values, result.rank)
    names = [_in_order(b, value, order) for value in values]
    has_scalar_settings = all(value.rank == 0 for value in values[1:])
    if kind in CASTS:
        name = names[0] if x.dtype is result.dtype else b.cast(names[0], result.dtype)
    elif last.dtype is DType.BOOL and kind in _ON_BOOLEANS:
        name = _ON_BOOLEANS[kind](b, *names)
    elif kind in _WITH_ALPHA and has_scalar_settings and (alpha := b.number(last)) is not None:
        name = b.op(_WITH_ALPHA[kind], names[0], alpha=float(alpha))
    elif FORMULAS[kind] is _clamp and has_scalar_settings:
        name = b.op("Clip", *names)
    else:
        name = FORMULAS[kind](b, *names)
    b.bind(result, name, order)


def _shared_order(b: Builder, values: list[Value], rank: int) -> Order | None:
    """The order of axes that all the operands but scalars and vectors are held in, if any."""
    orders = {b.held[value].order for value in values if value.rank > 1}
    return order if len(orders) == 1 and len(order := orders.pop()) == rank else None


def _in_order(b: Builder, value: Value, order: Order | None) -> str:
    if value.rank > 1 or order is None:
        return b.read(value, order)
    later = order[::-1].index(len(order) - 1) if value.rank else 0
    return b.with_axes_after(b.read(value), later)


RULES: dict[type, Rule] = {Pointwise: _pointwise}
