"""Figures that `fit` and `evaluate` report beside the loss. They are compiled into the step."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from trainrt.frontend import Tensor
from trainrt.frontend.values import wrap
from trainrt.training import output_meaning
from trainrt.training.output_meaning import LabelLoss, Meaning

type Metrics = dict[str, Callable[[Any, Any], Any]]

_LARGEST_LABEL = 1 + 1e-5  # a mixture of binary labels may round to just over 1


def accuracy(output: Any, y: Any) -> Any:
    """The fraction of labels that are right, with the output read as the loss reads it."""
    output = _get_scores("accuracy", output, y)
    losses = output_meaning.find_label_losses(output.value, y.value)
    if len(losses) == 1 and losses[0].scores:
        return _match_labels(wrap(losses[0].scores).argmax(-1), wrap(losses[0].labels), losses)
    if not _has_same_extents(output.shape, y.shape):
        predicted = output.argmax(_find_class_axis(output, y))
        return _match_labels(predicted, _find_labels(y, losses), losses)
    meaning = output_meaning.infer_meaning(output.value)
    if meaning in (Meaning.LOGITS, Meaning.PROBABILITIES):
        return _match_binary(output, y, 0.0 if meaning is Meaning.LOGITS else 0.5)
    axis = output_meaning.infer_class_axis(output.value)
    if meaning is None or axis is None or output.ndim < 2 or output.shape[axis] == 1:
        raise ValueError(
            f"accuracy: neither the model's last op nor the loss shows what an output of shape "
            f"{output.value.sizes} means; use the metric 'binary_accuracy' for probabilities, "
            "'binary_accuracy_with_logits' for logits, or 'categorical_accuracy' for class scores "
            "along the last axis"
        )
    return _match_distributions(output, y, axis)


def binary_accuracy(output: Any, y: Any) -> Any:
    """For one probability a label."""
    return _match_binary(_get_scores("binary_accuracy", output, y), y, 0.5)


def binary_accuracy_with_logits(output: Any, y: Any) -> Any:
    """For one logit a label."""
    return _match_binary(_get_scores("binary_accuracy_with_logits", output, y), y, 0.0)


def categorical_accuracy(output: Any, y: Any) -> Any:
    """For class scores along the last axis, and labels or distributions over the classes."""
    output = _get_scores("categorical_accuracy", output, y)
    if output.ndim < 2 or output.shape[-1] == 1:
        raise ValueError(
            "categorical_accuracy: expected scores of several classes along the last axis, got "
            f"shape {output.value.sizes}; use 'binary_accuracy' or 'binary_accuracy_with_logits'"
        )
    if _has_same_extents(output.shape, y.shape):
        return _match_distributions(output, y, -1)
    losses = output_meaning.find_label_losses(output.value, y.value)
    return _match_labels(output.argmax(-1), _find_labels(y, losses), losses)


def mae(output: Tensor, y: Tensor) -> Any:
    return _error("mae", output, y).abs()


def mse(output: Tensor, y: Tensor) -> Any:
    return _error("mse", output, y).square()


_ACCURACIES = accuracy, binary_accuracy, binary_accuracy_with_logits, categorical_accuracy
_BY_NAME = {metric.__name__: metric for metric in (*_ACCURACIES, mae, mse)}


def named_metrics(metrics: Any) -> Metrics:
    """From names and functions, or from a dict of them."""
    if isinstance(metrics, Mapping):
        pairs = list(metrics.items())
    else:
        is_many = isinstance(metrics, Iterable) and not isinstance(metrics, str)
        pairs = [(_name_of(metric), metric) for metric in (metrics if is_many else [metrics])]
    named: Metrics = {}
    for name, metric in pairs:
        function = _BY_NAME.get(metric) if isinstance(metric, str) else metric
        if not callable(function):
            raise ValueError(
                f"metrics: expected a function of (output, y) or one of {list(_BY_NAME)}, got "
                f"{metric!r}"
            )
        if not isinstance(name, str) or name in (*named, "loss") or name.startswith("val_"):
            raise ValueError(
                f"metrics: the name {name!r} is taken or reserved; pass a dict that names each one"
            )
        named[name] = function
    return named


def _name_of(metric: Any) -> str:
    return metric if isinstance(metric, str) else getattr(metric, "__name__", type(metric).__name__)


def _find_labels(y: Tensor, losses: list[LabelLoss]) -> Any:
    labels = output_meaning.find_labels(y.value, losses)
    if labels is None:
        raise ValueError(
            "accuracy: the loss computes its labels from a slice or a permutation of y, so they "
            "cannot be paired with the output; pass a function of (output, y) as the metric"
        )
    return wrap(labels).reshape(y.shape)


def _match_labels(predicted: Any, labels: Any, losses: list[LabelLoss]) -> Any:
    """A negative label is no class, so it is ignored whatever the loss's `ignore_index` is."""
    is_counted = labels >= 0
    for ignore_index in dict.fromkeys(loss.ignore_index for loss in losses):
        is_counted = is_counted & (labels != wrap(ignore_index))
    return _compute_fraction(_align_with("accuracy", predicted, labels) == labels, is_counted)


def _match_distributions(output: Any, y: Any, axis: int) -> Any:
    """A row of zeros, as padding is, has no label."""
    y = y.reshape(output.shape).float()
    return _compute_fraction(output.argmax(axis) == y.argmax(axis), y.amax(axis) > 0)


def _match_binary(output: Any, y: Any, threshold: float) -> Any:
    """Labels lie from 0, or -1, to 1. Any other, such as -100 or NaN, marks a missing one."""
    predicted, y = _align_with("accuracy", output, y) > threshold, y.float()
    return _compute_fraction(predicted.float() == (y > 0.5).float(), y.abs() <= _LARGEST_LABEL)


def _compute_fraction(is_right: Any, is_counted: Any) -> Any:
    return (is_right & is_counted).float().sum() / is_counted.float().sum()


def _find_class_axis(output: Tensor, y: Tensor) -> int:
    """The axis of the output, 1 or the last, without which it has the shape of the labels."""
    shape = output.shape
    axes = [
        axis
        for axis in dict.fromkeys([1, output.ndim - 1] if output.ndim > 1 else [])
        if shape[axis] != 1 and _has_same_extents((*shape[:axis], *shape[axis + 1 :]), y.shape)
    ]
    if len(axes) == 1:
        return axes[0]
    axis = output_meaning.infer_class_axis(output.value)
    if axis is not None and axis in axes:
        return axis
    raise ValueError(
        f"accuracy: expected labels whose shape shows which axis of the scores "
        f"{output.value.sizes} holds the classes, got {y.value.sizes}; use 'categorical_accuracy' "
        "for the last axis, or pass a function as the metric"
    )


def _get_scores(name: str, output: Any, y: Any) -> Any:
    if isinstance(output, Mapping) and "logits" in output:  # as Hugging Face's models return them
        output = output["logits"]
    output = getattr(output, "logits", output)
    _require_tensors(name, output, y)
    return output


def _has_same_extents(first: Iterable[Any], second: Iterable[Any]) -> bool:
    """Apart from axes of extent 1."""
    return [n for n in first if n != 1] == [n for n in second if n != 1]


def _align_with(name: str, output: Any, y: Tensor) -> Any:
    """Broadcasting a column against a row, or reshaping a transposed y, would pair the wrong
    elements. A y that only merges or splits the axes after the first is accepted."""
    is_regrouped = output.numel() == y.numel() and (
        min(output.ndim, y.ndim) <= 1 or (output.ndim != y.ndim and output.shape[0] == y.shape[0])
    )
    if not is_regrouped and not _has_same_extents(output.shape, y.shape):
        raise ValueError(
            f"{name}: expected y of shape {output.value.sizes}, got {y.value.sizes}; reshape y, or "
            "pass a function of (output, y) as the metric"
        )
    return output.reshape(y.shape)


def _error(name: str, output: Tensor, y: Tensor) -> Any:
    _require_tensors(name, output, y)
    return _align_with(name, output, y) - y


def _require_tensors(name: str, output: Any, y: Any) -> None:
    if not isinstance(output, Tensor) or not isinstance(y, Tensor):
        raise TypeError(
            f"{name}: expected the model's output and y to be tensors, got {type(output).__name__} "
            f"and {type(y).__name__}; pass a function of (output, y) as the metric"
        )
