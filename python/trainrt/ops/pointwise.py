"""Elementwise ops, with broadcasting. Each is one instruction of the fused loop kernel."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest

from trainrt.graph import DType, Gradients, Labels, Node, Op, Value
from trainrt.ops import reduction, views
from trainrt.ops.broadcasting import broadcast_labels, broadcast_shapes

type Operand = Value | float

_COMPARISONS = frozenset({"eq", "ne", "lt", "le"})
_ON_INTEGERS = _COMPARISONS | {"add", "sub", "mul", "floor_divide", "maximum", "minimum", "where"}
_ON_INTEGERS |= {"copy", "neg", "abs", "pow"}
_ON_BOOLEANS = _COMPARISONS | {"mul", "maximum", "minimum", "where", "copy"}
_PIECEWISE_CONSTANT = frozenset({"floor", "round", "sign", "trunc"})
# These differ from another instruction only in their gradient rule.
_RUNS_AS = {"hardtanh": "clamp", "leaky_relu": "prelu"}


class Pointwise(Op):
    def __init__(self, kind: str, gradient_rule: str | None = None) -> None:
        self.kind = kind
        self.gradient_rule = gradient_rule or kind

    def instruction(self, node: Node) -> str:
        on_integers = node.operands[-1].dtype is DType.INT64
        return f"{self.kind}.int" if on_integers else _RUNS_AS.get(self.kind, self.kind)

    def gradient(
        self, node: Node, cotangents: Sequence[Value | None], needs: Sequence[bool]
    ) -> Gradients:
        operands, rules = node.operands, _GRADIENTS.get(self.gradient_rule)
        if rules is None:
            return super().gradient(node, cotangents, needs)
        return [
            _fit(rule(cotangents[0], node.output, *operands), operand) if need else None
            for rule, operand, need in zip_longest(rules, operands, needs)
        ]

    def labels(self, node: Node) -> Labels:
        return broadcast_labels(tuple([value.shape for value in node.operands]), node.output.shape)


def apply(kind: str, *operands: Operand) -> Value:
    """Types are promoted as in PyTorch: bool, then int64, then float32."""
    graph = next(operand.graph for operand in operands if isinstance(operand, Value))
    selects = kind == "where"
    dtype = _promoted(kind, operands[selects:])
    values = [
        graph.literal(operand, dtype)
        if not isinstance(operand, Value)
        else cast(operand, DType.BOOL if selects and slot == 0 else dtype)
        for slot, operand in enumerate(operands)
    ]
    shape = broadcast_shapes(graph, kind, [value.shape for value in values])
    return graph.add(Pointwise(kind), values, shape, DType.BOOL if kind in _COMPARISONS else dtype)


def cast(x: Value, dtype: DType) -> Value:
    if x.dtype is dtype:
        return x
    if dtype is DType.BOOL:
        return apply("ne", x, 0)
    if dtype is DType.BFLOAT16:
        x, kind = cast(x, DType.FLOAT32), "to_bfloat16"
    elif dtype is DType.INT64:
        kind = "to_int"
    else:
        kind = "to_float" if x.dtype is DType.INT64 else "copy"
    return x.graph.add(Pointwise(kind), [x], x.shape, dtype)


def copy(x: Value) -> Value:
    return x.graph.add(Pointwise("copy"), [x], x.shape, x.dtype)


def require_float(what: str, name: str, x: Value) -> None:
    if x.dtype is not DType.FLOAT32:
        raise x.graph.error(
            what,
            f"expected a floating-point {name}, got {x.dtype}; convert it with "
            ".astype('float32'), or with .float() inside forward",
            TypeError,
        )


add = partial(apply, "add")
sub = partial(apply, "sub")
mul = partial(apply, "mul")
div = partial(apply, "div")
neg = partial(apply, "neg")
where = partial(apply, "where")


def _promoted(kind: str, operands: Sequence[Operand]) -> DType:
    if kind not in _ON_INTEGERS:
        return DType.FLOAT32
    dtype = DType.BOOL if kind in _ON_BOOLEANS else DType.INT64
    for operand in operands:
        if isinstance(operand, Value):
            if operand.dtype is DType.INT64:
                dtype = DType.INT64
            elif operand.dtype is not DType.BOOL:
                return DType.FLOAT32
        elif isinstance(operand, float):
            return DType.FLOAT32
        elif not isinstance(operand, bool) and not (kind in _COMPARISONS and operand in (0, 1)):
            dtype = DType.INT64
    return dtype


def _fit(gradient: Value, operand: Value) -> Value:
    return reduction.sum_to(cast(gradient, DType.FLOAT32), operand.shape)


def _share(g: Value, loser: Value, winner: Value) -> Value:
    """The gradient of a maximum goes to the larger operand, and half to each at a tie."""
    return where(apply("lt", winner, loser), 0.0, where(apply("eq", loser, winner), mul(g, 0.5), g))


def _power_base(g: Value, y: Value, a: Value, b: Value) -> Value:
    return where(apply("eq", b, 0), 0.0, mul(mul(g, b), apply("pow", a, sub(b, 1))))


def _power_exponent(g: Value, y: Value, a: Value, b: Value) -> Value:
    flat = mul(apply("eq", a, 0), apply("le", 0, b))
    return mul(g, where(flat, 0.0, mul(y, apply("log", a))))


def _from_inputs(kind: str) -> Callable[..., Value]:
    """One instruction recomputes the gradient from the inputs, so that nothing else is kept."""
    return lambda g, y, *inputs: apply(f"{kind}_gradient", *inputs, g)


def _mask_outside(g: Value, y: Value, x: Value, low: Value, high: Value) -> Value:
    """The gradient is zero at a bound too."""
    return apply("only_if_lt", x, high, apply("only_if_lt", low, x, g))


def _log_odds(p: Value) -> Value:
    return sub(apply("log", p), apply("log1p", neg(p)))


# For each input, its gradient from the output's gradient `g`, the output `y` and the inputs.
_GRADIENTS: dict[str, Sequence[Callable[..., Value]]] = {
    "add": [lambda g, y, a, b: g, lambda g, y, a, b: g],
    "sub": [lambda g, y, a, b: g, lambda g, y, a, b: neg(g)],
    "mul": [lambda g, y, a, b: mul(g, b), lambda g, y, a, b: mul(g, a)],
    "div": [lambda g, y, a, b: div(g, b), lambda g, y, a, b: neg(mul(g, div(y, b)))],
    "pow": [_power_base, _power_exponent],
    "maximum": [lambda g, y, a, b: _share(g, b, a), lambda g, y, a, b: _share(g, a, b)],
    "minimum": [lambda g, y, a, b: _share(g, a, b), lambda g, y, a, b: _share(g, b, a)],
    "where": [
        lambda g, y, p, a, b: g,  # never used: the condition is boolean
        lambda g, y, p, a, b: where(p, g, 0.0),
        lambda g, y, p, a, b: where(p, 0.0, g),
    ],
    "fmod": [
        lambda g, y, a, b: g,
        lambda g, y, a, b: neg(mul(g, apply("round", div(sub(a, y), b)))),
    ],
    "substitute": [lambda g, y, old, new: g],  # `new` is detached
    "atan": [lambda g, y, x: div(g, add(mul(x, x), 1))],
    "copy": [lambda g, y, x: g],
    "to_bfloat16": [lambda g, y, x: g],
    "neg": [lambda g, y, x: neg(g)],
    "abs": [lambda g, y, x: mul(g, apply("sign", x))],
    "sqrt": [lambda g, y, x: div(g, mul(y, 2))],
    "exp": [lambda g, y, x: mul(g, y)],
    "expm1": [lambda g, y, x: mul(g, add(y, 1))],
    "log": [lambda g, y, x: div(g, x)],
    "log1p": [lambda g, y, x: div(g, add(x, 1))],
    "sin": [lambda g, y, x: mul(g, apply("cos", x))],
    "cos": [lambda g, y, x: neg(mul(g, apply("sin", x)))],
    "erf": [lambda g, y, x: mul(mul(g, 2 / math.sqrt(math.pi)), apply("exp", neg(mul(x, x))))],
    "rsqrt": [lambda g, y, x: mul(mul(g, -0.5), mul(mul(y, y), y))],
    "square": [lambda g, y, x: mul(g, add(x, x))],
    "tanh": [lambda g, y, x: apply("tanh_gradient", y, g)],
    "sigmoid": [lambda g, y, x: apply("sigmoid_gradient", y, g)],
    "relu": [lambda g, y, x: apply("relu_gradient", y, g)],
    "prelu": [
        lambda g, y, x, slope: apply("prelu_gradient", x, slope, g),
        lambda g, y, x, slope: apply("prelu_slope_gradient", x, g),
    ],
    "leaky_relu": [lambda g, y, x, slope: apply("prelu_gradient", x, slope, g)],
    "clamp": [_mask_outside],
    # The other bound is infinite, and an input equal to it keeps its gradient.
    "clamp_min": [lambda g, y, x, low, high: apply("only_if_lt", low, x, g)],
    "clamp_max": [lambda g, y, x, low, high: apply("only_if_lt", x, high, g)],
    "hardtanh": [_mask_outside],
    "softplus": [lambda g, y, x: mul(g, apply("sigmoid", x))],
    **{
        kind: [_from_inputs(kind)]
        for kind in ("elu", "gelu", "gelu_tanh", "hardswish", "mish", "silu")
    },
    "huber": [lambda g, y, error, delta: mul(g, apply("clamp", error, neg(delta), delta))],
    "logistic_loss": [
        lambda g, y, x, target: mul(g, sub(apply("sigmoid", x), target)),
        lambda g, y, x, target: neg(mul(g, x)),
    ],
    "binary_cross_entropy": [
        _from_inputs("binary_cross_entropy"),
        lambda g, y, p, target: neg(mul(g, _log_odds(p))),
    ],
    # Backward hashes the same random numbers again, which is cheaper than keeping a mask.
    "drop": [lambda g, y, x, uniform, p: apply("drop", g, uniform, p)],
    **{kind: [lambda g, y, x: views.full(g.graph, x.shape, 0.0)] for kind in _PIECEWISE_CONSTANT},
}
