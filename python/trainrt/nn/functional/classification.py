"""Losses over classes. The class axis is 1, or the only one."""

from typing import Any

from trainrt.frontend import Tensor
from trainrt.frontend.functions.creation import arange
from trainrt.frontend.functions.elementwise import where
from trainrt.frontend.inference import traceable
from trainrt.frontend.trace import as_one_op
from trainrt.frontend.values import as_tensor, float_value, value_of, wrap
from trainrt.nn.checks import check_probability
from trainrt.nn.functional.loss import reduced, require_probabilities
from trainrt.ops import effects, indexing, softmax


@traceable
def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`input` holds logits. `target` holds labels, or probabilities of the input's shape."""
    what = "cross_entropy"
    check_probability(what, "label_smoothing", label_smoothing)
    with as_one_op(what):
        x, y = wrap(float_value(input, what)), as_tensor(target)
        logits = _classes_last(what, x)
        class_weights = _class_weights(what, weight, logits)
        if y.is_floating_point() and y.shape == x.shape:
            if ignore_index >= 0:
                message = "ignore_index needs labels, got probabilities; zero those rows instead"
                raise x.value.graph.error(what, message)
            require_probabilities(y)
            y = _classes_last(what, y)
            if label_smoothing:
                y = y * (1 - label_smoothing) + label_smoothing / as_tensor(y.shape[-1])
            terms = logits.log_softmax(-1) * (y if class_weights is None else y * class_weights)
            return reduced(what, -terms.sum(-1), reduction)

        _check_labels(what, x, logits, y)
        if label_smoothing:
            scores = logits.log_softmax(-1)
            return _likelihood(
                what, scores, y, class_weights, ignore_index, reduction, label_smoothing
            )
        losses = wrap(softmax.cross_entropy(logits.value, y.value, ignore_index))
        weights = _label_weights(y, class_weights, ignore_index)
        return reduced(what, losses if weight is None else losses * weights, reduction, weights)


@traceable
def nll_loss(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """`input` holds log-probabilities, and `target` labels."""
    what = "nll_loss"
    with as_one_op(what):
        x, labels = wrap(float_value(input, what)), as_tensor(target)
        scores = _classes_last(what, x)
        _check_labels(what, x, scores, labels)
        class_weights = _class_weights(what, weight, scores)
        return _likelihood(what, scores, labels, class_weights, ignore_index, reduction)


@traceable
def one_hot(tensor: Any, num_classes: Any = -1) -> Tensor:
    """Labels [...] to int64 [..., num_classes]."""
    value = value_of(tensor)
    indexing.require_indices("one_hot", "labels", value)
    if num_classes < 1:
        message = f"expected a positive num_classes, got {num_classes}; pass it, since a shape "
        raise value.graph.error("one_hot", f"{message}cannot depend on the data")
    with as_one_op("one_hot"):
        labels = wrap(value)
        effects.require(
            ((labels >= 0) & (labels < num_classes)).value,
            "expected labels from 0 to num_classes - 1; fix the labels, or raise num_classes",
            IndexError,
        )
        return where(labels.unsqueeze(-1) == arange(num_classes), 1, 0)


def _likelihood(
    what: str,
    scores: Tensor,
    labels: Tensor,
    class_weights: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float = 0.0,
) -> Tensor:
    """The loss of log-probabilities [..., classes]."""
    ignored = labels == ignore_index
    weights = _label_weights(labels, class_weights, ignore_index)
    gains = scores.gather(-1, where(ignored, 0, labels).unsqueeze(-1)).squeeze(-1) * weights
    if smoothing:
        spread = (scores if class_weights is None else scores * class_weights).mean(-1)
        gains = (1 - smoothing) * gains + smoothing * spread
    return reduced(what, where(ignored, 0.0, -gains), reduction, weights)


def _label_weights(labels: Tensor, class_weights: Tensor | None, ignore_index: int) -> Tensor:
    counted = labels != ignore_index
    if class_weights is None:
        return counted.float()
    rows = indexing.gather(class_weights.value, [where(counted, labels, 0).value])
    return where(counted, wrap(rows), 0.0)


def _classes_last(what: str, x: Tensor) -> Tensor:
    if x.ndim == 0:
        raise x.value.graph.error(what, "expected an input [N, classes, ...], got a scalar")
    return x.movedim(min(1, x.ndim - 1), -1)


def _class_weights(what: str, weight: Any, scores: Tensor) -> Tensor | None:
    if weight is None:
        return None
    weights, classes = as_tensor(weight).float(), scores.shape[-1]
    if weights.shape != (classes,):
        message = f"expected a weight for each of {classes} classes, got shape {weights.shape}"
        raise scores.value.graph.error(what, message)
    return weights


def _check_labels(what: str, x: Tensor, scores: Tensor, labels: Tensor) -> None:
    if labels.shape != scores.shape[:-1]:
        fix = "give one label for each row"
        if labels.shape == x.shape:
            fix = "turn one-hot labels into indices with argmax"
        elif x.ndim > 2 and labels.shape == x.shape[:-1]:
            fix = "classes go on axis 1, so pass input.flatten(0, -2) and target.flatten()"
        elif labels.shape == (*scores.shape[:-1], 1):
            fix = "drop their last axis with squeeze(-1)"
        raise x.value.graph.error(
            what,
            f"expected labels of shape {scores.shape[:-1]} for an input of shape {x.shape}, got "
            f"{labels.shape}; {fix}",
        )
    indexing.require_indices(what, "labels", labels.value)
