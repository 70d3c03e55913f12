"""Ops whose results leave the graph: outputs, checks, and writes to state."""

import math
from collections.abc import Sequence

import numpy as np

from trainrt.graph import (
    DType,
    Extent,
    Graph,
    Lowering,
    Node,
    Op,
    Origin,
    Phase,
    Role,
    Value,
    View,
    numel,
)
from trainrt.graph.ir import describe
from trainrt.graph.op import ELEMENT_WORK
from trainrt.ops import pointwise, reduction

# The ops through which a buffer can take a deliberate infinity from state or a constant.
_SELECTING_KINDS = frozenset(
    ("assemble", "gather", "scatter", "scatter_add", "flip", "copy", "where", "add")
) | {"minimum", "maximum", "min", "max", "clamp"}
_NEGATING_KINDS = frozenset(("neg", "sub", "mul", "div", "abs"))
_MAX_SOURCE_COUNT = 60  # a kernel has fewer than 64 operands


class Output(Op):
    """Its result is a new array that the call returns."""

    kind = "output"
    has_effect = True

    def destination(self, node: Node, slot: int, output: View) -> View:
        return output

    def lower(self, node: Node, kernels: Lowering) -> None:
        kernels.copy(kernels.read(node.input), kernels.write(node.output))


class CheckFinite(Op):
    """Stops the step, before it commits, at a NaN or an infinity."""

    kind = "check_finite"
    has_effect = True
    may_negate = False  # see CheckAssigned: an infinity can change its sign on the way

    def __init__(self, error: type[Exception], message: str) -> None:
        self.error = error
        self.message = message
        self.terms = 1  # the input is one of this many partial sums

    def lower(self, node: Node, kernels: Lowering) -> None:
        views = [kernels.dense(value) for value in node.operands]
        kernels.emit("check_finite", views, [], terms=self.terms, may_negate=self.may_negate)


class CheckAssigned(CheckFinite):
    """Inputs: a buffer's new value, then the state and constants that it is selected from. The
    value may be NaN or infinite only where one of those holds the same, as a mask does."""

    def __init__(self, message: str, may_negate: bool) -> None:
        super().__init__(FloatingPointError, message)
        self.may_negate = may_negate


class CheckUpdate(CheckFinite):
    """Checks a gradient, and that the Update by it stores only finite values. Inputs: the
    Update's, then the norm of all gradients if that is known. See fused/optimizer.hpp."""

    takes_partial_sums = True

    def __init__(self, rule: str, name: str) -> None:
        super().__init__(FloatingPointError, _format_message(f"the gradient of '{name}'"))
        self.rule = rule
        self.parameter_name = name

    def lower(self, node: Node, kernels: Lowering) -> None:
        kernels.emit("check_update", _lower_update_inputs(node, kernels), [], rule=self.rule)


class Write(Op):
    """An op of the commit phase. It writes its inputs from `first_written` on, which are state."""

    has_effect = True
    first_written = 1

    def written(self, node: Node) -> list[Value]:
        return [value for value in node.inputs[self.first_written :] if value]


class Assign(Write):
    """Inputs: the new value, the state."""

    kind = "assign"

    def lower(self, node: Node, kernels: Lowering) -> None:
        source, state = (kernels.read(value) for value in node.operands)
        kernels.copy(source, state)


class Update(Write):
    """An optimizer's rule. Inputs: the gradient, a factor for it, the settings, the number of
    earlier updates, the parameter's version, its bound record (see fused/optimizer.hpp), the
    parameter, and up to three arrays of state."""

    takes_partial_sums = True
    first_written = 6

    def __init__(self, rule: str) -> None:
        self.kind = rule

    def work(self, node: Node) -> Extent:
        return ELEMENT_WORK * numel(node.input.shape) * len(self.written(node))

    def lower(self, node: Node, kernels: Lowering) -> None:
        views, first = _lower_update_inputs(node, kernels), self.first_written
        kernels.emit("update", views[:first], views[first:], rule=self.kind)


def _lower_update_inputs(node: Node, kernels: Lowering) -> list[View | None]:
    """The gradient's shape becomes [partial sums, elements]."""
    gradient, *views = (value and kernels.dense(value) for value in node.inputs)
    parameter = node.inputs[Update.first_written]
    assert gradient
    assert parameter
    terms = gradient.shape[0] if node.input.rank > parameter.rank else 1
    return [gradient.regrouped((terms, numel(parameter.shape))), *views]


def written_state(graph: Graph) -> list[Value]:
    """The placeholders that the graph's commit writes."""
    return [v for n in graph.nodes if isinstance(n.op, Write) for v in n.op.written(n)]


def is_divergence_check(node: Node) -> bool:
    return isinstance(node.op, CheckFinite) and node.op.error is FloatingPointError


def forward_length(graph: Graph) -> int:
    """How many of a training step's nodes come before backward. The loss is its first output."""
    return 1 + next(i for i, node in enumerate(graph.nodes) if isinstance(node.op, Output))


def output(x: Value) -> None:
    x.graph.add(Output(), [x], x.shape, x.dtype)


def check_finite(x: Value, subject: str) -> None:
    x.graph.add_node(CheckFinite(FloatingPointError, _format_message(subject)), [x])


def check_assignments(graph: Graph, noun: str = "call") -> None:
    """Checks the new value of each buffer. `noun` names the call in the error."""
    outer, graph.origin = graph.origin, Origin("", "check", traced=False)
    for node in [node for node in graph.nodes if isinstance(node.op, Assign)]:
        buffer = node.operands[1].placeholder
        if buffer and node.input.dtype is DType.FLOAT32:
            _check_assigned(node.input, buffer.name, noun)
    graph.origin = outer


def _check_assigned(x: Value, name: str, noun: str) -> None:
    """Checks the value that the buffer `name` gets."""
    sources: list[Value] = []
    visited, pending, may_negate = {x}, [x], False
    while pending:
        value = pending.pop()
        placeholder, op = value.placeholder, value.node.op
        if placeholder and placeholder.role is not Role.INPUT and not placeholder.is_parameter:
            sources.append(value)
        elif op.is_view or op.kind in _SELECTING_KINDS | _NEGATING_KINDS:
            may_negate |= op.kind in _NEGATING_KINDS
            for operand in value.node.operands:
                if operand.dtype is DType.FLOAT32 and operand not in visited:
                    visited.add(operand)
                    pending.append(operand)
    sources.sort(key=_is_finite_constant)
    op = CheckAssigned(_format_message(f"the new value of '{name}'", noun), may_negate)
    x.graph.add_node(op, [x, *sources[:_MAX_SOURCE_COUNT]])


def check_update(update_node: Node, name: str, norm: Value | None) -> None:
    op = CheckUpdate(update_node.op.kind, name)
    update_node.graph.add_node(op, [*update_node.inputs, norm])


def _is_finite_constant(value: Value) -> bool:
    placeholder = value.placeholder
    return (
        placeholder is not None
        and placeholder.role is Role.CONSTANT
        and bool(np.isfinite(value.graph.constants[placeholder.source]).all())
    )


def _format_message(subject: str, noun: str = "step") -> str:
    return (
        f"{subject} is NaN or infinite, so the {noun} changed nothing; look for such values in the "
        "data, or lower the learning rate"
    )


def require(condition: Value, message: str, error: type[Exception] = ValueError) -> None:
    """A check on data: the call raises, and commits nothing, unless every element is true."""
    graph = condition.graph
    failures = reduction.sum_all(pointwise.where(condition, 0.0, math.inf))
    where = describe(graph.scope, graph.origin.kind if graph.origin else "check")
    graph.add_node(CheckFinite(error, f"{where}: {message}"), [failures])


def assign(state: Value, x: Value) -> None:
    _commit(state.graph, Assign(), [x, state])


def update(
    rule: str,
    parameter: Value,
    gradient: Value,
    *,
    scale: Value | None,
    settings: Value,
    steps: Value,
    version: Value,
    bound_record: Value,
    states: Sequence[Value | None],
) -> Node:
    slots = [*states, None, None, None][:3]
    inputs = [gradient, scale, settings, steps, version, bound_record, parameter, *slots]
    _commit(parameter.graph, Update(rule), inputs)
    return parameter.graph.nodes[-1]


def _commit(graph: Graph, op: Write, inputs: list[Value | None]) -> None:
    assert inputs[0]
    # Writes run in no fixed order, so one must not read state that another may have changed.
    if inputs[0].root.placeholder:
        inputs[0] = pointwise.copy(inputs[0])
    phase, graph.phase = graph.phase, Phase.COMMIT
    graph.add_node(op, inputs)
    graph.phase = phase
