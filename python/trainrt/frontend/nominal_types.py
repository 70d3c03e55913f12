"""The dtype that a value has in PyTorch, where programs store it as int64 or float32."""

from typing import Any

import numpy as np

from trainrt.graph import DType, Graph, Node, Role, Value
from trainrt.ops import assemble, effects, pointwise, views

_WIDENING_OPS = frozenset({"sum", "cumsum", "argsort"})  # these give int64 for any integer type


class NominalTypes:
    """A cast sets a nominal type, and later ops propagate it by PyTorch's promotion rules."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._types: dict[Value, np.dtype[Any]] = {}
        self._scanned_count = 0
        self.float64_inputs: set[Value] = set()  # placeholders; their nominal type is float32

    def get_type(self, value: Value) -> np.dtype[Any]:
        if self._types:
            for node in self._graph.nodes[self._scanned_count :]:
                self._propagate(node)
            self._scanned_count = len(self._graph.nodes)
        return self._look_up(value)

    def convert(self, value: Value, dtype: np.dtype[Any]) -> Value:
        """Integers wrap to the range of `dtype`, and floats round to its precision."""
        source = self.get_type(value)
        if source == dtype:
            return value
        stored = {"b": DType.BOOL, "i": DType.INT64, "u": DType.INT64}.get(
            dtype.kind, DType.FLOAT32
        )
        if stored is DType.INT64 and (source == np.float64 or value.root in self.float64_inputs):
            _require_exact_integers(value)
        result = pointwise.cast(value, stored)
        if dtype.name == "bfloat16":
            result = pointwise.cast(pointwise.cast(result, DType.BFLOAT16), stored)
            result = pointwise.copy(result)  # otherwise the output would be a bfloat16 array
        elif dtype == np.float16:
            result = _round_to_float16(result)
        elif stored is DType.INT64 and dtype.itemsize < 8 and not np.can_cast(source, dtype):
            result = _wrap_integers(result, dtype)
        if result is value:  # one value has one type, so add a view that moves no data
            result = self._graph.add(views.Reshape(), [value], value.shape, stored)
        if self._types or dtype.name != stored.value:
            self._types[result] = dtype
        return result

    def wrap_overflow(self, value: Value) -> Value:
        """The result of integer arithmetic, wrapped to the range of its nominal type."""
        if value.dtype is not DType.INT64 or not self._types:
            return value
        dtype = self.get_type(value)
        if dtype.itemsize < 8:
            value = _wrap_integers(value, dtype)
            self._types[value] = dtype
        return value

    def conform(self, value: Value, destination: Value) -> Value:
        """`value` as it is after being written over `destination`."""
        return self.convert(value, self.get_type(destination)) if self._types else value

    def _look_up(self, value: Value) -> np.dtype[Any]:
        dtype = self._types.get(value)
        return np.dtype(value.dtype.value) if dtype is None else dtype

    def _propagate(self, node: Node) -> None:
        for output in node.outputs:
            if output in self._types:
                continue
            operands = [value for value in node.operands if value.dtype is output.dtype]
            if output.dtype is DType.INT64:
                if node.op.kind in _WIDENING_OPS:
                    continue
                if not isinstance(node.op, pointwise.Pointwise | assemble.Assemble):
                    operands = operands[:1]  # the others are indices
            if any(value in self._types for value in operands):
                priority = max(map(_get_promotion_priority, operands))
                dtypes = {
                    self._look_up(v) for v in operands if _get_promotion_priority(v) == priority
                }
                self._types[output] = _promote_types(dtypes)


def _promote_types(dtypes: set[np.dtype[Any]]) -> np.dtype[Any]:
    if len(dtypes) > 1:
        dtypes = {np.dtype(np.float32) if each.name == "bfloat16" else each for each in dtypes}
    return np.result_type(*dtypes)


def _get_promotion_priority(value: Value) -> int:
    """Tensors with axes come before those with none, and those before Python numbers and sizes."""
    if value.rank:
        return 2
    if value.placeholder:
        return int(value.placeholder.role is not Role.CONSTANT)
    return int(not isinstance(value.root.node.op, views.Iota))


def _require_exact_integers(x: Value) -> None:
    is_rounded = pointwise.apply("le", 2.0**24, pointwise.apply("abs", x))
    message = (
        "cannot convert a float64 value of 2**24 or more to an integer, since trainrt holds it as "
        "float32; keep such values in an int64 array"
    )
    effects.require(pointwise.apply("eq", is_rounded, False), message, OverflowError)


def _wrap_integers(x: Value, dtype: np.dtype[Any]) -> Value:
    period = 1 << 8 * dtype.itemsize
    period_count = pointwise.apply("floor_divide", pointwise.sub(x, np.iinfo(dtype).min), period)
    return pointwise.sub(x, pointwise.mul(period_count, period))


def _round_to_float16(x: Value) -> Value:
    """The gradient passes through unchanged."""
    exact = views.detach(x)
    magnitude = pointwise.apply("abs", exact)
    scaled = pointwise.mul(exact, 2.0**13 + 1)  # Veltkamp's splitting keeps 11 significant bits
    normal = pointwise.sub(scaled, pointwise.sub(scaled, exact))
    subnormal = pointwise.mul(pointwise.apply("round", pointwise.mul(exact, 2.0**24)), 2.0**-24)
    finite = pointwise.where(pointwise.apply("lt", magnitude, 2.0**-14), subnormal, normal)
    overflows = pointwise.apply("le", 65520.0, magnitude)
    rounded = pointwise.where(overflows, pointwise.mul(exact, np.inf), finite)
    return pointwise.apply("substitute", x, rounded)
