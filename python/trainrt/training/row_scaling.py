"""Finds what depends on the row count in a trace that holds that count as a constant, as it does
after `len(y)`, by comparing it with a trace of twice the rows."""

import math
from collections.abc import Sequence
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainrt.frontend.compiled import Compiled, Prepared
from trainrt.frontend.guards.variables import Variable
from trainrt.frontend.recording import Call, Recorder, Stage
from trainrt.frontend.trace import Trace
from trainrt.graph import Node, Role, Value
from trainrt.ops import views


class ValueSummary(NamedTuple):
    sizes: tuple[int, ...]
    contents: NDArray[Any] | None  # of a constant or a size


type GraphSummary = list[tuple[str, list[ValueSummary]]]  # each node's kind, operands and outputs


class RowScaling(NamedTuple):
    batch_axes: list[int]
    size_ratio: float  # by which its element count grows
    exponent: int | None  # the power of the row count in its contents; None for another function


class _SpecializedRowsError(Exception):
    """Ends a trace, which is repeated once the trace of twice the rows is known."""

    def __init__(self, row_count: int) -> None:
        self.row_count = row_count


_doubled_graph: ContextVar[GraphSummary | None] = ContextVar("doubled_graph", default=None)


class RowScalingCompiled(Compiled):
    """For a stage that may call `find_row_scalings`. `trace_user_code` adds the nodes that the
    stage has at that call."""

    def __init__(
        self, stage: Stage, roots: Sequence[Any], kernels: str, trace_user_code: Stage
    ) -> None:
        super().__init__(stage, roots, kernels)

        def summarize(trace: Trace, batch: Any) -> GraphSummary:
            trace_user_code(trace, batch)
            summary = _summarize_graph(trace)
            trace.graph.nodes = []
            trace.end_forward(commit=False)
            return summary

        self._doubled_recorder = Recorder(summarize, roots, kernels == "onednn")

    def _look_up(
        self, key: tuple[Any, ...], inputs: list[Any], numbers: list[Any], is_dry_run: bool
    ) -> Prepared:
        miss_count = self._miss_count
        try:
            return super()._look_up(key, inputs, numbers, is_dry_run)
        except _SpecializedRowsError as request:
            row_count, self._miss_count = request.row_count, miss_count
        arrays = [_double_rows(array, row_count) for array in inputs]
        holder = SimpleNamespace(**{str(index): number for index, number in enumerate(numbers)})
        call = Call(key[0], arrays, [Variable(holder, name) for name in vars(holder)])
        try:
            doubled = self._doubled_recorder.record(call, is_dry_run=True).result
        except Exception:  # the user's code accepts one row count only, and may raise anything
            doubled = []
        with _doubled_graph.set(doubled):
            return super()._look_up(key, inputs, numbers, is_dry_run)


def find_row_scalings(trace: Trace, row_count: int) -> dict[Value, RowScaling]:
    """Empty if the code fails on twice the rows, or then traces other ops."""
    doubled = _doubled_graph.get()
    if doubled is None:
        raise _SpecializedRowsError(row_count)
    return _compare_graphs(trace, doubled)


def _double_rows(array: Any, row_count: int) -> NDArray[Any]:
    """Zeros that take no memory. The rows are on axis 0, or on axis 1 of a time-major input."""
    shape = list(array.shape)
    if row_count in shape[:2]:
        shape[shape.index(row_count)] *= 2
    return np.broadcast_to(np.zeros((), array.dtype), shape)


def _summarize_graph(trace: Trace) -> GraphSummary:
    return [
        (node.op.kind, list(map(_summarize_value, _list_values(node))))
        for node in trace.graph.nodes
    ]


def _compare_graphs(trace: Trace, doubled: GraphSummary) -> dict[Value, RowScaling]:
    nodes = [node for node in trace.graph.nodes if node not in trace.outputs]
    scalings: dict[Value, RowScaling] = {}
    if [node.op.kind for node in nodes] != [kind for kind, _ in doubled]:
        return {}
    for node, (_, others) in zip(nodes, doubled, strict=True):
        values = _list_values(node)
        if [value.rank for value in values] != [len(other.sizes) for other in others]:
            return {}
        for value, other in zip(values, others, strict=True):
            scaling = _compare_values(trace, value, other)
            if scalings.setdefault(value, scaling) != scaling:
                return {}
    return scalings


def _compare_values(trace: Trace, value: Value, doubled: ValueSummary) -> RowScaling:
    sizes, contents = _summarize_value(value)
    axes = [axis for axis, size in enumerate(sizes) if size != doubled.sizes[axis]]
    if contents is None or doubled.contents is None or axes:
        return RowScaling(axes, math.prod(doubled.sizes) / max(math.prod(sizes), 1) or 1, 0)
    exponents = (
        exponent
        for exponent in (0, 1, -1)
        if np.array_equal(contents * 2.0**exponent, doubled.contents, equal_nan=True)
    )
    exponent = next(exponents, None)
    # A constant that is nonzero and independent of the row count stays so if a number changes.
    if value.placeholder and (exponent != 0 or not contents.any()):
        trace.inspected_constants.add(value.placeholder.source)
    return RowScaling(axes, 1, exponent)


def _summarize_value(value: Value) -> ValueSummary:
    placeholder, op, contents = value.placeholder, value.node.op, None
    if placeholder and placeholder.role is Role.CONSTANT:
        contents = value.graph.constants[placeholder.source]
    elif isinstance(op, views.Iota):
        contents = np.array(value.graph.env.hints[op.start])
    return ValueSummary(value.sizes, contents)


def _list_values(node: Node) -> list[Value]:
    return [*node.operands, *node.outputs]
