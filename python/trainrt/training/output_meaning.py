"""Infers what a model's output means from the op that produced it and from how the loss uses it."""

import math
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from trainrt.graph import DType, Node, Origin, Role, Value

_CONVERSIONS = ("copy", "to_int", "to_float")
_SOFTMAXES = ("softmax", "log_softmax")
_LABEL_LOSSES = ("cross_entropy", "nll_loss")
# A loss may scale, negate or clip an output on the way to the op that shows what it is.
_PASS_THROUGH = ("copy", "neg", "mul", "div", "where", "clamp", "minimum", "maximum")


class Meaning(Enum):
    LOGITS = auto()  # of independent binary labels
    PROBABILITIES = auto()  # of independent binary labels
    CLASS_SCORES = auto()


_BY_CONSUMER = {
    **dict.fromkeys(("logistic_loss", "sigmoid", "softplus"), Meaning.LOGITS),
    **dict.fromkeys(("binary_cross_entropy", "log"), Meaning.PROBABILITIES),
    **dict.fromkeys(_SOFTMAXES, Meaning.CLASS_SCORES),
}


class LabelLoss(NamedTuple):
    """The operands of a call of cross_entropy or nll_loss."""

    scores: Value | None  # with the classes last; None unless they rank classes as the output does
    labels: Value
    ignore_index: Value


def infer_meaning(output: Value) -> Meaning | None:
    producer = output.root.node.op.kind
    if producer == "sigmoid":
        return Meaning.PROBABILITIES
    if producer in _SOFTMAXES:
        return Meaning.CLASS_SCORES
    consumers = list(_find_consumers(output))
    meanings = {_BY_CONSUMER[node.op.kind] for node in consumers if node.op.kind in _BY_CONSUMER}
    # A layer's unbounded score is a logit, unless the loss regresses it onto the labels.
    is_score = output.root.node.origin.kind.startswith(("linear", "conv"))
    is_regressed = any(node.op.kind in ("add", "sub") for node in consumers)
    if not meanings and is_score and not is_regressed and set(output.sizes[1:2]) <= {1}:
        return Meaning.LOGITS
    return meanings.pop() if len(meanings) == 1 else None


def infer_class_axis(output: Value) -> int | None:
    """The axis of the softmax that produces or reads the output, if it is axis 1 or the last."""
    if output.rank <= 2:
        return output.rank - 1
    if output.root.node.op.kind in _SOFTMAXES:
        rows, chain = output.root, _list_sources(output)
    elif node := next((n for n in _find_consumers(output) if n.op.kind in _SOFTMAXES), None):
        rows, chain = node.input, _list_sources(node.input)
        chain = chain[: chain.index(output)] if output in chain else chain
    else:
        return None
    axis = 1 if any(value.node.op.kind == "permute" for value in chain) else output.rank - 1
    return axis if output.sizes[axis] == rows.sizes[-1] else None


def find_label_losses(output: Value, y: Value) -> list[LabelLoss]:
    """The losses whose labels are y or a view of it. If there are none, those whose labels are
    computed from y and not from the output, as `y - 1` and `y.masked_fill(y == 0, -100)` are."""
    losses = list(_list_label_losses(output))
    if direct := [loss for loss in losses if y in _list_sources(loss.labels)]:
        return direct
    derived = _find_dependents(y) - _find_dependents(output)
    return [loss for loss in losses if loss.labels in derived]


def find_labels(y: Value, losses: list[LabelLoss]) -> Value | None:
    """The labels that the loss computes from y, or else y. None if their order is not y's."""
    if not losses or y in (sources := _list_sources(losses[0].labels)):
        return y
    labels = sources[-1]
    is_reordered = any(
        value.node.op.kind in ("permute", "flip") and labels in _find_dependents(value)
        for value in _find_dependents(y)
    )
    return None if is_reordered or math.prod(labels.sizes) != math.prod(y.sizes) else labels


def _list_label_losses(output: Value) -> Iterator[LabelLoss]:
    calls: dict[Origin, list[Node]] = {}
    for node in output.graph.nodes:
        if node.origin.kind in _LABEL_LOSSES and not node.op.is_view:
            calls.setdefault(node.origin, []).append(node)
    for nodes in calls.values():
        # Both losses weight each label by `label != ignore_index`.
        test = next((n for n in nodes if n.op.kind == "ne" and n.input.dtype is DType.INT64), None)
        if test:
            labels, ignore_index = test.operands
            candidates = (
                value
                for node in nodes
                for value in node.operands
                if value.rank == labels.rank + 1
                and value.sizes[:-1] == labels.sizes
                and output in _list_sources(value, (*_SOFTMAXES, "log"))
            )
            yield LabelLoss(next(candidates, None), labels, ignore_index)


def _find_dependents(source: Value) -> set[Value]:
    dependents = {source}
    for node in source.graph.nodes:
        if not dependents.isdisjoint(node.operands):
            dependents.update(node.outputs)
    return dependents


def _list_sources(value: Value, through: tuple[str, ...] = ()) -> list[Value]:
    """The value, and those that it comes from by views, conversions and the ops `through`."""
    chain = [value]
    while (node := chain[-1].node).inputs and (
        node.op.is_view or node.op.kind in _CONVERSIONS + through
    ):
        chain.append(node.input)
    return chain


def _find_consumers(output: Value) -> Iterator[Node]:
    """Metrics are traced without gradients, and are left out."""
    reached = {output}
    for node in output.graph.nodes:
        if node.detached or reached.isdisjoint(node.operands):
            continue
        is_offset = node.op.kind in ("add", "sub") and any(map(_is_constant, node.operands))
        if node.op.is_view or node.op.kind in _PASS_THROUGH or is_offset:
            reached.update(node.outputs)
        else:
            yield node


def _is_constant(value: Value) -> bool:
    placeholder = _list_sources(value)[-1].placeholder
    return placeholder is not None and placeholder.role is Role.CONSTANT
