"""Puts back together the layers that exporters take apart, so that they get the tuned kernels."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from trainrt.interop.from_onnx.network import Network, Step
from trainrt.interop.from_onnx.support import known_values

# A tuple is an op and its operands, a float is a scalar constant, a string names any value (the
# same one wherever it recurs), and a list holds alternatives. "Op:name" also names the node.
type Pattern = tuple[Any, ...] | list[Any] | float | str
type Match = dict[str, Any]

_COMMUTATIVE = ("Add", "Mul")
_ABSORBING = -1e9  # adding a score to this leaves it as it is


def _times(x: Pattern, factor: float) -> Pattern:
    return [("Mul", x, factor), ("Div", x, 1 / factor)]


def _power(x: Pattern, exponent: int) -> Pattern:
    return [("Pow", x, float(exponent)), ("Mul", x, x if exponent == 2 else _power(x, 2))]


def _gated(curve: Pattern) -> Pattern:
    """x × (1 + curve) / 2, multiplied in any order."""
    gate = ("Add", curve, 1.0)
    return [
        _times(("Mul", "x", gate), 0.5),
        ("Mul", _times("x", 0.5), gate),
        ("Mul", "x", _times(gate, 0.5)),
    ]


def _scaled(x: Pattern, name: str) -> Pattern:
    return [("Mul", x, f"{name}_factor"), ("Div", x, f"{name}_divisor"), x]


def _normalised(x: Pattern) -> Pattern:
    spread = ("Sqrt", ("Add", ("ReduceMean:variance", _power(x, 2)), "epsilon"))
    return [("Div", x, spread), ("Mul", x, [("Reciprocal", spread), ("Div", 1.0, spread)])]


_GELU = _gated(("Erf", _times("x", math.sqrt(0.5))))
_CUBIC = ("Add", "x", _times(_power("x", 3), 0.044715))
_TANH_GELU = _gated(("Tanh", _times(_CUBIC, math.sqrt(2 / math.pi))))
_NORM = [_normalised(("Sub", "x", ("ReduceMean:mean", "x"))), _normalised("x")]
_AFFINE_NORM = [("Add", ("Mul", _NORM, "weight"), "bias"), ("Mul", _NORM, "weight"), _NORM]
_SCORES = _scaled(("MatMul", _scaled("query", "query"), _scaled("key", "key")), "score")
_FILLED = [("Where", "hidden", "fill", _SCORES), ("Where", "visible", _SCORES, "fill"), _SCORES]
_SOFTMAX = ("Softmax:softmax", [("Add", _FILLED, "bias"), _FILLED])
_WEIGHTS = [("Where:guard", ("IsNaN", _SOFTMAX), 0.0, _SOFTMAX), _SOFTMAX]

# What onnx.version_converter makes of an old Softmax whose input has an unknown rank.
_FLATTENED_SOFTMAX = (
    "Reshape",
    ("Softmax:softmax", ("Flatten:flatten", "x")),
    ("Shape:shape", "x"),
)


def mark_computed_statistics(network: Network) -> None:
    """tf2onnx writes a layer norm as a BatchNormalization whose statistics come from its input."""
    computed = {port.name for port in network.inputs}
    for step in network.steps:
        if step.op == "BatchNormalization" and computed.intersection(step.inputs[3:]):
            step.op = "ComputedBatchNormalization"
        if computed.intersection(step.inputs):
            computed.update(filter(None, step.outputs))


def recognise_patterns(network: Network) -> None:
    rules: list[tuple[Pattern, Callable[[_Matcher, Match], Step | None]]] = [
        (_FLATTENED_SOFTMAX, _flattened_softmax),
        (("MatMul", _WEIGHTS, "value"), _attention),
        (_AFFINE_NORM, _norm),
        (_GELU, lambda _, match: _step("Gelu", match["x"])),
        (_TANH_GELU, lambda _, match: _step("Gelu", match["x"], approximate="tanh")),
        (("Mul", "x", ("Sigmoid", "x")), lambda _, match: _step("Swish", match["x"])),
        (("Add", ("MatMul:product", "x", "weight"), "bias"), _linear),
    ]
    for pattern, build in rules:
        matcher = _Matcher(network)
        for step in reversed(network.steps):  # from the end, so that the longest form is found
            for match in matcher.whole_matches(pattern, step):
                if whole := build(matcher, match):
                    step.op, step.inputs, step.attributes = whole.op, whole.inputs, whole.attributes
                    step.name = whole.name or step.name
                    break
        network.drop_unused()


class _Matcher:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.makers = {step.outputs[0]: step for step in network.steps if step.outputs[0]}
        self.reads = Counter(name for step in network.steps for name in step.inputs)
        self.reads.update(port.name for port in network.outputs)
        self.known = known_values(network, ())

    def whole_matches(self, pattern: Pattern, last: Step) -> Iterator[Match]:
        """The matches that end at `last`, and whose inner values nothing else reads."""
        for match in self._match(pattern, last.outputs[0], {"steps": frozenset()}):
            inner = Counter(name for step in match["steps"] for name in step.inputs)
            values = [step.outputs[0] for step in match["steps"] - {last}]
            if all(inner[name] == self.reads[name] for name in values):
                yield match

    def scalar(self, name: str) -> float | None:
        step = self.makers.get(name)
        if step and step.op == "CastLike":
            name = step.inputs[0]
        array = None if name in self.network.kinds else self.network.array(name)
        return float(array.item()) if array is not None and array.shape in ((), (1,)) else None

    def is_stored(self, name: str) -> bool:
        return self.network.array(name) is not None

    def kept_axes(self, mean: Step) -> list[int] | None:
        stored = self.network.array(mean.input(1))
        axes = mean.attributes.get("axes") if stored is None else stored.ravel().tolist()
        return sorted(axes) if axes and mean.attributes.get("keepdims", 1) else None

    def _match(self, pattern: Pattern, name: str, match: Match) -> Iterator[Match]:
        if isinstance(pattern, list):
            for alternative in pattern:
                yield from self._match(alternative, name, match)
        elif isinstance(pattern, str):
            if match.get(pattern, name) == name:
                yield {**match, pattern: name}
        elif isinstance(pattern, float):
            if (value := self.scalar(name)) is not None and math.isclose(
                value, pattern, rel_tol=1e-6
            ):
                yield match
        elif step := self.makers.get(name):
            op, _, label = pattern[0].partition(":")
            if step.op == op and match.get(label, step) is step:
                match = {
                    **match,
                    "steps": match["steps"] | {step},
                    **({label: step} if label else {}),
                }
                for inputs in [step.inputs, step.inputs[::-1]][: 1 + (op in _COMMUTATIVE)]:
                    yield from self._match_each(pattern[1:], inputs, match)

    def _match_each(self, patterns: Any, names: list[str], match: Match) -> Iterator[Match]:
        if not patterns:
            yield match
            return
        for extended in self._match(patterns[0], names[0], match):
            yield from self._match_each(patterns[1:], names[1:], extended)


def _step(op: str, *inputs: str, name: str = "", **attributes: Any) -> Step:
    return Step(name, op, list(inputs), [], attributes)


def _flattened_softmax(matcher: _Matcher, match: Match) -> Step | None:
    softmax, axis = match["softmax"], match["flatten"].attributes.get("axis", 1)
    if softmax.attributes.get("axis", -1) not in (-1, 1) or match["shape"].attributes:
        return None
    return _step("Softmax", match["x"], name=softmax.name, axis=axis, is_flattened=True)


def _linear(matcher: _Matcher, match: Match) -> Step | None:
    if not matcher.is_stored(match["bias"]):
        return None
    return _step("Linear", match["x"], match["weight"], match["bias"], name=match["product"].name)


def _norm(matcher: _Matcher, match: Match) -> Step | None:
    affine = [match.get(name, "") for name in ("weight", "bias")]
    axes, epsilon = matcher.kept_axes(match["variance"]), matcher.scalar(match["epsilon"])
    if axes is None or epsilon is None or not all(map(matcher.is_stored, filter(None, affine))):
        return None
    if "mean" in match and matcher.kept_axes(match["mean"]) != axes:
        return None
    return _step("Norm", match["x"], *affine, axes=axes, epsilon=epsilon, centred="mean" in match)


def _attention(matcher: _Matcher, match: Match) -> Step | None:
    places = ("query", "key", "score")
    scales = [
        match.get(f"{place}_{kind}", "") for kind in ("factor", "divisor") for place in places
    ]
    fill = matcher.scalar(match["fill"]) if "fill" in match else -math.inf
    if fill is None or not fill <= _ABSORBING or not matcher.known.issuperset(scales):
        return None
    softmax = match["softmax"]
    return _step(
        "SplitAttention",
        *(match.get(name, "") for name in ("query", "key", "value", "bias", "hidden", "visible")),
        *scales,
        name=softmax.name,
        axis=softmax.attributes.get("axis", -1),
        is_flattened=softmax.attributes.get("is_flattened", False),
        fill=fill,
        guarded="guard" in match,
    )
